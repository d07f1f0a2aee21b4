"""Add the checksums of the ranks' pieces up to the digests of whole tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from distgroups.base.errors import CheckpointError
from distgroups.base.text import name_list
from distgroups.checkpoint.format.tensor_files import TensorSpec
from distgroups.checkpoint.split.holders import local_layout
from distgroups.checkpoint.stored.digests import digest_of
from distgroups.sharding.checksum import Algorithm, scan
from distgroups.sharding.pieces import Piece

# `Ranks.all_reduce_sum`, or `Ranks.sum_in_store` in a thread, which must keep off the process group.
SumOverRanks = Callable[[Sequence[int]], list[int]]


class Summand(NamedTuple):
    """What one piece adds to the digest of its whole tensor."""

    numel: int
    checksum: int
    has_nan: bool = False
    has_inf: bool = False


class Total(NamedTuple):
    """What the pieces of one tensor come to."""

    digest: str
    has_nan: bool  # as far as the ranks looked
    has_inf: bool


def scan_pieces(pieces: Mapping[str, Piece]) -> dict[str, Summand]:
    scans = scan(pieces.values())
    return {key: Summand(piece.region.numel, *found) for (key, piece), found in zip(pieces.items(), scans, strict=True)}


def add_up(
    specs: Mapping[str, TensorSpec], own: Mapping[str, Summand], algorithm: Algorithm, sum_over_ranks: SumOverRanks
) -> dict[str, Total]:
    """Collective. `specs` are the same on every rank, and in one order. Of replicas, only one has a summand."""
    nothing = Summand(numel=0, checksum=0)
    sums = iter(sum_over_ranks([number for key in specs for number in own.get(key, nothing)]))
    totals = {}
    uncovered = []
    for key, spec in specs.items():
        numel, checksum, nan_count, inf_count = itertools.islice(sums, len(nothing))
        totals[key] = Total(digest_of(checksum, spec, algorithm), nan_count > 0, inf_count > 0)
        if numel != spec.numel:
            uncovered.append(key)
    if uncovered:
        raise CheckpointError(
            f"The ranks' pieces of {name_list(uncovered)} do not add up to one tensor each. Either the layout's group "
            "leaves out ranks that hold shards, or some have not stepped their optimizer, or ranks keep different "
            "tensors under one name, as experts do. Declare those with "
            f"layout={local_layout(uncovered, specs)}, and give sharded ones their names= or part= too."
        )
    return totals
