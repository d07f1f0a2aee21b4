"""Which ranks see the same folder: all of them on a shared storage, and those of one node on its own disk."""

from __future__ import annotations

import secrets
from typing import NamedTuple

from distgroups.checkpoint.format.run_manifest import SEEN_BY
from distgroups.checkpoint.storage.interface import Storage, explained
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.sets import rank_set


class Disk(NamedTuple):
    """This rank's view of the storage."""

    ranks: frozenset[int]  # those that have the same
    first_rank: int  # the lowest of them, which writes the manifest there and removes old checkpoints
    is_shared_by_all: bool


def find_disk(folder: Storage, ranks: Ranks) -> Disk:
    """Collective, by empty files with new names. Only ranks that miss the first rank's file list the folder."""
    first_rank = ranks.members[0]
    prefix = f".{SEEN_BY}{secrets.token_hex(6)}-"
    with ranks.fail_at_next_collective(long_running=True), explained("save to", folder):
        if ranks.is_first:
            folder.make_folder()
            folder.write_bytes(f"{prefix}{ranks.rank}", b"")
    prefix = ranks.broadcast(prefix)
    marker = f"{prefix}{ranks.rank}"
    with ranks.fail_together(long_running=True), explained("save to", folder):
        is_with_first = folder.exists(f"{prefix}{first_rank}")
        if not is_with_first:
            folder.make_folder()
            folder.write_bytes(marker, b"")
    with ranks.fail_at_next_collective(long_running=True), explained("save to", folder):
        if not is_with_first:
            seen = [int(name.removeprefix(prefix)) for name in folder.list_files() if name.startswith(prefix)]
            first_rank = min(seen, default=ranks.rank)
    first_ranks = ranks.gather(first_rank)
    with ranks.fail_at_next_collective(long_running=True), explained("save to", folder):
        if ranks.is_first or not is_with_first:
            folder.remove([marker])
    sharers = rank_set(rank for rank, its_first in first_ranks.items() if its_first == first_rank)
    return Disk(sharers, first_rank, len(sharers) == ranks.size)
