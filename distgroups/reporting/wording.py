"""What the terminal, Markdown and the page say alike. All of it is plain text, which each format escapes."""

from __future__ import annotations

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from distgroups.base import text
from distgroups.base.call_sites import Line, shown
from distgroups.base.report import Finding
from distgroups.reporting.outcome import Distance, Ending, GroupStatus, OptimizerStatus, Outcome, name_backends
from distgroups.reporting.redaction import code_without_secrets, command_without_secrets

DOCTYPE = "<!doctype html>\n"
MARK = "<!-- a report of distgroups -->"  # a page or a Markdown file begins with it, and may then be replaced
GROUP_COLUMNS = ("group", "tensors", "elements", "lr", "decay", "such as")
DISTANCE_COLUMNS = ("tensor", "of its", "step", "distance", "rounding explains")
OWN_COMMAND = re.compile(r"`(distgroups [a-z -]+)`")  # as our own sentences mention one

_MOST_CHARACTERS = 3000  # of a command or a message
_SHOWN_DISTANCES = 6
_CODES_IN_TITLE = 2
_ENDINGS = {
    Ending.RUNNING: "The job had not ended when this was written.",
    Ending.FINISHED: "The job finished.",
    Ending.STOPPED: "The job was stopped after the steps that were asked for.",
    Ending.ABORTED: "The job was ended early.",
    Ending.INTERRUPTED: "The job was interrupted.",
    Ending.FAILED: "The job failed.",
}

Tone = Literal["error", "warning", "open", "fine"]


class Verdict(NamedTuple):
    tone: Tone
    title: str
    detail: str


class ShownFinding(NamedTuple):
    severity: str
    code: str
    when: str  # the step and the ranks
    message: str  # without the source line
    line: Line | None  # its file is relative to the current folder, if it lies in it
    source: str  # empty if the file cannot be read here
    names: list[str]  # folded


def verdict(outcome: Outcome) -> Verdict:
    """What the report leads with."""
    errors = sum(finding.severity == "error" for finding in outcome.report.findings)
    warnings = len(outcome.report.findings) - errors
    counts = [text.counted(count, noun) for count, noun in ((errors, "error"), (warnings, "warning")) if count]
    found = " and ".join(counts) or "No findings"
    if 0 < len(outcome.report.findings) <= _CODES_IN_TITLE:
        found += f": {', '.join(dict.fromkeys(finding.code for finding in _errors_first(outcome)))}"
    is_as_always = outcome.tool == "compare" and outcome.ending is Ending.STOPPED
    detail = "" if is_as_always else _ENDINGS[outcome.ending]
    if outcome.report.ok and not outcome.passes:
        detail = f"{detail} With --strict, a warning fails.".lstrip()
    tone: Tone = "error" if not outcome.passes else "warning" if warnings else "fine"
    if outcome.ending is Ending.FAILED:
        return Verdict(
            "error", "The job failed", f"{found}. It is known to have taken {text.counted(outcome.steps, 'step')}."
        )
    if outcome.ending is Ending.RUNNING and outcome.steps == 0:
        return Verdict("open", "No result yet", detail)
    if outcome.ending in (Ending.RUNNING, Ending.INTERRUPTED):
        return Verdict("open" if tone == "fine" else tone, f"So far, {found.lower()}", detail)
    if outcome.tool == "compare" and outcome.reference is None and not counts:
        return Verdict("open", "Recorded, and not compared", detail)
    return Verdict(tone, found, detail)


def shown_findings(outcome: Outcome) -> list[ShownFinding]:
    return [_shown_finding(finding) for finding in _errors_first(outcome)]


def _errors_first(outcome: Outcome) -> list[Finding]:
    return sorted(outcome.report.findings, key=lambda finding: finding.severity != "error")


