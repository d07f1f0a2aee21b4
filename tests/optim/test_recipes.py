"""Fused tensors as several matrices, u-muP's rule for Muon, and the choice that DeepSpeed's own Muon makes."""

import deepspeed
import pytest
import torch
import torch.distributed as dist
import transformers
import unit_scaling
from torch import nn

import distgroups as dg
from tests.support import jobs, matrices, models, ranks

SIZES = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}


def built(family, **sizes):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SIZES | sizes))


def plan_of(model, *recipes):
    return dg.Plan(dg.Catalog.of(model), *recipes, lr=1e-2, weight_decay=0.1)


def options_called(plan, option):
    return {
        name: planned.options[option]
        for planned in plan.planned_groups
        for name in planned.names
        if option in planned.options
    }


@pytest.mark.parametrize(
    ("make", "name", "option", "sizes"),
    [
        (lambda: built("gpt2"), "transformer.h.{}.attn.c_attn.weight", "split_columns", (16, 16, 16)),
        (
            lambda: built("phi3", num_key_value_heads=1, intermediate_size=8),
            "model.layers.{}.self_attn.qkv_proj.weight",
            "split_rows",
            (16, 4, 4),
        ),
        (
            lambda: nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 12) for _ in range(2))),
            "{}.self_attn.in_proj_weight",
            "split_rows",
            (8, 8, 8),
        ),
    ],
)
def test_a_fused_projection_is_split_into_query_key_and_value(make, name, option, sizes):
    plan = plan_of(make(), dg.recipes.muon(split_qkv=True))
    assert options_called(plan, option) == {name.format(layer): sizes for layer in range(2)}


def test_fused_experts_are_stacks_on_request():
    model = built("mixtral", intermediate_size=12, num_local_experts=3, num_key_value_heads=2)
    experts = {name for name, param in model.named_parameters() if param.ndim == 3}
    if not experts:
        pytest.skip("this release of transformers keeps experts apart")
    plan = plan_of(model, dg.recipes.muon(experts=True))
    assert options_called(plan, "stacked").keys() == experts
    assert {plan.options(name)["optimizer"] for name in experts} == {"muon"}
    assert {plan_of(model, dg.recipes.muon()).options(name)["optimizer"] for name in experts} == {"adamw"}


def tiny_with(*rules):
    model = models.tiny()
    return dg.WholeTensorOptimizer(plan_of(model, *rules), model, torch.optim.Adafactor)


@pytest.mark.parametrize(
    ("attempt", "said"),
    [
        (lambda: plan_of(models.llama(), dg.recipes.muon(split_qkv=True)), "no trainable fused QKV"),
        (lambda: plan_of(models.llama(), dg.recipes.muon(experts=True)), "no trainable fused experts"),
        (lambda: plan_of(built("gpt_neox", intermediate_size=8), dg.recipes.muon(split_qkv=True)), "head by head"),
        (lambda: tiny_with(dg.where("*.up.weight").set(split_rows=3)), "list of sizes"),
        (lambda: tiny_with(dg.where("*.up.weight").set(split_rows=[11, 12])), "adds up to 23, but .* has 22"),
        (lambda: tiny_with(dg.where("*.up.bias").set(stacked=True)), "not made of matrices"),
        (lambda: dg.recipes.umup(experts=True), "needs optimizer"),
    ],
)
def test_a_split_that_cannot_be_meant_is_refused(attempt, said):
    with pytest.raises(dg.PlanError, match=said):
        attempt()


class Fused(nn.Module):
    """With `apart`, the same function of the same values, with each matrix a parameter of its own."""

    def __init__(self, apart=False):
        super().__init__()
        torch.manual_seed(0)
        stack, rows, columns = torch.randn(4, 7, 5), torch.randn(9, 7), torch.randn(9, 6)
        parts = [*stack, *rows.split([5, 2, 2]), *columns.split([1, 5], dim=1)] if apart else [stack, rows, columns]
        self.parts = nn.ParameterList(0.3 * part.contiguous() for part in parts)

    def tensors(self):
        parts = list(self.parts)
        return (
            parts if len(parts) == 3 else [torch.stack(parts[:4]), torch.cat(parts[4:7]), torch.cat(parts[7:], dim=1)]
        )

    def forward(self, tokens):
        stack, rows, columns = self.tensors()
        return ((torch.einsum("eoi,bi->beo", stack, tokens[:, :5].sin()).tanh() @ rows.T).tanh() @ columns).cos().mean()


def fused_plan(model):
    rules = [{"stacked": True}, {"split_rows": [5, 2, 2]}, {"split_columns": [1, 5]}]
    return plan_of(model, *(dg.where(f"parts.{number}").set(**rule) for number, rule in enumerate(rules)))


def fused_job(backend):
    return jobs.Job(backend, make=Fused, **matrices.whole(matrices.Whitening) | {"plan": fused_plan})


def train_fused(folder):
    first = fused_job("zero3").train(3)
    assert dg.verify(first.plan, first.model, first.optimizer).findings == ()
    dg.save(first.plan, first.model, folder, first.optimizer)
    second = fused_job("fsdp2")
    dg.load(second.plan, second.model, folder, second.optimizer)
    second.steps = 3
    return [list(job.train(2).weights().values()) for job in (first, second)]


