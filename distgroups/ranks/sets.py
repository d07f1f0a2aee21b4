"""Sets of ranks, which stay cheap to compare among thousands."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Iterable, Mapping

# The global ranks that hold the same part of a tensor, this one included. None means all ranks.
Replicas = frozenset[int] | None


def is_replicated(replicas: Replicas) -> bool:
    return replicas is None or len(replicas) > 1


def rank_set(ranks: Iterable[int]) -> frozenset[int]:
    """Equal sets come back as one object, so that a cache finds them without comparing a thousand ranks."""
    return _first_equal(frozenset(ranks))


@functools.lru_cache(maxsize=1024)
def _first_equal(ranks: frozenset[int]) -> frozenset[int]:
    return ranks


@functools.lru_cache(maxsize=256)
def common_ranks(first: frozenset[int], second: frozenset[int]) -> frozenset[int]:
    return rank_set(first & second)


@functools.lru_cache(maxsize=256)
def first_replica(replicas: Replicas, among: frozenset[int]) -> int:
    """The lowest of the replicas. Its copy is the one that is saved, or counted in a sum."""
    return min(among if replicas is None else among & replicas)


def deal(sizes: Mapping[str, int], ranks: Iterable[int]) -> dict[str, int]:
    """A rank for each key, so that all get about as much: the largest goes to the rank that has least so far."""
    loads = [(0, rank) for rank in sorted(ranks)]
    dealt = {}
    for key in sorted(sizes, key=lambda key: (-sizes[key], key)):
        load, dealt[key] = loads[0]
        heapq.heapreplace(loads, (load + sizes[key], dealt[key]))
    return dealt
