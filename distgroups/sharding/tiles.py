"""One tensor as boxes of others: how stacking, joining, splitting and transposing move elements, without any values."""

from __future__ import annotations

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from distgroups.sharding.pieces import BoxPiece, Piece, Region, Shape


def intersection(first: Region, second: Region) -> Region | None:
    """The box that two boxes of one frame have in common, if they have an element."""
    offsets, sizes = [], []
    for start, size, other_start, other_size in zip(
        first.offsets, first.sizes, second.offsets, second.sizes, strict=True
    ):
        offsets.append(max(start, other_start))
        sizes.append(min(start + size, other_start + other_size) - offsets[-1])
        if sizes[-1] <= 0:
            return None
    return Region(first.frame, tuple(offsets), tuple(sizes))


class Cut:
    """The regions that a tensor is cut into. There can be a thousand, so they are sorted to be searched."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self.regions = regions
        by_frame: dict[Shape, dict[int, Region]] = defaultdict(dict)
        for number, region in enumerate(regions):
            by_frame[region.frame][number] = region
        self._indexes = {frame: _Index(frame, its_regions) for frame, its_regions in by_frame.items()}
        self.frames = frozenset(by_frame)

    @classmethod
    @functools.lru_cache(maxsize=1024)
    def whole(cls, shape: Shape) -> Cut:
        return cls([Region.whole(shape)])

    def overlaps(self, box: Region) -> Iterator[tuple[int, Region]]:
        """The number of each region in the box's frame that has elements of it, and those elements."""
        for number in self._indexes[box.frame].near(box) if box.frame in self.frames else ():
            overlap = intersection(self.regions[number], box)
            if overlap is not None:
                yield number, overlap


class _Index:
    """Regions of one frame, in order along the dimension that is cut most often."""

    def __init__(self, frame: Shape, regions: Mapping[int, Region]) -> None:
        self._numbers = list(regions)
        if frame:
            cuts = [len({region.offsets[dim] for region in regions.values()}) for dim in range(len(frame))]
            self._dim = dim = cuts.index(max(cuts))
            self._numbers.sort(key=lambda number: regions[number].offsets[dim])
            self._starts = [regions[number].offsets[dim] for number in self._numbers]
            self._longest = max(region.sizes[dim] for region in regions.values())

    def near(self, box: Region) -> list[int]:
        """The numbers of those that may overlap the box."""
        if not box.frame:
            return self._numbers
        start, size = box.offsets[self._dim], box.sizes[self._dim]
        first = bisect.bisect_right(self._starts, start - self._longest)
        return self._numbers[first : bisect.bisect_left(self._starts, start + size)]


class Tile(NamedTuple):
    """A box of one tensor, `target`, that holds the same elements as a box of the tensor `key`, `source`."""

    key: str
    source: Region
    target: Region
    dims: tuple[int | None, ...]  # for each dimension of the target, the source's. One without a partner has size 1.

    @classmethod
    def whole(cls, key: str, shape: Shape) -> Tile:
        return cls(key, Region.whole(shape), Region.whole(shape), tuple(range(len(shape))))

    def clip(self, box: Region) -> Tile | None:
        """The part whose target lies in the box, if any does."""
        target = intersection(self.target, box)
        return None if target is None else self.part(target)

    def part(self, target: Region) -> Tile:
        """The part for a box that lies in its target."""
        offsets, sizes = list(self.source.offsets), list(self.source.sizes)
        for dim, source_dim in enumerate(self.dims):
            if source_dim is not None:
                offsets[source_dim] += target.offsets[dim] - self.target.offsets[dim]
                sizes[source_dim] = target.sizes[dim]
        return Tile(self.key, Region(self.source.frame, tuple(offsets), tuple(sizes)), target, self.dims)

    def inverse(self, target_key: str) -> Tile:
        target_dims = {source_dim: dim for dim, source_dim in enumerate(self.dims)}
        dims = tuple(target_dims.get(source_dim) for source_dim in range(len(self.source.frame)))
        return Tile(target_key, self.target, self.source, dims)

    def as_source(self, piece: Piece) -> Piece:
        """The memory that a piece of the target has for this tile, as a piece of the source."""
        order = sorted(range(len(self.dims)), key=lambda dim: self.dims[dim] or 0)
        return Piece(self.source, piece.part(self.target).data.permute(order).view(self.source.sizes), piece.replicas)


