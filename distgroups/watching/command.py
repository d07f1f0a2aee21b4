"""`distgroups watch`: run a command with the watcher in its Python processes, and report what they saw."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from distgroups.reporting.files import ReportFiles, checked_paths
from distgroups.reporting.outcome import Ending, Outcome
from distgroups.watching.ending import ENDING_SIGNALS, Exit
from distgroups.watching.launcher import POLL_SECONDS, launched
from distgroups.watching.settings import VARIABLE, Settings
from distgroups.watching.signals import Relay
from distgroups.watching.status import STATUS_JSON, Status, ending_of, outcome_of
from distgroups.watching.summary import summary_of

_GRACE_SECONDS = 60.0  # for the rest of a job to follow a rank that has ended it


def run_watched(command: Sequence[str], settings: Settings, reports: Sequence[Path], strict: bool) -> int:
    """Returns the exit status."""
    if settings.ignore:
        from distgroups.verification import ignored_codes  # which imports torch

        ignored_codes(settings.ignore)

    def outcome_so_far(statuses: Sequence[Status]) -> Outcome:
        return outcome_of(statuses, command, Ending.RUNNING, strict=strict)

    files = ReportFiles()
    files.add(checked_paths(reports), outcome_so_far([]))
    with files.folder_beside(".distgroups-watch-") as folder:
        follower = _Follower(Path(folder), files, outcome_so_far)
        handed_over = settings._replace(folder=folder, draws_curves=bool(reports))
        environment = {**os.environ, VARIABLE: handed_over.to_json()}
        with launched(command, environment) as (job, relay):
            follower.follow(job, relay)

    ended = Exit(job.returncode, was_signalled=any(number in ENDING_SIGNALS for number in relay.received))
    outcome = outcome_of(follower.statuses, command, ending_of(follower.statuses, ended), ended, strict)
    print(f"\n{summary_of(outcome)}", file=sys.stderr)
    return finish(outcome, files, outcome.exit_status or 0)


def finish(outcome: Outcome, files: ReportFiles, jobs_status: int = 0) -> int:
    """Write the reports for the last time, and return the command's exit status."""
    are_written = files.update(outcome)
    if jobs_status != 0:
        return jobs_status
    if outcome.report.ok and not outcome.passes:
        print("With --strict, a warning fails.", file=sys.stderr)
    if not outcome.passes:
        return 1
    return 0 if are_written else 2


class _Follower:
    """Reads the processes' statuses while the job runs, and keeps the reports up to date."""

    def __init__(self, folder: Path, files: ReportFiles, outcome_so_far: Callable[[list[Status]], Outcome]) -> None:
        self._folder = folder
        self._files = files
        self._outcome_so_far = outcome_so_far
        self._outcome = outcome_so_far([])
        self._by_file: dict[Path, Status] = {}
        self._versions: dict[Path, tuple[int, int]] = {}

    @property
    def statuses(self) -> list[Status]:
        return sorted(self._by_file.values(), key=lambda status: status.rank)

    def follow(self, job: subprocess.Popen[bytes], relay: Relay) -> None:
        ended_at = None
        while job.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(POLL_SECONDS)
            relay.pass_on()
            self._refresh()
            if ended_at is None and any(status.has_ended_job for status in self._by_file.values()):
                ended_at = time.monotonic()
            if ended_at is not None and time.monotonic() - ended_at > _GRACE_SECONDS:
                job.terminate()
                ended_at = time.monotonic()

    def _refresh(self) -> None:
        """A full or failing disk must not take the job down with this process."""
        with contextlib.suppress(OSError):
            changed = [path for path in self._folder.glob("[!.]*") if self._read_if_changed(path)]
            if changed:
                self._outcome = self._outcome_so_far(self.statuses)
        self._files.update(self._outcome)

    def _read_if_changed(self, path: Path) -> bool:
        stat = path.stat()
        version = (stat.st_ino, stat.st_mtime_ns)
        if self._versions.get(path) == version:
            return False
        self._by_file[path] = STATUS_JSON.validate_json(path.read_bytes())
        self._versions[path] = version
        return True
