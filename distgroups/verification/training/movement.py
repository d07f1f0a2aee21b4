"""Which tensors get gradients, and which move, over the steps that are looked at."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import torch

STEPS_OF_EVIDENCE = 4
STEPS_OF_ZEROS = 100  # a few steps may rightly have nothing to learn, as when all rewards are equal


class Seen(NamedTuple):
    """This rank's part of one tensor, just before a step. The samples are on the host."""

    weight: torch.Tensor  # of the master copy, if there is one
    gradient: torch.Tensor | None  # None too if it is there and cannot be read
    has_gradient: bool
    lr: float

    @property
    def should_move(self) -> bool:
        return self.lr > 0 and self.gradient is not None and bool(self.gradient.any())


class WholeReading(NamedTuple):
    """What samples cannot prove. The tensors are read whole only when their samples look wrong."""

    checksums: tuple[int, ...] | None  # of the weights
    gradients_are_zero: bool
    is_all_frozen: bool  # no tensor of the optimizer wants a gradient, or has been given one


class Movement:
    """Each count is of steps that were looked at and not skipped, and that a later look has seen the result of."""

    def __init__(self) -> None:
        self.seen: Mapping[str, Seen] = {}  # at the latest look
        self.looks = 0
        self.looks_with_gradient = Counter[str]()
        self.moved: set[str] = set()
        self.missed_updates = Counter[str]()  # of the tensors that have never moved
        self.steps_at_rest = 0  # in a row, in which backward passes ran, there was a rate, and nothing learned
        self.steps_without_gradients = 0  # in a row, among those
        self.steps_without_backward = 0  # in a row, with a rate, no gradient and no movement
        self.steps_with_rate = 0
        self.steps_with_zeros = 0  # in a row, up to the latest look, in which every gradient was 0
        self.steps_all_frozen = 0  # in a row, up to the latest look, although backward passes ran
        self.needs_glance = False  # at the next step, only to keep `steps_with_zeros` up
        self.rate_is_rising = False
        self._had_backward = False
        self._looks_without_gradients = 0
        self._whole = WholeReading(None, False, False)

    def add(self, seen: Mapping[str, Seen], whole: WholeReading, had_backward: bool, skipped_last_step: bool) -> None:
        if not skipped_last_step:
            self._compare(self.seen, seen, whole)
        self.looks += had_backward
        self.looks_with_gradient.update(name for name, one in seen.items() if one.has_gradient)
        lacks_gradients = bool(seen) and not any(one.has_gradient for one in seen.values())
        self._looks_without_gradients = self._looks_without_gradients + 1 if lacks_gradients else 0
        self.steps_with_zeros = self.steps_with_zeros + 1 if whole.gradients_are_zero else 0
        self.steps_all_frozen = self.steps_all_frozen + 1 if whole.is_all_frozen and had_backward else 0
        self.needs_glance = 0 < self.steps_with_zeros < STEPS_OF_ZEROS
        self.seen = seen
        self._whole = whole
        self._had_backward = had_backward

    @property
    def needs_another_look(self) -> bool:
        """Whether the gradients have stopped coming, and the next step may be the one that proves it."""
        has_none = 0 < self._looks_without_gradients <= STEPS_OF_EVIDENCE + 1
        return has_none or 0 < self.steps_all_frozen < STEPS_OF_EVIDENCE or self.steps_with_zeros == STEPS_OF_ZEROS - 1

    def _compare(self, before: Mapping[str, Seen], after: Mapping[str, Seen], whole: WholeReading) -> None:
        names = [name for name in before if name in after]
        moved = {name for name in names if not torch.equal(before[name].weight, after[name].weight)}
        self.moved |= moved
        self.missed_updates.update(name for name in names if name not in self.moved and before[name].should_move)
        self.rate_is_rising = any(after[name].lr > before[name].lr for name in names)
        had_rate = any(before[name].lr > 0 for name in names)
        self.steps_with_rate += had_rate
        had_gradients = any(before[name].has_gradient for name in names)
        checksums = (self._whole.checksums, whole.checksums)
        has_moved = bool(moved) or (None not in checksums and len(set(checksums)) > 1)
        if has_moved or had_gradients:
            self.steps_without_gradients = self.steps_without_backward = 0
        elif had_rate and not self._had_backward:
            self.steps_without_backward += 1
        if has_moved and not self._whole.gradients_are_zero:  # decay moves weights without them
            self.steps_at_rest = 0
        elif had_rate and self._had_backward:
            self.steps_at_rest += 1
            self.steps_without_gradients += not had_gradients and not has_moved
