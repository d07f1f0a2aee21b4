"""State of any shape goes by name: between backends, rank counts, and the optimizer used by itself."""

import copy
import json

import pytest
import torch
import torch.distributed as dist

import distgroups as dg
from distgroups.checkpoint.format import state_fields
from distgroups.rehearsal.exact_muon import ExactMuon
from tests.support import jobs, matrices, models, ranks
from tests.support.deepspeed_splits import ExpertJob, PipelineJob, of_all_ranks
from tests.support.jobs import Job
from tests.support.runs import our_warnings

MAKERS = {
    "whitening": matrices.MAKERS,
    "muon": {"muon": ExactMuon, "adamw": models.adamw},
    "shampoo": dict.fromkeys(["muon", "adamw"], matrices.SHAMPOO),
    "adafactor": dict.fromkeys(["muon", "adamw"], torch.optim.Adafactor),
}


def leg(backend, folder, names, start, stop):
    weights = {}
    for name in names:
        job = Job(backend, scheduled=True, **matrices.whole(MAKERS[name]))
        if start:
            result = dg.load(job.plan, job.model, folder / name, job.optimizer, scheduler=job.scheduler)
            assert (result.fresh, result.dropped, result.options) == ((), (), ())
            assert dg.verify(job.plan, job.model, job.optimizer).findings == ()
        job.steps = start
        weights[name] = job.train(stop - start).weights()
        dg.save(job.plan, job.model, folder / name, job.optimizer, scheduler=job.scheduler)
    return weights


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "legs"),
    [
        (list(MAKERS), [("zero3", 3, 3), ("fsdp2", 2, 5)]),
        (["adafactor"], [("fsdp2_tp", 4, 1), ("tp", 2, 2), ("fsdp1", 3, 3), ("fsdp2_tp", 4, 4), ("zero2", 2, 5)]),
    ],
    ids=["each optimizer", "each kind of piece"],
)
def test_a_run_moves_between_backends_and_rank_counts(names, legs, tmp_path):
    start = 0
    for backend, world, stop in legs:
        results = ranks.run(world, leg, backend, tmp_path, names, start, stop)
        start = stop
    for name in names:
        reference = matrices.reference(MAKERS[name], scheduled=True)
        assert all(models.distance(weights[name], reference) < 1e-5 for weights in results), name


def resumed_exactly(folder):
    """SOAP magnifies rounding, so it is compared with an unbroken run on the same backend."""
    distances = []
    for backend in ("zero0", "zero2"):
        arguments = {"bf16": True, **matrices.whole({"muon": matrices.SOAP, "adamw": matrices.SOAP})}
        first, second = Job(backend, **arguments).train(3), Job(backend, **arguments).train(backend == "zero2")
        dg.save(first.plan, first.model, folder, first.optimizer)
        dg.load(second.plan, second.model, folder, second.optimizer)
        second.steps = 3
        distances.append(models.distance(first.train(3).weights(), second.train(3).weights()))
    return distances


@pytest.mark.slow
def test_soap_resumes_bit_for_bit_with_master_weights(tmp_path):
    assert ranks.run(2, resumed_exactly, tmp_path) == [[0, 0]] * 2


def from_the_first_ranks_state_dict(job):
    with our_warnings() as said:
        dist.broadcast_object_list(sent := [copy.deepcopy(job.optimizer.state_dict())])
    resumed = Job("ddp", **matrices.whole())
    resumed.module.load_state_dict(job.module.state_dict())
    resumed.optimizer.load_state_dict(sent[0])
    resumed.steps = job.steps
    return resumed, said


def with_and_without_consolidating():
    job = Job("ddp", **matrices.whole()).train(3)
    resumed, said = from_the_first_ranks_state_dict(job)
    assert ["consolidate_state_dict" in one for one in said] == [True] * (dist.get_rank() == 0)
    with pytest.raises(dg.CheckpointError, match="another rank"):
        resumed.train(1)
    job.optimizer.consolidate_state_dict()
    resumed, said = from_the_first_ranks_state_dict(job)
    assert said == []
    weights = [one.train(2).weights() for one in (job, resumed)]
    return weights, [sum("sides" in state for state in one.optimizer.state.values()) for one in (job, resumed)]


@pytest.mark.slow
def test_the_first_ranks_state_dict_resumes_ddp_only_once_it_is_consolidated():
    trained, held = zip(*ranks.run(3, with_and_without_consolidating), strict=True)
    assert all(models.distance(weights, matrices.reference()) < 1e-5 for pair in trained for weights in pair)
    assert list(map(sum, zip(*held, strict=True))) == [4, 4]  # each matrix's state is on one rank again


def alone(makers, is_wrapped, plan_of=matrices.plan_of):
    model = models.tiny()
    plan = plan_of(model)
    if is_wrapped:
        return plan, model, [dg.WholeTensorOptimizer(plan, model, makers)]
    return plan, model, [make(plan.groups(model, optimizer=label)) for label, make in makers.items()]


def step(model, optimizers, number):
    model(models.batch(number)).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("make", [matrices.Whitening, matrices.SOAP, torch.optim.Muon])
def test_state_moves_to_the_optimizer_itself_and_back(make, tmp_path):
    makers = {"muon": make, "adamw": models.adamw}
    for number, is_wrapped in enumerate([False, True, True, False, False]):
        plan, model, optimizers = alone(makers, is_wrapped)
        if number:
            dg.load(plan, model, tmp_path, optimizers)
        step(model, optimizers, number)
        dg.save(plan, model, tmp_path, optimizers)
    by_hand = matrices.ByHand(models.tiny(), makers)
    for number in range(5):
        step(by_hand.model, by_hand.optimizers, number)
    assert models.distance(jobs.whole_weights(model), jobs.whole_weights(by_hand.model)) == 0


