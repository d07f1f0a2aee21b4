"""Add the checksums of the ranks' pieces up to the digests of whole tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from distgroups.base.errors import CheckpointError
from distgroups.base.text import name_list
from distgroups.checkpoint.format.tensor_files import TensorSpec
from distgroups.checkpoint.split.holders import local_layout
from distgroups.checkpoint.state.items import ShardedItem
from distgroups.checkpoint.stored.digests import digest_of
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.checksum import Algorithm, Scan

# `Ranks.all_reduce_sum`, or `Ranks.sum_in_store` in a thread, which must keep off the process group.
SumOverRanks = Callable[[Sequence[int]], list[int]]


class Contribution(NamedTuple):
    """What this rank adds to the digest of one whole tensor. Of replicas, only one adds anything."""

    key: str
    spec: TensorSpec
    checksum: int = 0
    numel: int = 0
    has_nan: bool = False
    has_inf: bool = False

    @classmethod
    def of_scan(cls, key: str, spec: TensorSpec, found: Scan, numel: int) -> Contribution:
        return cls(key, spec, found.checksum, numel, found.has_nan, found.has_inf)


class Total(NamedTuple):
    """What all ranks' contributions to one tensor come to."""

    digest: str
    has_nan: bool  # as far as the ranks looked
    has_inf: bool


def contributions_of(items: Iterable[ShardedItem], scans: Mapping[str, Scan], ranks: Ranks) -> list[Contribution]:
    """`scans` has at least each piece that this rank owns, by key."""
    contributions = []
    for item in items:
        piece = item.owned_piece(ranks)
        if piece is None:
            contributions.append(Contribution(item.key, item.spec))
        else:
            contributions.append(Contribution.of_scan(item.key, item.spec, scans[item.key], piece.region.numel))
    return contributions


def add_up(contributions: Sequence[Contribution], algorithm: Algorithm, sum_over_ranks: SumOverRanks) -> list[Total]:
    """Collective. Every rank lists the same tensors in the same order."""
    numbers = [number for one in contributions for number in (one.checksum, one.numel, one.has_nan, one.has_inf)]
    sums = iter(sum_over_ranks(numbers))
    totals = []
    uncovered = []
    for one in contributions:
        checksum, numel, nan_count, inf_count = itertools.islice(sums, 4)
        totals.append(Total(digest_of(checksum, one.spec, algorithm), nan_count > 0, inf_count > 0))
        if numel != one.spec.numel:
            uncovered.append(one.key)
    if uncovered:
        raise CheckpointError(
            f"The ranks' pieces of {name_list(uncovered)} do not add up to one tensor each. Either the layout's group "
            "leaves out ranks that hold shards, or some have not stepped their optimizer, or ranks keep different "
            "tensors under one name, as experts do. Declare those with "
            f"layout={local_layout(uncovered, [one.key for one in contributions])}, "
            "and give sharded ones their names= or part= too."
        )
    return totals
