"""Digests of whole tensors, from the pieces that ranks hold or from a checkpoint's bytes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from distgroups.base.errors import CheckpointError
from distgroups.base.text import name_list
from distgroups.checkpoint.holders import local_layout
from distgroups.checkpoint.model_state import ShardedItem
from distgroups.checkpoint.progress import Progress
from distgroups.checkpoint.stored.source import Source
from distgroups.checkpoint.tensor_files import TensorSpec
from distgroups.sharding.checksum import Algorithm, Scan
from distgroups.sharding.pieces import Piece, Region, dtype_name
from distgroups.sharding.ranks import Ranks


class Contribution(NamedTuple):
    """What this rank adds to the digest of one whole tensor. Of replicas, only the first adds anything."""

    key: str
    spec: TensorSpec
    checksum: int = 0
    numel: int = 0
    has_nan: bool = False
    has_inf: bool = False


class Total(NamedTuple):
    """What all ranks' contributions to one tensor come to."""

    key: str
    digest: str
    has_nan: bool  # as far as the ranks looked
    has_inf: bool


class StoredRegion(NamedTuple):
    source: Source
    key: str
    region: Region

    @classmethod
    def whole(cls, source: Source, key: str) -> StoredRegion:
        return cls(source, key, Region.whole(source.specs[key].shape))

    @property
    def spec(self) -> TensorSpec:
        return self.source.specs[self.key]

    @property
    def nbytes(self) -> int:
        return self.region.numel * self.spec.dtype.itemsize


def contributions_of(items: Iterable[ShardedItem], scans: Mapping[str, Scan], ranks: Ranks) -> list[Contribution]:
    """`scans` has at least each piece that this rank owns, by key."""
    contributions = []
    for item in items:
        piece = item.owned_piece(ranks)
        if piece is None:
            contributions.append(Contribution(item.key, item.spec))
        else:
            found = scans[item.key]
            contributions.append(
                Contribution(item.key, item.spec, found.checksum, piece.region.numel, found.has_nan, found.has_inf)
            )
    return contributions


def add_up(
    contributions: Sequence[Contribution], algorithm: Algorithm, ranks: Ranks, device: torch.device | None
) -> list[Total]:
    """One all-reduce. Every rank lists the same tensors in the same order."""
    numbers = [number for one in contributions for number in (one.checksum, one.numel, one.has_nan, one.has_inf)]
    sums = iter(ranks.all_reduce_sum(numbers, device))
    totals = []
    uncovered = []
    for one in contributions:
        checksum, numel, nan_count, inf_count = itertools.islice(sums, 4)
        totals.append(Total(one.key, _finish(checksum, one.spec, algorithm), nan_count > 0, inf_count > 0))
        if numel != one.spec.numel:
            uncovered.append(one.key)
    if uncovered:
        raise CheckpointError(
            f"The ranks' pieces of {name_list(uncovered)} do not add up to one tensor each. "
            "Either group= leaves out ranks that hold shards, or ranks keep different tensors under one name, "
            f"as experts do. Declare those with layout={local_layout(uncovered, [one.key for one in contributions])}, "
            "and give sharded ones their names= or part= too."
        )
    return totals


def stored_digests(
    source: Source, keys: Iterable[str], algorithm: Algorithm, progress: Progress | None = None
) -> dict[str, str]:
    """Computed from the bytes, not taken from the manifest."""
    regions = [StoredRegion.whole(source, key) for key in keys]
    sums = stored_checksums(regions, algorithm, progress)
    return {one.key: _finish(total, one.spec, algorithm) for one, total in zip(regions, sums, strict=True)}


def stored_checksums(
    regions: Sequence[StoredRegion], algorithm: Algorithm, progress: Progress | None = None
) -> list[int]:
    """The checksum of each region. All their blocks go through the kernel as one batch."""
    owners = []  # for each block, the number of its region

    def blocks() -> Iterator[Piece]:
        for number, stored in enumerate(regions):
            for block in stored.source.stream(stored.key, stored.region):
                owners.append(number)
                yield block
            if progress is not None:
                progress.advance(stored.nbytes)

    block_sums = algorithm.checksums(blocks())
    totals = [0] * len(regions)
    for number, block_sum in zip(owners, block_sums, strict=True):
        totals[number] = (totals[number] + block_sum) % algorithm.modulus
    return totals


def _finish(checksum: int, spec: TensorSpec, algorithm: Algorithm) -> str:
    return algorithm.finish(checksum, dtype_name(spec.dtype), spec.shape)
