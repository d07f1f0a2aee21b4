"""`Checkpoints` in one process: what is kept, what is passed over, and what is refused."""

import collections
import json
import random
import shutil
import signal
import threading

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import distgroups as dg
from tests.support import models
from tests.support.runs import Holder, Marked, our_warnings
from tests.support.storages import ObjectStore, files_in


@pytest.fixture(params=["disk", "store"])
def root(request, tmp_path):
    return str(tmp_path) if request.param == "disk" else f"store://{tmp_path}"


def file_of(folder, step, name="rank-00000.safetensors"):
    (path,) = folder.glob(f"step-{step:08d}-*/{name}")
    return path


def flip_byte_of(path, key):
    data = bytearray(path.read_bytes())
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    key = next(one for one in header if one == key or one.startswith(f"{key}/"))
    data[8 + length + header[key]["data_offsets"][0]] ^= 1
    path.write_bytes(data)


def test_the_newest_are_kept_and_other_files_stay(root, tmp_path):
    marked = Marked(root, keep=2)
    assert (marked.resume(), marked.run.steps(), files_in(tmp_path)) == (0, [], [])
    marked.save(9, 10)
    (notes := file_of(tmp_path, 9).with_name("notes.txt")).write_text("mine")
    assert marked.save(100, 100).run.steps() == [10, 100]
    assert sorted(path.name for path in notes.parent.iterdir()) == ["notes.txt", "unfinished"]
    assert Marked(root).resume() == 100
    assert Marked(root).resume(10) == 10
    assert Marked(root).save(101, 102).run.steps() == [10, 100, 101, 102]
    with pytest.raises(dg.CheckpointError, match="no checkpoint of step 9"):
        Marked(root).resume(9)


def test_load_digest_and_diff_read_a_step_or_a_runs_newest(root, tmp_path, cli):
    marked = Marked(root).save(1, 2)
    dg.save(marked.plan, marked.model, f"{root}/whole")
    model = models.tiny()
    assert dg.load(marked.plan, model, marked.run.path(1)).extra == {"step": 1}
    assert (model.head.weight == 1).all()
    assert dg.digest(marked.plan, root, version=2) == dg.digest(marked.plan, marked.model, version=2)
    assert cli("diff", marked.run.path(), f"{root}/whole")[0] == cli("digest", root, "--version", 2)[0] == 0
    assert cli("diff", marked.run.path(1), root)[0] == 1
    assert torch.equal(load_file(file_of(tmp_path, 2))["weights/embed.weight"], torch.full((37, 10), 2.0))
    flip_byte_of(file_of(tmp_path, 2), "optimizer/embed.weight/exp_avg")
    assert cli("digest", root, "--version", 2)[0] == 1


