"""The outcome of a comparison, and what its steps could and could not have shown."""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from distgroups.base.report import Finding, Report
from distgroups.base.text import name_list, spans
from distgroups.comparing.judging.pairs import Gap, Runs, StepPair, joined, percent, share
from distgroups.sharding.sketch import length

_BLIND = 0.5  # where rounding explains this share of a tensor, next to nothing can be seen in it


@dataclass(frozen=True)
class Verdict:
    report: Report  # its `skipped` is what could not be seen
    summary: tuple[str, ...] = ()  # what was the same and how surely, and remarks on what is no fault
    wants_noise: bool = False  # rounding may be the cause: measure it with `noise.with_noise`, and judge again
    gradient_distance: float | None = None  # the largest of any step, as a share of the reference's whole gradient
    update_distance: float | None = None
    # By the step's number. The last may be of a step that differs.
    gradients: dict[int, list[Gap]] = field(default_factory=dict, compare=False, repr=False)
    updates: dict[int, list[Gap]] = field(default_factory=dict, compare=False, repr=False)
    checked: tuple[str, ...] = ()  # what both runs had, and was compared in some step

    def __str__(self) -> str:
        findings = tuple(map(_with_line, self.report.findings))
        lines = [str(Report(findings)), ""] if findings else []
        lines += [*self.summary, *(f"Not seen: {what}" for what in self.report.skipped)]
        return "\n".join(lines).rstrip()


def _with_line(finding: Finding) -> Finding:
    return replace(finding, message=f"{finding.message}\nThe likely line: {finding.line}") if finding.line else finding


@dataclass
class Notes:
    """What is gathered while the steps are judged."""

    runs: Runs
    ignored: Collection[str]
    findings: list[Finding] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    wants_noise: bool = False
    same: list[StepPair] = field(default_factory=list)
    # By the step's number. The last may be of a step that differs.
    gradients: dict[int, list[Gap]] = field(default_factory=dict)
    updates: dict[int, list[Gap]] = field(default_factory=dict)
    checked: list[str] = field(default_factory=list)

    def note_checked(self, topic: str, had_values: bool) -> None:
        if had_values and topic not in self.checked:
            self.checked.append(topic)

    def ignores(self, finding: Finding) -> bool:
        """Whether it does. The summary then says so."""
        if finding.code in self.ignored:
            self.remarks.append(f"Found and ignored: {finding.code}.")
        return finding.code in self.ignored

    def add(self, finding: Finding | None) -> None:
        """Each kind is said once."""
        if finding is None or self.ignores(finding):
            return
        if all(finding.kind != earlier.kind for earlier in self.findings):
            self.findings.append(finding)

    def verdict(self) -> Verdict:
        is_pass = Report(tuple(self.findings)).ok
        summary = self._sensitivity() if is_pass and self.same else []
        unseen = self.unseen if is_pass else []
        if is_pass and self.same:
            unseen = [*unseen, *self._blind_spots()]
        return Verdict(
            report=Report(tuple(self.findings), tuple(dict.fromkeys(unseen))),
            summary=(*summary, *dict.fromkeys(self.remarks)),
            wants_noise=self.wants_noise,
            gradient_distance=_largest_distance(self.gradients),
            update_distance=_largest_distance(self.updates),
            gradients=self.gradients,
            updates=self.updates,
            checked=tuple(self.checked),
        )

    def _sensitivity(self) -> list[str]:
        numbers = [pair.number for pair in self.same]
        steps = f"step{'s' if len(numbers) > 1 else ''} {spans(numbers)}"
        lines = [f"{self.runs.subject} computes what {self.runs.other} does, in {steps}."]
        for title, gaps_by_step in (("gradients", self.gradients), ("updates", self.updates)):
            passed = {number: gaps for number, gaps in gaps_by_step.items() if number in numbers}
            limits = {number: _usual_limit(gaps) for number, gaps in passed.items()}
            seen = [f"{percent(limit)} at step {number}" for number, limit in limits.items() if math.isfinite(limit)]
            if seen:
                shown = ", ".join(seen if len(seen) <= 3 else [*seen[:2], seen[-1]])
                distance = _largest_distance(passed)
                lines.append(f"The {title} are within {distance:.1e}. In most tensors a fault would show from {shown}.")
        if self.runs.precision in ("bf16", "fp16"):
            lines.append(f"That is what rounding in {self.runs.precision} leaves. In fp32, 0.1% would show.")
        return lines

    def _blind_spots(self) -> list[str]:
        runs = self.runs
        unseen = [*runs.job.unseen, *runs.reference.unseen]
        for title, gaps_by_step in (("gradient", self.gradients), ("update", self.updates)):
            gaps = [gap for step_gaps in gaps_by_step.values() for gap in step_gaps]
            seen = {gap.name for gap in gaps if gap.allowed < _BLIND * gap.size}
            lost = dict.fromkeys(gap.name for gap in gaps if gap.name not in seen and gap.size)
            if lost:
                unseen.append(f"the {title} of {name_list(lost, 3)}, which is lost in rounding")
            elif not any(gap.size for gap in gaps):
                unseen.append(f"the optimizer's step: every {title} is zero or was not recorded")
        if runs.kind != "resumed" and runs.counts() and all(map(_has_even_batches, self.same)):
            unseen.append("a mean of means: all batches had one number of targets. Compare on samples of uneven length")
        if not any(map(clips, self.same)):
            unseen.append("clipping: none was seen to change a gradient in these steps")
        return unseen


def _usual_limit(gaps: list[Gap]) -> float:
    shares = [gap.allowed / gap.size for gap in gaps if gap.size]
    return statistics.median(shares) if shares else math.inf


def _largest_distance(gaps_by_step: dict[int, list[Gap]]) -> float | None:
    wholes = [joined(gaps) for gaps in gaps_by_step.values() if gaps]
    distances = [share(whole.distance, whole.size) for whole in wholes]
    return math.nan if any(map(math.isnan, distances)) else max(distances, default=None)


def _has_even_batches(pair: StepPair) -> bool:
    counts = {batch.tokens for batch in pair.job.batches}
    return len(counts) == 1 and None not in counts


def clips(pair: StepPair) -> bool:
    return any(
        length(tensor.clipped - tensor.gradient) > 1e-5 * length(tensor.gradient)
        for tensor in pair.reference.tensors.values()
        if tensor.gradient is not None and tensor.clipped is not None
    )
