"""Weight and gradient norms for each group."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from distgroups._errors import ConfigError
from distgroups._exchange import TIMEOUT, Ranks
from distgroups._pieces import Piece
from distgroups.backends import LiveModel
from distgroups.catalog import Entry
from distgroups.catalog.catalog import bind
from distgroups.planning import Plan

_BLOCK = 1 << 22


def group_stats(
    plan: Plan,
    model: nn.Module,
    optimizer: Any = None,
    *,
    local: Callable[[Entry], Any] | None = None,
    group: dist.ProcessGroup | None = None,
    timeout: float = TIMEOUT,
) -> dict[str, float]:
    """The L2 norms of each group, as ``{"weight_norm/<group_id>": ..., "grad_norm/<group_id>": ...}``. Collective.

    Replicas and ties count once. Gradient norms are there only between the last backward pass and the
    step; see `before_step`. With `optimizer`, each group's current lr is added as ``"lr/<group_id>"``.
    `local` selects parameters that are different tensors on each rank, so that every rank's count.
    """
    ranks = Ranks("group_stats", group, timeout)

    def measure() -> dict[str, Any]:
        live = LiveModel(model)
        params = bind(plan.catalog, live)
        copies = {id(tensor) for tensor, first in live.tied_across_stages().values() if not first}
        apart = {id(params[entry.name]) for entry in plan.catalog.select(local)} if local is not None else set()
        rates = {id(s.param): one.groups[s.group]["lr"] for one in live.optimizers(optimizer) for s in one.slots}
        parts: dict[str, list[torch.Tensor]] = defaultdict(list)
        lrs = {}
        for planned in plan.layout:
            for param in (params[name] for name in planned.names if id(params[name]) not in copies):
                if id(param) in rates:
                    lrs[f"lr/{planned.id}"] = rates[id(param)]
                for kind, piece in (("weight", live.piece(param)), ("grad", live.gradient(param))):
                    if piece is not None and (id(param) in apart or ranks.leads(piece.holders)):
                        parts[f"{kind}_norm/{planned.id}"] += _norms(piece)
        scales = {"weight_norm": 1.0, "grad_norm": live.loss_scale}
        return {
            "model": plan.catalog.fingerprint() if live.stage is None else None,
            "lrs": {key: float(lr) for key, lr in lrs.items()},
            "norms": {
                key: math.hypot(*map(float, some)) / scales[key.partition("/")[0]] for key, some in parts.items()
            },
        }

    def total(measured: dict[int, Any]) -> dict[str, float]:
        if len({one["model"] for one in measured.values()}) > 1:
            raise ConfigError("The ranks have different models. For pipeline stages, pass each stage's group=.")
        stats: dict[str, float] = {}
        for one in measured.values():
            stats.update(
                {key: math.hypot(stats.get(key, 0.0), norm) for key, norm in one["norms"].items()},
                **one["lrs"],
            )
        return dict(sorted(stats.items()))

    return ranks.combine(measure, total)


def _norms(piece: Piece) -> list[torch.Tensor]:
    """In float64, a block at a time: bf16 would round a long sum away, and a whole copy would not fit."""
    data = piece.data.coalesce().values() if piece.data.is_sparse else piece.data
    data = torch.view_as_real(data) if data.is_complex() else data.cpu() if data.is_mps else data
    return [torch.linalg.vector_norm(block.data, dtype=torch.float64) for block in Piece.whole(data).blocks(_BLOCK)]
