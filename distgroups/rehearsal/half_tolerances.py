"""How far a backend's weights may end from those of one process, in bf16.

Rounding flips the sign of Adam's step wherever a gradient is near 0, so single elements say nothing. What is
compared is each group's whole update, and the yardstick is measured: how far bf16 takes one process from fp32.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distgroups.planning import Plan
from distgroups.rehearsal.tolerances import Comparison, Weights

# Two independent errors of one size are 1.4 times that size apart, and a backend also rounds when it reduces.
NOISE_FACTOR = 3
LENGTH_TOLERANCE = 0.03  # rounding turns an update far more than it stretches it, and a wrong lr stretches it
_LEAST_NOISE = 0.02  # of the update's length; a small group may by luck have had no sign flipped


class Yardstick(NamedTuple):
    """The weights of one process."""

    initial: Weights
    fp32: Weights
    bf16: Weights


def compare(plan: Plan, yardstick: Yardstick, weights: Weights) -> Comparison:
    """The difference is that of the worst group, as a share of its update's length."""
    shares = [0.0]
    problems = []
    outside: list[str] = []
    for param_group in plan.planned_groups:
        names = param_group.names
        length = _distance(names, yardstick.fp32, yardstick.initial)
        if length:
            shares.append(_distance(names, weights, yardstick.fp32) / length)
        found = list(_problems(names, yardstick, weights))
        if found:
            problems.append(f"Group {param_group.id} {found[0]}.")
            outside += names
    planned = {name for param_group in plan.planned_groups for name in param_group.names}
    moved = [name for name in weights if name not in planned and _distance([name], weights, yardstick.initial) != 0]
    if moved:
        problems.append(f"{len(moved)} tensors outside the plan differ from one process, such as {moved[0]}.")
    largest = max(shares) if all(map(math.isfinite, shares)) else math.nan
    return Comparison(largest, "\n".join(problems), (*outside, *moved))


def _problems(names: Sequence[str], yardstick: Yardstick, weights: Weights) -> Iterator[str]:
    lengths = [_distance(names, alone, yardstick.initial) for alone in (yardstick.fp32, yardstick.bf16)]
    length = _distance(names, weights, yardstick.initial)
    if not (1 - LENGTH_TOLERANCE) * min(lengths) <= length <= (1 + LENGTH_TOLERANCE) * max(lengths):
        yield f"moved {length:.3g}, and in one process {lengths[0]:.3g}"
    noise = max(_distance(names, yardstick.bf16, yardstick.fp32), _LEAST_NOISE * lengths[0])
    distance = _distance(names, weights, yardstick.fp32)
    if not distance <= NOISE_FACTOR * noise:
        yield f"ends {distance:.1e} from one process, where rounding explains {NOISE_FACTOR * noise:.1e}"


def _distance(names: Sequence[str], first: Weights, second: Weights) -> float:
    return math.hypot(*(float((first[name].double() - second[name].double()).norm()) for name in names))
