"""The outcome as Markdown, short enough for a comment on a pull request. It needs no extra."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from distgroups.reporting import wording
from distgroups.reporting.outcome import Outcome
from distgroups.reporting.wording import ShownFinding

_SHOWN_GROUPS = 12
_SHOWN_OPTIMIZERS = 4
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~$#@!]|^[-+=]|(?<=^\d)[.)]|:(?=//)|(?<=www)\.")
_SIGNS = {"error": ":x:", "warning": ":warning:", "open": ":hourglass:", "fine": ":white_check_mark:"}


def render(outcome: Outcome) -> str:
    return "\n\n".join(_blocks(outcome)) + "\n"


def _blocks(outcome: Outcome) -> Iterator[str]:
    verdict = wording.verdict(outcome)
    yield wording.MARK
    yield f"## {_SIGNS[verdict.tone]} distgroups {outcome.tool}: {_prose(verdict.title)}"
    yield _fenced(wording.command_line(outcome), "sh")
    if verdict.detail:
        yield _prose(verdict.detail)
    if outcome.reference is not None:
        yield f"Compared with {_code(outcome.reference)}."
    yield from map(_prose, outcome.remarks)
    for finding in wording.shown_findings(outcome):
        yield from _finding(finding)
    if wording.furthest(outcome):
        yield "### Furthest from the reference"
        yield _table(wording.DISTANCE_COLUMNS, map(wording.distance_row, wording.furthest(outcome)), names_at=[0])
    yield from _groups(outcome)
    if outcome.checked:
        yield "### Checked"
        yield _prose(", ".join(outcome.checked))
    if outcome.report.skipped:
        yield "### Not checked"
        yield "\n".join(f"- {_prose(what)}" for what in outcome.report.skipped)
    yield "---"
    yield _prose(". ".join(filter(None, [wording.written_at(outcome), wording.versions(outcome)])))


def _finding(finding: ShownFinding) -> Iterator[str]:
    when = f" ({_prose(finding.when)})" if finding.when else ""
    yield f"### {finding.severity.capitalize()}: {_code(finding.code)}{when}"
    yield _fenced(finding.message, "text")
    if finding.line is not None:
        yield _code(str(finding.line))
    if finding.source:
        yield _fenced(finding.source, "python")


def _groups(outcome: Outcome) -> Iterator[str]:
    optimizers = wording.with_stages_joined(outcome.optimizers)
    if optimizers:
        yield "### Groups"
    for optimizer in optimizers[:_SHOWN_OPTIMIZERS]:
        yield _prose(wording.headline(optimizer))
        yield _table(wording.GROUP_COLUMNS, map(wording.group_row, optimizer.groups[:_SHOWN_GROUPS]), names_at=[0, 5])
        if len(optimizer.groups) > _SHOWN_GROUPS:
            yield f"and {len(optimizer.groups) - _SHOWN_GROUPS} more groups"
    if len(optimizers) > _SHOWN_OPTIMIZERS:
        yield f"and {len(optimizers) - _SHOWN_OPTIMIZERS} more optimizers"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], names_at: Sequence[int]) -> str:
    """A bar ends a cell even inside code."""
    lines = [header, ["---"] * len(header)]
    for row in rows:
        lines.append([_code(cell).replace("|", "\\|") if index in names_at else cell for index, cell in enumerate(row)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _prose(plain: str) -> str:
    parts = wording.OWN_COMMAND.split(" ".join(plain.split()))  # every second one is a command
    return "".join(_code(part) if index % 2 else _MARKUP.sub(r"\\\g<0>", part) for index, part in enumerate(parts))


def _code(plain: str) -> str:
    content = " ".join(plain.splitlines()) or " "
    fence = _longer_than_any_in(content)
    return f"{fence} {content} {fence}" if "`" in content else f"{fence}{content}{fence}"


def _fenced(plain: str, language: str) -> str:
    fence = _longer_than_any_in(plain).ljust(3, "`")
    return f"{fence}{language}\n{plain}\n{fence}"


def _longer_than_any_in(plain: str) -> str:
    """A run of backticks."""
    return max(re.findall("`+", plain), key=len, default="") + "`"
