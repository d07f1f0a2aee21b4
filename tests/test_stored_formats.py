"""Files that a release wrote must open in every later one. Never regenerate the samples: add new ones."""

import dataclasses
import json
import pickle
import random
import shutil
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import distgroups as dg
from distgroups.comparing import record_file
from distgroups.sharding.pieces import Piece
from distgroups.sharding.sketch import magnitudes, seed_of, sketch
from tests.support import jobs, ranks
from tests.support.runs import Holder

SAMPLES = Path(__file__).parent / "samples" / "v1"
SAMPLES_3 = SAMPLES.with_name("v3")


def sample_model():
    model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5, bias=False))
    model[2].weight = model[0].weight = dg.Parameter(torch.arange(15.0).view(5, 3), mup_type="weight")
    return model


def test_catalog_version_1():
    catalog = dg.Catalog.from_json((SAMPLES / "catalog.json").read_text())
    assert catalog.fingerprint() == "504f2c20f9e3ae976a579b30845f462868f7e49df2355f67db539c6d515ece9f"
    assert catalog["2.weight"].tags == {"mup_type": "weight"}
    assert len(catalog.bind(sample_model())) == 3


def test_recipe_version_1():
    plan = dg.Plan.from_file(dg.Catalog.of(sample_model()), SAMPLES / "recipe.yaml")
    assert plan.options("2.weight") == {"lr": 0.05, "weight_decay": 0.25}
    assert plan.options("1.weight") == {"lr": 0.1, "weight_decay": 0.0}
    assert plan.options("1.bias") == {}


@pytest.mark.parametrize("layout", ["one_file", "indexed"])
def test_checkpoint_and_digests_version_1(layout):
    model = sample_model()
    plan = dg.Plan.from_file(dg.Catalog.of(model), SAMPLES / "recipe.yaml")
    optimizer = torch.optim.AdamW(plan.groups(model))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    assert dg.load(plan, model, SAMPLES / layout, optimizer, scheduler=scheduler) == dg.LoadResult(extra={"step": 1})
    assert (
        dg.digest(plan, model, version=1)
        == dg.digest(plan, SAMPLES / layout, version=1)
        == json.loads((SAMPLES / "digests.json").read_text())
    )
    # It was saved after one step with gradients of 1.
    torch.testing.assert_close(model[0].weight.data, torch.arange(15.0).view(5, 3) * (1 - 0.05 * 0.25) - 0.05)
    state = optimizer.state[model[0].weight]
    torch.testing.assert_close(state["exp_avg"], torch.full((5, 3), 0.1))
    assert (state["step"], scheduler.get_last_lr()) == (1, [0.025, 0.05])


def test_a_pickled_catalog():
    catalog = pickle.loads((SAMPLES / "pickles" / "catalog.pickle").read_bytes())
    assert catalog == dg.Catalog.of(sample_model())
    assert catalog.fingerprint() == dg.Catalog.of(sample_model()).fingerprint()


def test_a_pickled_plan():
    plan, model = pickle.loads((SAMPLES / "pickles" / "plan.pickle").read_bytes()), sample_model()
    fresh = dg.Plan.from_file(dg.Catalog.of(model), SAMPLES / "recipe.yaml")
    assert plan.options("2.weight") == {"lr": 0.05, "weight_decay": 0.25}
    assert (plan.to_json(), plan.explain("2.weight"), repr(plan)) == (
        fresh.to_json(),
        fresh.explain("2.weight"),
        repr(fresh),
    )
    assert dg.verify(plan, model, torch.optim.AdamW(plan.groups(model))).ok


def test_a_saved_model_with_a_tagged_parameter():
    model = torch.load(SAMPLES / "pickles" / "model.pt", weights_only=False)
    assert type(model[0].weight) is dg.Parameter
    assert model[2].weight is model[0].weight
    assert model[0].weight.tags == {"mup_type": "weight"}
    assert torch.equal(model[0].weight, torch.arange(15.0).view(5, 3))


def test_a_saved_tagged_parameter_opens_without_running_code():
    assert dg.Parameter  # torch learns that it is safe when it is imported
    assert torch.load(SAMPLES / "pickles" / "parameter.pt", weights_only=True).tags == {"mup_type": "weight"}


class Counted(nn.PReLU):
    def get_extra_state(self):
        return 1


