"""Deal with routine events without telling the listener of each.

Between two events a model's work empties the processor's caches, so that every call in a hook costs microseconds.
The `skips_` methods are therefore flat. Each returns whether it has done all that its event needs.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Any

import torch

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
    fused_skips: deque[torch.Tensor]  # the listener's. Each step of a fused optimizer under a loss scaler adds one.
    is_engines: bool  # DeepSpeed's steps count, and not those that it has the optimizer take
    steps_taken: int = 0  # that the listener has yet to count
    is_left_to_scaler: bool = False  # a loss scaler was asked for a step, and none has followed


class Routine:
    """The listener says here what it need not hear while the hooks rest."""

    __slots__ = ("engine_skips", "is_engine_step_unheard", "is_step_unheard", "leaves", "passes_to_hear", "tally")

    def __init__(self) -> None:
        self.tally = Tally()
        self.leaves: dict[int, Leave] = {}  # by the optimizer's id
        self.passes_to_hear = 0  # with the batches that go before them
        self.is_step_unheard = False  # the one that is under way
        self.is_engine_step_unheard = False
        self.engine_skips = 0  # how many steps the engine had skipped before that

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

    def skips_scaled_step(self, args: Arguments) -> bool:
        """After one that the scaler has skipped, the next is heard."""
        leave = self.leaves.get(id(args[1])) if len(args) > 1 else None
        if leave is None or leave.is_left_to_scaler:
            return False
        leave.is_left_to_scaler = not leave.is_engines
        return True

    def skips_step_begin(self, args: Arguments) -> bool:
        optimizer = args[0]
        leave = self.leaves.get(id(optimizer))
        if leave is None or self.is_step_unheard or not (leave.is_engines or self._counts_step(leave, optimizer)):
            return False
        self.is_step_unheard = True
        return True

    def skips_step_end(self, args: Arguments) -> bool:
        was_unheard = self.is_step_unheard
        self.is_step_unheard = False
        return was_unheard

    def skips_engine_step_begin(self, args: Arguments) -> bool:
        engine = args[0]
        leave = self.leaves.get(id(engine.basic_optimizer))
        self.is_engine_step_unheard = leave is not None and self._counts_step(leave, engine.basic_optimizer)
        self.engine_skips = engine.skipped_steps
        return self.is_engine_step_unheard

    def skips_engine_step_end(self, args: Arguments) -> bool:
        """Not that of a step which it has skipped."""
        return self.is_engine_step_unheard and args[0].skipped_steps == self.engine_skips

    def _counts_step(self, leave: Leave, optimizer: Any) -> bool:
        if not leave.steps_left or leave.passes == self.tally.passes:
            return False
        rate = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
        if not (rate >= ZERO_RATE if type(rate) is float else _is_tensor_with_rate(rate)):
            return False
        found_inf = getattr(optimizer, "found_inf", None)
        if found_inf is not None:
            leave.fused_skips.append(found_inf)
        elif leave.fused_skips:
            leave.fused_skips.clear()
        leave.steps_left -= 1
        leave.steps_taken += 1
        leave.passes = self.tally.passes
        leave.is_left_to_scaler = False
        return True


def _is_tensor_with_rate(rate: Any) -> bool:
    """One on a device is taken to have one, as in a step that is heard. A dispatch mode must not see it read."""
    if type(rate) is not torch.Tensor or torch._C._len_torch_dispatch_stack():
        return False
    return not rate.is_cpu or (rate.numel() == 1 and rate.is_floating_point() and rate.item() >= ZERO_RATE)
