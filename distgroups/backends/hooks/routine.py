"""Deal with routine events without telling the listener of each.

Between two events a model's work empties the processor's caches, so that every call in a hook costs microseconds.
The `skips_` methods are therefore flat. Each returns whether it has done all that its event needs.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

Arguments = tuple[Any, ...]  # of a hook

ZERO_RATE = 1e-15  # a schedule that ends at 0 may come out this far from it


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
