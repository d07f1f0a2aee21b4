"""`update`: a load from tensors in memory."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import nn

from distgroups.backends.libraries.torch_internals import open_ranks
from distgroups.catalog import Catalog
from distgroups.checkpoint.loading.load import LoadResult, apply_load, check_plan
from distgroups.checkpoint.loading.plan import Destination, plan_weights
from distgroups.checkpoint.state.job import Job
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.checkpoint.stored.source import Source
from distgroups.planning import Plan
from distgroups.sharding.layout import Layout, resolve_layout


def update(
    catalog: Catalog | Plan,
    model: nn.Module,
    tensors: Mapping[str, torch.Tensor],
    *,
    strict: bool = True,
    layout: Layout | None = None,
    timeout: float | None = None,
) -> LoadResult:
    """As `load`, from a mapping of whole tensors that every rank passes. For only some, pass ``strict=False``.

    Example:
        >>> result = dg.update(plan, model, {"norm.bias": torch.ones(4)}, strict=False)
        >>> model.norm.bias.tolist()
        [1.0, 1.0, 1.0, 1.0]
    """
    layout = resolve_layout(layout)
    ranks = open_ranks("update", layout.group, timeout)
    with ranks.fail_at_next_collective(long_running=True):
        keys = tensors.keys() if isinstance(tensors, Mapping) else ()
        destination = Destination.of(Job(catalog, model), layout, ranks, keys)
        source = Source.given(tensors, targets=[weight.piece.data for weight in destination.state.weights.values()])
        plan = plan_weights(destination, Checkpoint(source), strict, ranks)
    return apply_load(check_plan(plan, True, ranks), ranks)
