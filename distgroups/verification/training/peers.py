"""Which ranks train a model together, as far as its wrappers say. Nothing is assumed of the others."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch.distributed as dist

from distgroups.backends import LiveModel
from distgroups.ranks.collectives import this_rank
from distgroups.ranks.sets import rank_set


class Peers(NamedTuple):
    ranks: frozenset[int]  # that shard or replicate the model with this one
    batch_ranks: frozenset[int]  # those of them that should each see other data
    uncoupled_names: set[str]  # the parameters that no wrapper keeps alike
    process_groups: frozenset[dist.ProcessGroup]  # the wrappers', that have all of `ranks`


def find_peers(live: LiveModel) -> Peers:
    grids = set()
    batch_grids = set()
    uncoupled_names = set()
    for name, ref in live.parameters.items():
        spread = live.spread(ref.tensor)
        grids.add(spread.process_groups)
        batch_grids.add(spread.batch_groups)
        if not spread.process_groups:
            uncoupled_names.add(name)
    ranks = _largest(grids)
    covering = frozenset(group for grid in grids for group in grid if group.size() == len(ranks) > 1)
    return Peers(ranks, _largest(batch_grids), uncoupled_names, covering)


def _largest(grids: Iterable[Sequence[dist.ProcessGroup]]) -> frozenset[int]:
    return max(map(_ranks_of_grid, grids), key=lambda ranks: (len(ranks), sorted(ranks)), default=_ranks_of_grid(()))


def _ranks_of_grid(process_groups: Sequence[dist.ProcessGroup]) -> frozenset[int]:
    """Each group is the line through this rank along one dimension of the grid."""
    ranks = {this_rank()}
    for process_group in process_groups:
        offsets = [rank - this_rank() for rank in dist.get_process_group_ranks(process_group)]
        ranks = {rank + offset for rank in ranks for offset in offsets}
    return rank_set(ranks)
