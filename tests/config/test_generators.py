import gc
from pathlib import Path

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch import nn

import distgroups as dg
from distgroups.config.memory import estimate
from distgroups.config.targets import backend_named
from scripts import write_configs
from tests.support import jobs, models, ranks
from tests.support.jobs import Job

PLAN = models.plan_of(models.tiny(), eps=1e-5)
MUON_PLAN = dg.Plan(PLAN.catalog, dg.recipes.muon(), lr=1)


def train(stage, kwargs):
    config = dg.deepspeed_config(PLAN, stage=stage, micro_batch_size=4, gradient_accumulation_steps=2, **kwargs)
    assert dg.check_deepspeed_config(config, PLAN, ranks=3).findings == ()
    return Job(f"zero{stage}", config=config, accumulation=2).train(5).weights()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "kwargs"),
    [
        *((stage, {}) for stage in range(4)),
        (1, {"offload_optimizer": True}),
        (3, {"offload_optimizer": True, "offload_parameters": True}),
    ],
)
def test_each_deepspeed_config_trains_like_one_process(stage, kwargs):
    assert models.distance(ranks.run(3, train, stage, kwargs)[0], models.reference()) < 5e-6


def test_no_config_is_written_whose_loss_scale_deepspeed_would_not_apply():
    with pytest.raises(dg.ConfigError, match="Use bf16, or stage 1"):
        dg.deepspeed_config(models.plan_of(models.tiny()), stage=0, micro_batch_size=1, precision="fp16")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_engages(precision):
    assert (
        ranks.run(3, train, 2, {"precision": precision})[0]["norm.bias"].dtype
        == {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    )


def train_with_blocks(stage, scheduler):
    model = models.tiny()
    blocks = {"optimizer": "adamw", "scheduler": scheduler, "total_steps": 8, "gradient_clipping": 0.3}
    config = dg.deepspeed_config(PLAN, stage=stage, micro_batch_size=12, **blocks)
    assert dg.check_deepspeed_config(config, PLAN).ok
    engine, optimizer, *_ = deepspeed.initialize(model=model, model_parameters=PLAN.groups(model), config=config)
    assert (engine.zero_optimization_stage(), engine.dp_world_size) == (stage, 2)
    factors = []
    for step in range(5):
        assert dg.verify(PLAN, engine, optimizer).findings == ()
        factors.append(optimizer.param_groups[2]["lr"] / 1e-2)
        engine.backward(engine(models.batch(step).chunk(2)[dist.get_rank()]))
        engine.step()
    return factors, jobs.whole_weights(engine)


@pytest.mark.parametrize(("stage", "scheduler"), [(0, "constant"), (1, "linear"), (2, "cosine"), (3, "linear")])
def test_optimizer_and_scheduler_blocks_keep_every_groups_options(stage, scheduler):
    factors, weights = ranks.run(2, train_with_blocks, stage, scheduler)[0]
    assert factors[1] == 0 < factors[2] < factors[3]
    assert (factors[4] == 1) == (scheduler == "constant")
    model = models.tiny()
    optimizer = models.adamw(models.groups_by_hand(model))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: [*factors, 0][step])
    for step in range(5):
        model(models.batch(step)).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.3) > 0.3
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    assert models.distance(weights, dict(model.named_parameters())) < 5e-6


