"""A tensor that stays where it is stored until a region of it is read.

It is cut into tiles, and each tile is a region of the whole whose elements lie in an `Extent` of a file. A safetensors
file gives one tile. A running checkpoint, DCP and ZeRO give one for each rank, and transformers' original format gives
one for each tensor that is stacked or joined.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from distgroups.base.errors import CheckpointError, DamagedCheckpointError
from distgroups.checkpoint.format.tensor_files import TensorSpec
from distgroups.checkpoint.stored.blocks import Block, Extent, fill_blocks
from distgroups.checkpoint.stored.files import Holder, Memory
from distgroups.sharding.pieces import AnyRegion, BoxPiece, Piece, Region, Shape
from distgroups.sharding.tiles import Cut, Tiling, boxes_of_run

BLOCK_BYTES = 8 << 20  # the most that is looked at in one go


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

    def read_into(self, target: Piece) -> None:
        """Fill a piece with its region, cast to the piece's dtype and device."""
        fill_blocks(self.blocks(target))

    def blocks(self, target: Piece) -> Iterator[Block]:
        """What `read_into` takes, so that the blocks of many tensors can be filled together."""
        for box in target.boxes():
            region, data = box.region, box.data
            if region.numel == 0:
                continue
            if self._run is None and self.cut.frames <= {region.frame}:
                yield from self._from_tiles([box], region.numel)
            elif self._run is None and region.is_one_run and data.is_contiguous():
                parts = [part for frame in self.cut.frames for part in boxes_of_run(box, frame)]
                yield from self._from_tiles(parts, region.numel)
            else:  # it is one run, or boxes of different frames meet in ranges of the flattened tensor
                yield from self._halved(self.extent_of(region), data)

    def in_place(self, region: Region) -> torch.Tensor | None:
        """A region where it is, if that is in memory. It must not be written to."""
        if self._run is None or not isinstance(self._run.holder, Memory):
            return None
        extent = self.extent_of(region)
        elements = extent.holder.elements(extent.start, extent.span(region.sizes), extent.dtype)
        return elements.as_strided(region.sizes, extent.strides).to(self.spec.dtype)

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

    def _from_tiles(self, boxes: list[BoxPiece], numel: int) -> Iterator[Block]:
        """Each box takes what the tiles of its frame have of it."""
        filled = 0
        for box in boxes:
            for number, overlap in self.cut.overlaps(box.region):
                corner = self.cut.regions[number].offsets
                offsets = tuple(offset - first for offset, first in zip(overlap.offsets, corner, strict=True))
                yield from self._halved(self.locate(number).at(offsets), box.part(overlap).data)
                filled += overlap.numel
        if filled < numel:
            raise self.gap_error()

    def _halved(self, extent: Extent, data: torch.Tensor) -> Iterator[Block]:
        """Until each span is a block. For a transposed matrix that means halving the columns."""
        sizes = tuple(data.shape)
        if extent.span(sizes) <= BLOCK_BYTES // extent.dtype.itemsize:
            yield Block(extent, self.spec.dtype, data)
            return
        widest = max(range(len(sizes)), key=lambda dim: (sizes[dim] - 1) * extent.strides[dim])
        half = sizes[widest] // 2
        second = tuple(half if dim == widest else 0 for dim in range(len(sizes)))
        yield from self._halved(extent, data.narrow(widest, 0, half))
        yield from self._halved(extent.at(second), data.narrow(widest, half, sizes[widest] - half))


@functools.lru_cache(maxsize=1024)
def _row_major(shape: Shape) -> Shape:
    return Region.whole(shape).strides
