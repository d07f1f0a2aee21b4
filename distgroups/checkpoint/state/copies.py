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
    sets = _by_replicas(copies)
    witnesses = ranks.reduce(_hashes(sets), _choose_witnesses)
    if not witnesses:
        return []
    return ranks.reduce(sets if ranks.rank in witnesses else {}, _differing_keys)


def hash_copies(copies: Iterable[Copy]) -> dict[str, str]:
    """For a caller that has an exchange of its own, in which `agree_by_key` then says whether all agree."""
    return _hashes(_by_replicas(copies))


def _by_replicas(copies: Iterable[Copy]) -> _Sets:
    sets: dict[str, dict[str, int]] = defaultdict(dict)
    for copy in copies:
        if is_replicated(copy.replicas):
            sets[replicas_key(copy.replicas)][copy.key] = copy.checksum
    return sets


def _hashes(sets: _Sets) -> dict[str, str]:
    return {name: short_hash(sorted(checksums.items())) for name, checksums in sets.items()}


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
