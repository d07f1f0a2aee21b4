"""transformers' `DistributedConfig` and DeepSpeed's AutoTP, through every call, against the model in one process."""

import math
import os
import warnings

import deepspeed
import pytest
import torch
import torch.distributed as dist
from peft import get_peft_model
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from transformers import GPTBigCodeConfig, GPTBigCodeForCausalLM

import distgroups as dg
from tests.comparing.harness import codes_of, compared
from tests.support import models, ranks, trainers
from tests.support.language_models import (
    MARKS,
    Row,
    ShardedJob,
    assert_sharded,
    pretrained,
    reference,
    saved_start,
    script,
    trainer_of,
    weights_of,
    whole_model,
)
from tests.support.runs import Holder
from tests.watching.harness import watched

pytestmark = MARKS

FUSED_SPECS = [
    {"patterns": [r".*gate_up_proj\.weight$"], "partition_type": "column", "shape": [2, -1], "partition_dim": 0},
    {"patterns": [r".*down_proj\.weight$"], "partition_type": "row"},
]
FUSED = {"tensor_parallel": {"partition_config": {"use_default_specs": False, "layer_specs": FUSED_SPECS}}}
ROWS = {
    "fsdp": Row(2, "llama", {"fsdp_size": 2}),
    "hsdp": Row(4, "llama", {"fsdp_size": 2, "dp_replicate_size": 2}),
    "tp": Row(2, "llama", {"tp_size": 2}),
    "fsdp_tp": Row(4, "odd_llama", {"fsdp_size": 2, "tp_size": 2}),
    "hsdp_tp": Row(8, "llama", {"fsdp_size": 2, "dp_replicate_size": 2, "tp_size": 2}),
    "tp_ep": Row(2, "moe", {"tp_size": 2, "ep_size": 2}),
    "fsdp_ep": Row(2, "moe", {"fsdp_size": 2, "ep_size": 2}),
    "hsdp_ep": Row(4, "moe", {"fsdp_size": 2, "dp_replicate_size": 2, "ep_size": 2}),
    "fsdp_tp_ep": Row(4, "moe", {"fsdp_size": 2, "tp_size": 2, "ep_size": 4}),
    "interleaved": Row(2, "llama4", {"tp_size": 2}),
    "fsdp_interleaved": Row(4, "llama4", {"fsdp_size": 2, "tp_size": 2}),
    "autotp_zero0": Row(2, "llama", {}, zero=0),
    "autotp_zero1": Row(4, "llama", {}, zero=1),
    "autotp_zero2_fused": Row(4, "phi3", {}, zero=2, config=FUSED),
    "autotp_zero3": Row(4, "odd_llama", {}, zero=3),
}
ROUNDING = 2e-5  # a step is 1e-2


def rows(*usual):
    """All rows take several minutes, and run with ALL_ROWS=1."""
    return pytest.mark.parametrize("name", ROWS if os.environ.get("ALL_ROWS") else usual)


def facts(catalog):
    return {one.name: (one.aliases, one.roles, one.component, one.layer, one.fan_in, one.fan_out) for one in catalog}


def gathered(plan, model):
    return dict(dg.gather(plan, model))


def assert_trained(row, plan, model, steps):
    assert models.distance(gathered(plan, model), reference(row.architecture, steps)) < ROUNDING


def first_gradient_norm(row):
    model = whole_model(row.architecture)
    model(**trainers.batch(0)).loss.backward()
    return torch.cat([param.grad.flatten() for param in model.parameters()]).norm().item()


def in_own_loop(row, folder):
    job = ShardedJob(row, folder / "start")
    sharded, whole = dg.Catalog.of(job.model), dg.Catalog.of(whole_model(row.architecture))
    assert facts(sharded) == facts(whole)
    assert sharded.fingerprint() == whole.fingerprint()
    stats = {}
    job.train([0], lambda: stats.update(dg.group_stats(job.plan, job.model, job.optimizer))).train([1])
    norms = [norm for key, norm in stats.items() if key.startswith("grad_norm/")]
    assert math.hypot(*norms) == pytest.approx(first_gradient_norm(row), rel=1e-5)
    assert not dg.verify(job.plan, job.model, job.optimizer).findings
    dg.save(job.plan, job.model, folder / "saved", job.optimizer)
    assert dg.digest(job.plan, job.model) == dg.digest(job.plan, folder / "saved")
    job.train([2])
    assert_trained(row, job.plan, job.model, 3)
    dg.load(job.plan, job.model, folder / "saved", job.optimizer)
    job.train([2])
    assert_trained(row, job.plan, job.model, 3)
    dg.update(job.plan, job.model, reference(row.architecture, 0))
    assert models.distance(gathered(job.plan, job.model), reference(row.architecture, 0)) == 0


