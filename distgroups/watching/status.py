"""What one watched process has seen so far, and the report and the summary that come of all of them."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pydantic

from distgroups.base import text
from distgroups.base.call_sites import shown
from distgroups.base.errors import ConfigError
from distgroups.base.report import Finding, Report, merged

NOTHING_WATCHED = "nothing-watched"
_SHOWN_GROUPS = 6
_SHOWN_OPTIMIZERS = 3
_SHOWN_OMISSIONS = 5
_WIDTH = 100


@dataclass(frozen=True)
class GroupStatus:
    title: str
    tensors: int
    elements: int
    lr: float | None  # at the latest look
    initial_lr: float | None
    weight_decay: float | None
    example: str  # some of its names


@dataclass(frozen=True)
class OptimizerStatus:
    key: str
    class_name: str
    model: str  # its class
    backends: tuple[str, ...]  # none if there is no wrapper
    ranks: int
    steps: int
    latest_look: int  # its step
    groups: tuple[GroupStatus, ...]


@dataclass(frozen=True)
class Status:
    rank: int
    world_size: int
    report: Report
    optimizers: tuple[OptimizerStatus, ...]
    checked: tuple[str, ...]  # the titles of families of checks
    backward_passes: int
    rounds_compared: int
    has_ended_job: bool  # as --steps or --stop asked
    has_raised_while_ending: bool


STATUS_JSON = pydantic.TypeAdapter(Status)


def write_whole(path: Path, content: bytes) -> None:
    """A reader, or a kill, finds the old content or the new."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    partial.write_bytes(content)
    partial.replace(path)


def start_report(path: Path, report: Report | None = None) -> None:
    """By default, it says that no step has been seen."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():
            raise ConfigError(f"The report needs the name of an ordinary file, and {path} is not one.")
        write_whole(path, (report or report_of([])).to_json().encode())
    except OSError as error:
        raise ConfigError(f"Cannot write the report to {path}: {error.strerror}. Choose another place.") from error


def report_of(statuses: Sequence[Status]) -> Report:
    report = merged(status.report for status in statuses)
    findings, skipped = report.findings, report.skipped
    if not any(one.steps for status in statuses for one in status.optimizers):
        findings += (_nothing_watched(statuses),)
    elif any(status.world_size > 1 for status in statuses) and not any(one.rounds_compared for one in statuses):
        skipped += ("agreement between ranks (they were never seen at one step)",)
    return Report(findings, skipped)


def _nothing_watched(statuses: Sequence[Status]) -> Finding:
    passes = max((status.backward_passes for status in statuses), default=0)
    if passes:
        advice = f"There were {passes} backward passes. Look for a missing optimizer.step(), or for the reason below."
    else:
        advice = (
            "If the job does train, run it with a Python that has distgroups, without -I, -E or a reset PYTHONPATH. "
            "If its ranks are on other machines, wrap the command on each, or pass --report on a disk that they share."
        )
    return Finding(NOTHING_WATCHED, "error", f"no optimizer step was seen and checked.\n{advice}")


def summary_of(statuses: Sequence[Status]) -> str:
    report = report_of(statuses)
    optimizers = {one.key: one for status in reversed(statuses) for one in status.optimizers}
    lines = ["distgroups watch: summary"]
    for optimizer in list(optimizers.values())[:_SHOWN_OPTIMIZERS]:
        lines += ["", _headline(optimizer), _groups_table(optimizer.groups)]
    if len(optimizers) > _SHOWN_OPTIMIZERS:
        lines.append(f"and {len(optimizers) - _SHOWN_OPTIMIZERS} more optimizers")
    lines.append("")
    checked = dict.fromkeys(title for status in statuses for title in status.checked)
    if checked:
        lines.append(_wrapped(f"Checked: {', '.join(checked)}"))
    lines += [_wrapped(f"Not checked: {what}") for what in report.skipped[:_SHOWN_OMISSIONS]]
    if len(report.skipped) > _SHOWN_OMISSIONS:
        lines.append(f"Not checked: {len(report.skipped) - _SHOWN_OMISSIONS} more, which --report lists")
    lines += map(_finding_line, report.findings)
    errors = sum(finding.severity == "error" for finding in report.findings)
    lines.append(f"Errors: {errors}. Warnings: {len(report.findings) - errors}." if report.findings else "No findings.")
    return "\n".join(lines)


def name_backends(backends: Sequence[str]) -> str:
    return " and ".join(backends) or "no wrapper"


def _headline(optimizer: OptimizerStatus) -> str:
    ranks = "1 rank" if optimizer.ranks == 1 else f"{optimizer.ranks} ranks"
    steps = "1 step" if optimizer.steps == 1 else f"{optimizer.steps} steps"
    since = "" if optimizer.latest_look == optimizer.steps else f", last checked at step {optimizer.latest_look}"
    return f"{optimizer.model}, {name_backends(optimizer.backends)}, {ranks}: {steps} of {optimizer.class_name}{since}"


def _groups_table(groups: Sequence[GroupStatus]) -> str:
    rows = []
    for group in groups[:_SHOWN_GROUPS]:
        lr = text.format_value(group.lr)
        if group.initial_lr not in (None, group.lr):
            lr += f" of {text.format_value(group.initial_lr)}"
        sizes = [str(group.tensors), text.format_count(group.elements)]
        rows.append([group.title, *sizes, lr, text.format_value(group.weight_decay), group.example])
    table = text.table(["group", "tensors", "elements", "lr", "decay", "such as"], rows, _WIDTH)
    return table if len(groups) <= _SHOWN_GROUPS else f"{table}\nand {len(groups) - _SHOWN_GROUPS} more groups"


def _finding_line(finding: Finding) -> str:
    """The others have been said in full."""
    if finding.code == NOTHING_WATCHED:
        return str(finding)
    where = "" if finding.line is None else f", {shown(finding.line)}"
    return f"{finding.severity}: {finding.code} (step {finding.step}{where})"


def _wrapped(line: str) -> str:
    return textwrap.fill(line, _WIDTH, subsequent_indent="  ", break_on_hyphens=False)
