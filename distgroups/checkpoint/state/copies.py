"""Whether ranks that should have the same bytes do. While they agree, only one hash for each set of them is sent."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from distgroups.ranks.collectives import Ranks
from distgroups.ranks.hashes import ranks_by_value, replicas_key, short_hash
from distgroups.ranks.sets import Replicas, is_replicated

_WITNESSES_A_SET = 8
_MAX_WITNESSES = 256

# For each set of replicas that a rank is in, the checksum of each of its copies, by key.
_Sets = Mapping[str, Mapping[str, int]]


class Copy(NamedTuple):
    """This rank's copy of a piece."""

    key: str
    replicas: Replicas
    checksum: int


def differing_copies(copies: Iterable[Copy], ranks: Ranks) -> list[str]:
    """Collective. The keys of the copies that differ between their replicas, or that only some of those have."""
    remaining = list(copies)
    differing: dict[str, None] = {}
    # A few witnesses show some of the keys. Without those, the others may agree.
    while witnesses := ranks.reduce(hash_copies(remaining), _choose_witnesses):
        differing |= dict.fromkeys(
            ranks.reduce(_by_replicas(remaining) if ranks.rank in witnesses else {}, _differing_keys)
        )
        remaining = [copy for copy in remaining if copy.key not in differing]
    return list(differing)


def hash_copies(copies: Iterable[Copy]) -> dict[str, str]:
    """By set of replicas. A caller that has an exchange of its own can send these, and ask `agree_by_key`."""
    return {name: short_hash(sorted(checksums.items())) for name, checksums in _by_replicas(copies).items()}


def _by_replicas(copies: Iterable[Copy]) -> _Sets:
    sets: dict[str, dict[str, int]] = defaultdict(dict)
    for copy in copies:
        if is_replicated(copy.replicas):
            sets[replicas_key(copy.replicas)][copy.key] = copy.checksum
    return sets


def _choose_witnesses(received: Mapping[int, Mapping[str, str]]) -> list[int]:
    """A few ranks from the different sides of each set that disagrees."""
    hashes_by_set: dict[str, dict[int, str]] = defaultdict(dict)
    for rank, hashes in received.items():
        for name, its_hash in hashes.items():
            hashes_by_set[name][rank] = its_hash
    witnesses = []
    for name in sorted(hashes_by_set):
        sides = ranks_by_value(hashes_by_set[name])
        if len(sides) > 1:
            witnesses += [side[0] for side in sides[:_WITNESSES_A_SET]]
    return witnesses[:_MAX_WITNESSES]


def _differing_keys(received: Mapping[int, _Sets]) -> list[str]:
    sides_by_set = defaultdict(list)
    for rank in sorted(received):
        for name, checksums in received[rank].items():
            sides_by_set[name].append(checksums)
    differing = []
    for sides in sides_by_set.values():
        keys = dict.fromkeys(key for side in sides for key in side)
        differing += [key for key in keys if len({side.get(key) for side in sides}) > 1]
    return list(dict.fromkeys(differing))
