"""Tilings, as a manifest records them."""

from __future__ import annotations

from collections.abc import Mapping

from distgroups.checkpoint.format.manifest import SavedTile, SavedTiling
from distgroups.sharding.pieces import Region
from distgroups.sharding.tiles import Tile, Tiling


def record_tiling(tiling: Tiling) -> SavedTiling:
    tiles = [
        SavedTile(
            key=tile.key,
            stored_shape=list(tile.source.frame),
            stored_offsets=list(tile.source.offsets),
            offsets=list(tile.target.offsets),
            sizes=list(tile.target.sizes),
            dims=list(tile.dims),
        )
        for tile in tiling.tiles
    ]
    return SavedTiling(shape=list(tiling.shape), tiles=tiles)


def restore_tilings(saved: Mapping[str, SavedTiling]) -> dict[str, Tiling]:
    return {
        name: Tiling(tuple(tiling.shape), [_restore_tile(tile, tiling) for tile in tiling.tiles])
        for name, tiling in saved.items()
    }


def _restore_tile(tile: SavedTile, tiling: SavedTiling) -> Tile:
    size_of = dict(zip(tile.dims, tile.sizes, strict=True))
    stored_sizes = tuple(size_of.get(dim, 1) for dim in range(len(tile.stored_shape)))
    source = Region(tuple(tile.stored_shape), tuple(tile.stored_offsets), stored_sizes)
    return Tile(tile.key, source, Region(tuple(tiling.shape), tuple(tile.offsets), tuple(tile.sizes)), tuple(tile.dims))
