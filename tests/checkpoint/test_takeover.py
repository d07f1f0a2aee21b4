"""Two jobs in one folder. The later one does a whole save at each moment of the earlier one's."""

import itertools
import os
import socket

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distgroups as dg
from distgroups.checkpoint.saving import save
from distgroups.checkpoint.saving.cleaner import SaveCleaner, saves_in
from distgroups.checkpoint.storage.claims import Claim
from distgroups.checkpoint.storage.locations import storage_at
from tests.support import jobs, models, ranks
from tests.support.operations import before_each_change, without_flushes  # noqa: F401
from tests.support.runs import Marked
from tests.support.storages import files_in

pytestmark = pytest.mark.usefixtures("without_flushes")
NAMED = f"Another job (process {os.getpid()} on {socket.gethostname()}) has taken over"
ONE_FILE, TWO_FILES = 1000, 1


def save_value(value, folder, limit):
    model = nn.Linear(1, 1)
    for param in model.parameters():
        param.data.fill_(value)
    dg.save(dg.Catalog.of(model), model, folder, extra={"value": value}, max_file_bytes=limit)


def value_in(folder):
    model = nn.Linear(1, 1)
    value = dg.load(dg.Catalog.of(model), model, folder).extra["value"]
    assert (model.weight.item(), model.bias.item()) == (value, value)
    return value


def outcome_of(call):
    try:
        call()
    except dg.CheckpointError as error:
        return str(error)
    return "saved"


def interleaved(scheme, earlier, later, moment):
    """How the earlier ended, or None if it has fewer moments than that."""
    calls = []
    with before_each_change(scheme, lambda number: calls.append(later()) if number == moment else None):
        outcome = outcome_of(earlier)
    return outcome if calls else None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "limits"),
    [
        ("", (ONE_FILE, TWO_FILES, ONE_FILE)),
        ("", (TWO_FILES, ONE_FILE, TWO_FILES)),
        ("", (TWO_FILES, TWO_FILES, TWO_FILES)),
        ("store://", (ONE_FILE, ONE_FILE, ONE_FILE)),
    ],
)
def test_a_save_that_is_taken_over_names_the_later_job_and_leaves_its_checkpoint(scheme, limits, tmp_path):
    values = []
    for moment in itertools.count():
        folder = f"{scheme}{tmp_path}/{moment}"
        save_value(0, folder, limits[0])
        outcome = interleaved(
            scheme,
            lambda folder=folder: save_value(1, folder, limits[1]),
            lambda folder=folder: save_value(2, folder, limits[2]),
            moment,
        )
        if outcome is None:
            break
        assert outcome == "saved" or outcome.startswith(NAMED), outcome
        values.append((outcome == "saved", value_in(folder)))
        save_value(3, folder, TWO_FILES)
        assert len(files_in(tmp_path / str(moment))) == 4
    assert values.count((False, 2)) > 5
    assert values.count((False, 1)) == (1 if scheme else 0)  # its index was on its way all through the later save
    assert (False, 0) not in values


def take_over_and_die(folder):
    storage = storage_at(folder)
    claim = Claim(storage, "save")
    claim.take()
    SaveCleaner(storage, claim, "0" * 12).stop_earlier_saves(saves_in(storage))


@pytest.mark.slow
@pytest.mark.parametrize("limits", [(TWO_FILES, ONE_FILE), (ONE_FILE, TWO_FILES)])
def test_a_later_job_that_dies_at_once_leaves_a_folder_that_can_be_read_and_saved_to(limits, tmp_path):
    for moment in itertools.count():
        folder = tmp_path / str(moment)
        save_value(0, folder, limits[0])
        calls = (lambda folder=folder: save_value(1, folder, limits[1])), lambda at=folder: take_over_and_die(at)
        outcome = interleaved("", *calls, moment)
        if outcome is None:
            break
        assert value_in(folder) == 1 or outcome.startswith(NAMED)
        save_value(2, folder, ONE_FILE)
        assert len(files_in(folder)) == 2
    assert moment > 10


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["", "store://"])
@pytest.mark.filterwarnings("ignore:Step . is taken")
def test_of_two_runs_that_save_one_step_with_keep_1_a_checkpoint_is_always_left(scheme, tmp_path):
    outcomes = []
    for moment in itertools.count():
        root = f"{scheme}{tmp_path}/{moment}"
        earlier, later = (Marked(root, nn.PReLU(), keep=1) for _ in range(2))
        earlier.save(1)
        assert later.resume() == 1
        outcome = interleaved(scheme, lambda job=earlier: job.save(2), lambda job=later: job.save(2), moment)
        if outcome is None:
            break
        outcomes.append(outcome)
        assert Marked(root, nn.PReLU()).resume() == 2
        assert outcome_of(lambda job=earlier: job.save(3)).startswith(NAMED)
        assert later.save(4).run.steps() == [4]
    assert len(outcomes) > 6
    assert [outcome for outcome in outcomes if not outcome.startswith(NAMED)] == []


def test_a_resume_claims_nothing_and_an_emptied_folder_is_claimed_anew(tmp_path):
    running = Marked(tmp_path, keep=1).save(1)
    assert Marked(tmp_path).resume() == 1
    dg.save(running.plan, running.model, tmp_path / "model")
    next(tmp_path.glob(".distgroups-run-*")).unlink()
    assert running.save(2).run.steps() == [2]


def taken_over_on_ranks(folder):
    """Rank 0 of another job claims each folder."""

    def take_over(name, kind):
        if dist.get_rank() == 0:
            Claim(storage_at(folder / name), kind).take()
        dist.barrier()

    marked = Marked(folder / "run", jobs.fsdp2(models.tiny()), keep=1).save(1)
    assert marked.model.embed.weight.to_local().shape[0] < models.VOCABULARY
    dg.save(marked.plan, marked.model, folder / "model")
    take_over("run", "run")
    write = save.write_files
    save.write_files = lambda *args: (take_over("model", "save"), write(*args))
    return outcome_of(lambda: marked.save(2)), outcome_of(lambda: dg.save(marked.plan, marked.model, folder / "model"))


def test_every_rank_learns_of_a_takeover(tmp_path):
    outcomes = ranks.same(ranks.run(2, taken_over_on_ranks, tmp_path))
    assert ["has taken over" in outcome for outcome in outcomes] == [True, True]
    model = models.tiny()
    assert Marked(tmp_path / "run").run.steps() == [1]
    dg.load(dg.Catalog.of(model), model, tmp_path / "model")
    assert torch.equal(model.norm.bias, torch.ones(10))
