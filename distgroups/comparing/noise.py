"""Measure what rounding does to a run: repeat it from weights that are a rounding away, and see how far it strays."""

from __future__ import annotations

from dataclasses import replace

import torch

from distgroups.comparing.record import Precision, Record, Step, Tensor, TensorStep
from distgroups.sharding.pieces import Piece
from distgroups.sharding.sketch import Sketch, length, seed_of

# The most that one rounding changes a number, as a share of it.
ROUNDING: dict[Precision, float] = {"fp32": 2.0**-24, "tf32": 2.0**-11, "fp16": 2.0**-11, "bf16": 2.0**-8}
# In fp32 this is more than a long sum loses, so that it takes any ReLU over its kink that rounding could.
_LEAST_DISTURBANCE = 2.0**-20
_BLOCK = 1 << 20


def orthogonalizes(facts: Tensor, tensor: TensorStep) -> bool:
    """Whether Muon steps it. That computes in bf16, and magnifies the rounding where a gradient's rank is not full."""
    return "muon" in (facts.optimizer or "").lower() or "ns_steps" in tensor.options


def precision_to_disturb(record: Record) -> Precision:
    """The coarsest rounding in the run, its optimizers' included."""
    tensors = record.steps[0].tensors if record.steps else {}
    has_muon = any(orthogonalizes(record.tensors[name], tensors[name]) for name in tensors.keys() & record.tensors)
    return "bf16" if has_muon else record.precision


def disturb(name: str, piece: Piece, precision: Precision) -> None:
    """Change each value in place by up to one rounding. Replicas change alike, and global generators are left alone."""
    if not piece.data.is_floating_point():
        return
    share = max(ROUNDING[precision], _LEAST_DISTURBANCE)
    with torch.no_grad():
        for block in piece.blocks(_BLOCK):
            generator = torch.Generator().manual_seed((seed_of(name) + block.region.start) % 2**63)
            factors = torch.empty(block.data.shape, dtype=torch.float32, device="cpu")
            factors.uniform_(1 - share, 1 + share, generator=generator)
            block.data.copy_(block.data * factors.to(block.data.device))


def with_noise(record: Record, repeat: Record) -> Record:
    """`record`, knowing how far each gradient and update is from that of `repeat`, which differs only in rounding."""
    repeated = {step.number: step for step in repeat.steps if not step.is_skipped}
    # A disturbance that is made for the optimizer overstates the gradients' noise.
    for_gradients = record.precision != "fp32" or precision_to_disturb(record) == "fp32"
    steps = [_with_noise(step, repeated.get(step.number, Step(0)), for_gradients) for step in record.steps]
    return replace(record, steps=steps)


def _with_noise(step: Step, repeat: Step, for_gradients: bool) -> Step:
    tensors = dict(step.tensors)
    for name in step.tensors.keys() & repeat.tensors.keys():
        first, second = step.tensors[name], repeat.tensors[name]
        tensors[name] = replace(
            first,
            gradient_noise=_distance(first.gradient, second.gradient) if for_gradients else None,
            update_noise=_distance(first.update, second.update),
        )
    return replace(step, tensors=tensors)


def _distance(first: Sketch | None, second: Sketch | None) -> float | None:
    if first is None or second is None:
        return None
    distance = length(first - second)
    return distance if distance < float("inf") else None
