"""How fast each cosine schedule goes on, beside its optimizer's steps."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from distgroups.backends.hooks.cosines import (
    Cosine,
    cosine_of,
    hear_scheduler_steps,
    hear_schedulers,
    optimizers_of,
    position_of,
)
from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.base.call_sites import Line, user_lines
from distgroups.verification.training import loops

_CLIMB = 0.1  # of the descent's length. A last batch or two beyond the end lifts the rate by next to nothing.
_FORESEEN_CLIMB = 0.25  # wider, since the loop's length is an estimate
_STRIDES_OF_GRACE = 2
_STRIDES_FOR_PACE = 3


@dataclass
class Followed:
    scheduler: weakref.ref[Any]
    cosine: Cosine
    call_site: tuple[Line, ...]  # that built it
    stepped_at: tuple[Line, ...] = ()  # the call site of its latest step
    position: int | None = None  # at its optimizer's latest step
    stride: int = 0  # how far it went on between two steps, the last time that it did
    has_climbed: bool = False
    final: float | None = None  # where it will be when the script's loop ends
    _step: int = 0  # the latest that was heard
    _calls: int = 0  # of its `step`, since the backward pass that `_passes` counts
    _passes: int = 0
    _latest_counter: float = 0
    _start: tuple[int, loops.Progress] | None = None  # a position, and how far the loop was then

    @property
    def will_climb(self) -> bool:
        return self.final is not None and self._is_beyond(self.final - self.stride, _FORESEEN_CLIMB)

    def foresee(self, passes: int) -> None:
        """Call it inside each of several steps in a row. `passes` counts the backward passes."""
        progress = loops.read_progress(self.call_site, passes)
        if progress is None or self.position is None or not loops.keeps_pace(self.stepped_at):
            self._start = self.final = None
            return
        if self._start is None or progress.counter <= self._latest_counter:  # a new epoch
            self._start = self.position, progress
        self._latest_counter = progress.counter
        position, earlier = self._start
        if self.position - position >= _STRIDES_FOR_PACE * max(1, self.stride):
            self.final = loops.final_value(earlier, progress, position, self.position)

    def count_call(self, passes: int) -> None:
        self._calls = self._calls + 1 if passes == self._passes else 1
        self._passes = passes

    def go_to(self, position: int, step: int) -> bool:
        """At a step of its optimizer, of which not all are heard. Returns whether it has only now climbed."""
        earlier, self.position = self.position, position
        is_next_step, self._step = step == self._step + 1, step
        if earlier is None or position <= earlier:
            return False
        self.stride = position - earlier if is_next_step else max(self.stride, self._calls)
        had_climbed = self.has_climbed
        self.has_climbed |= self._is_beyond(position, _CLIMB)
        return self.has_climbed and not had_climbed

    def _is_beyond(self, position: float, share: float) -> bool:
        beyond = position - self.cosine.end
        descent = self.cosine.end - self.cosine.peak
        return beyond > share * descent and beyond >= min(_STRIDES_OF_GRACE * self.stride, descent / 2)


class ScheduleLog:
    def __init__(self, hooks: QuietHooks, count_passes: Callable[[], int], wake: Callable[[Any], None]) -> None:
        """`wake` sees to it that an optimizer's next step is heard."""
        self._hooks = hooks
        self._count_passes = count_passes
        self._wake = wake
        self._followed: dict[int, list[Followed]] = {}  # by the optimizer's id
        self._ends: dict[int, int] = {}  # by the scheduler's id, until it has climbed
        hear_schedulers(hooks, self._on_scheduler)
        hear_scheduler_steps(hooks, self._ends, self._on_step)

    def of(self, optimizer: Optimizer) -> list[Followed]:
        return [one for one in self._followed.get(id(optimizer), ()) if one.scheduler() is not None]

    def before_step(self, optimizer: Optimizer, step: int) -> bool:
        """Returns whether a schedule has begun to climb."""
        climbing = [one for one in self.of(optimizer) if one.go_to(position_of(one.scheduler()), step)]
        for followed in climbing:
            self._ends.pop(id(followed.scheduler()), None)
        return bool(climbing)

    def _on_step(self, scheduler: Any) -> None:
        if id(scheduler) not in self._ends:
            return
        optimizers = optimizers_of(scheduler)
        for followed in self.of(optimizers[0]):
            if followed.scheduler() is scheduler:
                followed.count_call(self._count_passes())
                if not self._hooks.is_resting:
                    followed.stepped_at = user_lines()
        for optimizer in optimizers:
            self._wake(optimizer)

    def _on_scheduler(self, scheduler: Any, parts: list[Any]) -> None:
        for replaced in (scheduler, *parts):
            self._ends.pop(id(replaced), None)
        cosine = cosine_of(scheduler)
        new = []
        if cosine is not None:
            new.append(Followed(weakref.ref(scheduler), cosine, user_lines()))
            self._ends[id(scheduler)] = cosine.end
        for optimizer in optimizers_of(scheduler):
            self._followed[id(optimizer)] = [one for one in self.of(optimizer) if one.scheduler() not in parts] + new
