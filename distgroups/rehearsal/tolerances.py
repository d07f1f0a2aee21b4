"""How far a backend's weights may end from those of one process."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from distgroups.checkpoint.inspecting.diff import largest_difference
from distgroups.planning import Plan
from distgroups.rehearsal.training import STEPS

Weights = Mapping[str, torch.Tensor]

# A tensor may end this far from the reference, in units of its lr: 5e-6 at an lr of 1e-3. Over five steps
# an lr that is 1% off moves weights ten times as far, and a decay of 0.1 on weights of 0.1 does too.
SHARE_OF_LR = 5e-3
_ROUNDING = 2**-22  # of the tensor's largest value: two float32 steps


class Comparison(NamedTuple):
    largest_difference: float
    problem: str  # empty if every tensor is within its tolerance
    outside: tuple[str, ...] = ()  # the names of those that are not


def compare(plan: Plan, reference: Weights, weights: Weights) -> Comparison:
    allowed = _tolerances(plan, reference)
    differences = {name: largest_difference(tensor, weights[name]) or 0.0 for name, tensor in reference.items()}
    largest = float(torch.tensor(list(differences.values())).max())  # unlike Python's max, it keeps a NaN
    outside = [name for name, difference in differences.items() if not difference <= allowed[name]]
    if not outside:
        return Comparison(largest, "")
    worst = max(outside, key=lambda name: differences[name])
    example = f"{worst} by {differences[worst]:.1e}, where {allowed[worst]:.1e} is allowed"
    return Comparison(largest, f"{len(outside)} tensors differ from one process; {example}.", tuple(outside))


def unseen_decay(plan: Plan, reference: Weights) -> list[str]:
    """The ids of the groups whose decay moves no weight further than its tolerance."""
    allowed = _tolerances(plan, reference)
    unseen = []
    for param_group in plan.planned_groups:
        shrinkage = STEPS * param_group.options["lr"] * param_group.options.get("weight_decay", 0)
        if shrinkage and all(shrinkage * _peak(reference[name]) <= allowed[name] for name in param_group.names):
            unseen.append(param_group.id)
    return unseen


def _tolerances(plan: Plan, reference: Weights) -> dict[str, float]:
    """By name. A tensor that is not trained may not differ at all."""
    allowed = dict.fromkeys(reference, 0.0)
    for param_group in plan.planned_groups:
        for name in param_group.names:
            allowed[name] = max(SHARE_OF_LR * param_group.options["lr"], _ROUNDING * _peak(reference[name]))
    return allowed


def _peak(tensor: torch.Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0.0
