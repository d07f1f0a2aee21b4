"""Work out, without a collective, where each tensor that must be whole lies and who will step it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from distgroups.backends import LiveModel, OptimizerAdapter, OptimizerParam
from distgroups.catalog import Catalog
from distgroups.optim.owners import Load, Owners, work_of
from distgroups.planning.matrices import matrices_of
from distgroups.ranks.collectives import this_rank
from distgroups.sharding.pieces import Shape


class WholeTensor(NamedTuple):
    """A tensor that must be whole."""

    name: str
    shape: Shape
    held: OptimizerParam
    owner: int
    holders: frozenset[int]


class Cohort(NamedTuple):
    """Tensors that one call of `step` covers, and that the same ranks hold."""

    holders: frozenset[int]
    waves: list[list[WholeTensor]]


def form_cohorts(
    catalog: Catalog,
    live: LiveModel,
    backend: OptimizerAdapter,
    whole_groups: Mapping[int, Mapping[str, object]],
    bucket_bytes: int,
) -> list[Cohort]:
    """`whole_groups` has the options of the groups whose tensors must be whole, by index.

    All the holders of a tensor come to the same owner for it, and to the same order of cohorts.
    """
    names = {id(ref.tensor): catalog[name].name for name, ref in live.parameters.items() if name in catalog}
    members: dict[tuple[int | None, frozenset[int]], dict[str, OptimizerParam]] = defaultdict(dict)
    for held in backend.params:
        if held.group_index not in whole_groups or id(held.param) not in names:
            continue
        holders = live.spread(held.param).holders
        if this_rank() in holders:
            # ZeRO calls `step` for one of its flat tensors at a time.
            call = id(held.stepped) if backend.steps_flat_tensors else None
            members[call, holders][names[id(held.param)]] = held

    owners: dict[frozenset[int], Owners] = {}
    cohorts = []
    for (_, holders), params in members.items():
        loads = [
            _load(name, catalog[name].shape, held, whole_groups[held.group_index]) for name, held in params.items()
        ]
        if holders not in owners:
            owners[holders] = Owners(holders, bucket_bytes)
        waves = [
            [WholeTensor(name, catalog[name].shape, params[name], owner, holders) for name, owner in wave.items()]
            for wave in owners[holders].deal(loads)
        ]
        cohorts.append(Cohort(holders, waves))
    return cohorts


def _load(name: str, shape: Shape, held: OptimizerParam, options: Mapping[str, object]) -> Load:
    whole = torch.empty(shape, dtype=held.stepped.dtype, device="meta")
    work = sum(work_of(tuple(matrix.shape)) for matrix in matrices_of(name, whole, options))
    return Load(name, work, whole.nbytes)
