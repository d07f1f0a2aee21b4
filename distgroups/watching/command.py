"""`distgroups watch`: run a command with the watcher in its Python processes, and report what they saw."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from distgroups.watching.launcher import POLL_SECONDS, launched
from distgroups.watching.settings import VARIABLE, Settings
from distgroups.watching.signals import Relay
from distgroups.watching.status import STATUS_JSON, Status, report_of, start_report, summary_of, write_whole

_GRACE_SECONDS = 60.0  # for the rest of a job to follow a rank that has ended it


def run_watched(command: Sequence[str], settings: Settings, report_path: Path | None) -> int:
    """Returns the exit status."""
    if settings.ignore:
        from distgroups.verification import ignored_codes  # which imports torch

        ignored_codes(settings.ignore)
    if report_path is not None:
        start_report(report_path)
    # Beside the report, ranks on other machines may be able to reach it.
    beside = None if report_path is None else report_path.absolute().parent
    with tempfile.TemporaryDirectory(prefix=".distgroups-watch-", dir=beside, ignore_cleanup_errors=True) as folder:
        follower = _Follower(Path(folder), report_path)
        environment = {**os.environ, VARIABLE: settings._replace(folder=folder).to_json()}
        with launched(command, environment) as (job, relay):
            follower.follow(job, relay)

    statuses = follower.statuses
    print(f"\n{summary_of(statuses)}", file=sys.stderr)
    was_ended = any(one.has_ended_job for one in statuses) and not any(one.has_raised_while_ending for one in statuses)
    if job.returncode != 0 and not was_ended:
        return job.returncode if job.returncode > 0 else 128 - job.returncode
    return 0 if report_of(statuses).ok else 1


class _Follower:
    """Reads the processes' statuses while the job runs, and keeps the report file up to date."""

    def __init__(self, folder: Path, report_path: Path | None) -> None:
        self._folder = folder
        self._report_path = report_path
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
            if changed and self._report_path is not None:
                write_whole(self._report_path, report_of(self.statuses).to_json().encode())

    def _read_if_changed(self, path: Path) -> bool:
        stat = path.stat()
        version = (stat.st_ino, stat.st_mtime_ns)
        if self._versions.get(path) == version:
            return False
        self._by_file[path] = STATUS_JSON.validate_json(path.read_bytes())
        self._versions[path] = version
        return True
