"""transformers' `DistributedConfig` and DeepSpeed's AutoTP, through every call, against the model in one process."""

import importlib.util

import pytest

import distgroups as dg
from tests.support import models, ranks
from tests.support.language_models import Row, ShardedJob, reference, whole_model
from tests.watching.harness import watched

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("transformers.distributed.fsdp") is None, reason="this transformers does not shard itself"
)

ROWS = {
    "fsdp": Row(2, "llama", {"fsdp_size": 2}),
    "hsdp": Row(4, "llama", {"fsdp_size": 2, "dp_replicate_size": 2}),
    "tp": Row(2, "llama", {"tp_size": 2}),
    "fsdp_tp": Row(4, "odd_llama", {"fsdp_size": 2, "tp_size": 2}),
    "tp_ep": Row(2, "moe", {"tp_size": 2, "ep_size": 2}),
    "fsdp_ep": Row(2, "moe", {"fsdp_size": 2, "ep_size": 2}),
    "fsdp_tp_ep": Row(4, "moe", {"fsdp_size": 2, "tp_size": 2, "ep_size": 2}),
    "interleaved": Row(2, "llama4", {"tp_size": 2}),
    "fsdp_interleaved": Row(4, "llama4", {"fsdp_size": 2, "tp_size": 2}),
    "autotp_zero0": Row(2, "llama", {}, zero=0),
    "autotp_zero1": Row(4, "llama", {}, zero=1),
    "autotp_zero2": Row(4, "odd_llama", {}, zero=2),
    "autotp_zero3": Row(4, "odd_llama", {}, zero=3),
}
ROUNDING = 2e-5


def facts(catalog):
    return {
        entry.name: (entry.aliases, entry.roles, entry.component, entry.layer, entry.shape, entry.fan_in, entry.fan_out)
        for entry in catalog
    }


def start_of(row, folder):
    whole_model(row.architecture).save_pretrained(folder / "start")
    return folder / "start"


def through_every_call(row, folder):
    found = {}

    def first_run():
        job = ShardedJob(row, folder / "start")
        found["catalog"] = facts(dg.Catalog.of(job.model))
        found["findings"] = dg.verify(job.plan, job.model, job.optimizer).findings
        job.train(range(2))
        found["findings"] += dg.verify(job.plan, job.model, job.optimizer).findings
        found["digest"] = dg.digest(job.plan, job.model)
        dg.save(job.plan, job.model, folder / "saved", job.optimizer)
        with dg.Checkpoints(folder / "run", job.plan, job.model, job.optimizer) as run:
            run.save(2)

    report, _ = watched(first_run)
    found["findings"] += report.findings

    job = ShardedJob(row, folder / "start")
    with dg.Checkpoints(folder / "run", job.plan, job.model, job.optimizer) as run:
        assert run.resume() == 2
    job.train([2])
    dg.save(job.plan, job.model, folder / "resumed", job.optimizer)
    dg.load(job.plan, job.model, folder / "saved", job.optimizer)
    job.train([2])
    dg.save(job.plan, job.model, folder / "loaded", job.optimizer)
    return found


def in_one_process(row, checkpoint):
    model = whole_model(row.architecture, seed=1)
    plan = models.plan_of(model)
    optimizer = models.adamw(plan.groups(model))
    dg.load(plan, model, checkpoint, optimizer)
    return model, optimizer


def weights_of(model):
    return {name: param.detach() for name, param in model.named_parameters()}


@pytest.mark.parametrize("name", ROWS)
def test_a_row_trains_saves_and_resumes_as_one_process(name, tmp_path):
    row = ROWS[name]
    start_of(row, tmp_path)
    results = ranks.run(row.world, through_every_call, row, tmp_path, store="tcp", timeout=200)
    saved, _ = in_one_process(row, tmp_path / "saved")
    for found in results:
        assert not found["findings"]
        assert found["catalog"] == facts(dg.Catalog.of(saved))
        assert found["digest"] == dg.digest(dg.Catalog.of(saved), saved)
    assert models.distance(weights_of(saved), reference(row.architecture, 2)) < ROUNDING
    for checkpoint in ("resumed", "loaded"):
        model, _ = in_one_process(row, tmp_path / checkpoint)
        assert models.distance(weights_of(model), reference(row.architecture, 3)) < ROUNDING
