"""`create_accelerator` and `prepare`, with the environment that `accelerate launch` gives its ranks."""

import warnings

import pytest
import torch
import torch.distributed as dist
import transformers

import distgroups as dg
from tests.integrations import differing
from tests.support import jobs, models, ranks

FSDP = {"ACCELERATE_USE_FSDP": "true", "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP"}
FSDP1 = {**FSDP, "FSDP_VERSION": "1", "FSDP_USE_ORIG_PARAMS": "true"}
FSDP2 = {**FSDP, "FSDP_VERSION": "2", "FSDP_RESHARD_AFTER_FORWARD": "true"}
BY_SIZE = {"FSDP_AUTO_WRAP_POLICY": "SIZE_BASED_WRAP", "FSDP_MIN_NUM_PARAMS": "100"}
EMBEDDINGS = {"FSDP_TRANSFORMER_CLS_TO_WRAP": "Block,Embedding"}
CHECKPOINTED = {"FSDP_ACTIVATION_CHECKPOINTING": "true"}


def zero(stage, **more):
    launched = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": str(stage)}
    return launched | {"ACCELERATE_GRADIENT_CLIPPING": "0"} | more


SETUPS = {
    "ddp": {},
    "ddp compiled": {"ACCELERATE_DYNAMO_BACKEND": "eager"},
    "fsdp1": FSDP1,
    "fsdp1 by size": FSDP1 | BY_SIZE,
    "fsdp1 embeddings": FSDP1 | EMBEDDINGS | CHECKPOINTED,
    "fsdp2": FSDP2,
    "fsdp2 by size": FSDP2 | BY_SIZE,
    "fsdp2 embeddings": FSDP2 | EMBEDDINGS | CHECKPOINTED,
    **{f"zero{stage}": zero(stage) for stage in range(4)},
    "zero2 offload": zero(2, ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE="cpu"),
}


def assert_engaged(model, backend):
    params = list(model.parameters())
    if backend.startswith("zero"):
        assert (model.zero_optimization_stage(), model.dp_world_size) == (int(backend[4]), dist.get_world_size())
    elif backend.startswith("fsdp"):
        assert isinstance(model, jobs.FSDP) if backend.startswith("fsdp1") else isinstance(params[0], jobs.DTensor)
        assert sum(getattr(p, "_local_tensor", p).numel() for p in params) < sum(e.numel for e in dg.Catalog.of(model))
    else:
        assert isinstance(getattr(model, "_orig_mod", model), jobs.DistributedDataParallel)


def train(backend):
    accelerator = dg.create_accelerator(gradient_accumulation_steps=2)
    model = models.tiny()
    plan = models.plan_of(model)
    model, optimizer, scheduler = dg.prepare(accelerator, model, plan, models.adamw, models.schedule)
    assert_engaged(model, backend)
    assert accelerator._optimizers == [optimizer]
    for step in range(5):
        for tokens in models.batch(step).chunk(3)[accelerator.process_index].chunk(2):
            with accelerator.accumulate(model):
                accelerator.backward(model(tokens))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
    assert dg.verify(plan, model, optimizer).findings == ()
    return jobs.whole_weights(model)


@pytest.mark.slow
@pytest.mark.parametrize("setup", SETUPS)
def test_one_call_trains_like_one_process_with_a_scheduler_and_accumulation(setup):
    for weights in ranks.run(3, train, setup, env=SETUPS[setup]):
        assert models.distance(weights, models.reference(scheduled=True)) < 5e-6


def t5(backend, folder):
    """Its embedding has four names, more than accelerate keeps together by itself."""
    accelerator = dg.create_accelerator(mixed_precision="bf16")
    config = transformers.T5Config(
        vocab_size=37, d_model=16, d_kv=8, d_ff=23, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config).bfloat16()
    plan = models.plan_of(model)
    model, optimizer = dg.prepare(accelerator, model, plan, models.adamw)
    assert_engaged(model, backend)
    assert not {"get_input_embeddings", "get_output_embeddings"} & vars(getattr(model, "module", model)).keys()
    assert {param.dtype for param in model.parameters()} == {torch.float32}
    accelerator.backward(model(input_ids=models.batch(0), labels=models.batch(0)).loss)
    optimizer.step()
    dg.save(plan, model, folder, optimizer)
    return model.get_input_embeddings() is not None and dg.verify(plan, model, optimizer).findings