def _shown_finding(finding: Finding) -> ShownFinding:
    when = [f"step {finding.step}"] if finding.step else []
    if finding.ranks:
        when.append(text.name_ranks(finding.ranks))
    message, line, source = finding.message, None, ""
    if finding.line is not None:
        file, _, number = finding.line.rpartition(":")
        code = Line(file, int(number)).code
        line, source = Line(shown(file), int(number)), code_without_secrets(code)
        if code:  # the message may end with it
            message = message.removesuffix(f"\n  {code}").removesuffix(f"\n  {source}")
    names = text.fold(finding.names)
    return ShownFinding(finding.severity, finding.code, ", ".join(when), _cut(message), line, _cut(source), names)


def command_line(outcome: Outcome) -> str:
    return _cut(shlex.join(command_without_secrets(outcome.command)))


def versions(outcome: Outcome) -> str:
    return ", ".join(f"{library} {version}" for library, version in outcome.versions.items())


def written_at(outcome: Outcome) -> str:
    return f"{outcome.time:%Y-%m-%d %H:%M %Z}"


def _cut(long: str) -> str:
    return long if len(long) <= _MOST_CHARACTERS else f"{long[:_MOST_CHARACTERS]} [...]"


def with_stages_joined(optimizers: Sequence[OptimizerStatus]) -> list[OptimizerStatus]:
    """The stages of a pipeline as the one model that they are."""
    by_key = defaultdict(list)
    for optimizer in optimizers:
        by_key[optimizer.key].append(optimizer)
    return [stages[0] if len(stages) == 1 else _joined_stages(stages) for stages in by_key.values()]


def _joined_stages(stages: Sequence[OptimizerStatus]) -> OptimizerStatus:
    by_options = defaultdict(list)  # a title may be a mere position, which means another group in each stage
    for stage in stages:
        for group in stage.groups:
            by_options[group.title, group.initial_lr, group.weight_decay].append(group)
    groups = tuple(
        replace(
            parts[0],
            tensors=sum(part.tensors for part in parts),
            elements=sum(part.elements for part in parts),
            example=", ".join(dict.fromkeys([parts[0].example, parts[-1].example])),
        )
        for parts in by_options.values()
    )
    models = " and ".join(dict.fromkeys(stage.model for stage in stages))
    return replace(stages[0], model=f"{models} in {len(stages)} stages", groups=groups, stage=None)


def headline(optimizer: OptimizerStatus) -> str:
    model = optimizer.model if optimizer.stage is None else f"stage {optimizer.stage} of {optimizer.model}"
    ranks = text.counted(optimizer.ranks, "rank")
    steps = text.counted(optimizer.steps, "step")
    since = "" if optimizer.latest_look == optimizer.steps else f", last checked at step {optimizer.latest_look}"
    return f"{model}, {name_backends(optimizer.backends)}, {ranks}: {steps} of {optimizer.class_name}{since}"


def group_row(group: GroupStatus) -> list[str]:
    """Under `GROUP_COLUMNS`."""
    lr = _rate(group.lr)
    if group.initial_lr not in (None, group.lr):
        lr += f" of {_rate(group.initial_lr)}"
    sizes = [str(group.tensors), text.format_count(group.elements)]
    return [group.title, *sizes, lr, text.format_value(group.weight_decay), group.example]


def _rate(lr: float | None) -> str:
    return "None" if lr is None else f"{lr:.3g}"


def furthest(outcome: Outcome) -> list[Distance]:
    apart = [distance for distance in outcome.distances if distance.distance != 0]
    return sorted(apart, key=lambda distance: distance.badness, reverse=True)[:_SHOWN_DISTANCES]


def distance_row(distance: Distance) -> list[str]:
    """Under `DISTANCE_COLUMNS`."""
    return [distance.name, distance.quantity, str(distance.step), share(distance.distance), share(distance.allowed)]


def share(number: float | None) -> str:
    if number is None:
        return "not finite"
    return f"{number:.0%}" if 0.1 <= number < 100 else f"{number:.1%}" if 0.001 <= number < 0.1 else short(number)


def short(number: float) -> str:
    """Write 0.00003 as ``3e-5``."""
    if number == 0 or not math.isfinite(number) or 0.001 <= abs(number) < 1000:
        return f"{number:.3g}"
    mantissa, exponent = f"{number:.1e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"
