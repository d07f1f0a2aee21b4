"""`extra`: the user's own data in a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from distgroups.base.errors import CheckpointError
from distgroups.base.text import listing
from distgroups.checkpoint.format import values
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.hashes import short_hash


def require_storable(extra: Any) -> None:
    """Refuse what would not come back as it is, in any program that opens the checkpoint."""
    if not isinstance(extra, Mapping):
        raise CheckpointError(f'extra is a dict, as in {{"step": 100}}, not a {type(extra).__name__}.')
    remedy = "Pass numbers, text and small arrays, in plain lists, tuples and dicts."
    try:
        class_names = values.class_names(values.encode(dict(extra)))
    except values.UnstorableError as error:
        raise CheckpointError(f"extra cannot be saved: {error}. {remedy}") from error
    if class_names:
        raise CheckpointError(
            f"extra holds a {class_names[0].replace(':', '.')}, so only a program with that class could open the "
            f"checkpoint. {remedy}"
        )


def warn_if_ranks_differ(extra: Any, ranks: Ranks) -> None:
    """Collective. Only the first rank's is stored. The others need not pass any."""
    with ranks.fail_at_next_collective():
        by_key = extra if isinstance(extra, Mapping) else {"": extra}
        hashes = {str(key): _hash(value) for key, value in by_key.items()}
    differing = ranks.reduce(hashes, _keys_unlike_the_first_ranks)
    if differing:
        ranks.warn(
            f"extra differs between ranks in {listing([repr(key) for key in differing])}. "
            f"Only rank {ranks.members[0]}'s is saved, and every rank will get that. Gather the values into a list."
        )


def _hash(value: Any) -> str:
    try:
        return short_hash(values.encode(value))
    except values.UnstorableError:  # so it is not the first rank's, which has been checked
        return type(value).__name__


def _keys_unlike_the_first_ranks(hashes_by_rank: dict[int, dict[str, str]]) -> list[str]:
    stored = hashes_by_rank[min(hashes_by_rank)]
    return sorted({key for hashes in hashes_by_rank.values() for key in hashes if hashes[key] != stored.get(key)})
