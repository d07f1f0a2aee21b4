"""`distgroups compare`: say what will run, run it, and report."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from distgroups.base.call_sites import shown
from distgroups.base.errors import ConfigError
from distgroups.base.report import Finding, Report
from distgroups.base.text import counted, suggest
from distgroups.comparing import record_file
from distgroups.comparing.judging import CODES, Verdict, codes
from distgroups.comparing.launches import CommandLaunches
from distgroups.comparing.outcome import completed
from distgroups.comparing.record import Record
from distgroups.comparing.runs import Comparison, not_compared
from distgroups.comparing.settings import (
    CannotCompareError,
)
from distgroups.reporting.files import ReportFiles, checked_paths
from distgroups.reporting.outcome import Ending, Outcome
from distgroups.reporting.redaction import command_without_secrets
from distgroups.watching.command import finish

_USUAL_STEPS = 3
_WIDTH = 100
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
    reference = _reference(request, other)
    begun = Outcome("compare", request.command, Ending.RUNNING, _unfinished(), request.strict, reference=reference)
    files = ReportFiles()
    files.add(checked_paths(request.reports), begun)
    _say(_plan(request, other, steps))
    try:
        with files.folder_beside(".distgroups-compare-") as folder:
            launches = CommandLaunches(request.command, other, _say)
            comparison = Comparison(launches, Path(folder), steps, request.ignored)
            try:
                verdict = _compare(request, comparison, kept)
            except CannotCompareError as error:
                verdict = not_compared(error)
    except (KeyboardInterrupt, SystemExit):
        files.update(replace(begun, ending=Ending.INTERRUPTED))
        _say("\ndistgroups compare: interrupted. Nothing was compared, and its scratch folder is removed.")
        raise
    findings = (replace(one, line=one.line and shown(one.line)) for one in verdict.report.findings)
    _say(f"\ndistgroups compare: summary\n\n{replace(verdict, report=Report(tuple(findings), verdict.report.skipped))}")
    return finish(completed(begun, verdict, comparison.job_record, comparison.job_status, steps), files)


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
    return Verdict(
        Report(), (f"{counted(len(record.steps), 'step')} recorded in {request.record}. Nothing was compared.",)
    )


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
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ConfigError(f"Cannot write the record to {path}: its folder cannot be made, or is read-only.")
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
    if len(words) == 1 and shutil.which(words[0]) is None and os.path.isfile(words[0]):
        raise ConfigError(f"Cannot run {command!r}, which is no program. For a record, pass --against-record.")
    if not words or shutil.which(words[0]) is None:
        raise ConfigError(f'Cannot run {command!r}. Give a program and its arguments, as in "env A=1 python train.py".')
    return words


def _steps(request: Request, kept: Record | None) -> int:
    if kept is None:
        return request.steps or _USUAL_STEPS
    if request.steps is not None and request.steps > len(kept.steps):
        raise ConfigError(f"{request.against_record} has only {counted(len(kept.steps), 'step')}. Leave --steps out.")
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
        notes = (
            "The first saves as it always does, so give it a new output folder: it is stopped before it replaces or "
            f"removes an earlier checkpoint. The second runs up to {counted(steps - 1, 'step')} from the checkpoint. "
        ) + _HELD_BACK.format(when=" in the second")
    lines = [f"distgroups compare will run {counted(steps, 'step')} of", *(f"  {run}" for run in runs)]
    return "\n".join([*lines, textwrap.fill(f"{_ENDING} {notes}", _WIDTH)])


def _reference(request: Request, other: Sequence[str]) -> str | None:
    """What the job is compared with."""
    if other:
        return shlex.join(command_without_secrets(other))
    if request.against_record is not None:
        return f"the record {request.against_record}"
    return "one process" if request.record is None else None


def _unfinished() -> Report:
    return Report((Finding(codes.NOT_COMPARED, "error", "The comparison has not finished."),))


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
