"""The random number generators that a process has without asking for one."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch


class RandomState:
    """Python's, NumPy's, torch's, and that of the accelerator that this rank computes on."""

    def __init__(self, device: torch.device | None) -> None:
        self._device = None if device is None or device.type == "cpu" else device

    def state_dict(self) -> dict[str, Any]:
        version, words, next_gauss = random.getstate()
        state = {
            "python": (version, np.array(words, dtype=np.uint32), next_gauss),
            "numpy": np.random.get_state(legacy=False),
            "cpu": torch.get_rng_state(),
        }
        if self._device is not None:
            state[self._device.type] = torch.get_device_module(self._device).get_rng_state(self._device)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        version, words, next_gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), next_gauss))
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["cpu"])
        if self._device is not None and self._device.type in state:
            torch.get_device_module(self._device).set_rng_state(state[self._device.type], self._device)

    @contextlib.contextmanager
    def preserved(self, generators: Sequence[torch.Generator] = ()) -> Iterator[None]:
        """What the block draws, from these and from `generators`, is given back."""
        before = self.state_dict()
        generators_before = [generator.get_state() for generator in generators]
        try:
            yield
        finally:
            self.load_state_dict(before)
            for generator, state in zip(generators, generators_before, strict=True):
                generator.set_state(state)


class GeneratorState:
    """A `torch.Generator`, which has no `state_dict`."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator

    def state_dict(self) -> dict[str, Any]:
        return {"state": self.generator.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.generator.set_state(state["state"])
