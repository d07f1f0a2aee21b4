"""What becomes of the gradients of each backward pass: used by a step, cleared unused, or used again.

Nothing here waits for a device.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from distgroups.backends.hooks.gradient_marks import Mark, local_gradient, marks_of
from distgroups.base.call_sites import Line, route, user_line, user_lines
from distgroups.verification.training.gradient_trail import Stretch, Trail
from distgroups.verification.training.samples import sample

STEPS_REMEMBERED = 3
UNSEEN = "no backward pass was seen to write to .grad"
_SAMPLED_TENSORS = 4
_PASSES_REMEMBERED = 1024

ParamsByOptimizer = Mapping[str, Sequence[torch.Tensor]]  # by `History.key`


@dataclass
class BackwardPass:
    call_site: tuple[Line, ...]
    route: tuple[Line, ...]
    holders: set[str]  # the optimizers that still have its gradients
    had_own_batch: bool  # a data loader gave a batch since the pass before
    factor: float  # by which its loss is a mean. NaN if that is not known.
    reaches_further: bool  # it wrote a gradient that no earlier pass of the step had, as a new task's head is
    is_excused: bool = False  # a loss scaler, or a step that is not followed, may have used it
    cleared_at: Line | None = None  # by zero_grad
    is_gone: bool | torch.Tensor = False  # the script had cleared its gradients by hand before the next pass
    was_wasted: bool = False  # and it had no excuse then


class StepUse(NamedTuple):
    """The backward passes between one step of an optimizer and the next."""

    passes: list[BackwardPass]  # that were seen to write its gradients, and that zero_grad has not cleared
    held_back: list[BackwardPass]  # that wrote no `.grad`, as under FSDP2 with the reduction turned off
    stretches: list[Stretch]  # from the last pass to the step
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
        self.next_factor = math.nan  # of the pass that is about to begin
        self._held_back: deque[BackwardPass] = deque(maxlen=_PASSES_REMEMBERED)
        self._written: dict[str, set[int]] = defaultdict(set)  # the positions, since each optimizer's step
        self._trails: dict[str, Trail] = {}  # since the latest pass that wrote each optimizer's gradients
        self._leftovers: dict[str, _Leftovers] = {}
        self._marks: dict[str, list[Mark | None]] = {}  # from just before the call that is under way

    def before_backward(self, params: ParamsByOptimizer) -> None:
        self._marks = {key: marks_of(its_params) for key, its_params in params.items()}
        for key in self._leftovers.keys() & params.keys():
            _compare_leftovers(self._leftovers[key], params[key])
        if self._open and self._open[-1].holders <= self._trails.keys() & params.keys():
            latest = self._open[-1]
            answers = [self._trails[key].is_gone(params[key]) for key in latest.holders]
            latest.is_gone = functools.reduce(operator.and_, answers)
            latest.was_wasted = not latest.is_excused

    def after_backward(self, params: ParamsByOptimizer, had_own_batch: bool) -> None:
        holders = set()
        reaches_further = False
        for key in self._marks.keys() & params.keys():
            marks = marks_of(params[key])
            written = _changed_positions(self._marks[key], marks)
            if written:
                holders.add(key)
                reaches_further |= not written <= self._written[key]
                self._written[key] |= written
                self._trails[key] = Trail(params[key], [at for at, mark in enumerate(marks) if mark is not None])
            if key in self._leftovers:
                self._leftovers[key].added_to |= written & self._leftovers[key].samples.keys()
        passes = self._open if holders else self._held_back
        passes.append(BackwardPass(user_lines(), route(), holders, had_own_batch, self.next_factor, reaches_further))
        self.next_factor = math.nan

    def before_rescaling(self, params: ParamsByOptimizer) -> None:
        """By a library's clipping or unscaling."""
        for key in self._trails.keys() & params.keys():
            self._trails[key].pause(params[key])

    def after_rescaling(self, params: ParamsByOptimizer) -> None:
        for key in self._trails.keys() & params.keys():
            self._trails[key].resume(params[key])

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

    def before_step(self, key: str, params: Sequence[torch.Tensor]) -> StepUse:
        passes = [one for one in self._open if key in one.holders]
        used_sites = {one.route for one in passes}
        trail = self._trails.pop(key, Trail(params, []))
        trail.pause(params)
        self._written.pop(key, None)
        leftovers = self._leftovers.pop(key, _Leftovers({}))
        return StepUse(
            passes=passes,
            held_back=list(self._held_back),
            stretches=trail.stretches,
            discarded=[one for one in self.discarded if one.route in used_sites],
            reused=[is_there for position, is_there in leftovers.still_there.items() if position in leftovers.added_to],
        )

    def after_step(self, key: str, params: Sequence[torch.Tensor]) -> None:
        """`params` are empty if the next step is not followed. An optimizer may run passes of its own in a step."""
        self.discarded.clear()
        self._held_back.clear()
        self._open = deque((one for one in self._open if key not in one.holders), maxlen=_PASSES_REMEMBERED)
        positions = [position for position, mark in enumerate(marks_of(params)) if mark is not None]
        spaced = positions[:: max(1, len(positions) // _SAMPLED_TENSORS)]
        self._leftovers[key] = _Leftovers({at: sample(local_gradient(params[at])).clone() for at in spaced})

    def forget(self, key: str) -> None:
        self._trails.pop(key, None)
        self._leftovers.pop(key, None)

    def excuse_open_passes(self) -> None:
        for one in self._open:
            one.is_excused = True

    def _clear_passes(self, key: str) -> None:
        line = user_line()
        self._written.pop(key, None)
        self._trails.pop(key, None)
        self._held_back.clear()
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