def test_a_class_that_would_split_a_tie_is_not_wrapped():
    def wrapped(model):
        config = dg.accelerate_config(models.plan_of(model), backend="fsdp1")["fsdp_config"]
        assert config["fsdp_use_orig_params"]
        return config.get("fsdp_transformer_layer_cls_to_wrap")

    model = models.tiny()
    model.blocks[0].mlp.down.bias = model.blocks[0].norm.bias
    assert wrapped(model) == "Block"
    model.blocks[1].gain = model.blocks[0].gain
    assert wrapped(model) is None


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: dg.deepspeed_config(PLAN, stage=4, micro_batch_size=1), "stage is one of"),
        (lambda: dg.deepspeed_config(PLAN, stage=2, micro_batch_size=0), "whole number"),
        (lambda: dg.deepspeed_config(PLAN, stage=2, micro_batch_size=1, offload_parameters=True), "stage 3"),
        (lambda: dg.deepspeed_config(PLAN, stage=2, micro_batch_size=1, scheduler="cosine"), "total_steps"),
        (lambda: dg.accelerate_config(PLAN.catalog, backend="ddp"), "must be a Plan"),
        (lambda: dg.accelerate_config(PLAN, backend="fsdp"), "Did you mean"),
        (lambda: dg.accelerate_config(PLAN, backend="hsdp", ranks=2), "two replicas"),
        (lambda: dg.accelerate_config(PLAN, backend="ddp", ranks=3, nodes=2), "multiple"),
        (lambda: dg.deepspeed_config(MUON_PLAN, stage=2, micro_batch_size=1, optimizer="adamw"), "planned for Muon"),
    ],
)
def test_bad_arguments(make, said):
    with pytest.raises(dg.DistgroupsError, match=said):
        make()


def test_the_example_configs_are_what_the_generators_write():
    written = write_configs.examples()
    assert {path: path.read_text() for path in Path("configs").glob("*/*") if path.parent.name != "recipes"} == written


def bytes_held():
    """Of every tensor that Python can see, each storage once."""
    gc.collect()
    tensors = [found for found in gc.get_objects() if issubclass(type(found), torch.Tensor)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    storages = [getattr(tensor, "_local_tensor", tensor).untyped_storage() for tensor in tensors if not tensor.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def held_and_estimated(backend, precision):
    def make():
        return models.llama(hidden_size=64, intermediate_size=256, num_hidden_layers=8)

    plan, before = models.plan_of(make()), bytes_held()
    config = backend.startswith("zero") and dg.deepspeed_config(
        plan, stage=int(backend[-1]), micro_batch_size=1, gradient_accumulation_steps=2, precision=precision
    )
    job = Job(backend, make=make, config=config)
    for micro in range(3):  # to the middle of the second step, when state and accumulated gradients both exist
        loss = job.model(input_ids=models.batch(0)[:1], labels=models.batch(0)[:1]).loss
        job.model.backward(loss) if job.is_zero else loss.backward()
        if micro < 2:
            job.model.step() if job.is_zero else job.optimizer.step()
    return bytes_held() - before, estimate(plan, backend_named(backend), 4, precision=precision).total


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "precision"),
    [
        *((backend, "fp32") for backend in ("ddp", "fsdp1", "fsdp2", "hsdp")),
        *((f"zero{stage}", p) for stage in range(4) for p in ("fp32", "bf16")),
    ],
)
def test_the_memory_estimate_is_within_a_tenth_of_what_is_held(backend, precision):
    held, estimated = ranks.run(4, held_and_estimated, backend, precision)[0]
    assert estimated == pytest.approx(held, rel=0.1)


def gradient_dtypes(stage):
    config = dg.deepspeed_config(PLAN, stage=stage, micro_batch_size=4, precision="bf16", fp32_gradients=True)
    assert dg.check_deepspeed_config(config, PLAN).findings == ()
    engine = Job(f"zero{stage}", config=config).train(2).model
    assert engine.zero_overlap_comm()
    return engine.communication_data_type, *engine.get_data_types()


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_gradients_can_be_reduced_and_accumulated_in_fp32(stage):
    assert ranks.same(ranks.run(2, gradient_dtypes, stage)) == (torch.float32, torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    ("make", "asked", "expected"),
    [(models.llama, True, True), (models.llama, False, False), (models.tiny, True, False)],
)
def test_rank_0_loads_a_transformers_model(make, asked, expected):
    fsdp = dg.accelerate_config(models.plan_of(make()), backend="fsdp1", rank0_loading=asked)["fsdp_config"]
    assert fsdp["fsdp_cpu_ram_efficient_loading"] == fsdp["fsdp_sync_module_states"] == expected
