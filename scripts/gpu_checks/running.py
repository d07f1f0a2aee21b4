"""Run each row in processes of its own, so that one which fails, hangs or crashes leaves the others to run."""

import importlib.util
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

from scripts.gpu_checks import rank
from scripts.gpu_checks.rank import Team
from scripts.gpu_checks.rows import ALWAYS_NEEDED, Ranks

PASSED, FAILED, HUNG, CRASHED, SKIPPED, NOT_RUN = "passed", "FAILED", "HUNG", "CRASHED", "skipped", "not run"
_RANK_COUNTS = (1, 2, 3, 4, 6, 8)  # those that divide the batch


class Result(NamedTuple):
    status: str
    text: str
    seconds: float = 0.0
    logs: tuple[str, ...] = ()  # what each rank printed


class Runner:
    """`context` is one of multiprocessing's, and `deadline` is on the clock of `time.monotonic`."""

    def __init__(self, context, cards, deadline, row_seconds):
        self._context = context
        self._cards = cards
        self._deadline = deadline
        self._row_seconds = row_seconds

    def team_for(self, row):
        if row.ranks is Ranks.ONE:
            return Team(size=1, backend=None, cards=min(self._cards, 1))
        if not self._cards or row.ranks is Ranks.GLOO_PAIR:
            return Team(size=2, backend="gloo", cards=min(self._cards, 1))
        size = 2 if row.ranks is Ranks.NCCL_PAIR else max(count for count in _RANK_COUNTS if count <= self._cards)
        return Team(size, backend="nccl", cards=min(self._cards, size))

    def run(self, row, team=None):
        missing = [name for name in (*ALWAYS_NEEDED, *row.needs) if importlib.util.find_spec(name) is None]
        if missing:
            return Result(SKIPPED, f"this Python has no {', '.join(missing)}")
        if row.needs_cuda and not self._cards:
            return Result(SKIPPED, "it has no counterpart on a CPU")
        started = time.monotonic()
        if started >= self._deadline:
            return Result(NOT_RUN, "there was no time left")
        team = team or self.team_for(row)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            exit_codes = self._run_ranks(row, team, folder)
            status, text = self._judge(exit_codes, folder)
            logs = tuple(path.read_text(errors="replace") for path in sorted(folder.glob("log-*")))
        return Result(status, text, time.monotonic() - started, logs)

    def _run_ranks(self, row, team, folder):
        """Until all have ended, one has failed, or the time is up. A rank that was still running has None."""
        arguments = (row, team, folder, self._row_seconds)
        processes = [self._context.Process(target=rank.main, args=(number, *arguments)) for number in range(team.size)]
        try:
            for process in processes:
                process.start()
            deadline = min(self._deadline, time.monotonic() + self._row_seconds)
            while running := [process.sentinel for process in processes if process.exitcode is None]:
                has_failed = any(process.exitcode for process in processes)
                if has_failed or not wait(running, max(0, deadline - time.monotonic())):
                    break
            return [process.exitcode for process in processes]
        finally:
            for process in processes:
                if process.pid is not None:
                    process.kill()
                    process.join(5)  # one that is stuck in the driver may never end

    def _judge(self, exit_codes, folder):
        # A crash comes before the errors that it causes on other ranks, and the first error before later ones.
        for number, code in enumerate(exit_codes):
            if code and not (folder / f"error-{number}").exists():
                cause = f"signal {-code}" if code < 0 else f"status {code}"
                return CRASHED, f"rank {number} ended with {cause}"
        errors = sorted(folder.glob("error-*"), key=lambda path: path.stat().st_mtime_ns)
        if errors:
            return FAILED, errors[0].read_text()
        if None not in exit_codes:
            return PASSED, (folder / "shown-0").read_text()
        if time.monotonic() >= self._deadline:
            return NOT_RUN, "the time ran out before it ended"
        return HUNG, f"no result after {self._row_seconds:g} s"
