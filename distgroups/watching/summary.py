"""The outcome of a watched job, on one screen."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from distgroups.base import text
from distgroups.base.call_sites import shown
from distgroups.base.report import Finding
from distgroups.reporting import wording
from distgroups.reporting.outcome import Ending, GroupStatus, Outcome
from distgroups.watching.ending import JOB_FAILED
from distgroups.watching.status import NOTHING_WATCHED

_SHOWN_GROUPS = 6
_SHOWN_OPTIMIZERS = 3
_SHOWN_OMISSIONS = 10
_WIDTH = 100


def summary_of(outcome: Outcome) -> str:
    report = outcome.report
    lines = ["distgroups watch: summary"]
    optimizers = wording.with_stages_joined(outcome.optimizers)
    for optimizer in optimizers[:_SHOWN_OPTIMIZERS]:
        lines += ["", wording.headline(optimizer), _groups_table(optimizer.groups)]
    if len(optimizers) > _SHOWN_OPTIMIZERS:
        lines.append(f"and {len(optimizers) - _SHOWN_OPTIMIZERS} more optimizers")
    lines.append("")
    if outcome.checked:
        lines.append(_wrapped(f"Checked: {', '.join(outcome.checked)}"))
    lines += [_wrapped(f"Not checked: {what}") for what in _shown_omissions(report.skipped)]
    if outcome.ending is Ending.INTERRUPTED:
        lines.append("The job was interrupted.")
    lines += map(_finding_line, report.findings)
    errors = sum(finding.severity == "error" for finding in report.findings)
    lines.append(f"Errors: {errors}. Warnings: {len(report.findings) - errors}." if report.findings else "No findings.")
    return "\n".join(lines)


def _shown_omissions(skipped: Sequence[str]) -> Sequence[str]:
    """The last says what only `compare` can show."""
    if len(skipped) <= _SHOWN_OMISSIONS + 1:
        return skipped
    return [
        *skipped[: _SHOWN_OMISSIONS - 1],
        f"{len(skipped) - _SHOWN_OMISSIONS} more, which --report lists",
        skipped[-1],
    ]


def _groups_table(groups: Sequence[GroupStatus]) -> str:
    table = text.table(wording.GROUP_COLUMNS, map(wording.group_row, groups[:_SHOWN_GROUPS]), _WIDTH)
    return table if len(groups) <= _SHOWN_GROUPS else f"{table}\nand {len(groups) - _SHOWN_GROUPS} more groups"


def _finding_line(finding: Finding) -> str:
    """The others have been said in full."""
    if finding.code in (NOTHING_WATCHED, JOB_FAILED):
        return f"{finding.severity}: {finding}"
    where = "" if finding.line is None else f", {shown(finding.line)}"
    return f"{finding.severity}: {finding.code} (step {finding.step}{where})"


def _wrapped(line: str) -> str:
    return textwrap.fill(line, _WIDTH, subsequent_indent="  ", break_on_hyphens=False)
