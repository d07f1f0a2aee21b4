"""The memory that each rank holds for weights, gradients and Adam's state."""

from __future__ import annotations

from typing import NamedTuple

from distgroups.config.arguments import Precision, replicas_for_hsdp
from distgroups.planning import Plan


class Memory(NamedTuple):
    """Bytes on one rank. Activations, gathered layers and communication buffers are not counted."""

    weights: int
    gradients: int
    optimizer: int


def estimate(plan: Plan, backend: str, ranks: int, nodes: int = 1, precision: Precision = "fp32") -> Memory | None:
    """For a model that is loaded in fp32. None if the backend cannot run on that many ranks."""
    total = sum(entry.numel for entry in plan.catalog)
    graded = sum(entry.numel for entry in plan.catalog if entry.trainable)
    stepped = sum(plan.catalog[name].numel for group in plan.layout for name in group.names)
    if not backend.startswith("zero"):  # here mixed precision keeps everything in fp32
        replicas = {"ddp": ranks, "hsdp": replicas_for_hsdp(ranks, nodes)}.get(backend, 1)
        return replicas and Memory(*(size * replicas // ranks for size in (4 * total, 4 * graded, 8 * stepped)))  # type: ignore[return-value]
    stage, size = int(backend[-1]), 4 if precision == "fp32" else 2
    master = 0 if precision == "fp32" and stage in (0, 3) else 4
    return Memory(
        size * total // (ranks if stage == 3 else 1),
        size * stepped // (ranks if stage >= 2 else 1),
        (8 + master) * stepped // (ranks if stage >= 1 else 1),
    )
