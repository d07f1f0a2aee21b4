"""`distgroups compare`: say what will run, run it, and report."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from distgroups.base.call_sites import shown
from distgroups.base.errors import ConfigError
from distgroups.base.report import Finding, Report
from distgroups.base.text import suggest
from distgroups.comparing import record_file
from distgroups.comparing.judging import CODES, Verdict, codes
from distgroups.comparing.record import Record
from distgroups.comparing.runs import Comparison, not_compared
from distgroups.comparing.settings import (
    VARIABLE,
    CannotCompareError,
    Process,
    RunFolder,
    RunSettings,
    read_json,
    write_json,
)
from distgroups.reporting.files import ReportFiles, checked_paths
from distgroups.reporting.outcome import Ending, Outcome
from distgroups.watching.command import finish
from distgroups.watching.ending import ENDING_SIGNALS
from distgroups.watching.launcher import POLL_SECONDS, launched

_USUAL_STEPS = 3
_WIDTH = 100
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
_ENDING = "Nothing that follows those steps runs. The last may be run again."
_HELD_BACK = (
    "Checkpoints of torch, safetensors, DCP, DeepSpeed, accelerate, Trainer, Lightning and distgroups are not written, "
    "deleted or uploaded{when}. Any other writer, such as a logger, will write."
)


class Request(NamedTuple):
    command: Sequence[str]
    against: str | None = None
    resumed: str | None = None
    record: Path | None = None
    against_record: Path | None = None
    steps: int | None = None
    reports: Sequence[Path] = ()
    ignored: frozenset[str] = frozenset()
    strict: bool = False


def run_comparison(request: Request) -> int:
    """Returns the exit status."""
    _check(request)
    other = _split(request.against if request.resumed is None else request.resumed)
    kept = None if request.against_record is None else record_file.read(request.against_record)
    steps = _steps(request, kept)
    files = ReportFiles()
    files.add(checked_paths(request.reports), Outcome("compare", request.command, Ending.RUNNING, _unfinished()))
    _say(_plan(request, other, steps))
    with files.folder_beside(".distgroups-compare-") as folder:
        comparison = Comparison(_Launches(request.command, other), Path(folder), steps, request.ignored)
        try:
            verdict = _compare(request, comparison, kept)
        except CannotCompareError as error:
            verdict = not_compared(error)
    findings = (replace(one, line=one.line and shown(one.line)) for one in verdict.report.findings)
    _say(f"\ndistgroups compare: summary\n\n{replace(verdict, report=Report(tuple(findings), verdict.report.skipped))}")
    return finish(Outcome("compare", request.command, Ending.STOPPED, verdict.report, request.strict), files)


def _compare(request: Request, comparison: Comparison, kept: Record | None) -> Verdict:
    if request.against is not None:
        return comparison.with_other_command()
    if request.resumed is not None:
        return comparison.with_resumed()
    if kept is not None:
        return comparison.with_record(kept)
    if request.record is None:
        return comparison.with_one_process()
    record = comparison.record()
    record_file.write(record, request.record)
    return Verdict(Report(), (f"{_counted(len(record.steps))} recorded in {request.record}. Nothing was compared.",))


def _check(request: Request) -> None:
    modes = {"--against": request.against, "--resumed": request.resumed}
    modes |= {"--record": request.record, "--against-record": request.against_record}  # type: ignore[dict-item]
    given = [flag for flag, value in modes.items() if value is not None]
    if len(given) > 1:
        raise ConfigError(f"Pass only one of {' and '.join(given)}.")
    for code in request.ignored:
        if code == codes.NOT_COMPARED:
            raise ConfigError(f"{code} cannot be ignored, since it means that nothing was compared.")
        if code not in CODES:
            raise ConfigError(f"compare has no finding called {code!r} to ignore.{suggest(code, CODES)}")
    if request.resumed is not None and request.steps == 1:
        raise ConfigError("--resumed needs a step before the checkpoint and one after it. Raise --steps.")
    if request.record is not None:
        _require_place_for_record(request.record)
    records = [path.resolve() for path in (request.record, request.against_record) if path is not None]
    for report in request.reports:
        if report.resolve() in records:
            raise ConfigError(f"The report would replace the record {report}. Give it another name.")


def _require_place_for_record(path: Path) -> None:
    if not os.access(path.absolute().parent, os.W_OK):
        raise ConfigError(f"Cannot write the record to {path}: its folder is missing or read-only.")
    if path.exists() and not (path.is_file() and path.stat().st_size == 0):
        try:
            record_file.read(path)
        except ConfigError as error:
            raise ConfigError(f"--record replaces only a record, and {path} is none. Give another name.") from error


def _split(command: str | None) -> list[str]:
    """As a shell would, but nothing is expanded."""
    if command is None:
        return []
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise ConfigError(f"Cannot read the command {command!r}: {error}.") from error
    if not words or shutil.which(words[0]) is None:
        raise ConfigError(f'Cannot run {command!r}. Give a program and its arguments, as in "env A=1 python train.py".')
    return words


def _steps(request: Request, kept: Record | None) -> int:
    if kept is None:
        return request.steps or _USUAL_STEPS
    if request.steps is not None and request.steps > len(kept.steps):
        raise ConfigError(f"{request.against_record} has only {_counted(len(kept.steps))}. Leave --steps out.")
    return request.steps or len(kept.steps)


def _plan(request: Request, other: Sequence[str], steps: int) -> str:
    runs = [shlex.join(request.command)]
    if other:
        runs.append(shlex.join(other))
    elif request.record is None and request.against_record is None:
        runs.append("the script of its first rank, on one rank, with each step's samples as one batch")
    if request.resumed is None:
        notes = "Dropout is off. " + _HELD_BACK.format(when="")
    else:
        notes = "The first saves as it always does. " + _HELD_BACK.format(when=" in the second")
    lines = [f"distgroups compare will run {_counted(steps)} of", *(f"  {run}" for run in runs)]
    return "\n".join([*lines, textwrap.fill(f"{_ENDING} {notes}", _WIDTH)])


def _counted(steps: int) -> str:
    return "1 step" if steps == 1 else f"{steps} steps"


def _unfinished() -> Report:
    return Report((Finding(codes.NOT_COMPARED, "error", "The comparison has not finished."),))


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class _Launches(NamedTuple):
    command: Sequence[str]
    other_command: Sequence[str]

    def announce(self, what: str) -> None:
        _say(f"\ndistgroups compare: running {what}")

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
    folder = RunFolder(settings.folder)
    write_json(folder.settings, settings)
    with launched(command, {**environment, VARIABLE: str(folder.settings)}, directory) as (job, relay):
        while job.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(POLL_SECONDS)
            relay.pass_on()
            if job.returncode is None and folder.cut_off.exists():
                _kill_with_descendants(job.pid)
    for number in relay.received:
        if number in ENDING_SIGNALS:
            raise SystemExit(128 + number)
    return 0 if folder.cut_off.exists() else job.returncode


def _kill_with_descendants(pid: int) -> None:
    """Parents first, so that no shell goes on to its next line. The job shares our process group."""
    children = defaultdict(list)
    for child, parent in _parents():
        children[parent].append(child)
    family = [pid]
    for member in family:
        family += children[member]
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(member, signal.SIGKILL)


def _parents() -> Iterator[tuple[int, int]]:
    """Each process's id with its parent's. A slim container has no `ps`, and macOS no /proc."""
    if not os.path.isdir("/proc/self"):
        for line in subprocess.check_output(["ps", "-A", "-o", "pid=,ppid="], text=True).splitlines():
            child, parent = line.split()
            yield int(child), int(parent)
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            yield int(path.name), int((path / "stat").read_bytes().rpartition(b")")[2].split()[1])
