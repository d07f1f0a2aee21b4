"""Which random generators a step draws from, and the seeds that make two runs draw alike."""

from __future__ import annotations

import contextlib
import hashlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from distgroups.base.random_state import RandomState as GlobalGenerators
from distgroups.comparing.record import RandomState
from distgroups.ranks.collectives import this_rank

_OWN_GENERATOR = "the script's own torch.Generator"


def seed_process(seed: int) -> None:
    """A script that seeds for itself overrides it."""
    _seed_host(seed)
    torch.manual_seed(seed)


@contextlib.contextmanager
def seeded_for_sample(index: Any) -> Iterator[None]:
    with GlobalGenerators(None).preserved():
        _seed_host(int(_fingerprint(repr(index.item() if hasattr(index, "item") else index).encode())[:8], 16))
        yield


def _seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


class Draws:
    """What loaders draw is left out, since it shows in the samples."""

    def __init__(self) -> None:
        self._generators = GlobalGenerators(None)
        self._states: dict[str, str] | None = None  # None outside a step, and while a loader is at work
        self._drawn: dict[str, str] = {}  # the state before the first draw
        self._at_forward: dict[str, str] = {}

    def begin(self, device: torch.device | None) -> None:
        self._generators = GlobalGenerators(device)
        self._drawn, self._at_forward = {}, {}
        self._states = self._current()

    def at_forward(self) -> None:
        """The states that count are those at the first forward pass. Trainer restores them after it has fetched."""
        self._at_forward = self._at_forward or self._current()

    def end(self) -> list[RandomState]:
        self._pause()
        return [
            RandomState(this_rank(), name, self._at_forward.get(name, state)) for name, state in self._drawn.items()
        ]

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        was_listening = self._states is not None
        self._pause()
        try:
            yield
        finally:
            if was_listening:
                self._states = self._current()

    def draws_from(self, generator: torch.Generator) -> None:
        if self._states is not None and _OWN_GENERATOR not in self._drawn:
            self._drawn[_OWN_GENERATOR] = _fingerprint(generator.get_state())

    def _pause(self) -> None:
        if self._states is not None:
            now = self._current()
            for generator, before in self._states.items():
                if now[generator] != before:
                    self._drawn.setdefault(generator, before)
        self._states = None

    def _current(self) -> dict[str, str]:
        states = self._generators.state_dict()
        return {"torch" if name == "cpu" else name: _fingerprint(state) for name, state in states.items()}


def _fingerprint(state: Any) -> str:
    content = state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)
    return hashlib.sha256(content).hexdigest()[:16]
