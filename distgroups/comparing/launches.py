"""Start each run of a comparison, and end its processes once its steps are recorded."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import psutil

from distgroups.comparing.settings import (
    SECONDS_TO_BE_ENDED,
    VARIABLE,
    CannotCompareError,
    Process,
    RunFolder,
    RunSettings,
    process_name,
    read_json,
    write_json,
)
from distgroups.comparing.unhooked import require_hooks, why_without_hooks
from distgroups.watching.ending import ENDING_SIGNALS
from distgroups.watching.launcher import POLL_SECONDS, launched

# What launchers tell a rank, for a job of one. A port of 0 is any free one.
_ON_ONE_RANK = {
    **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"], "1"),
    **dict.fromkeys(
        ["LOCAL_SIZE", "CROSS_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"], "1"
    ),
    **dict.fromkeys(["SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_NNODES"], "1"),
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
    "TORCHELASTIC_USE_AGENT_STORE": "False",
}


class CommandLaunches(NamedTuple):
    command: Sequence[str]
    other_command: Sequence[str]
    say: Callable[[str], None]

    def announce(self, what: str) -> None:
        self.say(f"\ndistgroups compare: running {what}")

    def job(self, settings: RunSettings) -> int:
        return _run(self.command, os.environ, settings)

    def other(self, settings: RunSettings) -> int:
        return _run(self.other_command, os.environ, settings)

    def alone(self, settings: RunSettings) -> int:
        """The first rank's own command and environment have all that its launcher set, whichever that was."""
        assert settings.follows is not None
        described = RunFolder(settings.follows).process
        if not described.exists():
            raise CannotCompareError(
                "The script starts its ranks itself, with multiprocessing, so it cannot be run on one. "
                "Start it with torchrun, or pass --against a command that starts one rank."
            )
        process = Process(**read_json(described))
        replaced = {name: value for name, value in _ON_ONE_RANK.items() if name in process.environment}
        return _run(process.command, process.environment | replaced, settings, process.directory)


def _run(
    command: Sequence[str], environment: Mapping[str, str], settings: RunSettings, directory: str | None = None
) -> int:
    require_hooks(command)
    folder = RunFolder(settings.folder)
    write_json(folder.settings, settings)
    was_cut_off = False
    with launched(command, {**environment, VARIABLE: str(folder.settings)}, directory) as (job, relay):
        while job.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(POLL_SECONDS)
            relay.pass_on()
            is_due = any(folder.waiting.iterdir())
            family = _family_of(job.pid) if job.returncode is None else []
            why_unhooked = why_without_hooks(family)
            if why_unhooked is not None:
                _kill(family)
                job.wait()
                raise CannotCompareError(why_unhooked)
            if is_due and not was_cut_off:
                was_cut_off = True
                _kill(family)
                _release_others(folder, {process_name(process.pid) for process in family})
    for number in relay.received:
        if number in ENDING_SIGNALS:
            raise SystemExit(128 + number)
    return 0 if was_cut_off else job.returncode


def _release_others(folder: RunFolder, killed: set[str]) -> None:
    """A rank that ssh or a scheduler has started ends itself. The next run needs its device and its port."""
    folder.may_end.touch()
    deadline = time.monotonic() + SECONDS_TO_BE_ENDED
    while not killed.issuperset(os.listdir(folder.waiting)) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


def _family_of(pid: int) -> list[psutil.Process]:
    """The process and its descendants, parents first."""
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _kill(family: Sequence[psutil.Process]) -> None:
    """Parents first, so that no shell goes on to its next line. The job shares our process group."""
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()
