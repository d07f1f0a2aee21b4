"""How the statuses of a job's processes and its exit status come to one ending."""

import pytest

from distgroups.base.report import Report
from distgroups.reporting.outcome import Ending
from distgroups.watching.ending import Crash, Exit, crash_of
from distgroups.watching.status import Status, ending_of, outcome_of
from tests.reporting.outcomes import outcome


def status(rank, ending, time, steps=5, error=None):
    optimizers = outcome(steps=[steps]).optimizers if steps else ()
    crash = error and Crash(error, None, False, rank)
    if not steps:  # it has yet to learn its rank
        return Status(0, 1, Report(), (), (), 0, 0, (), {}, ending, crash, time)
    return Status(rank, 2, Report(), optimizers, (), steps, 1, (), {}, ending, crash, time)


def said(statuses, ended):
    found = outcome_of(statuses, ["train"], ending_of(statuses, ended), ended)
    return found.ending, [finding.message for finding in found.report.findings]


@pytest.mark.parametrize(("steps", "when"), [(5, "after step 5"), (0, "before its first step")])
def test_the_first_rank_to_crash_is_blamed(steps, when):
    statuses = [status(0, Ending.FAILED, 2, steps, "Connection closed"), status(1, Ending.FAILED, 1, steps, "No room")]
    assert said(statuses, Exit(1)) == (Ending.FAILED, [f"the job failed {when}, on rank 1.\nNo room"])


def test_a_rank_that_was_restarted_and_finished_has_not_failed():
    statuses = [
        status(0, Ending.FINISHED, 3),
        status(1, Ending.FAILED, 1, error="No room"),
        status(1, Ending.FINISHED, 3),
    ]
    assert said(statuses, Exit(0)) == (Ending.FINISHED, [])


def test_a_kill_is_dated_only_by_the_last_look():
    ending, (message,) = said([status(0, Ending.RUNNING, 1, 100)], Exit(-9))
    assert ending is Ending.FAILED
    assert message.startswith("the job failed at step 100 or later.\nIt was ended by signal 9")


def test_neither_a_signal_to_the_command_nor_steps_is_a_failure():
    assert said([status(0, Ending.RUNNING, 1)], Exit(-15, was_signalled=True)) == (Ending.INTERRUPTED, [])
    assert said([status(0, Ending.STOPPED, 1), status(1, Ending.RUNNING, 1)], Exit(1)) == (Ending.STOPPED, [])


def test_a_way_to_leave_is_no_crash():
    leaving = [None, SystemExit(0), SystemExit(None), pytest.skip.Exception("skipped")]
    assert [crash_of(one) for one in leaving] == [None] * 4
    assert crash_of(SystemExit(3)).error == "SystemExit: 3"
    assert crash_of(SyntaxError("bad", ("a.py", 1, 1, "x x"))).error == "SyntaxError: bad"


def test_a_long_exception_keeps_its_first_lines_and_shows_that_it_was_cut():
    assert crash_of(ValueError("in loading:\n\tno head")).error == "ValueError: in loading:\n\tno head"
    assert crash_of(ValueError("\n".join("abcdefgh"))).error == "ValueError: a\nb\nc\nd\ne\nf [...]"
