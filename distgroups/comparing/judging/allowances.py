"""How far apart rounding may put two sound runs.

Gradients are judged first, and sharply. An update is then allowed what the gradients' own distance can grow into.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from typing import Literal

import numpy as np

from distgroups.comparing.judging.pairs import Gap, StepPair, or_zeros, share
from distgroups.comparing.noise import ROUNDING, orthogonalizes
from distgroups.comparing.record import TensorStep
from distgroups.sharding.sketch import MAGNITUDES, length

# Of a tensor's gradient. Sound fp32 runs are near 2e-7, and a fault of 1e-3 is ten of the sketch's errors above it.
_LEAST_SHARE = 3e-4
# Of the whole gradient, for a tensor whose true gradient is zero, as that of a key's bias is.
_LEAST_SHARE_OF_WHOLE = 3e-7
_NOISE_FACTOR = 4
_UPDATE_SHARE = 1e-3
_MUON_SHARE = 0.05  # it orthogonalizes in bf16, whatever the run's precision


def gradient_gaps(pair: StepPair, with_noise: bool = True) -> list[Gap]:
    """A tensor without a gradient counts as one with zeros."""
    with_gradient = {
        name: (or_zeros(job.gradient), or_zeros(reference.gradient))
        for name, (job, reference) in pair.tensors.items()
        if job.gradient is not None or reference.gradient is not None
    }
    sizes = {name: length(reference) for name, (_, reference) in with_gradient.items()}
    rounding = ROUNDING[pair.runs.precision]
    floor = max(_LEAST_SHARE_OF_WHOLE, rounding / 50) * math.hypot(*sizes.values())
    allowed_share = max(_LEAST_SHARE, 2 * rounding)
    if pair.runs.precision == "fp32":  # in half precision the drift is too large to be bounded, and is measured
        allowed_share += _drift(pair, [name for name in sizes if sizes[name] > 10 * floor])
    noise = _measured_noise(pair, "gradient", sizes) if with_noise else dict.fromkeys(sizes, 0.0)
    return [
        Gap(name, job, reference, max(allowed_share * sizes[name] + floor, noise[name]))
        for name, (job, reference) in with_gradient.items()
    ]


def clipped_gaps(pair: StepPair, gradients: list[Gap]) -> list[Gap]:
    """Clipping shrinks a gradient's error with it, and adds the error of the norm."""
    norm_error = share(math.hypot(*(gap.allowed for gap in gradients)), math.hypot(*(gap.size for gap in gradients)))
    gaps = []
    for gradient in gradients:
        job, reference = (tensor.clipped for tensor in pair.tensors[gradient.name])
        if job is not None and reference is not None:
            shrinkage = length(reference) / gradient.size if gradient.size else 1.0
            # Clipping by value shrinks the large elements, and keeps the errors of the small.
            allowed = max(shrinkage * gradient.allowed, 2 * gradient.distance) + norm_error * length(reference)
            gaps.append(Gap(gradient.name, job, reference, allowed))
    return gaps


def update_gaps(pair: StepPair, rate_ratios: Mapping[str, float]) -> list[Gap]:
    """The reference's updates are brought to the job's rates. A tensor whose ratio is infinite is left out."""
    updates = {}
    for name, (job, reference) in pair.tensors.items():
        ratio = rate_ratios.get(name, 1.0)
        if job.update is not None and reference.update is not None and math.isfinite(ratio):
            updates[name] = (job.update, ratio * reference.update)
    sizes = {name: length(reference) for name, (_, reference) in updates.items()}
    noise = _measured_noise(pair, "update", sizes)
    gaps = []
    for name, (job_update, reference_update) in updates.items():
        # The optimizer's state carries the errors of earlier steps.
        magnified = max(_magnified(step, name) for step in (*pair.earlier, pair))
        allowed = max((_UPDATE_SHARE + magnified) * sizes[name], noise[name])
        allowed += max(1.0, rate_ratios.get(name, 1.0)) * weight_rounding(pair, name)
        gaps.append(Gap(name, job_update, reference_update, allowed))
    return gaps


