"""Experts and pipeline stages go into one checkpoint under global names, and come back under another split."""

import shutil
import warnings
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

import distgroups as dg
from tests.support import deepspeed_splits, models, ranks, splits
from tests.support.deepspeed_splits import ExpertJob, PipelineJob
from tests.support.splits import Split
from tests.support.warning_filters import warnings_as

SPLITS = [(2, 2, None), (1, 2, "fsdp2"), (4, 1, None), (1, 2, "ddp"), (2, 1, "fsdp2"), (1, 4, None)]


def one_step_under_each_split(folder):
    warnings.simplefilter("error", dg.DistgroupsWarning)
    for number, (stages, parts, wrap) in enumerate(SPLITS):
        job = Split(stages, parts, wrap, seed=1)
        assert job.load(folder) == dg.LoadResult()
        job.train(1).save(folder, max_file_bytes=500 if number % 2 else 10**9)
    digests = dg.digest(job.plan, job.model, version=2, layout=job.layout)
    assert digests == dg.digest(job.plan, folder, version=2)
    return digests


def test_a_run_that_changes_its_split_at_every_step_ends_as_one_process_does(tmp_path):
    Split().train(1).save(tmp_path)
    digests = ranks.same(ranks.run(4, one_step_under_each_split, tmp_path))
    found = Split(seed=2)
    assert found.load(tmp_path) == dg.LoadResult()
    assert dg.digest(found.plan, found.model, version=2) == digests
    splits.assert_same_state(found.train(1), Split().train(len(SPLITS) + 2))


def outcomes(folder):
    """Whatever concerns one stage alone, every rank gets the same result or the same error."""
    found = {}
    Split(2, 2).train(1).save(folder / "good")
    changed = Split(4, 1, lr=3e-2)
    with warnings_as("ignore"):
        found["options"] = changed.load(folder / "good").options
    found["lr"] = changed.optimizer.param_groups[0]["lr"]

    job = Split(4, 1)
    if job.stage == 3:
        job.module.extra = nn.Linear(1, 1, bias=False)
        job.module.head.bias.requires_grad_(False)
    if job.stage == 2:
        del job.module.layers[0].norm
    plan = dg.Plan(dg.Catalog.of(job.module), lr=1e-2)
    with warnings_as("ignore"):
        result = dg.load(
            plan, job.module, folder / "good", models.adamw(plan.groups(job.module)), strict=False, layout=job.layout
        )
    found["result"] = replace(result, options=())

    if dist.get_rank() == 0:
        shutil.copytree(folder / "good", folder / "damaged")
        file = folder / "damaged" / "model.safetensors"
        value = load_file(file)["layers.3.experts.3.bias"].numpy().tobytes()
        file.write_bytes(file.read_bytes().replace(value, value[::-1]))
        weights = {name: one for name, one in splits.whole_model(5).state_dict().items() if torch.is_tensor(one)}
        del weights["head.weight"]
        save_file(weights, folder / "foreign.safetensors")
    dist.barrier()
    job = Split(2, 2)
    with pytest.raises(dg.CheckpointError, match=r"layers.3.experts.3.bias in .* do not match the digests"):
        job.load(folder / "damaged")

    with warnings_as("ignore"):  # the file has no extra state
        dg.load(job.plan, job.model, folder / "foreign.safetensors", layout=job.layout)
    torch.testing.assert_close(list(job.module.parameters()), list(Split(2, 2, seed=5).module.parameters()))
    dg.update(job.plan, job.model, {"layers.2.fused.load": torch.arange(4.0)}, strict=False, layout=job.layout)
    assert job.stage == 0 or job.module.layers[0].fused.load.tolist() == [2 * job.part, 2 * job.part + 1]

    job = Split(2, 2)  # a tie that is no longer declared fills both of its names
    job.load(folder / "good", layout=replace(job.layout, shared={}))
    table = job.module.head if job.stage else job.module.embed
    assert torch.equal(table.weight, load_file(folder / "good" / "model.safetensors")["embed.weight"])
    return found


@pytest.mark.slow
def test_a_load_under_a_split_ends_the_same_way_on_every_rank(tmp_path):
    found = ranks.same(ranks.run(4, outcomes, tmp_path))
    assert found["lr"] == pytest.approx(3e-2 * 0.8)
    assert found["options"]
    result = found["result"]
    assert (result.missing, result.fresh) == (("extra.weight",), ("extra.weight",))
    assert sorted(result.unexpected) == ["layers.2.norm.bias", "layers.2.norm.weight"]
    assert sorted(result.dropped) == ["head.bias", "layers.2.norm.bias", "layers.2.norm.weight"]


def mixture(seed, keys=None):
    """Two experts on each rank, beside a router that all have."""
    torch.manual_seed(seed)
    model = nn.ModuleDict({"router": nn.Linear(2, 2)})
    torch.manual_seed(10 * seed + dist.get_rank())
    model["experts"] = nn.ModuleDict({str(key): splits.Expert() for key in keys or range(2)})
    return dg.Catalog.of(model), model