class Tiling:
    """A whole tensor, as tiles that cover it once."""

    def __init__(self, shape: Shape, tiles: Iterable[Tile]) -> None:
        self.shape = shape
        self.tiles = sorted(tiles, key=lambda tile: tile.target.offsets)

    @classmethod
    def whole(cls, key: str, shape: Shape) -> Tiling:
        return cls(shape, [Tile.whole(key, shape)])

    @functools.cached_property
    def cut(self) -> Cut:
        return Cut([tile.target._replace(frame=self.shape) for tile in self.tiles])

    @property
    def source_shapes(self) -> dict[str, Shape]:
        return {tile.key: tile.source.frame for tile in self.tiles}

    def is_just(self, key: str) -> bool:
        """Whether it is that tensor, unchanged."""
        return self.tiles == [Tile.whole(key, self.shape)]

    def split(self, piece: Piece) -> Iterator[tuple[str, Piece]]:
        """A piece's memory as pieces of the sources, each with its key. Nothing is copied."""
        for box in _as_boxes(piece, self.shape):
            for number, overlap in self.cut.overlaps(box.region):
                tile = self.tiles[number].part(overlap)
                yield tile.key, tile.as_source(box)


def split_pieces(pieces: Mapping[str, Piece], tilings: Mapping[str, Tiling]) -> dict[str, list[Piece]]:
    """The same memory as pieces of the tilings' sources, by key. A piece that has no tiling stays as it is."""
    by_key = defaultdict(list)
    for name, piece in pieces.items():
        for key, part in tilings[name].split(piece) if name in tilings else [(name, piece)]:
            by_key[key].append(part)
    return by_key


def invert(tilings: Mapping[str, Tiling]) -> dict[str, Tiling]:
    """The sources, as tiles of the tensors that were made of them."""
    tiles = defaultdict(list)
    for key, tiling in tilings.items():
        for tile in tiling.tiles:
            tiles[tile.key].append(tile.inverse(key))
    return {key: Tiling(its_tiles[0].target.frame, its_tiles) for key, its_tiles in tiles.items()}


def _as_boxes(piece: Piece, shape: Shape) -> Iterator[BoxPiece]:
    """The piece in the frame `shape`. A flat shard becomes a few boxes: part of a row, whole rows, part of a row."""
    if piece.region.numel == 0:
        return
    for box in piece.boxes():
        if box.region.frame == shape:
            yield box
            continue
        for run in _runs(box):
            yield from boxes_of_run(run, shape)


def boxes_of_run(run: Piece, frame: Shape) -> Iterator[BoxPiece]:
    """The memory of a piece that is one run, as a few boxes in another frame."""
    flat, start = run.data.view(-1), run.region.start
    for box in boxes_of_range(frame, start, min(start + flat.numel(), math.prod(frame))):
        yield BoxPiece(box, flat.narrow(0, box.start - start, box.numel).view(box.sizes), run.replicas)


def boxes_of_range(shape: Shape, start: int, stop: int) -> Iterator[Region]:
    """A range of the flattened tensor as a few boxes in the frame `shape`, in order. Each is one run."""
    while start < stop:
        box = _largest_box(shape, start, stop - start)
        yield box
        start += box.numel


def _runs(piece: BoxPiece) -> Iterable[Piece]:
    return [piece] if piece.region.is_one_run else piece.blocks(piece.region.run_length)


def _largest_box(shape: Shape, start: int, limit: int) -> Region:
    """The largest box that is one run from the flat index `start`, with at most `limit` elements."""
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    offsets = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
    sizes = list(shape)
    for dim, stride in enumerate(strides):
        if start % stride == 0 and stride <= limit:
            sizes[dim] = min(limit // stride, shape[dim] - offsets[dim])
            break
        sizes[dim] = 1
    return Region(shape, offsets, tuple(sizes))
