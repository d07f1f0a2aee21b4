"""What a script does by hand to one optimizer's gradients after a backward pass, as samples of them show it.

An assignment to `.grad` cannot be hooked, and a write through `.data` leaves no mark. Only `edits_of` reads values.
"""

from __future__ import annotations

import enum
import linecache
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from distgroups.backends.hooks.gradient_marks import local_gradient
from distgroups.base.call_sites import Line
from distgroups.verification.training.samples import sample

_SAMPLED_TENSORS = 4
_MOST_STRETCHES = 8
_ROUNDING = 0.01  # of a sample's norm, in half precision
_CLEARING = re.compile(r"^[^#]*(\.grad\s*=\s*None|\.grad\b[\w.()]*\.zero_\(|\bdel\s+[\w.]+\.grad\b|_foreach_zero_)")
_LINES_NEARBY = 20

Samples = dict[int, torch.Tensor]  # by the parameter's position


class Edit(enum.IntEnum):
    NONE = 0
    SCALED = 1
    REWRITTEN = 2


class Stretch(NamedTuple):
    """Samples from the two ends of a time in which no library's clipping or unscaling was at work."""

    before: Samples
    after: Samples


class Trail:
    """It begins just after a pass."""

    def __init__(self, params: Sequence[torch.Tensor], positions: Sequence[int]) -> None:
        """`positions` are those of the parameters that have gradients."""
        self.stretches: list[Stretch] = []
        self._positions = positions
        self._sampled = [*positions[:: max(1, len(positions) // _SAMPLED_TENSORS)], *positions[-1:]]
        self._latest: Samples | None = self._take(params)  # None while a library is at work

    def pause(self, params: Sequence[torch.Tensor]) -> None:
        if self._latest is not None and len(self.stretches) < _MOST_STRETCHES:
            self.stretches.append(Stretch(self._latest, self._take(params)))
        self._latest = None

    def resume(self, params: Sequence[torch.Tensor]) -> None:
        if self._latest is None:
            self._latest = self._take(params)

    def is_gone(self, params: Sequence[torch.Tensor]) -> bool | torch.Tensor:
        """Whether all the gradients have been dropped or zeroed."""
        if not self._latest:
            return False
        if all(params[at].grad is None for at in self._positions if at < len(params)):
            return True
        now = self._take(params)
        if not now:
            return False
        return _any_not_zero(self._latest) & ~_any_not_zero(now)

    def _take(self, params: Sequence[torch.Tensor]) -> Samples:
        present = [at for at in self._sampled if at < len(params) and params[at].grad is not None]
        return {at: sample(local_gradient(params[at])).clone() for at in present}


def edits_of(stretches: Iterable[Stretch]) -> Edit | None:
    """The most that was done by hand. None if the samples cannot show it."""
    found = []
    for before, after in stretches:
        for at, old in before.items():
            if at not in after or after[at].shape != old.shape:
                return Edit.REWRITTEN
            found.append(_edit(old.cpu().double(), after[at].cpu().double()))
    return max((edit for edit in found if edit is not None), default=None)


def clearing_line(call_site: Sequence[Line]) -> Line | None:
    """Where the script clears gradients by hand, by its source: near the backward pass, or in one place alone."""
    for line in call_site:
        numbers = [number for number, code in enumerate(linecache.getlines(line.file), 1) if _CLEARING.match(code)]
        nearest = min(numbers, key=lambda number: abs(number - line.number), default=None)
        if nearest is not None and (len(numbers) == 1 or abs(nearest - line.number) <= _LINES_NEARBY):
            return Line(line.file, nearest)
    return None


def _edit(old: torch.Tensor, new: torch.Tensor) -> Edit | None:
    if not (old.isfinite().all() and new.isfinite().all() and (old.any() or new.any())):
        return None
    if torch.equal(old, new):
        return Edit.NONE
    if not old.any() or not new.any():
        return Edit.REWRITTEN
    turn = (old / old.norm() - new / new.norm()).norm()
    return Edit.SCALED if turn < _ROUNDING else Edit.REWRITTEN


def _any_not_zero(samples: Samples) -> torch.Tensor:
    answers = [values.ne(0).any() for values in samples.values()]
    return torch.stack([answer.to(answers[0].device, non_blocking=True) for answer in answers]).any()
