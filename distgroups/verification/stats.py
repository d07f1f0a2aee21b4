"""Weight and gradient norms for each group."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from distgroups.backends import LiveModel, OptimizerAdapter, open_optimizers
from distgroups.backends.libraries.torch_internals import open_ranks
from distgroups.base.errors import ConfigError, warn
from distgroups.catalog import Catalog
from distgroups.catalog.catalog import bind
from distgroups.planning import Plan
from distgroups.planning.grouping import Group
from distgroups.ranks.sets import first_replica, rank_set
from distgroups.sharding.layout import Layout, resolve_layout
from distgroups.sharding.pieces import Piece
from distgroups.verification import averages
from distgroups.verification.hooks import ABOUT_TO_STEP

_BLOCK_ELEMENTS = 1 << 22


class _Measured(NamedTuple):
    """What one rank sends."""

    stage: int | str | None
    fingerprint: str
    rates: dict[str, float]  # by key in the result
    norms: dict[str, float]  # of the pieces that count on this rank, by key in the result
    # The same for each shared tensor, by label. Only the first stage that declares one counts it.
    shared_norms: dict[str, dict[str, float]]


def group_stats(
    plan: Plan,
    model: nn.Module,
    optimizer: Any = None,
    *,
    layout: Layout | None = None,
    timeout: float | None = None,
) -> dict[str, float]:
    """The L2 norms of each group, as ``{"weight_norm/<group_id>": ..., "grad_norm/<group_id>": ...}``. Collective.

    Replicas and ties count once. Gradient norms are there only between the last backward pass and the
    step; see `before_step`. With `optimizer`, each group's current lr is added as ``"lr/<group_id>"``.

    Args:
        layout: How the ranks rightly differ. A group's norm covers all stages, and every rank's local tensors.

    Example:
        >>> sorted(dg.group_stats(plan, model, optimizer))
        ['lr/default', 'lr/no_decay', 'weight_norm/default', 'weight_norm/no_decay']
    """
    return stats_of_groups(plan.catalog, plan.planned_groups, model, optimizer, resolve_layout(layout), timeout)


def stats_of_groups(
    catalog: Catalog, groups: Sequence[Group], model: nn.Module, optimizer: Any, layout: Layout, timeout: float | None
) -> dict[str, float]:
    """As `group_stats`, for groups that may be only a part of a plan's."""
    ranks = open_ranks("group_stats", layout.group, timeout)
    stage_ranks = rank_set(ranks.members)
    if layout.stage is not None:  # a tensor may seem replicated on all ranks, and is so only within its stage
        stage_ranks = rank_set(rank for rank, stage in ranks.gather(layout.stage).items() if stage == layout.stage)
    with ranks.fail_at_next_collective():
        averaged_copy = averages.copy_inside(catalog, model)
        live = LiveModel(model if averaged_copy is None else averaged_copy)
        measured = _measure(catalog, groups, live, optimizer, layout, stage_ranks, ranks.rank)
    return ranks.reduce(measured, _total)


def _measure(
    catalog: Catalog,
    groups: Sequence[Group],
    live: LiveModel,
    optimizer: Any,
    layout: Layout,
    stage_ranks: frozenset[int],
    rank: int,
) -> _Measured:
    params = _bind(catalog, live)
    loss_scales = _pending_loss_scales([*open_optimizers(live, optimizer), *ABOUT_TO_STEP.get()])
    local_names = layout.local_names(catalog)
    shared_labels = {catalog[name].name: label for label, name in layout.shared.items()}
    later_copies = {id(tie.tensor) for tie in live.stage_ties().values() if not tie.is_first_copy}

    norms = _Norms()
    shared_norms: dict[str, _Norms] = {label: _Norms() for label in layout.shared}
    for param_group in groups:
        for name in param_group.names:
            param = params[name]
            if id(param) in later_copies:
                continue
            into = shared_norms[shared_labels[name]] if name in shared_labels else norms
            adapter = live.adapter(param)
            weight = adapter.piece(param)
            gradient = adapter.gradient(param)
            if name in local_names or first_replica(weight.replicas, stage_ranks) == rank:
                into.add(f"weight_norm/{param_group.id}", weight)
            if gradient is not None and (name in local_names or first_replica(gradient.replicas, stage_ranks) == rank):
                scale = adapter.gradient_scale(param) * loss_scales.get(id(param), 1.0)
                into.add(f"grad_norm/{param_group.id}", gradient, scale)
    return _Measured(
        stage=live.pipeline_stage() if layout.stage is None else layout.stage,
        fingerprint=catalog.fingerprint(),
        rates=_rates(groups, live, optimizer, params),
        norms=norms.totals(),
        shared_norms={label: its_norms.totals() for label, its_norms in shared_norms.items()},
    )


