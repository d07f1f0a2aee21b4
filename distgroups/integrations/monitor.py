"""What the Trainer and Lightning callbacks share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from distgroups.planning import Plan
from distgroups.verification import before_step, group_stats, verify


class Monitor:
    """Verifies at the start and after every nth step, and measures the groups just before that step."""

    def __init__(
        self, plan: Plan, model: nn.Module, optimizers: list[Any], every: int, steps_done: Callable[[], int]
    ) -> None:
        self._subject = plan, model, optimizers
        self._stats: dict[str, float] = {}
        verify(*self._subject)

        def measure() -> None:
            # With several optimizers a framework may count each one's step, so any of them can be the nth.
            if (steps_done() + 1) % every == 0 and not self._stats:
                self._stats = group_stats(*self._subject)

        self._stops = [before_step(model, optimizer, measure) for optimizer in optimizers]

    def after_step(self) -> dict[str, float]:
        """What there is to log: nothing, unless a step was just measured."""
        stats, self._stats = self._stats, {}
        if stats:
            verify(*self._subject)
        return stats

    def close(self) -> None:
        for stop in self._stops:
            stop()
