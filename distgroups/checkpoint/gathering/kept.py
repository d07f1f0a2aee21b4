"""What the ranks have agreed on about a model, kept for a call that comes again at every step."""

from __future__ import annotations

import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from torch import nn

from distgroups.ranks.collectives import Ranks
from distgroups.sharding.layout import Layout

_MOST_FOR_A_MODEL = 4

Agreed = TypeVar("Agreed")
Applied = TypeVar("Applied")


def as_it_is_now(layout: Layout) -> Layout:
    """A copy to compare later ones with. The caller may edit its mappings, as when experts move."""
    return replace(layout, shared=dict(layout.shared), names=None if layout.names is None else dict(layout.names))


class Kept(Generic[Agreed]):
    """What is kept must not refer to the model, or to its tensors. Each has a number that all ranks know it by."""

    def __init__(self) -> None:
        self._by_model: WeakKeyDictionary[nn.Module, deque[tuple[int, Agreed]]] = WeakKeyDictionary()

    def add(self, model: nn.Module, agreed: Agreed, ranks: Ranks) -> None:
        """Collective."""
        number = ranks.broadcast(secrets.randbits(62))
        self._by_model.setdefault(model, deque(maxlen=_MOST_FOR_A_MODEL)).appendleft((number, agreed))

    def reuse(self, model: nn.Module, apply: Callable[[Agreed], Applied | None], ranks: Ranks) -> Applied | None:
        """Collective, in one exchange. `apply` gives None if one does not serve, and so does this unless all agree."""
        found, applied = None, None
        with ranks.fail_at_next_collective():
            for number, agreed in self._by_model.get(model, ()):
                applied = apply(agreed)
                if applied is not None:
                    found = number
                    break
        is_same_everywhere = ranks.reduce(found, lambda numbers: len(set(numbers.values())) == 1)
        return applied if is_same_everywhere else None
