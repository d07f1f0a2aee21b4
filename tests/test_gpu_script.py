"""scripts/gpu, on the CPU."""

import os
import re
import signal
import sys
import time
import zipfile
from pathlib import Path

import pytest
import torch.distributed as dist

from scripts.gpu_checks import __main__ as command
from scripts.gpu_checks import jobs, running, training
from scripts.gpu_checks.rank import Team
from scripts.gpu_checks.rows import ROWS, Ranks, Row
from tests.support import ranks
from tests.support.commands import launched


def cells_in(output):
    """Those after the name, by row."""
    lines = [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("| `")]
    return {name.strip("`"): cells for name, *cells in lines}


def runner(seconds=60.0, row_seconds=30.0, cards=0):
    return running.Runner(ranks._CONTEXT, cards, time.monotonic() + seconds, row_seconds)


@pytest.mark.slow
@pytest.mark.launch
def test_every_row_passes_on_the_cpu_and_the_table_says_where_it_ran(tmp_path):
    output = launched(tmp_path / "log", "scripts/gpu", PYTHON=sys.executable)
    assert "No GPU was found" in output
    cells = cells_in(output)
    assert list(cells) == [row.name for row in ROWS]
    for row in ROWS:
        where, status, *_ = cells[row.name]
        assert where.endswith("CPU")
        assert status == ("skipped" if row.needs_cuda else "passed")


def misbehave(place, how=None):
    if dist.get_rank() == 1:
        if how == "raise":
            raise ValueError("one | two\nthree")
        if how == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "hang":
            time.sleep(1000)
    dist.barrier()
    return "fine"


def row_that(how=None, **fields):
    return Row(how or "sound", Ranks.GLOO_PAIR, f"{__name__}:misbehave", {"how": how}, **fields)


@pytest.mark.slow
def test_a_row_that_fails_crashes_or_hangs_leaves_the_others_to_run(capsys):
    rows = [row_that("raise"), row_that("crash"), row_that("hang"), row_that("lack", needs=("nowhere",)), row_that()]
    assert command.print_table(rows, runner(row_seconds=5)) == 1
    printed = capsys.readouterr()
    assert {name: (status, text) for name, (_, status, _, text) in cells_in(printed.out).items()} == {
        "raise": ("FAILED", r"rank 1: ValueError: one \| two three"),
        "crash": ("CRASHED", "rank 1 ended with signal 9"),
        "hang": ("HUNG", "no result after 5 s"),
        "lack": ("skipped", "this Python has no nowhere"),
        "sound": ("passed", "fine"),
    }
    assert re.search(r"== hang, rank 1\n(.+\n)+?.* in misbehave", printed.err)


def test_rows_that_do_not_fit_the_time_are_listed_as_not_run(capsys):
    assert command.print_table([row_that("hang"), row_that()], runner(seconds=0.5)) == 2
    assert [cells[1] for cells in cells_in(capsys.readouterr().out).values()] == ["not run", "not run"]


@pytest.mark.parametrize(
    ("cards", "kind", "team"),
    [
        (1, Ranks.NCCL, Team(1, "nccl", 1)),
        (5, Ranks.NCCL, Team(4, "nccl", 4)),
        (16, Ranks.NCCL, Team(8, "nccl", 8)),
        (1, Ranks.NCCL_PAIR, Team(2, "nccl", 1)),
        (8, Ranks.NCCL_PAIR, Team(2, "nccl", 2)),
        (8, Ranks.GLOO_PAIR, Team(2, "gloo", 1)),
        (0, Ranks.NCCL, Team(2, "gloo", 0)),
    ],
)
def test_ranks_are_dealt_out_to_the_cards_that_there_are(cards, kind, team):
    assert runner(cards=cards).team_for(Row("", kind, "")) == team


def forget_the_moments(place):
    load = jobs.dg.load
    jobs.dg.load = lambda plan, model, path, optimizer: load(plan, model, path)
    return training.against_one_process(place, wrapper="ddp")


@pytest.mark.slow
def test_a_resume_that_loses_the_moments_fails_its_row():
    result = runner().run(Row("", Ranks.GLOO_PAIR, f"{__name__}:forget_the_moments"))
    assert result.status == "FAILED"
    assert "from one process's" in result.text


def import_from_wheel(place):
    return __import__("brought_along").WORD


def test_the_ranks_can_import_a_wheel_that_was_brought_along(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with zipfile.ZipFile(tmp_path / "brought_along-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("brought_along.py", "WORD = 'here'")
    row = Row("", Ranks.ONE, f"{__name__}:import_from_wheel", needs=("brought_along",))
    assert runner().run(row).status == "skipped"
    command.add_wheels(tmp_path, str(tmp_path / "unpacked"))
    assert runner().run(row)[:2] == ("passed", "here")


def test_the_page_describes_every_row_and_no_other():
    _, _, section = Path("docs/gpu.md").read_text().partition("## The rows")
    assert list(cells_in(section)) == [row.name for row in ROWS]
