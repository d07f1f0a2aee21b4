"""What happens to equal gradients: clipping, the rates, and the optimizer's step."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from distgroups.base.report import Finding
from distgroups.base.text import by_reason, format_value, name_list
from distgroups.comparing.judging import codes
from distgroups.comparing.judging.allowances import weight_rounding
from distgroups.comparing.judging.gradients import common_factor
from distgroups.comparing.judging.pairs import (
    Gap,
    Runs,
    StepPair,
    how_far,
    joined,
    names_of,
    or_zeros,
    outside,
    share,
    times,
)
from distgroups.comparing.record import Place, TensorStep
from distgroups.sharding.sketch import Sketch, best_factor, length

_SAME_RATE = 1e-5  # a rate may have passed through float32
_SHARED_OPTIONS = ("weight_decay", "betas", "eps", "momentum")  # those that mean the same in any optimizer
_SHOWN_CAUSES = 4
_NO_GRADIENT = (
    "gets no gradient in this step. One run then skips it; the other steps it with zeros, which decays it. "
    "If it never gets one, freeze it or leave it out of the optimizer."
)


def clip_differs(pair: StepPair, gradients: Sequence[Gap], clipped: Sequence[Gap]) -> Finding | None:
    wrong = outside(clipped)
    if not wrong:
        return None
    names = set(names_of(clipped))
    before, after = joined([gap for gap in gradients if gap.name in names]), joined(clipped)
    job_kept, reference_kept = share(length(after.job), length(before.job)), share(after.size, before.size)
    sentences = [
        f"the gradients are equal before clipping, and {how_far(wrong)} after it: {name_list(names_of(wrong))}.",
        f"The job keeps {times(job_kept)} of the norm, and {pair.runs.other} keeps {times(reference_kept)}.",
    ]
    if math.isclose(job_kept, 1, rel_tol=1e-6):
        sentences.append("The job does not clip: its clipping reaches no gradient, or measures too small a norm.")
    else:
        sentences.append(
            "The norm must be that of all shards of all tensors, each counted once, after the ranks are reduced "
            "and any loss scale is taken out. Use the wrapper's own clipping."
        )
    return pair.finding(codes.CLIP_DIFFERS, sentences, "clip", names_of(wrong))


def rate_scales(pair: StepPair) -> dict[str, tuple[str, float]]:
    """The tensors whose base rate the script multiplies by a count such as that of the ranks: which, and its value."""
    scales: dict[str, tuple[str, float]] = {}
    for name, (job, reference) in pair.tensors.items():
        # A scheduler that is stepped once for each rank looks the same in a warm-up, but has the same initial rate.
        key = "initial_lr" if "initial_lr" in job.options and "initial_lr" in reference.options else "lr"
        job_rate, reference_rate = _number(job.options.get(key)), _number(reference.options.get(key))
        for title, factor in _usual_scales(pair.runs):
            if job_rate and reference_rate and math.isclose(job_rate, factor * reference_rate, rel_tol=_SAME_RATE):
                scales.setdefault(name, (title, factor))
    return scales


def _usual_scales(runs: Runs) -> Iterator[tuple[str, float]]:
    for title, count in runs.counts().items():
        yield title, count
        yield f"the root of {title}", math.sqrt(count)
        yield f"one over {title}", 1 / count


def schedule_differs(pair: StepPair) -> Finding | None:
    scales = rate_scales(pair)
    problems = []
    for name, (job, reference) in pair.tensors.items():
        job_rate, reference_rate = _number(job.options.get("lr")), _number(reference.options.get("lr"))
        _, factor = scales.get(name, ("", 1.0))
        if job_rate is None or reference_rate is None:
            continue
        if not math.isclose(job_rate, factor * reference_rate, rel_tol=_SAME_RATE):
            problems.append((name, f"{job_rate:.6g}, and {reference_rate:.6g} in {pair.runs.other}"))
    if not problems:
        return None
    sentences = [f"the rates are not those of {pair.runs.other}.", *by_reason(problems)[:_SHOWN_CAUSES]]
    if pair.runs.kind == "resumed":
        sentences.append("Save the scheduler's state, and load it and the optimizer's after both are built.")
    else:
        sentences.append(
            "Step the scheduler once for each step of the optimizer, and size it in those steps. "
            "One that went through `accelerator.prepare` is stepped once for each rank."
        )
        sentences.append(
            "A schedule that is sized from the dataset and the number of ranks is rightly longer on fewer ranks. "
            "Then pass --ignore schedule-differs."
        )
    place: Place = "scheduler" if "scheduler" in pair.runs.job.lines else "step"
    return pair.finding(codes.SCHEDULE_DIFFERS, sentences, place, [name for name, _ in problems])


def applied_rate_ratios(pair: StepPair) -> dict[str, float]:
    """The job's rate over the reference's, for the tensors that were really stepped at two rates."""
    ratios = {}
    for name, (job, reference) in pair.tensors.items():
        job_rate, reference_rate = _applied_rate(job), _applied_rate(reference)
        if job_rate is None or reference_rate is None or math.isclose(job_rate, reference_rate, rel_tol=_SAME_RATE):
            continue
        ratios[name] = share(job_rate, reference_rate)
    return ratios


def options_differ(pair: StepPair) -> Finding | None:
    """A lost decay takes many steps to show in the weights, and shows here at once."""
    problems = []
    for name, (job, reference) in pair.tensors.items():
        if _is_trained(job) and _is_trained(reference):
            for option in _SHARED_OPTIONS:
                ours, theirs = job.options.get(option), reference.options.get(option)
                if not _is_same_option(ours, theirs):
                    values = f"{format_value(ours)}, and {format_value(theirs)} in {pair.runs.other}"
                    problems.append((name, f"{option} is {values}"))
    if not problems:
        return None
    sentences = [
        "equal gradients are stepped with other options.",
        *by_reason(problems)[:_SHOWN_CAUSES],
        "Groups that go by shape or by name change once a wrapper has flattened or renamed the parameters. "
        "A config or a loaded state may also replace a group's options.",
    ]
    return pair.finding(codes.UPDATE_DIFFERS, sentences, "step", dict.fromkeys(name for name, _ in problems))


def wrong_updates(pair: StepPair, gaps: Sequence[Gap], gradients: Sequence[Gap]) -> list[Gap]:
    """Rounding turns an update far more than it stretches it, so a stretch counts even within the allowance."""
    gradient_errors = {gap.name: share(gap.distance, gap.size) for gap in gradients}

    def is_stretched(gap: Gap) -> bool:
        if pair.runs.numel(gap.name) < 256:  # few elements can err along the update by chance
            return False
        stretch = abs(length(gap.job) - gap.size) - weight_rounding(pair, gap.name)
        return stretch > max(0.6 * gap.distance, (0.02 + 5 * gradient_errors.get(gap.name, 0.0)) * gap.size)

    return [gap for gap in gaps if gap.is_outside or is_stretched(gap)]


def update_differs(pair: StepPair, wrong: Sequence[Gap]) -> Finding:
    sentences = [
        f"equal gradients give other updates than in {pair.runs.other}: they are {how_far(wrong)}.",
        *by_reason((gap.name, _cause(pair, gap)) for gap in wrong)[:_SHOWN_CAUSES],
    ]
    return pair.finding(codes.UPDATE_DIFFERS, sentences, "step", names_of(wrong))


def _cause(pair: StepPair, gap: Gap) -> str:
    job, reference = pair.tensors[gap.name]
    if not np.isfinite(gap.job).all():
        return "has NaN or infinity."
    if not or_zeros(reference.gradient).any() and not (gap.job.any() and gap.reference.any()):
        return _NO_GRADIENT if job.options else "is in no group, and yet has changed."
    if not gap.job.any():
        return "was never updated. The optimizer may hold a tensor that the model no longer uses."
    if not gap.reference.any():
        return f"was updated, and in {pair.runs.other} it was not."
    return _cause_of_other_move(pair, gap, or_zeros(reference.weight))


def _cause_of_other_move(pair: StepPair, gap: Gap, weight: Sketch) -> str:
    if pair.runs.kind == "resumed":
        return "moved another way, as when the optimizer's moments or step count are not restored."
    factor = common_factor([gap])
    if factor is not None:
        return f"moved the same way, but {factor:.3g} times as far, as with another lr or a norm over one shard."
    difference = gap.job - gap.reference
    if length(difference - best_factor(difference, weight) * weight) < 0.3 * length(difference):
        return "differs by a multiple of the weight, as with another decay."
    return (
        "moved another way. An optimizer that takes a norm or a product over a tensor, such as LAMB, Adafactor or "
        "Muon, needs it whole and not a shard."
    )


def _is_trained(tensor: TensorStep) -> bool:
    return tensor.gradient is not None or tensor.update is not None


def _is_same_option(ours: Any, theirs: Any) -> bool:
    """True also where an optimizer has no such option, or one that is no number."""
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return all(map(_is_same_option, ours, theirs))
    first, second = _number(ours), _number(theirs)
    return first is None or second is None or math.isclose(first, second, rel_tol=_SAME_RATE)


def _applied_rate(tensor: TensorStep) -> float | None:
    return _number(tensor.options.get("lr")) if tensor.applied_lr is None else tensor.applied_lr


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) else None