@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2"])
def test_a_tie_of_many_modules_stays_whole_under_mixed_precision(backend, tmp_path):
    assert ranks.same(ranks.run(2, t5, backend, tmp_path, env=SETUPS[backend])) == ()


def prepare_differing(**arguments):
    model = models.tiny()

    def make_optimizer(groups):  # it runs after wrapping
        differing.fill_by_rank(model.norm.weight)
        return models.adamw(groups)

    wrapped, _ = dg.prepare(dg.create_accelerator(), model, models.plan_of(model), make_optimizer, **arguments)
    assert_engaged(wrapped, "ddp")
    return model.norm.weight[0].item()


def differing_ranks():
    with pytest.raises(dg.VerificationError, match="replicas-differ"):
        prepare_differing()
    with_layout = prepare_differing(layout=differing.layout_with_local("norm.weight"))
    return with_layout, prepare_differing(ignore="replicas-differ")


def test_ranks_that_differ_need_a_layout_or_an_ignored_code():
    assert ranks.run(2, differing_ranks) == [(1, 1), (2, 2)]


def refusal(fault):
    if fault == "too late":
        import accelerate

        accelerate.Accelerator(cpu=True)
    model = models.tiny(layers=2 + (fault == "ranks differ") * dist.get_rank())
    plan = dg.Plan(dg.Catalog.of(model), *[dg.recipes.muon()] * (fault == "muon"), lr=1.0, weight_decay=0.1)
    optimizer = {
        "instance": models.adamw(model.parameters()),
        "ignores groups": lambda groups: torch.optim.AdamW([p for group in groups for p in group["params"]]),
    }.get(fault, models.adamw)
    with pytest.raises(dg.DistgroupsError) as caught:
        dg.prepare(dg.create_accelerator(), model, plan, optimizer)
    if fault == "ignores groups":
        assert len(dg.prepare(dg.create_accelerator(), models.tiny(), plan, optimizer, verify=False)) == 2
    return str(caught.value)


@pytest.mark.parametrize(
    ("fault", "env", "said"),
    [
        ("", FSDP1 | {"FSDP_USE_ORIG_PARAMS": "false"}, "fsdp_use_orig_params: true"),
        ("ranks differ", FSDP2, "ranks-differ-model"),
        ("ignores groups", {}, "option-differs"),
        ("instance", {}, "not an instance"),
        ("muon", zero(2), "in AdamW, planned for Muon"),
        ("too late", FSDP2, "asked for FSDP on 2 ranks, but accelerate set up MULTI_"),
    ],
)
def test_what_cannot_be_right_is_refused(fault, env, said):
    assert said in ranks.same(ranks.run(2, refusal, fault, env=env))


def test_a_launch_that_started_one_process_for_many_is_refused(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "True")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    with pytest.raises(dg.BackendError, match="started one"):
        dg.create_accelerator()


def loaded_after_prepare():
    model = models.tiny()
    plan = models.plan_of(model)
    model.norm.bias.data[3] = torch.nan  # as memory from to_empty() may hold
    with warnings.catch_warnings(record=True) as caught:
        model, optimizer = dg.prepare(dg.create_accelerator(), model, plan, models.adamw)
    assert_engaged(model, "fsdp2")
    assert not dg.verify(plan, model, optimizer, raise_on_error=False).ok
    dg.update(plan, model, models.tiny().state_dict())
    assert dg.verify(plan, model, optimizer).findings == ()
    return any("not-finite (warning)" in str(warning.message) for warning in caught)


def test_nan_is_only_a_warning_in_prepare_since_a_load_may_follow():
    assert ranks.run(2, loaded_after_prepare, env=FSDP2) == [True, False]
