"""All that a report says about a run. `watch` and `compare` each fill one in, and every format shows it."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Literal, NamedTuple

from distgroups.base.report import Report


class Ending(enum.Enum):
    RUNNING = "running"
    FINISHED = "finished"
    STOPPED = "stopped"  # after the steps that were asked for
    ABORTED = "aborted"  # by us, before those steps: at its first error if that was asked, or as it cannot be compared
    INTERRUPTED = "interrupted"  # by Ctrl-C or another signal from outside
    FAILED = "failed"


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
    stage: int | str | None = None  # of a pipeline. Each stage has a status of its own, with the same key.


class Point(NamedTuple):
    """One group in one step. What is None could not be read, or was not finite."""

    step: int
    lr: float | None
    gradient_norm: float | None  # before clipping, and without any loss scale
    update_ratio: float | None  # the norm of the step's change to the weights, over that of the weights before it


@dataclass(frozen=True)
class Curve:
    optimizer: str  # its `key`
    group: str  # its `title`
    points: tuple[Point, ...]
    first_rank: int = 0  # of those that train it together
    stage: int | str | None = None


@dataclass(frozen=True)
class Distance:
    """How far the tensors of one layer and role are from the reference's, in the step where they are furthest."""

    quantity: Literal["gradient", "update"]
    layer: int | None
    role: str
    name: str  # of the tensor that is furthest
    step: int
    distance: float | None  # as a share of the reference's norm. None if that is not finite.
    allowed: float | None  # the share that rounding explains
    is_outside: bool

    @property
    def badness(self) -> tuple[bool, float]:
        """To sort by. All that rounding does not explain is worse than all that it does."""
        if self.distance is None:
            return self.is_outside, math.inf if self.is_outside else 0.0
        return self.is_outside, self.distance


def now() -> datetime:
    return datetime.now(timezone.utc)


@dataclass(frozen=True)
class Outcome:
    tool: Literal["watch", "compare"]
    command: Sequence[str]
    ending: Ending
    report: Report
    is_strict: bool = False  # a warning fails it too
    exit_status: int | None = None  # the job's own, where a command has seen it end by itself
    versions: Mapping[str, str] = field(default_factory=dict)  # in the job's processes, by library
    ranks: int = 0
    optimizers: tuple[OptimizerStatus, ...] = ()
    checked: tuple[str, ...] = ()
    curves: tuple[Curve, ...] = ()
    time: datetime = field(default_factory=now)
    # Only `compare` has these.
    reference: str | None = None  # what the job was compared with, in words
    remarks: tuple[str, ...] = ()
    distances: tuple[Distance, ...] = ()

    @property
    def passes(self) -> bool:
        return not self.report.findings if self.is_strict else self.report.ok

    @property
    def is_finished(self) -> bool:
        """Whether the job went as far as it was asked to."""
        return self.ending in (Ending.FINISHED, Ending.STOPPED)

    @property
    def steps(self) -> int:
        return max((optimizer.steps for optimizer in self.optimizers), default=0)

    @property
    def backends(self) -> list[str]:
        return list(dict.fromkeys(backend for optimizer in self.optimizers for backend in optimizer.backends))


def finite_or_none(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def ratio(part: float, whole: float) -> float | None:
    """None where it would not be finite, as for the first update of a bias that starts at 0."""
    return finite_or_none(part / whole) if whole != 0 and math.isfinite(whole) else None


def name_backends(backends: Sequence[str]) -> str:
    return " and ".join(backends) or "no wrapper"
