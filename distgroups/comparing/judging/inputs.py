"""What a step begins with: weights and buffers, samples, and random state."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from distgroups.base.report import Finding, Severity
from distgroups.base.text import name_list, name_ranks
from distgroups.comparing.judging import codes
from distgroups.comparing.judging.gradients import common_factor
from distgroups.comparing.judging.pairs import Gap, Runs, StepPair, how_far, names_of, or_zeros, outside
from distgroups.comparing.noise import ROUNDING
from distgroups.comparing.record import Step
from distgroups.sharding.sketch import Sketch, length


def resumed_index(runs: Runs) -> int:
    """Where among the reference's steps the job begins: at the nearest weights.

    A step at a rate of 0 leaves the weights as they were. Then the samples decide, and else it is the later step.
    """
    first = runs.job.steps[0]
    weights = _weights(first)

    def remoteness(index: int) -> tuple[float, bool, int]:
        step = runs.reference.steps[index]
        return _distance(weights, _weights(step)), _samples(step) != _samples(first), -index

    return min(range(len(runs.reference.steps)), key=remoteness)


def resumed_elsewhere(runs: Runs, index: int) -> Finding | None:
    """If the job begins before the reference's first update or after its last, there is no resume to compare."""
    job, steps = runs.job.steps[0], runs.reference.steps
    pair = StepPair(runs, job, steps[index], ())
    moved = {name: tensor for name, tensor in steps[index].tensors.items() if tensor.update is not None}
    if not any(or_zeros(tensor.update).any() for tensor in moved.values()):
        return None
    after = _weights(steps[index]) | {name: or_zeros(one.weight) + or_zeros(one.update) for name, one in moved.items()}
    if index == len(steps) - 1 and _distance(_weights(job), after) < _distance(_weights(job), _weights(steps[index])):
        reason = f"The job resumes after step {pair.number}, which is the last that was recorded. Raise --steps."
        return Finding(codes.NOT_COMPARED, "error", reason)
    if index > 0:
        return None
    sentences = [
        "the resumed run's weights are nearer to the start of the uninterrupted run than to any later step.",
        "It did not load a checkpoint. Check that the first run saves one within --steps, and where this one looks.",
    ]
    return pair.finding(codes.START_DIFFERS, sentences, "model")


def have_parted(pair: StepPair) -> bool:
    """Whether the step begins at other weights in the two runs. A reference may be given the job's at each step."""
    return bool(outside(_start_gaps(pair.runs, _weights(pair.job), _weights(pair.reference))))


def start_differs(pair: StepPair) -> Finding | None:
    runs = pair.runs
    job, reference = _weights(pair.job), _weights(pair.reference)
    unmatched = sorted(job.keys() ^ reference.keys())
    unmatched += [name for name in job if name in reference and not _has_one_shape(runs, name)]
    if unmatched:
        sentences = [
            f"the model is not that of {runs.other}. In one only, or of another shape: {name_list(unmatched)}.",
            "Both runs must build the same model, under the same names.",
        ]
        return pair.finding(codes.START_DIFFERS, sentences, "model", unmatched)
    weights = outside(_start_gaps(runs, job, reference))
    if weights:
        sentences = [
            f"the weights are not those of {runs.other}: {how_far(weights)} in {name_list(names_of(weights))}.",
            _cause_of_weights(runs, weights, is_partial=len(weights) < len(job) / 2),
        ]
        return pair.finding(codes.START_DIFFERS, sentences, "model", names_of(weights))
    buffers = outside(_start_gaps(runs, pair.job.buffers, pair.reference.buffers))
    if buffers:
        sentences = [
            f"the buffers are not those of {runs.other}: {how_far(buffers)} in {name_list(names_of(buffers))}.",
            "`to_empty()` leaves a buffer unset, and a state dict has none that is not persistent. "
            "Compute it again, or save it.",
        ]
        return pair.finding(codes.START_DIFFERS, sentences, "model", names_of(buffers))
    return None


