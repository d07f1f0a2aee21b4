"""The numbers that a backend's experts have in the whole model, where each rank counts its own from 0."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from distgroups.backends.models.live import LiveModel
from distgroups.backends.upstream import imported_class, reads
from distgroups.base.errors import BackendError


@reads("deepspeed")
def expert_paths(live: LiveModel) -> dict[str, str]:
    """For each of this rank's experts, its module's name here and in the whole model."""
    layer_class = imported_class("deepspeed.moe.sharded_moe", "MOELayer")
    paths = {}
    for name, layer in live.modules.items():
        if isinstance(layer, layer_class):
            experts = f"{name}.experts.deepspeed_experts".removeprefix(".")
            first = _expert_rank(layer) * layer.num_local_experts
            for number in range(layer.num_local_experts):
                paths[f"{experts}.{number}"] = f"{experts}.{first + number}"
    return paths


def _expert_rank(layer: Any) -> int:
    if layer.ep_size == 1:
        return 0
    if layer.ep_group is None:
        raise BackendError(
            "DeepSpeed gives each rank its experts in deepspeed.initialize. Call that first, and pass the engine."
        )
    return dist.get_rank(layer.ep_group)
