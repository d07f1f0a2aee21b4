"""Two runs side by side: a step of each, and a tensor of each."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from distgroups.base.report import Finding, Severity
from distgroups.comparing.noise import ROUNDING
from distgroups.comparing.record import Place, Precision, Record, Step, Tensor, TensorStep
from distgroups.sharding.sketch import SIZE, Sketch, length

Kind = Literal["alone", "against", "resumed"]
_TITLES = {"alone": "one process", "against": "the other run", "resumed": "the uninterrupted run"}


@dataclass(frozen=True)
class Runs:
    job: Record
    reference: Record
    kind: Kind

    @property
    def other(self) -> str:
        """What a message calls the reference."""
        return _TITLES[self.kind]

    @property
    def subject(self) -> str:
        """What a sentence calls the job, at its start."""
        return "The resumed run" if self.kind == "resumed" else "The job"

    @property
    def precision(self) -> Precision:
        """The coarser of the two."""
        return max(self.job.precision, self.reference.precision, key=lambda precision: ROUNDING[precision])

    def facts(self, name: str) -> Tensor:
        return self.job.tensors.get(name) or self.reference.tensors.get(name) or Tensor((SIZE,), "float32", "unknown")

    def numel(self, name: str) -> int:
        return math.prod(self.facts(name).shape)

    def storage_rounding(self, name: str) -> float:
        """Of the coarser of the dtypes in which the runs keep the tensor."""
        dtypes = {record.tensors[name].dtype for record in (self.job, self.reference) if name in record.tensors}
        if "bfloat16" in dtypes:
            return ROUNDING["bf16"]
        return ROUNDING["fp16"] if "float16" in dtypes else ROUNDING["fp32"]

    def counts(self) -> dict[str, float]:
        """The factors by which the job splits a step more than the reference does, by what they are called."""
        ranks = self.job.ranks / self.reference.ranks
        # A hand-written loop keeps its accumulation in the reference, with the whole batch at each micro-step.
        accumulation = self.job.accumulation / (1 if self.kind == "alone" else self.reference.accumulation)
        counts = {"the number of ranks": ranks, "the accumulation": accumulation}
        if ranks != 1 and accumulation != 1:
            counts["the ranks times the accumulation"] = ranks * accumulation
        return {title: count for title, count in counts.items() if count != 1}


@dataclass(frozen=True)
class StepPair:
    runs: Runs
    job: Step
    reference: Step
    earlier: Sequence[StepPair]  # the steps that were compared before it

    @property
    def number(self) -> int:
        """A resumed run counts from its own start, so this is the reference's."""
        return self.reference.number

    @functools.cached_property
    def tensors(self) -> dict[str, tuple[TensorStep, TensorStep]]:
        """The job's and the reference's, by name."""
        names = {**self.job.tensors, **self.reference.tensors}
        missing = TensorStep()
        return {
            name: (self.job.tensors.get(name, missing), self.reference.tensors.get(name, missing)) for name in names
        }

    def finding(
        self,
        code: str,
        sentences: Iterable[str],
        place: Place,
        names: Iterable[str] = (),
        ranks: Iterable[int] = (),
        severity: Severity = "error",
    ) -> Finding:
        """`sentences` go on a line each, and the first follows "at step N"."""
        first, *others = filter(None, sentences)
        message = "\n".join([f"at step {self.number}, {first}", *others])
        lines = self.runs.job.lines
        line = lines.get(place, lines.get("backward") if place == "loss" else None)
        return Finding(code, severity, message, tuple(names), tuple(sorted(set(ranks))), self.number, line)


class Gap(NamedTuple):
    """One quantity of one tensor in both runs, and how far apart rounding may put them."""

    name: str
    job: Sketch
    reference: Sketch
    allowed: float

    @property
    def distance(self) -> float:
        return length(self.job - self.reference)

    @property
    def size(self) -> float:
        return length(self.reference)

    @property
    def is_outside(self) -> bool:
        return not self.distance <= self.allowed  # a NaN is outside


class Difference(NamedTuple):
    finding: Finding
    may_be_rounding: bool = False  # so the noise should be measured before it is believed


def or_zeros(values: Sketch | None) -> Sketch:
    return np.zeros(SIZE) if values is None else values


def outside(gaps: Iterable[Gap]) -> list[Gap]:
    return [gap for gap in gaps if gap.is_outside]


def names_of(gaps: Iterable[Gap]) -> list[str]:
    return [gap.name for gap in gaps]


def joined(gaps: Sequence[Gap]) -> Gap:
    """Several tensors as one."""
    job = np.concatenate([gap.job for gap in gaps])
    reference = np.concatenate([gap.reference for gap in gaps])
    return Gap("", job, reference, math.hypot(*(gap.allowed for gap in gaps)))


def share(part: float, whole: float) -> float:
    if whole:
        return part / whole
    return math.inf if part else 0.0


def percent(fraction: float) -> str:
    return f"{100 * fraction:.0f}%" if fraction >= 0.1 else f"{100 * fraction:.2g}%"


def how_far(gaps: Sequence[Gap]) -> str:
    """The distance in words, to follow "is" or "are"."""
    whole = joined(gaps)
    if not math.isfinite(whole.distance):
        return "NaN or infinite in one run"
    return f"{percent(whole.distance / whole.size)} off" if whole.size else "not zero"


def times(factor: float) -> str:
    """With enough digits to tell it from 1."""
    return f"{factor:.3g}" if abs(factor - 1) >= 0.05 else f"{factor:.5g}"
