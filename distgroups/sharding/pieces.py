"""Where a rank's part of a tensor sits in the whole."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from distgroups.ranks.sets import Replicas, is_replicated

Shape = tuple[int, ...]


class Region(NamedTuple):
    """A box in a tensor that is viewed with the shape `frame`.

    A flat shard is a box in the frame ``(numel,)``, and a DTensor's shard is one in the logical shape. An
    interleaved shard is one in a finer frame: its share of both halves of ``(8,)`` is a box in ``(2, 4)``.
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
    def boxes(self) -> tuple[Region, ...]:
        return (self,)

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def is_whole(self) -> bool:
        return self.sizes == self.frame

    @property
    def strides(self) -> Shape:
        """The row-major strides of the frame."""
        return tuple(math.prod(self.frame[dim + 1 :]) for dim in range(len(self.frame)))

    @property
    def start(self) -> int:
        """The index of the box's first element in the flattened whole."""
        return _dot(self.offsets, self.strides)

    @property
    def span(self) -> int:
        """How many elements of the flattened whole lie from the box's first to its last, both included."""
        if self.numel == 0:
            return 0
        return 1 + _dot([size - 1 for size in self.sizes], self.strides)

    @property
    def run_length(self) -> int:
        """How many elements in a row of the box are also in a row in the flattened whole."""
        return math.prod(self.sizes[self._last_cut_dim :])

    @property
    def is_one_run(self) -> bool:
        return self.run_length == self.numel

    def run_starts(self) -> Iterator[int]:
        """The index in the flattened whole at which each run begins."""
        start = self.start
        outer_strides = self.strides[: self._last_cut_dim]
        outer_sizes = self.sizes[: self._last_cut_dim]
        for index in itertools.product(*map(range, outer_sizes)):
            yield start + _dot(index, outer_strides)

    @property
    def _last_cut_dim(self) -> int:
        return max((dim for dim, size in enumerate(self.sizes) if size != self.frame[dim]), default=0)

    def contains(self, other: Region) -> bool:
        """Whether another box of this frame lies inside it."""
        edges = zip(self.offsets, self.sizes, other.offsets, other.sizes, strict=True)
        return all(start <= inner and inner + length <= start + size for start, size, inner, length in edges)

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        box = tuple(slice(start, start + size) for start, size in zip(self.offsets, self.sizes, strict=True))
        return whole.reshape(self.frame)[box]

    def blocks(self, limit: int) -> Iterator[Region]:
        """Split into boxes that each span at most `limit` elements of the flattened whole."""
        if self.numel == 0:
            return
        if self.numel == 1:
            yield self
            return
        dim = next(dim for dim, size in enumerate(self.sizes) if size > 1)
        stride = math.prod(self.frame[dim + 1 :])
        if self.sizes[dim] * stride <= limit:
            yield self
            return
        step = max(1, limit // stride)
        for start in range(0, self.sizes[dim], step):
            offsets, sizes = list(self.offsets), list(self.sizes)
            offsets[dim] += start
            sizes[dim] = min(step, self.sizes[dim] - start)
            yield from Region(self.frame, tuple(offsets), tuple(sizes)).blocks(limit)


@dataclass(frozen=True)
class Boxes:
    """A part that is no box, such as a flat range of some columns. Its data is flat: one box after another.

    It answers what a `Region` does about size and extent. For anything else, go through its `boxes`.
    """

    boxes: tuple[Region, ...]  # two or more, of one frame, and none empty

    is_whole = False

    @property
    def frame(self) -> Shape:
        return self.boxes[0].frame

    @property
    def numel(self) -> int:
        return sum(box.numel for box in self.boxes)

    @property
    def sizes(self) -> Shape:
        return (self.numel,)

    @property
    def start(self) -> int:
        return min(box.start for box in self.boxes)

    @property
    def span(self) -> int:
        return max(box.start + box.span for box in self.boxes) - self.start

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        return torch.cat([box.cut(whole).reshape(-1) for box in self.boxes])

    def blocks(self, limit: int) -> Iterator[Region]:
        return (block for box in self.boxes for block in box.blocks(limit))


AnyRegion = Region | Boxes


def joined(boxes: Sequence[Region]) -> AnyRegion:
    """The region that one or more boxes make up."""
    return boxes[0] if len(boxes) == 1 else Boxes(tuple(boxes))


def region_to_lists(region: AnyRegion) -> list[list[int]]:
    """For JSON: the frame, and then each box's offsets and sizes."""
    return [list(region.frame), *(list(field) for box in region.boxes for field in (box.offsets, box.sizes))]


def region_from_lists(lists: Sequence[Sequence[int]]) -> AnyRegion:
    frame, *fields = map(tuple, lists)
    return joined([Region(frame, offsets, sizes) for offsets, sizes in zip(fields[::2], fields[1::2], strict=True)])


class Piece(NamedTuple):
    """This rank's part of a tensor.

    `data` has the shape ``region.sizes`` and is the live memory: writing to it changes the tensor.
    A rank that is not among the `replicas` has a spare copy, which is written to but never saved or counted.
    """

    region: AnyRegion
    data: torch.Tensor
    replicas: Replicas = None

    @classmethod
    def whole(cls, tensor: torch.Tensor, replicas: Replicas = None) -> Piece:
        return cls(Region.whole(tensor.shape), tensor.detach(), replicas)

    @property
    def is_replicated(self) -> bool:
        return is_replicated(self.replicas)

    def boxes(self) -> Iterator[BoxPiece]:
        """The same memory, a box at a time. Nearly every piece is just one."""
        if isinstance(self.region, Region):
            yield BoxPiece(self.region, self.data, self.replicas)
            return
        boxes = self.region.boxes
        for box, data in zip(boxes, self.data.split([box.numel for box in boxes]), strict=True):
            yield BoxPiece(box, data.view(box.sizes), self.replicas)

    def blocks(self, limit: int) -> Iterator[BoxPiece]:
        """Split into boxes that each span at most `limit` elements of the flattened whole."""
        return (box.part(block) for box in self.boxes() for block in box.region.blocks(limit))

    def part(self, region: Region) -> BoxPiece:
        """The same memory, narrowed to a box that lies inside one of this piece's."""
        if isinstance(self.region, Boxes):
            return next(box for box in self.boxes() if box.region.contains(region)).part(region)
        data = self.data
        for dim, size in enumerate(region.sizes):
            if size != self.region.sizes[dim]:
                data = data.narrow(dim, region.offsets[dim] - self.region.offsets[dim], size)
        return BoxPiece(region, data, self.replicas)


class BoxPiece(Piece):
    """A piece that is known to be one box."""

    __slots__ = ()
    region: Region


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The elements' bytes in row-major order. A view if the tensor is contiguous."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # A tensor of one element counts as contiguous with any stride, which `view` then rejects.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dot(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(a * b for a, b in zip(first, second, strict=True))


def host_memory(data: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, for as long as the caller keeps the tensor.

    `Tensor.numpy()` would do, but leaves the storage unable to resize for ever, which FSDP and observers need.
    """
    if data.nbytes and not (data.is_cpu and data.is_contiguous() and data.data_ptr()):
        raise ValueError(f"a {type(data).__name__} on {data.device} is not one run of host memory")
    return memoryview((ctypes.c_ubyte * data.nbytes).from_address(data.data_ptr())).cast("B")


def has_own_memory(tensor: torch.Tensor) -> bool:
    """False of a sparse or quantized tensor, and of a subclass that only wraps others, as torchao's do."""
    if tensor.layout != torch.strided or tensor.is_quantized:
        return False
    return not is_made_of_others(tensor) and (tensor.numel() == 0 or tensor.data_ptr() != 0)


def is_made_of_others(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__")
