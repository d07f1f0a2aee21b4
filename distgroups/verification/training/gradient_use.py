"""What becomes of the gradients of each backward pass: used by a step, cleared unused, or used again.

Nothing here waits for a device.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from distgroups.backends.hooks.gradient_marks import Mark, local_gradient, marks_of
from distgroups.base.call_sites import Line, user_line, user_lines
from distgroups.verification.training.samples import sample

STEPS_REMEMBERED = 3
_SAMPLED_TENSORS = 4
_PASSES_REMEMBERED = 1024

ParamsByOptimizer = Mapping[str, Sequence[torch.Tensor]]  # by `History.key`


@dataclass
class BackwardPass:
    call_site: tuple[Line, ...]
    holders: set[str]  # the optimizers that still have its gradients
    had_own_batch: bool  # a data loader gave a batch since the pass before
    is_excused: bool = False  # a loss scaler, or a step that is not followed, may have used it
    cleared_at: Line | None = None


class StepUse(NamedTuple):
    """The backward passes between one step of an optimizer and the next."""

    used: int  # how many were seen to write the gradients that the step used
    discarded: list[BackwardPass]  # only those from a call site that also gave the step its gradients
    # For some tensors, whether the passes added to what the previous step had used. Booleans on the device.
    reused: list[torch.Tensor]


@dataclass
class _Leftovers:
    """Some of the gradients that a step has left in place, by their parameters' positions."""

    samples: dict[int, torch.Tensor]
    still_there: dict[int, torch.Tensor] = field(default_factory=dict)
    added_to: set[int] = field(default_factory=set)


class GradientUse:
    def __init__(self) -> None:
        self.discarded: deque[BackwardPass] = deque(maxlen=_PASSES_REMEMBERED)  # since the last step
        self._open: deque[BackwardPass] = deque(maxlen=_PASSES_REMEMBERED)
        self._leftovers: dict[str, _Leftovers] = {}
        self._marks: dict[str, list[Mark | None]] = {}  # from just before the call that is under way

    def before_backward(self, params: ParamsByOptimizer) -> None:
        self._marks = {key: marks_of(its_params) for key, its_params in params.items()}
        for key in self._leftovers.keys() & params.keys():
            _compare_leftovers(self._leftovers[key], params[key])

    def after_backward(self, params: ParamsByOptimizer, had_own_batch: bool) -> None:
        holders = set()
        for key in self._marks.keys() & params.keys():
            written = _changed_positions(self._marks[key], marks_of(params[key]))
            if written:
                holders.add(key)
            if key in self._leftovers:
                self._leftovers[key].added_to |= written & self._leftovers[key].samples.keys()
        if holders:
            self._open.append(BackwardPass(user_lines(), holders, had_own_batch))

    def before_zero_grad(self, params: ParamsByOptimizer) -> None:
        self._marks = {key: marks_of(its_params) for key, its_params in params.items()}

    def after_zero_grad(self, params: ParamsByOptimizer) -> set[str]:
        """Returns the optimizers whose gradients it has all cleared."""
        cleared_keys = set()
        for key in self._marks.keys() & params.keys():
            had_gradients = {position for position, mark in enumerate(self._marks[key]) if mark is not None}
            cleared = _changed_positions(self._marks[key], marks_of(params[key]))
            if key in self._leftovers:
                _forget(self._leftovers[key], cleared)
            if had_gradients and had_gradients <= cleared:
                cleared_keys.add(key)
                self._clear_passes(key)
        return cleared_keys

    def before_step(self, key: str) -> StepUse:
        used_sites = {one.call_site for one in self._open if key in one.holders}
        leftovers = self._leftovers.pop(key, _Leftovers({}))
        return StepUse(
            used=sum(key in one.holders for one in self._open),
            discarded=[one for one in self.discarded if one.call_site in used_sites],
            reused=[is_there for position, is_there in leftovers.still_there.items() if position in leftovers.added_to],
        )

    def after_step(self, key: str, params: Sequence[torch.Tensor]) -> None:
        """`params` are empty if the next step is not followed. An optimizer may run passes of its own in a step."""
        self.discarded.clear()
        self._open = deque((one for one in self._open if key not in one.holders), maxlen=_PASSES_REMEMBERED)
        positions = [position for position, mark in enumerate(marks_of(params)) if mark is not None]
        spaced = positions[:: max(1, len(positions) // _SAMPLED_TENSORS)]
        self._leftovers[key] = _Leftovers({at: sample(local_gradient(params[at])).clone() for at in spaced})

    def forget(self, key: str) -> None:
        self._leftovers.pop(key, None)

    def excuse_open_passes(self) -> None:
        for one in self._open:
            one.is_excused = True

    def _clear_passes(self, key: str) -> None:
        line = user_line()
        for one in self._open:
            one.holders.discard(key)
            if not one.holders and not one.is_excused:
                one.cleared_at = line
                self.discarded.append(one)
        self._open = deque((one for one in self._open if one.holders), maxlen=_PASSES_REMEMBERED)


def _changed_positions(before: Sequence[Mark | None], after: Sequence[Mark | None]) -> set[int]:
    return {position for position, (old, new) in enumerate(zip(before, after, strict=False)) if old != new}


def _compare_leftovers(leftovers: _Leftovers, params: Sequence[torch.Tensor]) -> None:
    """Values are compared because ``grad.data.zero_()`` leaves no mark."""
    marks = marks_of(params)
    _forget(leftovers, {at for at in leftovers.samples if at >= len(marks) or marks[at] is None})
    for position, left in leftovers.samples.items():
        now = sample(local_gradient(params[position]))
        if position in leftovers.still_there:
            leftovers.still_there[position] &= now.ne(0).any()
        elif now.shape == left.shape:
            leftovers.still_there[position] = now.eq(left).all() & now.ne(0).any()


def _forget(leftovers: _Leftovers, positions: set[int]) -> None:
    for position in positions:
        leftovers.samples.pop(position, None)
        leftovers.still_there.pop(position, None)
