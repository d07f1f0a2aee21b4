"""Tell the steps that a script takes from those that are part of another step, or that a library takes for itself."""

from __future__ import annotations

from torch.optim import Optimizer

from distgroups.backends.optimizers.plain import contained_optimizers
from distgroups.backends.optimizers.whole import serves_another
from distgroups.base import call_sites

_STEP_CODE = Optimizer.profile_hook_step(lambda: None).__code__  # that of every step which runs hooks
_STEPPING_LIBRARIES = ("deepspeed.", "torch.distributed.checkpoint.")


class OwnSteps:
    """The stack has the answer, and is slow to read. So a routine step is taken on trust.

    A step is routine if the script has stepped that optimizer before, a backward pass has run since, and no other step
    is under way. After a step that raised, one seems to be, and the stack is read again.
    """

    def __init__(self) -> None:
        self.passes = 0
        self._passes_at_step: dict[int, int] = {}  # by the id of each optimizer that the script has stepped
        self._is_in_step = False
        self._has_nested_step = False

    def forget(self, optimizer: Optimizer) -> None:
        """It is new, and may have the id of one that is gone. Or a library has taken it over."""
        self._passes_at_step.pop(id(optimizer), None)

    def begin(self, optimizer: Optimizer) -> bool:
        """Returns whether the step that begins is the script's own."""
        is_routine = not self._is_in_step and self._passes_at_step.get(id(optimizer), self.passes) < self.passes
        is_own = is_routine or _stack_shows_own_step(optimizer)
        self._has_nested_step = not is_own
        if is_own:
            self._is_in_step = True
            self._passes_at_step[id(optimizer)] = self.passes
        return is_own

    def end(self, optimizer: Optimizer) -> bool:
        """Returns whether the step that ends is the script's own."""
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
