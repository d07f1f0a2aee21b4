"""Notice at every save that replicas have come apart, within the one exchange that training waits for.

Reading them whole would hold up training, so of those that a wrapper keeps equal this takes a sample.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from distgroups.checkpoint.split.replicas import Replicated
from distgroups.checkpoint.state.copies import Copy, hash_copies
from distgroups.ranks.hashes import agree_by_key
from distgroups.sharding.checksum import LATEST, scan
from distgroups.sharding.pieces import Piece
from distgroups.sharding.samples import sample


class Sample(NamedTuple):
    """Of one rank's replicated pieces. The hashes are by set of replicas."""

    kept_equal: dict[str, str]
    unguarded: dict[str, str]  # of all their bytes, since a difference here may be all that a rank has learnt
    has_nan: bool


class Drift(NamedTuple):
    """What the samples of all ranks show."""

    in_kept_equal: bool
    in_unguarded: bool
    nan_ranks: list[int]  # empty if they agree, or if the lowest rank has NaN too and so the checkpoint shows it


def take_sample(replicated: Replicated) -> Sample:
    by_replicas = defaultdict(list)
    for piece in replicated.kept_equal.values():
        by_replicas[piece.replicas].append(piece.data)
    samples = [Piece.whole(one, replicas) for replicas, tensors in by_replicas.items() for one in sample(tensors)]
    scans = scan(samples)
    sampled = [
        Copy(f"{piece.data.dtype} {piece.data.device.type}", piece.replicas, found.checksum)
        for piece, found in zip(samples, scans, strict=True)
    ]
    unguarded = [*_copies(replicated.unguarded), *(copy._replace(key=f"{copy.key}/") for copy in replicated.numbers)]
    return Sample(hash_copies(sampled), hash_copies(unguarded), any(one.has_nan for one in scans))


def _copies(pieces: Mapping[str, Piece]) -> Iterable[Copy]:
    checksums = LATEST.checksums(pieces.values())
    return (Copy(key, piece.replicas, one) for (key, piece), one in zip(pieces.items(), checksums, strict=True))


def compare_samples(received: Mapping[int, Any]) -> Drift:
    samples = {rank: Sample(*fields) for rank, fields in received.items()}
    in_kept_equal = not agree_by_key({rank: one.kept_equal for rank, one in samples.items()})
    in_unguarded = not agree_by_key({rank: one.unguarded for rank, one in samples.items()})
    is_nan_hidden = in_kept_equal and not samples[min(samples)].has_nan
    nan_ranks = sorted(rank for rank, one in samples.items() if is_nan_hidden and one.has_nan)
    return Drift(in_kept_equal, in_unguarded, nan_ranks)
