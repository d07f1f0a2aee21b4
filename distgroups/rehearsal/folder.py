"""The folder through which the rehearsal and its launched ranks talk."""

from __future__ import annotations

import json
import re
import signal
from pathlib import Path
from typing import NamedTuple

from distgroups.rehearsal.training import Job


class RankResult(NamedTuple):
    backends: list[str]  # those that really hold the parameters
    world_size: int
    weight_share: float  # of all elements, on this rank
    optimizer_share: float
    verified: bool
    report: str


class LaunchFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "log"
        self.parts = path / "parts"  # of the record
        self._job = path / "job.json"
        self._errors = path / "errors.jsonl"

    def write_job(self, job: Job) -> None:
        self._job.write_text(json.dumps(job._asdict()))

    def read_job(self) -> Job:
        return Job(**json.loads(self._job.read_bytes()))

    def write_result(self, rank: int, result: RankResult) -> None:
        (self.path / f"result-{rank}.json").write_text(json.dumps(result._asdict()))

    def read_results(self) -> list[RankResult]:
        return [RankResult(**json.loads(path.read_bytes())) for path in sorted(self.path.glob("result-*.json"))]

    def add_error(self, error: Exception) -> None:
        with open(self._errors, "a") as errors:
            errors.write(json.dumps(f"{type(error).__name__}: {error}") + "\n")

    def explain_failure(self, status: int | None, timeout: float) -> str:
        """`status` is the launcher's, or None if it ran out of time."""
        log = self.log.read_text(errors="replace")
        exit_codes = [int(code) for code in re.findall(r"exitcode\s*: (-?\d+)", log)]
        # The launcher ends the survivors with SIGTERM. Any other signal comes first: their errors follow from it.
        signals = [-code for code in exit_codes if code < 0 and code != -signal.SIGTERM]
        causes = []
        if signals:
            causes.append(f"A rank died with signal {signals[0]}.")
        if self._errors.exists():  # the first error is the cause; the other ranks then fail for want of a peer
            causes.append(json.loads(self._errors.read_text().splitlines()[0]))
        if causes:
            return "\n".join(causes)
        if status is None:
            return f"It hung, or needs more than --timeout {timeout:g} seconds."
        if exit_codes:
            return f"A rank exited with status {max(exit_codes)}."
        _, _, last_line = log.strip().rpartition("\n")
        return f"The launcher exited with status {status}: {last_line}"