DAMAGES = {
    "missing": lambda path: path.unlink(),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "weight": lambda path: flip_byte_of(path, "weights/norm.bias"),
    "moment": lambda path: flip_byte_of(path, "optimizer/norm.bias/exp_avg"),
    "object": lambda path: flip_byte_of(path, "own/state['mark']"),
    "record": lambda path: flip_byte_of(path, "own/the random state"),
    "manifest": lambda path: path.with_name("manifest.json").write_text("{"),
    "another save's": lambda path: shutil.copy(file_of(path.parent.parent, 1), path),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_one_is_passed_over_and_takes_no_good_ones_place(damage, tmp_path):
    Marked(tmp_path).save(1, 3)
    DAMAGES[damage](file_of(tmp_path, 3))
    marked = Marked(tmp_path, keep=2)
    with pytest.warns(dg.DistgroupsWarning, match=r"(?s)Step 1 is taken.*step 3: "):
        assert marked.resume() == 1
    with our_warnings() as said:
        assert marked.save(4).run.steps() == [1, 4]
    assert marked.save(5).run.steps() == [4, 5]
    is_known_as_ours = damage != "manifest"
    assert (len(files_in(tmp_path)), len(said)) == ((4, 0) if is_known_as_ours else (6, 1))


def test_a_run_that_cannot_be_resumed_does_not_start_again_from_0(tmp_path):
    Marked(tmp_path / "run").save(1, 2)
    with pytest.raises(dg.CheckpointError, match=r"blocks\.2") as caught:  # a misfit is no damage
        Marked(tmp_path / "run", models.tiny(layers=3)).resume()
    assert "step-00000002" in str(caught.value)
    for step in (1, 2):
        DAMAGES["object"](file_of(tmp_path / "run", step))
    marked = Marked(tmp_path / "run")
    with pytest.raises(dg.CheckpointError, match=r"(?s)cannot be resumed.*step 2.*step 1"):
        marked.resume()
    assert models.distance(marked.model.state_dict(), models.tiny().state_dict()) == 0
    dg.save(marked.plan, marked.model, tmp_path / "saved")
    with pytest.raises(dg.CheckpointError, match="holds a saved model"):
        Marked(tmp_path / "saved").resume()


@pytest.mark.parametrize("operation", ["list", "head", "get"])
def test_a_storage_that_fails_to_answer_is_neither_empty_nor_damaged(operation, tmp_path, monkeypatch):
    Marked(tmp_path).save(1, 2)

    def refuse(its_operation, path):
        if its_operation == operation and "step-00000001" not in path and "manifest" not in path:
            raise RuntimeError("503 Slow Down")

    monkeypatch.setattr(ObjectStore, "before", refuse)
    with pytest.raises(dg.CheckpointError, match="503 Slow Down"):
        Marked(f"store://{tmp_path}").resume()


def test_nan_removes_no_good_checkpoint_and_is_not_resumed(tmp_path):
    marked = Marked(tmp_path, keep=2).save(1, 2)
    marked.model.norm.bias.data[0] = torch.nan
    with our_warnings() as said:
        for step in (2, 3, 4, 5):
            marked.run.save(step)
        marked.run.wait()
    assert marked.run.steps() == [1, 2, 4, 5]
    assert len(said) == 4
    assert "norm.bias hold NaN" in said[0]
    resumed = Marked(tmp_path, keep=2)
    with pytest.warns(dg.DistgroupsWarning, match="step 5: norm.bias hold NaN"):
        assert resumed.resume() == 2
    assert resumed.save(6, 7).run.steps() == [6, 7]


def test_a_later_step_of_another_run_stays_and_is_warned_of_once(tmp_path):
    Marked(tmp_path).save(50)
    with our_warnings() as said:
        assert Marked(tmp_path, keep=1).save(1, 2).run.steps() == [2, 50]
    assert len(said) == 1
    assert "step-00000050" in said[0]


def test_save_returns_before_the_storage_answers_and_holds_the_state_of_its_call(tmp_path, monkeypatch):
    may_write = threading.Event()
    monkeypatch.setattr(ObjectStore, "before", lambda *args: None if may_write.wait(20) else 1 / 0)
    marked = Marked(f"store://{tmp_path}")
    may_write.set()
    marked.save(1)
    with marked.run as run:
        may_write.clear()
        marked.mark(2)
        run.save(2, extra := {"losses": [2]})
        marked.mark(3)
        extra["losses"].append(3)
        assert not list(tmp_path.glob("step-00000002*"))
        may_write.set()
    assert Marked(tmp_path).resume() == 2
    assert dg.load(marked.plan, marked.model, tmp_path).extra == {"losses": [2], "step": 2}


@pytest.mark.filterwarnings("ignore:Options differ")
def test_what_changes_between_saves_is_saved(tmp_path):
    """A plan is kept from one save to the next."""

    def build():
        model = models.tiny()
        plan = models.plan_of(model)
        optimizer = models.adamw(plan.groups(model))
        return plan, model, optimizer, models.schedule(optimizer)

    plan, model, optimizer, scheduler = build()

    def train():
        model(models.batch(0)).backward()
        optimizer.step()
        scheduler.step()

    def replace_tensors():
        model.temperature = model.temperature + 1
        model.norm.weight.data = model.norm.weight.data + 1
        optimizer.state[model.norm.bias]["exp_avg"] = torch.ones(10)

    changes = [lambda: None, train, train, replace_tensors, lambda: optimizer.param_groups[1].update(eps=0.5), train]
    run = dg.Checkpoints(tmp_path, plan, model, optimizer, scheduler=scheduler)
    for step, change in enumerate(changes):
        change()
        run.save(step)
        run.wait()
        _, other, its_optimizer, its_scheduler = build()
        assert dg.Checkpoints(tmp_path, plan, other, its_optimizer, scheduler=its_scheduler).resume() == step
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(its_optimizer.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
        assert its_optimizer.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
        assert its_scheduler.last_epoch == scheduler.last_epoch
    model.added = nn.PReLU()
    with pytest.raises(dg.CatalogError, match=r"added\.weight"):
        run.save(9)


def test_an_objects_state_comes_back_as_it_was_without_pickle(tmp_path):
    value = {
        1: (torch.arange(6).view(2, 3).T, torch.tensor(1.5, dtype=torch.bfloat16), torch.empty(0), b"\x00", None),
        "arrays": [np.arange(6.0).reshape(2, 3).T, np.array(["a", "bc"]), np.array(3), np.empty((0, 2)), np.float32(2)],
        "generator": np.random.default_rng(0).bit_generator.state,
        "window": collections.deque([1.0, float("inf")], maxlen=2),
        "counts": collections.defaultdict(int, a={1, 2}),
    }
    model, holder = nn.PReLU(), Holder()
    with dg.Checkpoints(tmp_path, dg.Catalog.of(model), model, state={"it": Holder(value)}) as run:
        run.save(1)
    dg.Checkpoints(tmp_path, dg.Catalog.of(model), model, state={"it": holder}).resume()
    assert repr(holder.value) == repr(value)
    with pytest.raises(dg.CheckpointError, match=r"state\['it'\] cannot be stored without pickle: it holds a Random"):
        dg.Checkpoints(tmp_path, dg.Catalog.of(model), model, state={"it": Holder(random.Random())}).save(2)
    with our_warnings() as said:
        dg.Checkpoints(tmp_path, dg.Catalog.of(model), model, state={"new": Holder()}).resume(strict=False)
    assert len(said) == 2
    assert "no state for state['new']" in said[0]
    assert "state['it']: pass it" in said[1]


def test_random_state_and_a_grad_scaler_go_on_as_they_would_have(tmp_path):
    def draw():
        return random.gauss(0, 1), np.random.normal(), torch.rand(1).item(), torch.rand(1, generator=generator).item()

    model, generator, scaler = nn.PReLU(), torch.Generator(), torch.amp.GradScaler("cpu", init_scale=4.0)
    draw()
    with dg.Checkpoints(tmp_path, dg.Catalog.of(model), model, state={"own": generator, "scaler": scaler}) as run:
        run.save(1)
        expected = draw()
    scaler = torch.amp.GradScaler("cpu")
    dg.Checkpoints(tmp_path, dg.Catalog.of(model), model, state={"own": generator, "scaler": scaler}).resume()
    assert draw() == expected
    assert scaler.get_scale() == 4.0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 0}, "keep is a whole number"),
        ({"state": [1]}, "state maps names"),
        ({"state": {"loader": torch.utils.data.DataLoader([1])}}, "StatefulDataLoader"),
        ({"state": {"other": torch.optim.SGD([nn.Parameter(torch.ones(1))])}}, "Pass it as optimizer="),
        ({"signals": signal.SIGKILL}, "can catch"),
        ({"timeout": 0}, "timeout is a positive"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message, tmp_path):
    model = nn.PReLU()
    with pytest.raises(dg.ConfigError, match=message):
        dg.Checkpoints(tmp_path, dg.Catalog.of(model), model, **options)