@pytest.mark.parametrize(("steps", "options", "lr"), [(10, "auto", 0), (30, "auto", 0.0075), (30, "checkpoint", 0)])
def test_version_1_has_no_extra_state_and_only_the_schedulers_step(steps, options, lr):
    """It was saved at step 10 of a cosine of 10 steps from 0.01."""
    model = nn.Sequential(Counted())
    plan = dg.Plan(dg.Catalog.of(model), lr=0.01)
    optimizer = torch.optim.AdamW(plan.groups(model))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    with pytest.warns(dg.DistgroupsWarning):
        result = dg.load(plan, model, SAMPLES / "cosine_ended", optimizer, scheduler=scheduler, options=options)
    assert result.missing == ("0._extra_state",)
    assert model[0].weight.item() == pytest.approx(2, abs=0.01)
    assert scheduler.last_epoch == 10
    assert scheduler.get_last_lr() == pytest.approx([lr])


def test_a_version_1_checkpoint_is_checked_with_its_own_digests_and_can_be_replaced(tmp_path):
    folder, model = shutil.copytree(SAMPLES / "one_file", tmp_path / "checkpoint"), sample_model()
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    with pytest.raises(dg.CheckpointError, match="do not match the digests"):
        dg.load(dg.Catalog.of(model), model, folder)
    dg.save(dg.Catalog.of(model), model, folder)
    assert [json.loads(path.read_bytes())["version"] for path in folder.glob("*/*")] == [3]


@pytest.mark.parametrize(("options", "lr"), [("auto", 0.05), ("optimizer", 0.09)])
def test_the_rate_of_a_version_1_checkpoint_wins_over_a_schedule_that_may_be_the_same(options, lr):
    model = sample_model()
    plan = dg.Plan.from_file(dg.Catalog.of(model), SAMPLES / "recipe.yaml")
    optimizer = torch.optim.AdamW(plan.groups(model))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    with pytest.warns(dg.DistgroupsWarning, match="lr: .* won over"):
        dg.load(plan, model, SAMPLES / "one_file", optimizer, scheduler=scheduler, options=options)
    assert optimizer.param_groups[1]["lr"] == pytest.approx(lr)


class Sides(torch.optim.Optimizer):
    """It keeps a list of matrices, a word, and a count in its group."""

    def __init__(self, groups):
        super().__init__(groups, {})

    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for param in group["params"]:
                sides = [group["count"] * torch.eye(size) for size in param.shape]
                self.state[param] = {"sides": sides, "kept": {"mode": "left"}}


def test_optimizer_state_with_lists_and_dicts():
    model = nn.Linear(3, 2, bias=False)
    plan = dg.Plan(dg.Catalog.of(model), lr=0.1)
    optimizer = dg.WholeTensorOptimizer(plan, model, Sides)
    dg.load(plan, model, SAMPLES.parent / "nested_state", optimizer)
    # It was saved after two steps.
    state = optimizer.state[model.weight]
    torch.testing.assert_close(state["sides"], [2 * torch.eye(2), 2 * torch.eye(3)])
    assert state["kept"] == {"mode": "left"}
    optimizer.step()
    torch.testing.assert_close(optimizer.state[model.weight]["sides"][0], 3 * torch.eye(2))


def assert_took_one_step(model, optimizer, scheduler):
    """With gradients of 1."""
    weight, moment = model[0].weight.detach(), optimizer.state[model[0].weight]["exp_avg"]
    if dist.is_initialized():
        weight, moment = weight.full_tensor(), moment.full_tensor()
    torch.testing.assert_close(weight, torch.arange(15.0).view(5, 3) * (1 - 0.05 * 0.25) - 0.05)
    torch.testing.assert_close(moment, torch.full((5, 3), 0.1))
    assert (optimizer.state[model[0].weight]["step"], scheduler.get_last_lr()) == (1, [0.025, 0.05])


def sample_job(wrap=lambda model: model):
    model = sample_model()
    plan = dg.Plan.from_file(dg.Catalog.of(model), SAMPLES / "recipe.yaml")
    optimizer = torch.optim.AdamW(plan.groups(wrap(model)))
    return plan, model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


@pytest.mark.parametrize("folder", ["saved", "run"])
@pytest.mark.parametrize("version", ["v2", "v3"])
def test_checkpoints_from_version_2(version, folder):
    plan, model, optimizer, scheduler = sample_job()
    result = dg.load(plan, model, SAMPLES.with_name(version) / folder, optimizer, scheduler=scheduler)
    assert result == dg.LoadResult(extra={"step": 1})
    assert_took_one_step(model, optimizer, scheduler)


