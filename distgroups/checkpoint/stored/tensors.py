"""A tensor that stays where it is stored until a region of it is read.

It is cut into tiles, and each tile is a region of the whole whose elements lie in an `Extent` of a file. A safetensors
file gives one tile. A running checkpoint, DCP and ZeRO give one for each rank, and transformers' original format gives
one for each tensor that is stacked or joined.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from distgroups.base.errors import CheckpointError, DamagedCheckpointError
from distgroups.checkpoint.format.tensor_files import TensorSpec
from distgroups.checkpoint.stored.files import File, Holder, Memory
from distgroups.sharding.pieces import AnyRegion, BoxPiece, Piece, Region, Shape
from distgroups.sharding.tiles import Cut, Tiling, boxes_of_run

BLOCK_BYTES = 8 << 20  # the most that is looked at in one go


class Extent(NamedTuple):
    """Where the elements of a box lie."""

    holder: Holder
    start: int  # the first element's byte
    dtype: torch.dtype
    strides: Shape

    def at(self, offsets: Shape) -> Extent:
        """That of a box which begins at these offsets inside this one."""
        skipped = sum(map(operator.mul, offsets, self.strides))
        return Extent(self.holder, self.start + skipped * self.dtype.itemsize, self.dtype, self.strides)

    def span(self, sizes: Shape) -> int:
        """How many elements lie from the first to the last of a box that is not empty, both included."""
        return 1 + sum(map(operator.mul, sizes, self.strides)) - sum(self.strides)

    def is_one_run(self, sizes: Shape) -> bool:
        """Whether a box lies in row-major order, without gaps."""
        length = 1
        for size, stride in zip(sizes[::-1], self.strides[::-1], strict=True):
            if size > 1 and stride != length:
                return False
            length *= size
        return True


def _has_gap() -> CheckpointError:
    return DamagedCheckpointError("The checkpoint does not list all parts of a tensor. Copy all of it again.")


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """Names that are tied share one object."""

    spec: TensorSpec  # the elements are cast to its dtype as they are read
    cut: Cut  # the tiles' regions
    locate: Callable[[int], Extent]  # a tile's extent, by its number. So a rank of a large job opens few files.
    gap_error: Callable[[], CheckpointError] = _has_gap

    @classmethod
    def whole(cls, shape: Shape, extent: Extent) -> StoredTensor:
        return cls(TensorSpec(shape, extent.dtype), Cut.whole(shape), lambda number: extent)

    @classmethod
    def in_order(cls, spec: TensorSpec, holder: Holder, start: int) -> StoredTensor:
        """One that is stored whole, in row-major order."""
        return cls.whole(spec.shape, Extent(holder, start, spec.dtype, _row_major(spec.shape)))

    @classmethod
    def in_memory(cls, tensor: torch.Tensor) -> StoredTensor:
        return cls.whole(tuple(tensor.shape), Extent(Memory(tensor), 0, tensor.dtype, tensor.stride()))

    @classmethod
    def made_of(cls, tiling: Tiling, others: Mapping[str, StoredTensor]) -> StoredTensor:
        """`others` has each tensor that the tiling names, in its shape and all in one dtype."""
        first_key = tiling.tiles[0].key
        if tiling.is_just(first_key):
            return others[first_key]

        def locate(number: int) -> Extent:
            tile = tiling.tiles[number]
            extent = others[tile.key].extent_of(tile.source)
            return extent._replace(strides=tuple(0 if dim is None else extent.strides[dim] for dim in tile.dims))

        return cls(TensorSpec(tiling.shape, others[first_key].spec.dtype), tiling.cut, locate)

    def to(self, dtype: torch.dtype) -> StoredTensor:
        return replace(self, spec=self.spec._replace(dtype=dtype))

    def read(self, region: AnyRegion | None = None) -> torch.Tensor:
        """A region, or else the whole tensor, in memory of its own."""
        region = region or Region.whole(self.spec.shape)
        data = torch.empty(region.sizes, dtype=self.spec.dtype, device="cpu")
        self.read_into(Piece(region, data))
        return data

    def stream(self, region: AnyRegion | None = None) -> Iterator[BoxPiece]:
        """A region, or else the whole tensor, a block at a time and in order. Its memory must not be written to."""
        region = region or Region.whole(self.spec.shape)
        for block in region.blocks(BLOCK_BYTES // self.spec.dtype.itemsize):
            if self._run is None:
                yield BoxPiece(block, self.read(block))
            else:
                yield BoxPiece(block, self._values(self.extent_of(block), block.sizes))

    def read_into(self, target: Piece) -> None:
        """Fill a piece with its region, cast to the piece's dtype and device."""
        for box in target.boxes():
            self._read_box(box)

    def _read_box(self, target: BoxPiece) -> None:
        region, data = target.region, target.data
        if region.numel == 0:
            return
        if self._run is not None:
            self._copy(self.extent_of(region), data)
        elif self.cut.frames <= {region.frame}:
            self._fill([target], region.numel)
        elif region.is_one_run and data.is_contiguous():
            self._fill([box for frame in self.cut.frames for box in boxes_of_run(target, frame)], region.numel)
        else:  # boxes of different frames meet in ranges of the flattened tensor
            self._copy(self.extent_of(region), data)

    def extent_of(self, region: Region) -> Extent:
        """In the file if the whole is one run there, and otherwise in this tensor's `elements`."""
        holder, start, dtype, _ = self._run or Extent(self, 0, self.spec.dtype, ())
        return Extent(holder, start, dtype, _row_major(region.frame)).at(region.offsets)

    def elements(self, start: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        """It is a `Holder` of its own elements, as if they were one run."""
        return self.read(Region.flat(self.spec.numel, start // dtype.itemsize, count))

    @functools.cached_property
    def _run(self) -> Extent | None:
        """The one tile, if the whole is stored in row-major order. That serves a region of any frame."""
        if len(self.cut.regions) != 1 or self.cut.regions[0].numel != self.spec.numel:
            return None
        extent = self.locate(0)
        return extent if extent.is_one_run(self.cut.regions[0].sizes) else None

    def _values(self, extent: Extent, sizes: Shape) -> torch.Tensor:
        """A box of several runs is read with the gaps between them."""
        box = extent.holder.elements(extent.start, extent.span(sizes), extent.dtype).as_strided(sizes, extent.strides)
        return box if extent.dtype == self.spec.dtype else box.to(self.spec.dtype)

    def _fill(self, boxes: list[BoxPiece], numel: int) -> None:
        """Each box takes what the tiles of its frame have of it."""
        filled = 0
        for box in boxes:
            for number, overlap in self.cut.overlaps(box.region):
                corner = self.cut.regions[number].offsets
                offsets = tuple(offset - first for offset, first in zip(overlap.offsets, corner, strict=True))
                self._copy(self.locate(number).at(offsets), box.part(overlap).data)
                filled += overlap.numel
        if filled < numel:
            raise self.gap_error()

    def _copy(self, extent: Extent, data: torch.Tensor) -> None:
        sizes = tuple(data.shape)
        is_uncast = extent.dtype == self.spec.dtype == data.dtype
        if isinstance(extent.holder, File) and is_uncast and extent.is_one_run(sizes) and _is_plain_memory(data):
            extent.holder.fill(extent.start, data)
        elif extent.span(sizes) <= BLOCK_BYTES // extent.dtype.itemsize:
            data.copy_(self._values(extent, sizes))
        else:  # halve the span, which for a transposed matrix means halving the columns
            widest = max(range(len(sizes)), key=lambda dim: (sizes[dim] - 1) * extent.strides[dim])
            half = sizes[widest] // 2
            second = tuple(half if dim == widest else 0 for dim in range(len(sizes)))
            self._copy(extent, data.narrow(widest, 0, half))
            self._copy(extent.at(second), data.narrow(widest, half, sizes[widest] - half))


@functools.lru_cache(maxsize=1024)
def _row_major(shape: Shape) -> Shape:
    return Region.whole(shape).strides


def _is_plain_memory(data: torch.Tensor) -> bool:
    return type(data) is torch.Tensor and data.is_cpu and data.is_contiguous() and not data.is_conj()
