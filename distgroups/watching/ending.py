"""How a watched job ended, and the finding that says so if it failed."""

from __future__ import annotations

import itertools
import os
import signal
import sys
import traceback
from dataclasses import dataclass

from distgroups.base.call_sites import Line, line_of_exception, shown
from distgroups.base.report import Finding
from distgroups.reporting.redaction import code_without_secrets, without_secrets

JOB_FAILED = "job-failed"
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_MOST_LINES = 6
_MOST_CHARACTERS = 800


@dataclass(frozen=True)
class Crash:
    """The exception that ended one process's training."""

    error: str  # its class, and the beginning of its message
    line: Line | None
    is_interrupt: bool
    rank: int | None  # as the launcher has it. Before its first step a watcher knows no other.


@dataclass(frozen=True)
class Exit:
    """What the command saw of the job's end."""

    returncode: int  # as `subprocess` has it: negative for a signal
    was_signalled: bool = False  # the command itself was told to end

    @property
    def status(self) -> int:
        """As a shell has it."""
        return self.returncode if self.returncode >= 0 else 128 - self.returncode

    def __str__(self) -> str:
        if self.returncode >= 0:
            return f"It exited with status {self.returncode}."
        return f"It was ended by signal {-self.returncode} ({signal.strsignal(-self.returncode)})."


def uncaught_exception() -> BaseException | None:
    """While Python exits, the exception that ended the script. A prompt or a test runner leaves others here."""
    return getattr(sys, "last_value", None)


def crash_of(exception: BaseException | None) -> Crash | None:
    """None for what is only a way to leave, such as ``sys.exit(0)`` or a skipped test."""
    is_failing_exit = isinstance(exception, SystemExit) and exception.code not in (0, None)
    if exception is None or not (is_failing_exit or isinstance(exception, Exception | KeyboardInterrupt)):
        return None
    said = "".join(traceback.format_exception_only(exception)).encode(errors="backslashreplace").decode()
    # A SyntaxError begins with its place, which is indented.
    lines = list(itertools.dropwhile(lambda line: line.startswith(" "), said.splitlines()))
    error = without_secrets("\n".join(lines[:_MOST_LINES]))
    if len(lines) > _MOST_LINES or len(error) > _MOST_CHARACTERS:
        error = f"{error[:_MOST_CHARACTERS]} [...]"
    rank = int(os.environ["RANK"]) if os.environ.get("RANK", "").isdecimal() else None
    return Crash(error, line_of_exception(exception), isinstance(exception, KeyboardInterrupt), rank)


def failed_by_crash(crash: Crash, rank: int | None, steps: int) -> Finding:
    ranks = () if rank is None else (rank,)
    where = "" if rank is None else f", on rank {rank}"
    message = f"the job failed {_after(steps)}{where}.\n{crash.error}"
    if crash.line is not None:
        code = code_without_secrets(crash.line.code)
        message += f"\nIt was raised at {shown(crash.line)}" + (f":\n  {code}" if code else ".")
    return Finding(JOB_FAILED, "error", message, (), ranks, steps, crash.line and str(crash.line))


def failed_by_exit(ended: Exit, steps: int, is_exact: bool) -> Finding:
    """A process that is killed has counted its steps only up to its last look."""
    roughly = f"at step {steps} or later" if steps else "before any step was seen"
    when = _after(steps) if is_exact else roughly
    return Finding(JOB_FAILED, "error", f"the job failed {when}.\n{ended} Its own output may say why.", step=steps)


def _after(steps: int) -> str:
    return f"after step {steps}" if steps else "before its first step"
