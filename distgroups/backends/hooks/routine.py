"""Tell the script's own steps from others, and deal with routine events without telling the listener of each.

Between two events a model's work empties the processor's caches, so that every call in a hook costs microseconds.
The `skips_` methods are therefore flat. Each returns whether it has done all that its event needs.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from distgroups.backends.optimizers.plain import contained_optimizers
from distgroups.backends.optimizers.whole import serves_another
from distgroups.base import call_sites

Arguments = tuple[Any, ...]  # of a hook

ZERO_RATE = 1e-15  # a schedule that ends at 0 may come out this far from it
_STEP_CODE = Optimizer.profile_hook_step(lambda: None).__code__  # that of every step which runs hooks
_STEPPING_LIBRARIES = ("deepspeed.", "torch.distributed.checkpoint.")


@dataclass(slots=True)
class Tally:
    """What the process has done so far, with all of its optimizers."""

    passes: int = 0
    steps: int = 0
    rounds: int = 0  # a new one begins when an optimizer steps that has stepped in this one


@dataclass(slots=True)
class Leave:
    """Steps that an optimizer may take unheard, as long as each has a backward pass and a learning rate."""

    steps_left: int
    passes: int  # in the tally, at its latest step
    steps_taken: int = 0  # that the listener has yet to count


class Routine:
    """The listener says here what it need not hear while the hooks rest."""

    __slots__ = ("is_step_unheard", "leaves", "passes_to_hear", "tally")

    def __init__(self) -> None:
        self.tally = Tally()
        self.leaves: dict[int, Leave] = {}  # by the optimizer's id
        self.passes_to_hear = 0  # with the batches that go before them
        self.is_step_unheard = False  # the one that is under way

    def skips_batch(self, args: Arguments) -> bool:
        _, iterator = args
        return not self.passes_to_hear and getattr(iterator, "_num_yielded", 1) != 1

    def skips_backward(self, args: Arguments) -> bool:
        """It counts the inner passes of reentrant checkpointing too, since to tell them apart is slow."""
        if self.passes_to_hear:
            return False
        self.tally.passes += 1
        return True

    def count_backward(self) -> None:
        self.tally.passes += 1
        self.passes_to_hear = max(0, self.passes_to_hear - 1)

    def skips_step_begin(self, args: Arguments) -> bool:
        optimizer = args[0]
        leave = self.leaves.get(id(optimizer))
        if leave is None or not leave.steps_left or leave.passes == self.tally.passes or self.is_step_unheard:
            return False
        rate = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
        if type(rate) is not float or rate < ZERO_RATE:
            return False
        leave.steps_left -= 1
        leave.steps_taken += 1
        leave.passes = self.tally.passes
        self.is_step_unheard = True
        return True

    def skips_step_end(self, args: Arguments) -> bool:
        was_unheard = self.is_step_unheard
        self.is_step_unheard = False
        return was_unheard


class OwnSteps:
    """Tells the script's own steps from those that are part of another, or that a library takes for itself.

    The stack has the answer, and is slow to read. So a step is taken on trust if the script has stepped that optimizer
    before, a backward pass has run since, and no step is under way. After a step that raised, one seems to be.
    """

    def __init__(self, routine: Routine) -> None:
        self._routine = routine
        self._passes_at_step: dict[int, int] = {}  # by the id of each optimizer that the script has stepped
        self._is_in_step = False
        self._has_nested_step = False

    def forget(self, optimizer: Optimizer) -> None:
        """It is new, and may have the id of one that is gone. Or a library has taken it over."""
        self._passes_at_step.pop(id(optimizer), None)

    def begin(self, optimizer: Optimizer) -> bool:
        """Returns whether the step is the script's own."""
        passes = self._routine.tally.passes
        may_be_in_step = self._is_in_step or self._routine.is_step_unheard
        self._routine.is_step_unheard = False
        is_usual = not may_be_in_step and self._passes_at_step.get(id(optimizer), passes) < passes
        is_own = is_usual or _stack_shows_own_step(optimizer)
        self._has_nested_step = not is_own
        if is_own:
            self._is_in_step = True
            self._passes_at_step[id(optimizer)] = passes
        return is_own

    def end(self, optimizer: Optimizer) -> bool:
        """Returns whether it is the step for which `begin` returned True."""
        is_own = self._is_in_step and (not self._has_nested_step or _stack_shows_own_step(optimizer))
        if is_own:
            self._is_in_step = False
        return is_own


def _stack_shows_own_step(optimizer: Optimizer) -> bool:
    """A container's step does not count, and those of the optimizers inside it do."""
    if serves_another(optimizer) or contained_optimizers(optimizer):
        return False
    steps_under_way = 0
    for frame in call_sites.frames():
        if frame.f_code is _STEP_CODE:
            steps_under_way += not contained_optimizers(frame.f_locals["args"][0])
        if steps_under_way > 1 or str(frame.f_globals.get("__name__")).startswith(_STEPPING_LIBRARIES):
            return False
    return True