def under_trainer(row, folder, steps):
    """It goes on from the run's newest step."""
    trainer = trainer_of(row, folder / "start", folder / "output", max_steps=steps, save_steps=2)
    plan = models.plan_of(trainer.model)
    dg.prepare_trainer(trainer, plan, checkpoints=folder / "run")
    trainer.train(resume_from_checkpoint=True)
    assert_sharded(row, trainer.model)
    assert_trained(row, plan, trainer.model_wrapped, steps)


def through_every_call(row, folder):
    reports = [watched(in_own_loop, row, folder)[0], watched(under_trainer, row, folder, 2)[0]]
    under_trainer(row, folder, 3)
    return [finding for report in reports for finding in report.findings]


@rows("fsdp", "tp_ep", "fsdp_tp_ep", "interleaved", "autotp_zero2_fused", "autotp_zero3")
@pytest.mark.filterwarnings("ignore:.*saved with a scheduler")  # Trainer's, which is constant
def test_a_row_trains_saves_and_resumes_as_one_process(name, tmp_path):
    row = ROWS[name]
    saved_start(row, tmp_path)
    assert ranks.same(ranks.run(row.world, through_every_call, row, tmp_path, store="tcp", timeout=300)) == []

    assert models.distance(load_weights(row, tmp_path / "saved"), reference(row.architecture, 2)) < ROUNDING
    for checkpoint in (tmp_path / "saved", min((tmp_path / "run").glob("step-*"))):
        model = whole_model(row.architecture, seed=1)
        plan = models.plan_of(model)
        optimizer = models.adamw(plan.groups(model))
        dg.load(plan, model, checkpoint, optimizer)
        model(**trainers.batch(2)).loss.backward()
        optimizer.step()
        assert models.distance(weights_of(model), reference(row.architecture, 3)) < ROUNDING


def load_weights(row, folder):
    """Without distgroups."""
    stored = load_file(folder / "model.safetensors")
    return {name: stored[name] for name in reference(row.architecture, 0)}


@rows("fsdp_ep", "interleaved", "autotp_zero1")
def test_compare_runs_the_unchanged_script_in_one_process(name, tmp_path):
    row = ROWS[name]
    saved_start(row, tmp_path)
    verdict = compared(script, row, tmp_path, world=row.world, steps=1)
    assert codes_of(verdict) == [], str(verdict)


def as_a_stage(row, folder):
    model, whole = pretrained(row.architecture, folder / "start", **row.sizes), whole_model(row.architecture)
    assert_sharded(row, model)
    catalog, expected = dg.Catalog.of(model), facts(dg.Catalog.of(whole))
    assert catalog.stage == dist.get_rank()
    if catalog.stage == 0:  # it has one name of the tie
        expected["model.embed_tokens.weight"] = (
            ("model.embed_tokens.weight",),
            ("embedding.input",),
            "input",
            None,
            40,
            16,
        )
    assert facts(catalog).items() <= expected.items()
    with pytest.raises(dg.PlanError, match="Pass num_layers"):
        dg.Plan(catalog, dg.recipes.layer_decay(0.5), lr=1.0)
    plan, plan_of_whole = dg.Plan(catalog, lr=1e-2), dg.Plan(dg.Catalog.of(whole), lr=1e-2)
    optimizer = models.adamw(plan.groups(model))
    assert not dg.verify(plan, model, optimizer).findings
    assert models.distance(gathered(plan, model), weights_of(whole)) == 0
    assert dg.digest(plan, gathered(plan, model)) == dg.digest(plan, model)
    with pytest.raises(dg.CatalogError, match="Each rank takes the catalog of its own"):
        plan_of_whole.groups(model)
    dg.save(plan, model, folder / "saved", optimizer)
    assert models.distance(load_weights(row, folder / "saved"), weights_of(whole)) == 0
    dg.load(plan, model, folder / "other")
    tokens = trainers.batch(0)["input_ids"]
    torch.testing.assert_close(model(tokens).logits, whole_model(row.architecture, seed=1)(tokens).logits)

    def train():
        for step in range(10):
            output = model(**trainers.batch(step))
            assert output.loss is None
            assert output.logits.requires_grad == (catalog.stage == 1)
            if output.logits.requires_grad:
                output.logits.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    return sorted(finding.code for finding in watched(train)[0].findings)


def test_a_pipeline_is_one_model_and_watch_says_that_only_its_last_stage_trains(tmp_path):
    row = Row(2, "llama", {"pp_size": 2})
    saved_start(row, tmp_path)
    whole_model(row.architecture, seed=1).save_pretrained(tmp_path / "other")
    codes = ranks.run(row.world, as_a_stage, row, tmp_path, store="tcp")
    assert {"not-training", "shared-values-differ"} == {code for of_rank in codes for code in of_rank}


