"""The optimizers of a process, each with its history."""

from __future__ import annotations

import weakref
from collections import Counter

from torch.optim import Optimizer

from distgroups.backends.hooks.routine import Tally
from distgroups.base.call_sites import user_line
from distgroups.ranks import board
from distgroups.verification.training.history import History, describe_group

MOST_OPTIMIZERS = 8  # that step. Each look reads the model, and some scripts have an optimizer for each tensor.


class Roster:
    """It holds no optimizer. A history leaves it when its optimizer is freed."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._by_id: dict[int, History] = {}  # by the optimizer's id
        self._built_at_line = Counter[str]()
        self.watched: list[History] = []  # some may have lost their optimizers

    @property
    def histories(self) -> list[History]:
        """A copy is read, since the garbage collector may free an optimizer in the middle of a loop."""
        return [history for history in self._by_id.copy().values() if history.optimizer() is not None]

    def get(self, optimizer: Optimizer) -> History | None:
        return self._by_id.get(id(optimizer))

    def add(self, optimizer: Optimizer) -> History:
        board.join()
        line = user_line()
        # Not a plain count: one rank alone may build an optimizer, and the paths of files may differ by node.
        origin = f"{type(optimizer).__name__}@{line and line.number}"
        self._built_at_line[origin] += 1
        history = History(f"{origin}#{self._built_at_line[origin]}", weakref.ref(optimizer), line, self._tally)
        history.built += map(describe_group, optimizer.param_groups)
        self._by_id[id(optimizer)] = history
        weakref.finalize(optimizer, self._by_id.pop, id(optimizer)).atexit = False
        return history

    def admit(self, history: History) -> None:
        """At its first step. It is watched if there is room."""
        self.watched = [other for other in self.watched if other.optimizer() is not None]
        history.is_watched = len(self.watched) < MOST_OPTIMIZERS
        if history.is_watched:
            self.watched.append(history)
