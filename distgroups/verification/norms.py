"""The norms of what one rank holds, and how far a step moves it. Nothing here is collective."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

import torch

from distgroups.backends import LiveModel, OptimizerAdapter, OptimizerParam
from distgroups.sharding.pieces import Piece
from distgroups.verification.training import samples

Key = TypeVar("Key", bound=Hashable)
Reader = Callable[[], Piece]  # a wrapper may move a tensor's memory, so it is found anew each time

_BLOCK_ELEMENTS = 1 << 22
_FEWEST_SAMPLED = 256  # of one tensor, however large the others are


class Norms(Generic[Key]):
    """Adds up norms in float64, a block at a time: bf16 would round a long sum away, and a copy would not fit."""

    def __init__(self) -> None:
        self._block_norms: dict[Key, list[torch.Tensor]] = defaultdict(list)
        self._scratch: dict[torch.device, torch.Tensor] = {}

    def add(self, key: Key, data: torch.Tensor, scale: float | torch.Tensor = 1.0) -> None:
        """`data` is `scale` times what is meant."""
        block_norms = self._block_norms[key]  # an empty shard gives a norm of 0
        for block in Piece.whole(_real_values(data)).blocks(_BLOCK_ELEMENTS):
            norm = torch.linalg.vector_norm(self._in_float64(block.data))
            block_norms.append(norm / (scale.to(norm.device) if isinstance(scale, torch.Tensor) else scale))

    def _in_float64(self, block: torch.Tensor) -> torch.Tensor:
        """Always in one buffer. With a new one for each block, the norms between them keep the heap from shrinking."""
        if block.device not in self._scratch:
            self._scratch[block.device] = torch.empty(_BLOCK_ELEMENTS, dtype=torch.float64, device=block.device)
        return self._scratch[block.device].narrow(0, 0, block.numel()).view(block.shape).copy_(block)

    def totals(self) -> dict[Key, float]:
        return {key: math.hypot(*_to_host(norms)) for key, norms in self._block_norms.items()}


def stepped_weights(live: LiveModel, optimizer: OptimizerAdapter, held: OptimizerParam) -> Reader:
    """Of the master copy, if there is one. In bf16 most of an update would be rounded away, or rounded up."""
    if held.has_master and optimizer.why_state_unreadable() is None:
        return held.stepped_piece
    return functools.partial(live.piece, held.param)


class Moved(NamedTuple):
    weight_norm: float  # before the move
    update_norm: float


class WeightSample:
    """Evenly spaced elements of some weights, in host memory. If there are at most `most_elements`, it has them all."""

    def __init__(self, readers: Mapping[str, Reader], most_elements: int) -> None:
        self._readers = readers
        self._sizes = {name: _real_values(read().data).numel() for name, read in readers.items()}
        self._usual_stride = math.ceil(sum(self._sizes.values()) / most_elements)
        self._before = self._read()

    def moved(self) -> dict[str, Moved]:
        """Since it was taken, by name."""
        found = {}
        for name, after in self._read().items():
            before = self._before[name].double()
            to_whole = math.sqrt(self._sizes[name] / max(1, before.numel()))
            found[name] = Moved(float(before.norm()) * to_whole, float((after.double() - before).norm()) * to_whole)
        return found

    def _read(self) -> dict[str, torch.Tensor]:
        return samples.to_host({name: self._sample(_real_values(read().data)) for name, read in self._readers.items()})

    def _sample(self, data: torch.Tensor) -> torch.Tensor:
        stride = min(self._usual_stride, data.numel() // _FEWEST_SAMPLED)
        stride |= 1  # an even one would meet the same few columns of a matrix
        chosen = data.reshape(-1)[::stride]
        return chosen if data.is_contiguous() else chosen.clone()  # which frees the copy that `reshape` has made


def _to_host(scalars: Iterable[torch.Tensor]) -> list[float]:
    """In any order, with one wait for each device."""
    by_device = defaultdict(list)
    for scalar in scalars:
        by_device[scalar.device].append(scalar)
    return [value for some in by_device.values() for value in torch.stack(some).tolist()]


def _real_values(data: torch.Tensor) -> torch.Tensor:
    if data.is_sparse:
        data = data.coalesce().values()
    if data.is_complex():
        data = torch.view_as_real(data)
    return data.cpu() if data.is_mps else data  # MPS has no float64
