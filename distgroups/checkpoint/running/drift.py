"""Notice at every save that replicas have come apart, within the one exchange that training waits for.

Reading them whole would hold up training, so of those that a wrapper keeps equal this takes a sample.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from distgroups.checkpoint.split.replicas import Replicated
from distgroups.checkpoint.state.copies import Copy, hash_copies
from distgroups.ranks.hashes import agree_by_key
from distgroups.sharding.checksum import LATEST, scan
from distgroups.sharding.pieces import Piece

_ELEMENTS = 64  # of each tensor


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
    parts = defaultdict(list)
    for piece in replicated.kept_equal.values():
        if piece.data.numel():
            parts[piece.replicas, piece.data.dtype, piece.data.device].append(_spread_over(piece.data))
    scans = scan(Piece.whole(torch.cat(some)) for some in parts.values())
    sampled = [
        Copy(f"{dtype} {device.type}", replicas, found.checksum)
        for (replicas, dtype, device), found in zip(parts, scans, strict=True)
    ]
    unguarded = [*_copies(replicated.unguarded), *(copy._replace(key=f"{copy.key}/") for copy in replicated.numbers)]
    return Sample(hash_copies(sampled), hash_copies(unguarded), any(one.has_nan for one in scans))


def _copies(pieces: Mapping[str, Piece]) -> Iterable[Copy]:
    checksums = LATEST.checksums(pieces.values())
    return (Copy(key, piece.replicas, one) for (key, piece), one in zip(pieces.items(), checksums, strict=True))


def _spread_over(data: torch.Tensor) -> torch.Tensor:
    numel = data.numel()
    stride = numel // _ELEMENTS | 1  # odd, so that it does not stay in one column
    if data.is_contiguous():
        return data.as_strided(((numel - 1) // stride + 1,), (stride,))
    return data.take(torch.arange(0, numel, stride, device=data.device))


def compare_samples(received: Mapping[int, Any]) -> Drift:
    samples = {rank: Sample(*fields) for rank, fields in received.items()}
    in_kept_equal = not agree_by_key({rank: sample.kept_equal for rank, sample in samples.items()})
    in_unguarded = not agree_by_key({rank: sample.unguarded for rank, sample in samples.items()})
    is_nan_hidden = in_kept_equal and not samples[min(samples)].has_nan
    nan_ranks = sorted(rank for rank, sample in samples.items() if is_nan_hidden and sample.has_nan)
    return Drift(in_kept_equal, in_unguarded, nan_ranks)