def weight_rounding(pair: StepPair, name: str) -> float:
    """Each run rounds a weight twice in a step: after its decay, and after its update."""
    _, reference = pair.tensors[name]
    return 4 * pair.runs.storage_rounding(name) * length(or_zeros(reference.weight))


def is_measured(pair: StepPair) -> bool:
    tensors = (tensor for both in pair.tensors.values() for tensor in both)
    return any(tensor.gradient_noise is not None or tensor.update_noise is not None for tensor in tensors)


def _drift(pair: StepPair, names: list[str]) -> float:
    """The share by which a gradient may differ because earlier updates, though allowed, moved the weights apart."""
    shares_of_movement = []
    distances = []
    sizes = []
    for name in names if pair.earlier else ():
        job, reference = pair.tensors[name]
        earlier = [step.tensors[name][1] for step in pair.earlier if name in step.tensors]
        moved = sum(length(or_zeros(tensor.update)) for tensor in earlier)
        if job.weight is not None and reference.weight is not None and moved:
            distances.append(length(job.weight - reference.weight))
            sizes.append(length(reference.weight))
            shares_of_movement.append(distances[-1] / moved)
    if not any(sizes):
        return 0.0
    smooth = math.hypot(*shares_of_movement) / math.sqrt(len(shares_of_movement))
    # A change of e in the weights takes a share e of the ReLUs over their kink, and each changes by its whole part.
    at_kinks = math.sqrt(math.hypot(*distances) / math.hypot(*sizes))
    return 5 * smooth + 3 * at_kinks


def _measured_noise(
    pair: StepPair, quantity: Literal["gradient", "update"], sizes: dict[str, float]
) -> dict[str, float]:
    """What the measured noise allows each tensor, or 0.

    Noise comes in bursts, as when a ReLU flips. So a tensor is also allowed what is usual in other steps and tensors.
    """
    if not is_measured(pair):
        return dict.fromkeys(sizes, 0.0)

    def noise_of(tensor: TensorStep) -> float | None:
        return tensor.gradient_noise if quantity == "gradient" else tensor.update_noise

    noise = {name: max(noise_of(tensor) or 0.0 for tensor in pair.tensors[name]) for name in sizes}
    usual_share = statistics.median([noise[name] / size for name, size in sizes.items() if size] or [0.0])
    steps = [*pair.runs.job.steps, *pair.runs.reference.steps]
    allowed = {}
    for name, size in sizes.items():
        by_step = [noise_of(step.tensors[name]) for step in steps if name in step.tensors]
        usual = statistics.median([one for one in by_step if one is not None] or [0.0]) if quantity == "gradient" else 0
        luck = 1 + 16 / max(1, pair.runs.numel(name)) ** 2  # the fewer the elements, the likelier a near miss
        allowed[name] = _NOISE_FACTOR * luck * max(noise[name], usual, usual_share * size)
    return allowed


def _magnified(pair: StepPair, name: str) -> float:
    """The share by which an update may differ, given how far apart the gradients are.

    Adam divides each element by its own size. So an element that is as small as the error may step either way.
    """
    if name not in pair.tensors:
        return 0.0
    job, reference = pair.tensors[name]
    distance = length(or_zeros(job.gradient) - or_zeros(reference.gradient))
    error = min(1.0, share(distance, length(or_zeros(reference.gradient))))
    facts = pair.runs.facts(name)
    if facts.optimizer == "SGD":
        return 3 * error
    for_muon = _MUON_SHARE if orthogonalizes(facts, job) else 0.0
    counts = reference.magnitudes if reference.magnitudes is not None else job.magnitudes
    if counts is None or not counts.any():
        return for_muon + 6 * math.sqrt(error)  # what the lines below give for normally distributed elements
    element_error = distance / math.sqrt(counts.sum())
    step_errors = np.minimum(2.0, 2 * element_error / MAGNITUDES)
    return for_muon + 1.5 * math.sqrt(counts @ step_errors**2 / counts.sum())