@pytest.fixture
def saved(tmp_path):
    plan, model, optimizers = alone(matrices.MAKERS, True)
    step(model, optimizers, 0)
    dg.save(plan, model, tmp_path, optimizers)
    return tmp_path


def test_state_of_another_optimizer_or_of_other_matrices_is_refused(saved):
    plan, model, optimizers = alone(MAKERS["shampoo"], True)
    with pytest.raises(dg.CheckpointError, match="saved from Whitening, but now in Shampoo"):
        dg.load(plan, model, saved, optimizers)
    split = dg.where("*.up.weight").set(split_rows=[11, 11])
    plan, model, optimizers = alone(
        matrices.MAKERS, True, lambda model: models.plan_of(model, dg.recipes.muon(), split)
    )
    with pytest.raises(dg.CheckpointError, match="saved with split_rows=None"):
        dg.load(plan, model, saved, optimizers)


@pytest.mark.parametrize("tree", [{"list": ["sides/0", "absent"]}, {"list": ["sides"]}, {"set": []}, {"dict": [3]}])
def test_a_damaged_structure_is_refused(saved, tree):
    (path,) = (path for path in saved.rglob("*.json") if "sides" in path.read_text())
    manifest = json.loads(path.read_text())
    manifest["optimizer"]["state"]["blocks.0.mlp.up.weight"]["fields"]["sides"]["tree"] = tree
    path.write_text(json.dumps(manifest))
    plan, model, optimizers = alone(matrices.MAKERS, True)
    with pytest.raises(dg.CheckpointError, match="damaged"):
        dg.load(plan, model, saved, optimizers)


def test_nested_state_comes_back_as_it_was():
    state = {"step": 3, "mode": "left", "blocks": {0: [1.5, [], (None, "x")], "1": {"flag": True}}}
    fields = state_fields.flatten(state)
    assert fields["blocks/0/0"] == 1.5
    stored = {
        key: type(one)(json.loads(json.dumps(one.tree))) if hasattr(one, "tree") else one for key, one in fields.items()
    }
    assert state_fields.unflatten(stored) == state


def running_leg(backend, folder, start, stop, has_own_disks=False):
    """It saves every step, so that the later saves reuse the first one's plan."""
    weights = {}
    for name in ("whitening", "shampoo"):
        job = Job(backend, scheduled=True, **matrices.whole(MAKERS[name]))
        root = folder / name / (str(dist.get_rank()) if has_own_disks else "shared")
        with dg.Checkpoints(root, job.plan, job.model, job.optimizer, scheduler=job.scheduler, keep=1) as run:
            job.steps = run.resume()
            assert job.steps == start
            while job.steps < stop:
                run.save(job.train(1).steps)
        assert dg.verify(job.plan, job.model, job.optimizer).findings == ()
        weights[name] = job.weights()
    return weights


@pytest.mark.slow
@pytest.mark.parametrize(
    ("legs", "has_own_disks"),
    [([("zero3", 3, 2), ("ddp", 3, 5), ("fsdp2", 2, 7)], False), ([("ddp", 2, 3), ("ddp", 2, 7)], True)],
    ids=["between backends", "on each node's own disk"],
)
def test_a_run_resumes_from_checkpoints_in_the_background(legs, has_own_disks, tmp_path):
    start = 0
    for backend, world, stop in legs:
        results = ranks.run(world, running_leg, backend, tmp_path, start, stop, has_own_disks)
        start = stop
    for weights in results:
        for name in weights:
            assert models.distance(weights[name], matrices.reference(MAKERS[name], steps=7, scheduled=True)) < 1e-5


class Forgetful(torch.optim.SGD):
    """Its state keeps its shape, and a word in it changes."""

    def step(self):
        for param in self.param_groups[0]["params"]:
            self.state[param]["side"] = "right" if self.state[param].get("side") == "left" else "left"


def test_checkpoints_save_a_structure_as_it_is_now(tmp_path):
    makers = {"muon": Forgetful, "adamw": models.adamw}
    plan, model, optimizers = alone(makers, True)
    with dg.Checkpoints(tmp_path, plan, model, optimizers) as run:
        for number in (1, 2):
            step(model, optimizers, number)
            run.save(number)
    plan, model, (optimizer,) = alone(makers, True)
    assert dg.Checkpoints(tmp_path, plan, model, optimizer).resume() == 2
    assert optimizer.state[model.blocks[0].mlp.up.weight] == {"side": "right"}


def adafactor(plan, model):
    return dg.WholeTensorOptimizer(plan, model, torch.optim.Adafactor)


def by_itself(plan, model):
    """Stage 0 in fp32 hands it the model's own tensors."""
    return torch.optim.Adafactor(plan.groups(model))


def split_jobs(folder):
    distances = []
    for make, first_split, second_split in [(ExpertJob, 2, 4), (PipelineJob, 2, 2)]:
        expected = of_all_ranks(make(first_split, 0, optimizer=by_itself).train(range(4)).weights())
        first = make(first_split, 1, optimizer=adafactor).train(range(2))
        assert dg.verify(first.plan, first.model, first.optimizer).findings == ()
        dg.save(first.plan, first.model, folder / make.__name__, first.optimizer)
        second = make(second_split, 0, seed=1, optimizer=adafactor)
        dg.load(second.plan, second.model, folder / make.__name__, second.optimizer)
        distances.append(models.distance(of_all_ranks(second.train(range(2, 4)).weights()), expected))
    return distances


@pytest.mark.slow
def test_deepspeeds_experts_and_pipeline_stages_train_and_resume(tmp_path):
    assert max(ranks.same(ranks.run(4, split_jobs, tmp_path))) < 1e-5
