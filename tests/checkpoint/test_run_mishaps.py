"""`Checkpoints` loses nothing silently when a run diverges, goes back, is signalled or is given the wrong folder."""

import contextlib
import copy
import multiprocessing
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import distgroups as dg
from tests.support import jobs, models, ranks
from tests.support.runs import Marked, our_warnings


@contextlib.contextmanager
def handled(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@pytest.mark.parametrize("loader_class", [torch.utils.data.DataLoader, StatefulDataLoader])
def test_a_loaders_workers_outlive_a_held_signal_and_no_later_one(loader_class, tmp_path):
    loader, others = loader_class(range(20), num_workers=1), set(multiprocessing.active_children())
    with Marked(tmp_path, signals=signal.SIGTERM).run:
        batches = iter(loader)
        next(batches)
        (worker,) = set(multiprocessing.active_children()) - others
        os.kill(worker.pid, signal.SIGTERM)
        assert [int(next(batches)) for _ in range(10)] == list(range(1, 11))
    worker.terminate()  # as Python does when it exits
    worker.join(20)
    assert worker.exitcode == 0
    assert loader.worker_init_fn is None


def test_an_error_is_printed_before_an_unanswered_signal_ends_the_process(tmp_path, capsys):
    printed = []
    with (
        handled(signal.SIGUSR1, lambda *args: printed.append(capsys.readouterr().err)),
        pytest.raises(KeyError),
        Marked(tmp_path, signals=signal.SIGUSR1).run,
    ):
        signal.raise_signal(signal.SIGUSR1)
        raise KeyError("the cause")
    assert "KeyError: 'the cause'" in printed[0]


@pytest.mark.parametrize("by_resume", [True, False])
def test_a_signal_saves_a_step_that_is_reached_a_second_time(by_resume, tmp_path):
    marked = Marked(tmp_path, signals=signal.SIGUSR1).save(1, 2)
    with marked.run as run:
        assert run.resume(1) == 1 if by_resume else not run.save_if_signalled(2)
        marked.mark(7)
        signal.raise_signal(signal.SIGUSR1)
        assert run.save_if_signalled(2)
    again = Marked(tmp_path)
    assert again.run.resume() == 2
    assert again.holder.value == 7


@pytest.mark.parametrize("place", ["weight", "moment"])
def test_new_inf_removes_no_good_checkpoint_and_is_not_resumed(place, tmp_path):
    marked = Marked(tmp_path, keep=1).save(1)
    bias = marked.model.norm.bias
    (bias.data if place == "weight" else marked.optimizer.state[bias]["exp_avg_sq"])[0] = torch.inf
    with our_warnings() as said:
        for step in (2, 3):
            marked.run.save(step)
        marked.run.wait()
    assert marked.run.steps() == [1, 3]
    assert len(said) == 2
    assert "hold inf" in said[0]
    with pytest.warns(dg.DistgroupsWarning, match=r"step 3: norm\.bias.* hold inf"):
        assert Marked(tmp_path).resume() == 1


def test_a_mask_and_a_buffer_with_nan_are_no_divergence(tmp_path):
    model = nn.Linear(2, 2)
    model.bias.data[0] = -torch.inf
    model.register_buffer("metrics", torch.zeros(2))
    with our_warnings() as said, dg.Checkpoints(tmp_path, dg.Catalog.of(model), model, keep=1) as run:
        run.save(1)
        model.metrics.copy_(torch.tensor([torch.nan, torch.inf]))
        run.save(200)
        assert run.resume() == 200
    assert run.steps() == [200]
    assert said == []


def drifting(folder):
    model = nn.Sequential(nn.Linear(40, 40), nn.Linear(40, 40))
    for param in model.parameters():
        param.data.fill_(0)
    wrapped = nn.parallel.DistributedDataParallel(model)
    with our_warnings() as said, dg.Checkpoints(folder, dg.Catalog.of(model), wrapped) as run:
        run.save(1)
        run.save(2)
        for layer in model:
            layer.weight.data += dist.get_rank()
        run.save(3)
        run.save(4)
        model[0].weight.data[7] = torch.nan if dist.get_rank() else 0
        run.save(5)
        assert run.resume(3) == 3
    assert not any(param.any() for param in model.parameters())  # the lowest rank's, and no mixture
    return said


def test_replicas_that_drift_after_the_first_save_are_named(tmp_path):
    said, unsaid = ranks.run(2, drifting, tmp_path)
    assert unsaid == []
    assert len(said) == 3
    assert "different values of" in said[0]
    assert "weight" in said[0]
    assert "NaN on rank 1" in said[2]


@pytest.mark.parametrize("layers", [1, 2])
def test_a_run_that_was_not_resumed_removes_nothing_of_another(layers, tmp_path):
    Marked(tmp_path, models.tiny(layers=2)).save(10, 20)
    before = set(tmp_path.glob("step-*"))
    with our_warnings() as said:
        Marked(tmp_path, models.tiny(layers=layers), keep=1).save(20, 20)
    assert len(said) == 1
    assert "not resumed from" in said[0]
    restarted = Marked(tmp_path, models.tiny(layers=layers), keep=1)
    assert restarted.resume() == 20
    with our_warnings():
        assert restarted.save(30).run.steps() == [10, 20, 30]
        assert before < set(tmp_path.iterdir())


@pytest.mark.parametrize("scheme", ["", "store://"])
def test_a_rollback_outlasts_a_restart(scheme, tmp_path):
    root = f"{scheme}{tmp_path}"
    marked = Marked(root, keep=3).save(10, 20, 30)
    assert marked.resume(10) == 10
    assert marked.resume() == 30  # only a save makes it a rollback
    with our_warnings() as said:
        assert marked.resume(10) == 10
        assert "step-00000015" in marked.save(15).run.path()
    restarted = Marked(root, keep=3)
    with pytest.warns(dg.DistgroupsWarning, match="step 30: .* rollback"):
        assert restarted.resume() == 15
    assert said == []
    assert Marked(root).resume(30) == 30
    assert restarted.save(35).run.steps() == [10, 15, 20, 30, 35]
    assert restarted.save(40, 45).run.steps() == [35, 40, 45]
    assert len(list(tmp_path.glob("*/*"))) == 6


def test_load_takes_the_later_of_a_step_and_a_save_in_the_runs_folder(tmp_path):
    marked, model = Marked(tmp_path).save(1), models.tiny()
    for step in (2, 3):
        dg.save(marked.plan, marked.model, tmp_path, extra={"step": "saved"})
        with our_warnings() as said:
            assert dg.load(marked.plan, model, tmp_path).extra == {"step": "saved"}
        marked.save(step)
        with pytest.warns(dg.DistgroupsWarning, match=f"Step {step} is taken"):
            assert dg.load(marked.plan, model, tmp_path).extra == {"step": step}
            assert said == []


class Average(nn.Module):
    def __init__(self, model, count):
        super().__init__()
        self.copy, self.count = model, count

    def state_dict(self):
        return {"weights": self.copy.state_dict(), "count": self.count}

    def load_state_dict(self, state):
        self.copy.load_state_dict(state["weights"])
        self.count = state["count"]


def averages(folder):
    model = models.tiny()
    for name, wrap in {"plain": copy.copy, "fsdp2": jobs.fsdp2}.items():
        for seed, count in ((1, 7), (2, 0)):
            average = Average(wrap(models.tiny(seed)), count)
            with dg.Checkpoints(folder / name, dg.Catalog.of(model), model, state={"ema": average}) as run:
                run.save(run.resume() + 1)
        assert average.count == 7
        assert models.distance(jobs.whole_weights(average.copy), jobs.whole_weights(models.tiny(1))) == 0
    assert average.copy.embed.weight.to_local().shape[0] < models.VOCABULARY
    with pytest.raises(dg.ConfigError, match="adds cannot be saved"):
        dg.Checkpoints(folder, dg.Catalog.of(model), model, state={"ema": Average(jobs.fsdp1(models.tiny()), 0)})


def test_a_modules_own_load_state_dict_is_called(tmp_path):
    ranks.run(2, averages, tmp_path)