def resume_sample(root):
    plan, model, optimizer, scheduler = sample_job(jobs.fsdp2)
    ema, rank = jobs.fsdp2(sample_model()), dist.get_rank()
    ema[0].weight.detach().zero_()
    holders = {"own": Holder(), "alike": Holder(), "sharded": Holder(ema[0].weight.detach().clone())}
    run = dg.Checkpoints(root, plan, model, optimizer, scheduler=scheduler, state={"ema": ema, **holders})
    assert run.resume() == 1
    assert_took_one_step(model, optimizer, scheduler)
    for average in (ema[0].weight, holders["sharded"].value):
        assert torch.equal(average.full_tensor(), torch.arange(15.0).view(5, 3))
    assert repr(holders["own"].value) == repr((rank, torch.full((2,), rank), np.arange(3)))
    assert holders["alike"].value == b"same"
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(rank))
    assert (random.random(), np.random.rand()) == (random.Random(rank).random(), np.random.RandomState(rank).rand())


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_the_whole_state_of_a_run(version):
    """Two ranks saved it, each just after it had seeded all generators with its rank."""
    ranks.run(2, resume_sample, SAMPLES.with_name(version) / "run")


# One of each kind that version 3 encodes.
VALUES = {
    "tuple": (1, 2.5, None, "text", b"bytes", 1j, torch.Size([2]), torch.bfloat16, torch.device("cpu"), Path("a/b")),
    "collections": [{1}, frozenset({2}), deque([3], 4), OrderedDict(a=1), Counter(b=2), defaultdict(list, c=[3])],
    "arrays": [np.float32(0.5), np.arange(4).reshape(2, 2), torch.tensor([1, 2]), torch.eye(2).to_sparse()],
    "keys": {0: "number", (1, 2): "tuple"},
}


class Expert(nn.Linear):
    """No wrapper keeps it equal between ranks."""

    def __init__(self, number):
        super().__init__(2, 1, bias=False)
        nn.init.constant_(self.weight, number)
        self.register_buffer("seen", torch.full((2,), number))
        self.note = (number, torch.full((1,), number))

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


class Counting(torch.optim.SGD):
    """Its state dict has a number of its own."""

    count = 0

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        super().load_state_dict(state)


def load_own_sample(folder):
    model, number = Expert(0), dist.get_rank() + 1
    optimizer = Counting(model.parameters(), lr=0.0, momentum=0.5)
    extra = dg.load(dg.Catalog.of(model), model, SAMPLES_3 / folder, optimizer).extra
    assert repr(extra) == repr(VALUES | {"step": 1})
    assert (model.weight.tolist(), model.seen.tolist()) == ([[number] * 2], [number] * 2)
    assert repr(model.note) == repr(Expert(number).note)
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[-number] * 2]
    assert (optimizer.count, optimizer.param_groups[0]["dtype"]) == (7, torch.float16)


@pytest.mark.parametrize("folder", ["own_saved", "own_run"])
def test_version_3_has_each_ranks_own_values_and_any_python_data(folder):
    """Each of two ranks had `Expert(rank + 1)`, and took a step with minus that number as the gradient."""
    ranks.run(2, load_own_sample, folder)


def test_version_3_has_shards_of_several_boxes_and_spared_steps(tmp_path):
    """Each of two ranks held a row and a half of the weight. The run spared its step 1."""
    model = nn.Linear(4, 3, bias=False)
    with dg.Checkpoints(
        shutil.copytree(SAMPLES_3 / "boxes", tmp_path / "run"), dg.Catalog.of(model), model, keep=1
    ) as run:
        with pytest.warns(dg.DistgroupsWarning, match="saved by 2 ranks"):
            assert run.resume() == 1
        run.save(2)
        run.save(3)
    assert torch.equal(model.weight, torch.arange(12.0).view(3, 4))
    assert run.steps() == [1, 3]


def test_a_record_of_version_1_opens_and_its_sketches_are_still_comparable():
    """Each of its arrays was made from a multiple of one tensor."""
    record, name = record_file.read(SAMPLES.with_name("record") / "v1.rec"), "layers.0.up.weight"
    whole = torch.arange(900.0).view(30, 30) / 900
    first, second = record.steps
    of_weight = sketch(Piece.whole(whole), seed_of(name))
    *sketches, of_gradient, options = dataclasses.astuple(second.tensors[name])[:6]
    np.testing.assert_allclose(sketches, np.outer([1, 2, 0.5, -0.25], of_weight), rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(of_gradient, magnitudes(Piece.whole(2 * whole)), rtol=1e-6)
    assert options == {"lr": 0.5, "betas": [0.9, 0.95], "amsgrad": False}
    assert (first.is_skipped, second.is_skipped) == (False, True)
    assert [batch.samples for batch in first.batches] == [("sample 1 0",), ("sample 1 1",)]
    assert {name: tensor.shape for name, tensor in record.tensors.items()} == {name: (30, 30), "mask": (30, 30)}
