"""Which ranks go together for one tensor."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch.distributed as dist

from distgroups.ranks.collectives import this_rank
from distgroups.ranks.sets import Replicas, rank_set


class Spread(NamedTuple):
    """How a tensor is spread over the ranks, as seen from this one."""

    # The ranks over which a backend has sharded or copied it. Others may have a tensor of the same name.
    holders: frozenset[int]
    # The ranks that should hold the same part as this one, whether or not a backend sees to that.
    replicas: Replicas
    # Sets of ranks, this one in each, that all have optimizer state for it if any has. A model has few different sets.
    state_peers: tuple[Replicas, ...]
    # Over which a wrapper keeps it in step, one for each dimension of its grid. Empty if no wrapper does.
    process_groups: tuple[dist.ProcessGroup, ...] = ()
    # Those of `process_groups` whose ranks should see different batches.
    batch_groups: tuple[dist.ProcessGroup, ...] = ()
    # This rank steps some of it, where other ranks may step none and have no state.
    has_own_share_of_state: bool = False

    @classmethod
    def unmanaged(cls, replicas: Replicas) -> Spread:
        """Of a whole tensor that no wrapper manages."""
        return cls(only_this_rank(), replicas, state_peers=(replicas,))

    @classmethod
    def copied(cls, ranks: frozenset[int], process_group: dist.ProcessGroup) -> Spread:
        """Of a whole tensor on each of `ranks`, whose gradients a wrapper reduces over `process_group`."""
        return cls(ranks, ranks, (ranks,), (process_group,), (process_group,))

    def keeps_equal(self, ranks: frozenset[int]) -> bool:
        """Whether a wrapper keeps these replicas equal, so that a difference among them can only be drift."""
        return bool(self.process_groups) and _is_subset(ranks, self.holders)


def only_this_rank() -> frozenset[int]:
    return rank_set([this_rank()])


_is_subset = functools.lru_cache(maxsize=256)(frozenset.issubset)