def _bind(catalog: Catalog, live: LiveModel) -> Mapping[str, torch.Tensor]:
    if averages.changes_beside_averages(catalog, live):
        return bind(catalog, live)  # which raises, and lists the changes
    return {entry.name: live.parameters[entry.name].tensor for entry in catalog}


def _pending_loss_scales(optimizers: Iterable[OptimizerAdapter]) -> dict[int, float]:
    """By parameter id."""
    scales = {}
    for optimizer in optimizers:
        scale = optimizer.pending_loss_scale()
        for param_group in optimizer.param_groups:
            scales.update(dict.fromkeys(map(id, param_group["params"]), scale))
    return scales


def _rates(
    groups: Sequence[Group], live: LiveModel, optimizer: Any, params: Mapping[str, torch.Tensor]
) -> dict[str, float]:
    by_param = {}
    for adapter in open_optimizers(live, optimizer):
        why_unknown = adapter.why_params_unknown()
        if why_unknown is not None:
            warn(f"group_stats has no learning rates or gradient norms: {why_unknown}.")
        by_group = [float(param_group["lr"]) for param_group in adapter.param_groups]
        by_param.update({id(held.param): by_group[held.group_index] for held in adapter.params})
    return {
        f"lr/{param_group.id}": by_param[id(params[name])]
        for param_group in groups
        for name in param_group.names
        if id(params[name]) in by_param
    }


class _Norms:
    """Adds up norms in float64, a block at a time: bf16 would round a long sum away, and a copy would not fit."""

    def __init__(self) -> None:
        self._block_norms: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._scratch: dict[torch.device, torch.Tensor] = {}

    def add(self, key: str, piece: Piece, scale: float = 1.0) -> None:
        blocks = Piece.whole(_real_values(piece.data)).blocks(_BLOCK_ELEMENTS)
        self._block_norms[key] += [torch.linalg.vector_norm(self._in_float64(one.data)) / scale for one in blocks]

    def _in_float64(self, block: torch.Tensor) -> torch.Tensor:
        """Always in one buffer. With a new one for each block, the norms between them keep the heap from shrinking."""
        if block.device not in self._scratch:
            self._scratch[block.device] = torch.empty(_BLOCK_ELEMENTS, dtype=torch.float64, device=block.device)
        return self._scratch[block.device].narrow(0, 0, block.numel()).view(block.shape).copy_(block)

    def totals(self) -> dict[str, float]:
        return {key: math.hypot(*_to_host(norms)) for key, norms in self._block_norms.items()}


def _to_host(scalars: Iterable[torch.Tensor]) -> list[float]:
    """In any order, with one wait for each device."""
    by_device = defaultdict(list)
    for scalar in scalars:
        by_device[scalar.device].append(scalar)
    return [value for some in by_device.values() for value in torch.stack(some).tolist()]


def _real_values(data: torch.Tensor) -> torch.Tensor:
    if data.is_sparse:
        data = data.coalesce().values()
    if data.is_complex():
        data = torch.view_as_real(data)
    return data.cpu() if data.is_mps else data  # MPS has no float64


def _total(received: dict[int, Any]) -> dict[str, float]:
    """On one rank: add up what all have measured."""
    measurements = [_Measured(*fields) for fields in received.values()]
    _require_one_model_a_stage(measurements)
    stats: dict[str, float] = {}
    counting_stage: dict[str, int | str | None] = {}
    for measured in measurements:
        counted = [measured.norms]
        for label, its_norms in measured.shared_norms.items():
            counting_stage.setdefault(label, measured.stage)
            if counting_stage[label] == measured.stage:
                counted.append(its_norms)
        for norms in counted:
            stats.update({key: math.hypot(stats.get(key, 0.0), norm) for key, norm in norms.items()})
        stats.update(measured.rates)
    return dict(sorted(stats.items()))


def _require_one_model_a_stage(measurements: Iterable[_Measured]) -> None:
    fingerprints: dict[int | str | None, str] = {}
    for measured in measurements:
        fingerprints.setdefault(measured.stage, measured.fingerprint)
        if fingerprints[measured.stage] != measured.fingerprint:
            raise ConfigError("The ranks have different models. For pipeline stages, pass layout=Layout(stage=...).")