def muon_plan(model):
    return dg.Plan(dg.Catalog.of(model), dg.recipes.muon(), lr=1e-2)


def muon(plan, model):
    return dg.WholeTensorOptimizer(plan, model, {"muon": torch.optim.Muon, "adamw": models.adamw})


def with_masters_and_muon(row, folder):
    job = ShardedJob(row, folder / "start", muon_plan, muon)
    before = gathered(job.plan, job.model)
    job.train([0])
    assert not dg.verify(job.plan, job.model, job.optimizer).findings
    first = gathered(job.plan, job.model)
    with dg.Checkpoints(folder / "run", job.plan, job.model, job.optimizer) as run:
        run.save(1)
        second = gathered(job.plan, job.train([1]).model)
        assert run.resume() == 1
    assert models.distance(gathered(job.plan, job.train([1]).model), second) == 0
    return {name: first[name] - before[name] for name in before}


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has no Muon")
def test_autotp_ranks_that_zero_cuts_at_different_places_keep_masters_and_run_muon(tmp_path):
    row = Row(4, "odd_llama", {}, zero=1, config={"bf16": {"enabled": True}})
    saved_start(row, tmp_path)
    updates, *_ = ranks.run(row.world, with_masters_and_muon, row, tmp_path, timeout=200)
    model = whole_model(row.architecture)
    weight = model.model.layers[0].mlp.down_proj.weight
    before = weight.detach().clone()
    model(**trainers.batch(0)).loss.backward()
    plan = muon_plan(model)
    torch.optim.Muon([one for one in plan.groups(model) if one["group_id"] == "muon"]).step()
    expected = weight.detach() - before
    # Muon on each half of the columns would be 40% off. bf16 makes the rest.
    assert (updates["model.layers.0.mlp.down_proj.weight"] - expected).norm() < 0.1 * expected.norm()


def with_one_key_and_value_for_all_heads(folder):
    model = GPTBigCodeForCausalLM(GPTBigCodeConfig(vocab_size=40, n_embd=16, n_layer=1, n_head=4, n_positions=8))
    plan = dg.Plan(dg.Catalog.of(model), lr=1e-2)
    config = ROWS["autotp_zero0"].zero_config()
    engine, *_ = deepspeed.initialize(model=model, optimizer=models.adamw(plan.groups(model)), config=config)
    assert model.transformer.h[0].attn.c_attn.weight.shape == (8 + 4 + 4, 16)
    assert dg.Catalog.of(engine).fingerprint() == plan.catalog.fingerprint()
    with pytest.raises(dg.BackendError, match="repeated on several ranks"):
        dg.save(plan, engine, folder)


def test_a_layer_that_autotp_repeats_in_part_is_refused(tmp_path):
    ranks.run(2, with_one_key_and_value_for_all_heads, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def with_adapters(row, folder):
    model = get_peft_model(pretrained(row.architecture, folder / "start", **row.sizes), trainers.lora_config())
    assert not isinstance(next(param for param in model.parameters() if param.requires_grad), DTensor)
    trainer = trainer_of(row, None, folder / "output", model=model, max_steps=1, save_strategy="no")
    plan = trainers.plan_of(model)
    before = dg.verify(plan, model, values=False).findings
    with warnings.catch_warnings():
        warnings.simplefilter("error", dg.DistgroupsWarning)
        dg.prepare_trainer(trainer, plan)
        trainer.train()
    return [finding.code for finding in before], list(dg.verify(plan, model).findings)


def test_adapters_that_are_added_after_sharding_are_reduced_only_by_trainer(tmp_path):
    row = ROWS["fsdp"]
    saved_start(row, tmp_path)
    assert ranks.same(ranks.run(row.world, with_adapters, row, tmp_path)) == (["gradient-unreduced"], [])


def with_an_average(row, folder):
    model = pretrained(row.architecture, folder / "start", **row.sizes)
    assert_sharded(row, model)
    name = "model.layers.0.feed_forward.experts.gate_up_proj"
    average = Holder(model.get_parameter(name).detach() / 2)
    with dg.Checkpoints(folder / "run", dg.Catalog.of(model), model, state={"average": average}) as run:
        run.save(1)
        average.value = torch.zeros_like(average.value)
        run.resume()
    assert torch.equal(average.value.to_local(), model.get_parameter(name).to_local() / 2)


def test_a_run_keeps_an_interleaved_tensor_in_the_users_state(tmp_path):
    row = ROWS["interleaved"]
    saved_start(row, tmp_path)
    ranks.run(row.world, with_an_average, row, tmp_path)
