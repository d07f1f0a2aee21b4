"""Where a rank's part of a tensor sits in the whole."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

Shape = tuple[int, ...]


class Region(NamedTuple):
    """A box in a tensor that is viewed with the shape `frame`.

    A flat shard is a box in the frame ``(numel,)``; a DTensor's shard is one in the logical shape.
    """

    frame: Shape
    offsets: Shape
    sizes: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Region:
        return cls(tuple(shape), (0,) * len(shape), tuple(shape))

    @classmethod
    def flat(cls, total: int, start: int, length: int) -> Region:
        return cls((total,), (start if length else 0,), (length,))

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def is_whole(self) -> bool:
        return self.sizes == self.frame

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        box = tuple(slice(start, start + size) for start, size in zip(self.offsets, self.sizes, strict=True))
        return whole.reshape(self.frame)[box]

    @property
    def run_length(self) -> int:
        """How many elements in a row of the box are also in a row in the flattened whole."""
        return math.prod(self.sizes[self._last_cut :])

    def run_starts(self) -> Iterator[int]:
        """The flat index, in the whole, at which each run begins."""
        strides = [math.prod(self.frame[dim + 1 :]) for dim in range(len(self.frame))]
        first = sum(offset * stride for offset, stride in zip(self.offsets, strides, strict=True))
        for index in itertools.product(*map(range, self.sizes[: self._last_cut])):
            yield first + sum(i * stride for i, stride in zip(index, strides, strict=False))

    @property
    def _last_cut(self) -> int:
        return max((dim for dim, size in enumerate(self.sizes) if size != self.frame[dim]), default=0)


class Piece(NamedTuple):
    """This rank's part of a tensor.

    `data` has the shape ``region.sizes`` and is the live memory: writing to it changes the tensor.
    `holders` are the global ranks that hold the same part, this one included; None means all of them.
    """

    region: Region
    data: torch.Tensor
    holders: frozenset[int] | None = None

    @classmethod
    def whole(cls, tensor: torch.Tensor, holders: frozenset[int] | None = None) -> Piece:
        return cls(Region.whole(tensor.shape), tensor.detach(), holders)

    @property
    def is_replicated(self) -> bool:
        return self.holders is None or len(self.holders) > 1

    def blocks(self, limit: int) -> Iterator[Piece]:
        """Split into pieces that each span at most `limit` elements of the flattened whole."""
        frame, offsets, sizes = self.region
        if not self.region.numel:
            return
        dim = next((dim for dim, size in enumerate(sizes) if size > 1), None)
        if dim is None or sizes[dim] * (stride := math.prod(frame[dim + 1 :])) <= limit:
            yield self
            return
        step = max(1, limit // stride)
        for start in range(0, sizes[dim], step):
            data = self.data.narrow(dim, start, min(step, sizes[dim] - start))
            moved = (*offsets[:dim], offsets[dim] + start, *offsets[dim + 1 :])
            yield from Piece(Region(frame, moved, tuple(data.shape)), data, self.holders).blocks(limit)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The elements' bytes in row-major order. A view if the tensor is contiguous."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # A tensor of one element counts as contiguous with any stride, which `view` then rejects.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