def data_differs(pair: StepPair) -> Finding | None:
    """Which rank takes a sample does not matter."""
    job, reference = _samples(pair.job), _samples(pair.reference)
    if not job or not reference or job == reference:
        return None
    runs = pair.runs
    seen = (
        f"the samples are not those of {runs.other}: the job has {len(job)}, {runs.other} has {len(reference)}, "
        f"and they share {len(job & reference)}."
    )
    same_as = [step.number for step in runs.reference.steps if _samples(step) == job]
    origin = f"They are the samples of step {same_as[0]}." if same_as else ""
    if runs.kind == "resumed":
        remedy = "Save the loader's position and its generator with the checkpoint, or skip the batches that were used."
    else:
        remedy = "Give both runs the same number of samples in a step, the same order, and the same transforms."
    ranks = [batch.rank for batch in pair.job.batches if not reference.issuperset(batch.samples)]
    return pair.finding(codes.DATA_DIFFERS, [seen, origin, remedy], "data", ranks=ranks)


def have_samples(pair: StepPair) -> bool:
    return bool(_samples(pair.job)) and bool(_samples(pair.reference))


def should_draw_alike(runs: Runs) -> bool:
    return runs.kind == "resumed" and runs.job.ranks == runs.reference.ranks


def random_differs(pair: StepPair, gradients_differ: bool) -> Finding | None:
    if not should_draw_alike(pair.runs):
        return None
    expected = {(one.rank, one.generator): one.state for one in pair.reference.random}
    differing = [one for one in pair.job.random if expected.get((one.rank, one.generator), one.state) != one.state]
    if not differing:
        return None
    ranks = [one.rank for one in differing]
    generators = ", ".join(dict.fromkeys(one.generator for one in differing))
    sentences = [
        f"the random state ({generators}) on {name_ranks(ranks)} is not that of {pair.runs.other}.",
        "The gradients differ with it." if gradients_differ else "The gradients of this step do not depend on it.",
        "Save each rank's own generators with the checkpoint, and restore them after all else that draws from them.",
    ]
    severity: Severity = "error" if gradients_differ else "warning"
    return pair.finding(codes.RANDOM_DIFFERS, sentences, "model", ranks=ranks, severity=severity)


def drawn_noise(pair: StepPair) -> list[str]:
    """The generators that the step drew from, unless both runs should have drawn the same numbers."""
    runs = pair.runs
    is_split_alike = (runs.job.ranks, runs.job.accumulation) == (runs.reference.ranks, runs.reference.accumulation)
    if is_split_alike and (runs.kind == "resumed" or pair.job.random == pair.reference.random):
        return []
    return list(dict.fromkeys(one.generator for one in (*pair.job.random, *pair.reference.random)))


def _distance(first: Mapping[str, Sketch], second: Mapping[str, Sketch]) -> float:
    distances = (length(first[name] - second[name]) for name in first if name in second)
    return math.hypot(*filter(math.isfinite, distances))


def _weights(step: Step) -> dict[str, Sketch]:
    return {name: tensor.weight for name, tensor in step.tensors.items() if tensor.weight is not None}


def _samples(step: Step) -> set[str]:
    return {sample for batch in step.batches for sample in batch.samples}


def _has_one_shape(runs: Runs, name: str) -> bool:
    return len({record.tensors[name].shape for record in (runs.job, runs.reference) if name in record.tensors}) < 2


def _start_gaps(runs: Runs, job: Mapping[str, Sketch], reference: Mapping[str, Sketch]) -> list[Gap]:
    gaps = []
    for name in job:
        if name not in reference:
            continue
        dtypes = {record.tensors[name].dtype for record in (runs.job, runs.reference) if name in record.tensors}
        rounding = runs.storage_rounding(name) if len(dtypes) > 1 else ROUNDING["fp32"]
        is_compared = np.isfinite(job[name]) | np.isfinite(reference[name])  # a mask may hold infinities in both
        expected = np.where(is_compared, reference[name], 0.0)
        gaps.append(Gap(name, np.where(is_compared, job[name], 0.0), expected, 2 * rounding * length(expected)))
    return gaps


def _cause_of_weights(runs: Runs, gaps: list[Gap], is_partial: bool) -> str:
    factors = [common_factor([gap]) for gap in gaps]
    if all(factor is not None and 0.9 < factor < 1 for factor in factors):
        return (
            "They have only shrunk, as by a decay: an optimizer may have stepped while it started. "
            "DeepSpeed's stage 0 does in half precision; use stage 1 or more."
        )
    if runs.kind != "resumed":
        return "Load the same weights in both runs, or seed before the model is built."
    if is_partial:
        return "The others are restored, so the checkpoint or its loading leaves these out."
    return "No recorded step comes nearer. The checkpoint does not restore the weights, or only a rounded copy of them."