def test_bad_calls_are_refused(tmp_path):
    run = Marked(tmp_path).run
    for step in (-1, 1.0, True, "1"):
        with pytest.raises(dg.ConfigError, match="step is a whole number"):
            run.save(step)
    with pytest.raises(dg.ConfigError, match="signals="):
        run.save_if_signalled(1)
    with pytest.raises(dg.CheckpointError, match="no whole checkpoint"):
        run.path()
    assert files_in(tmp_path) == []


def test_a_signal_that_the_run_has_not_answered_is_passed_on(tmp_path):
    received = []
    before = signal.signal(signal.SIGUSR1, lambda *args: received.append("mine"))
    try:
        with Marked(tmp_path, signals=[signal.SIGUSR1]).run:
            signal.raise_signal(signal.SIGUSR1)
            assert received == []
        assert received == ["mine"]
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_an_error_in_the_block_is_not_hidden_by_a_failed_save(tmp_path, monkeypatch):
    marked = Marked(f"store://{tmp_path}").save(1)
    monkeypatch.setattr(ObjectStore, "before", lambda operation, path: 5 if "rank-" in path else None)
    with pytest.warns(dg.DistgroupsWarning, match="failed too"), pytest.raises(ZeroDivisionError), marked.run as run:
        run.save(2)
        raise ZeroDivisionError


def test_a_failure_to_remove_is_a_warning_and_the_next_save_makes_up_for_it(tmp_path, monkeypatch):
    marked = Marked(f"store://{tmp_path}", keep=1).save(1)
    with monkeypatch.context() as patch, pytest.warns(dg.DistgroupsWarning, match="could not be removed"):
        patch.setattr(ObjectStore, "before", lambda operation, path: 1 / 0 if operation == "delete" else None)
        assert marked.save(2).run.steps() == [1, 2]
    assert marked.save(3).run.steps() == [3]


@pytest.mark.gpu
def test_on_cuda_the_copy_is_pinned_and_the_devices_state_comes_back(tmp_path):
    marked = Marked(tmp_path, models.tiny().cuda()).save(1, 2)
    assert marked.run._snapshots.buffers["weights/"]._memory.is_pinned()
    expected = torch.rand(3, device="cuda")
    assert Marked(tmp_path, models.tiny().cuda()).resume() == 2
    assert torch.equal(torch.rand(3, device="cuda"), expected)
