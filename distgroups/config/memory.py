"""The memory that each rank holds for weights, gradients and Adam's state."""

from __future__ import annotations

from typing import NamedTuple

from distgroups.config.targets import Backend, Precision, hsdp_replicas
from distgroups.planning import Plan

_FP32_BYTES = 4
_HALF_BYTES = 2
_MOMENT_BYTES = 2 * _FP32_BYTES


class Memory(NamedTuple):
    """Bytes on one rank. Activations, gathered layers and communication buffers are not counted."""

    weights: int
    gradients: int
    optimizer: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer


def estimate(plan: Plan, backend: Backend, ranks: int, nodes: int = 1, precision: Precision = "fp32") -> Memory | None:
    """For a model that is loaded in fp32. None if the backend cannot run on that many ranks."""
    elements = sum(entry.numel for entry in plan.catalog)
    trainable = sum(entry.numel for entry in plan.catalog if entry.trainable)
    planned = sum(plan.catalog[name].numel for param_group in plan.planned_groups for name in param_group.names)
    if backend.zero_stage is not None:
        return _under_zero(backend.zero_stage, elements, planned, ranks, precision)
    shards = _shard_count(backend, ranks, nodes)
    if shards is None:
        return None
    return Memory(  # here mixed precision keeps everything in fp32
        weights=_FP32_BYTES * elements // shards,
        gradients=_FP32_BYTES * trainable // shards,
        optimizer=_MOMENT_BYTES * planned // shards,
    )


def _shard_count(backend: Backend, ranks: int, nodes: int) -> int | None:
    if backend.fsdp_version is None:
        return 1
    if not backend.is_hybrid:
        return ranks
    replicas = hsdp_replicas(ranks, nodes)
    return None if replicas is None else ranks // replicas


def _under_zero(stage: int, elements: int, planned: int, ranks: int, precision: Precision) -> Memory:
    element_bytes = _FP32_BYTES if precision == "fp32" else _HALF_BYTES
    has_master_copy = precision != "fp32" or stage in (1, 2)
    state_bytes = _MOMENT_BYTES + _FP32_BYTES if has_master_copy else _MOMENT_BYTES
    return Memory(
        weights=element_bytes * elements // (ranks if stage >= 3 else 1),
        gradients=element_bytes * planned // (ranks if stage >= 2 else 1),
        optimizer=state_bytes * planned // (ranks if stage >= 1 else 1),
    )