def suggested_layout(message):
    source = message.rpartition("layout=")[2]
    return eval(source[: source.index("))") + 2], {"distgroups": dg})


def message_of(error, call, *args, **options):
    with pytest.raises(error) as caught:
        call(*args, **options)
    return str(caught.value)


def assert_comes_back(folder, layout, keys=None):
    catalog, model = mixture(0, keys)
    with warnings_as("error"):
        dg.save(catalog, model, folder, layout=layout)
        _, other = mixture(1, keys)
        dg.load(catalog, other, folder, layout=layout)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def undeclared(folder):
    rank = dist.get_rank()
    catalog, model = mixture(0)
    with warnings.catch_warnings(record=True) as caught:
        dg.save(catalog, model, folder / "undeclared")
    dist.broadcast_object_list(said := [str(caught[0].message) if rank == 0 else None])
    assert "values of experts.{0..1}.weight, experts.{0..1}.bias, which no wrapper" in said[0]
    local = suggested_layout(said[0])
    assert_comes_back(folder / "by rank", local)
    assert "by rank" in message_of(dg.CheckpointError, dg.load, catalog, model, folder / "by rank")
    swapped = {f"experts.{index}": f"ranks.{1 - rank}.experts.{index}" for index in range(2)}
    dg.load(catalog, model, folder / "by rank", layout=replace(local, names=swapped))
    stored = load_file(folder / "by rank" / "model.safetensors")
    assert torch.equal(model.experts["1"].weight, stored[f"ranks.{1 - rank}.experts.1.weight"])
    assert "one name on all" in message_of(
        dg.CheckpointError, dg.save, catalog, model, folder, layout=replace(local, names={})
    )

    own_keys = [2 * rank, 2 * rank + 1]
    message = message_of(dg.RankError, dg.save, *mixture(0, own_keys), folder)
    assert "experts.{2..3}.weight" in message
    assert "only on rank 1" in message
    assert "Layout(stage=" in message
    assert_comes_back(folder / "global", suggested_layout(message), own_keys)
    assert "experts.3.weight" in load_file(folder / "global" / "model.safetensors")

    message = message_of(dg.RankError, dg.save, catalog, model, folder, layout=dg.Layout(stage=rank))
    assert "router.weight" in message
    assert "in the stages 0, 1" in message
    assert "Did you mean experts.0" in message_of(
        dg.ConfigError, dg.save, catalog, model, folder, layout=dg.Layout(names={"expert.0": "a"})
    )
    message = message_of(
        dg.ConfigError, dg.save, catalog, model, folder, layout=dg.Layout(names={"experts.0": "experts.1"})
    )
    assert "calls both experts.0.weight and experts.1.weight" in message

    sized = nn.ModuleDict({"norm": nn.LayerNorm(2), "table": nn.Embedding(3 + rank, 2)})
    message = message_of(dg.RankError, dg.save, dg.Catalog.of(sized), sized, folder)
    assert "table.weight: float32 (3, 2) on rank 0; float32 (4, 2) on rank 1" in message

    job = Split(2, 1)
    job.module.positions += rank
    assert "have positions, with different values" in message_of(dg.CheckpointError, job.save, folder)
    job.module.positions -= rank
    if rank:
        job.scheduler.last_epoch += 1
    assert "stepped their schedulers [0, 1] times" in message_of(dg.CheckpointError, job.save, folder)
    job = Split(2, 1)
    if rank:
        job.module.head.weight.data += 1
    with warnings_as("error"):
        assert "copies of embed.weight differ" in message_of(dg.RankError, job.save, folder)
    assert not (folder / "model.safetensors").exists()


def test_what_ranks_have_not_declared_is_named_with_a_layout_that_keeps_it(tmp_path):
    ranks.run(2, undeclared, tmp_path)


def moved(make, first, second, folder):
    warnings.simplefilter("error", dg.DistgroupsWarning)
    job = make(*first).train(range(2))
    dg.save(job.plan, job.model, folder, job.optimizer)
    saved = deepspeed_splits.of_all_ranks(job.weights())
    assert models.distance(load_file(folder / "model.safetensors"), saved) == 0
    unbroken = deepspeed_splits.of_all_ranks(job.train(range(2, 4)).weights())
    job = make(*second, seed=1)
    assert dg.load(job.plan, job.model, folder, job.optimizer) == dg.LoadResult()
    assert models.distance(deepspeed_splits.of_all_ranks(job.weights()), saved) == 0
    return models.distance(deepspeed_splits.of_all_ranks(job.train(range(2, 4)).weights()), unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "first", "second"),
    [(ExpertJob, (2, 2), (4, 1)), (ExpertJob, (2, 0), (1, 0)), (PipelineJob, (2, 1), (4, 0))],
)
def test_deepspeeds_experts_and_stages_need_no_layout_and_go_on_under_another_split(make, first, second, tmp_path):
    assert ranks.same(ranks.run(4, moved, make, first, second, tmp_path)) < 5e-6