@pytest.mark.slow
def test_each_matrix_of_a_fused_tensor_is_stepped_as_a_parameter_of_its_own(tmp_path):
    model = Fused(apart=True)
    optimizer = matrices.Whitening(model.parameters(), weight_decay=0.1)
    for step in range(5):
        model(models.batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    for trained in ranks.run(3, train_fused, tmp_path):
        for tensors in trained:
            torch.testing.assert_close(tensors, model.tensors(), rtol=0, atol=1e-5)


def test_an_optimizer_that_would_ignore_a_split_is_reported():
    model = Fused()
    plan = fused_plan(model)
    with pytest.warns(dg.DistgroupsWarning, match="option-unused.*split_rows|split_rows"):
        dg.verify(plan, model, torch.optim.Adafactor(plan.groups(model)))


def unit_scaled(width):
    torch.manual_seed(0)
    blocks = unit_scaling.DepthSequential(*(nn.Sequential(unit_scaling.Linear(width, width)) for _ in range(4)))
    return nn.Sequential(unit_scaling.Embedding(37, width), blocks, unit_scaling.LinearReadout(width, 37))


def umup_plan(model, *rules):
    return dg.Plan(dg.Catalog.of(model), dg.recipes.muon(), dg.recipes.umup("muon"), *rules, lr=0.5)


def test_umup_gives_muons_matrices_the_depth_factor_alone_and_the_rest_adams():
    model = unit_scaled(16)
    plan, for_adam = umup_plan(model), dg.Plan(dg.Catalog.of(model), dg.recipes.umup(), lr=0.5)
    hidden = [f"1.{layer}.0.weight" for layer in range(4)]
    assert options_called(plan, "adjust_lr_fn") == dict.fromkeys(hidden, "match_rms_adamw")
    assert options_called(plan, "lr") == options_called(for_adam, "lr") | dict.fromkeys(hidden, 0.5 / 4**0.5)


MUON_BLOCK = {"optimizer": {"type": "Muon", "params": {"lr": 1e-2, "weight_decay": 0.1, "torch_adam": True}}}
TABLES = ("transformer.wte.weight", "transformer.wpe.weight")


def muon_findings(report):
    return [
        (one.severity, sorted(one.names)) for one in report.findings if "muon" in one.code or "unsuited" in one.code
    ]


def test_check_says_where_deepspeeds_muon_would_choose_otherwise():
    def checked(model, *recipes, block=MUON_BLOCK):
        return muon_findings(dg.check_deepspeed_config(jobs.zero_config(2) | block, plan_of(model, *recipes)))

    assert checked(built("gpt2"), dg.recipes.muon()) == [("error", sorted(TABLES))]
    assert checked(built("gpt2")) == [("warning", sorted(TABLES))]
    assert checked(models.llama(), dg.recipes.muon()) == checked(models.llama()) == []
    assert checked(models.llama(), dg.recipes.muon(), block={}) == []
    renamed = models.tiny(tied=False)
    renamed.output = renamed._modules.pop("head")
    assert checked(renamed) == [("warning", ["output.weight"])]
    adamw = {"optimizer": {"type": "AdamW"}}
    assert checked(models.llama(), dg.recipes.muon(), block=adamw) == [("error", ["optimizer.type"])]


def verified_with_deepspeeds_muon():
    found = []
    for model, stage in ((built("gpt2"), 2), (models.llama(), 3)):
        labelled, unlabelled = plan_of(model, dg.recipes.muon()), plan_of(model)
        config = jobs.zero_config(stage, reduce_scatter=False) | MUON_BLOCK
        engine, optimizer, *_ = deepspeed.initialize(
            model=model, model_parameters=unlabelled.groups(model), config=config
        )
        assert engine.dp_world_size == dist.get_world_size()
        assert "Muon" in type(optimizer.optimizer).__name__
        for subject in (labelled, unlabelled, unlabelled.catalog):
            found.append(muon_findings(dg.verify(subject, engine, optimizer, raise_on_error=False)))
    return found


@pytest.mark.slow
def test_verify_says_where_deepspeeds_muon_has_chosen_otherwise():
    expected = [[(severity, sorted(TABLES))] for severity in ("error", "warning", "warning")] + [[]] * 3
    assert ranks.same(ranks.run(2, verified_with_deepspeeds_muon)) == expected


@pytest.mark.parametrize("backend", ["fsdp1", "zero3"])
def test_config_writes_files_for_a_plan_with_muon_and_check_accepts_them(backend, cli, tmp_path):
    models.llama().config.save_pretrained(tmp_path / "model")
    (recipe := tmp_path / "muon.yaml").write_text("version: 1\ndefaults: {lr: 1.0e-3}\nrecipes: [muon]\n")
    status, text = cli(
        "config", tmp_path / "model", "--backend", backend, "--ranks", 2, "--recipe", recipe, "-o", tmp_path / "job"
    )
    assert status == 0, text
    assert dg.check_accelerate_config(tmp_path / "job/accelerate.yaml", plan_of(models.llama(), dg.recipes.muon())).ok
