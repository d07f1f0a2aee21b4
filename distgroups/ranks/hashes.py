"""Tell whether ranks hold the same thing, by sending hashes in place of the thing."""

from __future__ import annotations

import functools
import hashlib
import json
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

from distgroups.ranks.sets import Replicas


def short_hash(data: Any) -> str:
    """A hash of JSON data."""
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()[:24]


@functools.lru_cache(maxsize=256)
def replicas_key(replicas: Replicas) -> str:
    """A short name for a set of replicas, the same on each of them."""
    return short_hash(sorted(replicas or ()))[:16]


def ranks_by_value(values: Mapping[int, Hashable]) -> list[list[int]]:
    """Ranks grouped by equal value. The majority comes first; on a draw, the side with the lowest rank."""
    found = defaultdict(list)
    for rank in sorted(values):
        found[values[rank]].append(rank)
    return sorted(found.values(), key=len, reverse=True)


def agree_by_key(hashes_by_rank: Mapping[int, Mapping[str, str]]) -> bool:
    """Whether all ranks that sent a hash under one key sent the same hash."""
    first_seen: dict[str, str] = {}
    for hashes in hashes_by_rank.values():
        for key, value in hashes.items():
            first_seen.setdefault(key, value)
            if first_seen[key] != value:
                return False
    return True
