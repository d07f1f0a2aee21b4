"""Read the cause of a wrong gradient from its shape: one factor, other weights on the same passes, or neither."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from distgroups.base.report import Finding
from distgroups.base.text import listing, name_list, name_ranks, spans
from distgroups.comparing.judging import codes, reweighting
from distgroups.comparing.judging.pairs import (
    Gap,
    Runs,
    StepPair,
    how_far,
    joined,
    names_of,
    outside,
    percent,
    times,
)
from distgroups.comparing.judging.reweighting import Reweighting
from distgroups.comparing.record import MAX_PASSES, Batch, Place
from distgroups.sharding.sketch import best_factor, length

_ABOUT = 0.15  # a factor this near to the number of ranks or the accumulation is put down to it
_EARLY_CLIP = (
    "The gradient is clipped between backward passes, which shrinks the earlier ones. "
    "Clip once, after the last: with accelerate, under `if accelerator.sync_gradients`."
)
_MEAN_OF_MEANS = (
    "Each batch's mean loss counts alike, though their numbers of targets differ. "
    "Sum the loss, and divide by the number of targets in the whole step, over all ranks and micro-batches."
)


def explain(pair: StepPair, gaps: Sequence[Gap]) -> Finding:
    """Some of `gaps` are outside their allowance."""
    wrong = outside(gaps)
    if not math.isfinite(joined(wrong).distance):
        return _wrong(pair, wrong)
    factor = common_factor(wrong)
    if factor is not None and sum(pair.runs.numel(gap.name) for gap in wrong) > 1:  # any number is another's multiple
        return _scaled(pair, gaps, wrong, factor)
    weights = reweighting.fit(pair, gaps)
    if weights is not None:
        return _explain_weights(pair, wrong, weights)
    rough_factor = _rough_factor(pair.runs, gaps)
    if rough_factor is not None:
        whole = joined(gaps)
        rest = percent(length(whole.job / rough_factor - whole.reference) / whole.size)
        return _scaled_roughly(pair, wrong, rough_factor, [f"Without that factor it would still be {rest} off."])
    return _wrong(pair, wrong)


def _explain_weights(pair: StepPair, wrong: Sequence[Gap], weights: Reweighting) -> Finding:
    if _clips_early(pair.runs) and not weights.is_mean_of_means and not weights.dropped:
        return _clipped_early(pair, wrong, weights)
    if _is_also_scaled(pair.runs, weights):
        return _scaled_roughly(pair, wrong, weights.factor, _unequal(pair.runs, weights))
    return _reweighted(pair, wrong, weights)


def common_factor(gaps: Sequence[Gap]) -> float | None:
    """The one factor, other than 0, that takes each of the reference's tensors to the job's, if there is one."""
    if not all(gap.allowed for gap in gaps):
        return None
    # In units of their allowances, so that a small tensor has its say.
    whole = joined([Gap(gap.name, gap.job / gap.allowed, gap.reference / gap.allowed, 1.0) for gap in gaps])
    factor = best_factor(whole.job, whole.reference)
    if not factor or not length(whole.job - factor * whole.reference) < whole.distance / 2:
        return None
    return factor if all(_fits(gap, factor) for gap in gaps) else None


def _fits(gap: Gap, factor: float) -> bool:
    return length(gap.job / factor - gap.reference) <= gap.allowed


def _count_near(runs: Runs, factor: float, tolerance: float = _ABOUT) -> list[str]:
    """In words, each of the counts of ranks and micro-batches that the factor is near to, or near to the inverse of."""
    near = []
    for title, count in runs.counts().items():
        if math.isclose(factor, count, rel_tol=tolerance):
            near.append(title)
        elif math.isclose(factor, 1 / count, rel_tol=tolerance):
            near.append(f"one over {title}")
    return near


def _cause_of_factor(runs: Runs, factor: float, is_partial: bool = False) -> list[str]:
    exact = _count_near(runs, factor, tolerance=0.01)
    near = exact or _count_near(runs, factor)
    named = f"That is {'' if exact else 'about '}{' or '.join(near)}." if near else ""
    if is_partial:
        return [named, "These tensors are reduced over other ranks than the rest, or summed where it is averaged."]
    if not near and factor > 0 and abs(math.log2(factor)) > 5 and abs(math.remainder(math.log2(factor), 1)) < 0.05:
        remedy = "That is a power of two, as a loss scale is. Both the loss and the gradients must be scaled, once."
    elif factor < 1:
        remedy = (
            "The loss is divided once too often. DDP, FSDP and ZeRO average over the ranks themselves, so a loss that "
            "is a sum, or is divided by a constant or by a count over all ranks, must be multiplied by their number."
        )
    else:
        remedy = "A division is missing: the loss must be a mean over all the ranks and micro-batches of a step."
    return [named, remedy, "Adam hides a factor from the weights, but not from clipping or from its eps."]


def _scaled(pair: StepPair, gaps: Sequence[Gap], wrong: Sequence[Gap], factor: float) -> Finding:
    runs = pair.runs
    names = names_of(wrong)
    unscaled = [gap.name for gap in gaps if not _fits(gap, factor)]
    roles = sorted({runs.facts(name).role for name in names})
    if not unscaled:
        subject = "every gradient"
    elif not any(runs.facts(name).role in roles for name in unscaled):
        subject = f"the gradient of {name_list(names)} (in the role{'s' * (len(roles) > 1)} {listing(roles)})"
    else:
        subject = f"the gradient of {name_list(names)}"
    seen = f"{subject} is {times(factor)} times that of {runs.other}."
    sentences = [seen, *_cause_of_factor(runs, factor, is_partial=bool(unscaled))]
    return pair.finding(codes.GRADIENT_SCALED, sentences, "backward" if unscaled else "loss", names)


def _scaled_roughly(pair: StepPair, wrong: Sequence[Gap], factor: float, rest: list[str]) -> Finding:
    seen = f"the gradient is about {times(factor)} times that of {pair.runs.other}."
    sentences = [seen, *_cause_of_factor(pair.runs, factor), *rest]
    return pair.finding(codes.GRADIENT_SCALED, sentences, "loss", names_of(wrong))


def _is_also_scaled(runs: Runs, weights: Reweighting) -> bool:
    """A mere reweighting gives to some passes what it takes from others."""
    if weights.dropped:
        return False
    is_one_sided = min(weights.ratios) > 1 + _ABOUT or max(weights.ratios) < 1 - _ABOUT
    return is_one_sided or (abs(weights.factor - 1) > _ABOUT and bool(_count_near(runs, weights.factor, 0.02)))


def _rough_factor(runs: Runs, gaps: Sequence[Gap]) -> float | None:
    """A factor that leaves little to explain. A count of ranks or micro-batches may leave more."""
    seen = [gap for gap in gaps if gap.size > 10 * gap.allowed]
    factors = [best_factor(gap.job, gap.reference) for gap in seen]
    if not factors:
        return None
    factor = float(np.median(factors))
    whole = joined(seen)
    if not factor or abs(factor - 1) <= _ABOUT:
        return None
    rest = 0.4 if _count_near(runs, factor) else 0.05
    return factor if length(whole.job / factor - whole.reference) < rest * whole.size else None


def _reweighted(pair: StepPair, wrong: Sequence[Gap], weights: Reweighting) -> Finding:
    runs = pair.runs
    seen = f"the gradient is {how_far(wrong)} that of {runs.other}, because samples count unequally."
    if weights.dropped:
        remedy = (
            "Look for `zero_grad` between micro-batches, a last backward pass under `no_sync()`, "
            "or a call that bypasses the wrapper."
        )
        sentences = [seen, f"Nothing of {_name_batches(runs, weights.dropped)} reaches it.", remedy]
    else:
        sentences = [seen, *_unequal(runs, weights)]
    ranks = [batch.rank for batch in weights.dropped]
    place: Place = "backward" if weights.dropped else "loss"
    return pair.finding(codes.SAMPLES_REWEIGHTED, sentences, place, names_of(wrong), ranks)


def _clips_early(runs: Runs) -> bool:
    return "early clip" in runs.job.lines


def _clipped_early(pair: StepPair, wrong: Sequence[Gap], weights: Reweighting) -> Finding:
    seen = f"the gradient is {how_far(wrong)} that of {pair.runs.other}, because samples count unequally."
    sentences = [seen, _extremes(pair.runs, weights), _EARLY_CLIP]
    return pair.finding(codes.SAMPLES_REWEIGHTED, sentences, "early clip", names_of(wrong))


def _unequal(runs: Runs, weights: Reweighting) -> list[str]:
    if weights.is_mean_of_means:
        return [_extremes(runs, weights), _MEAN_OF_MEANS]
    return [_extremes(runs, weights), "Look at what each loss is divided by: it must be one number for the whole step."]


def _extremes(runs: Runs, weights: Reweighting) -> str:
    def described(index: int) -> str:
        batch = weights.batches[index]
        targets = "" if batch.tokens is None else f" ({batch.tokens} targets)"
        ratio = weights.ratios[index]
        how_often = "once" if math.isclose(ratio, 1, rel_tol=1e-4) else f"{times(ratio)} times"
        return f"{_name_batches(runs, [batch])}{targets} counts {how_often}"

    most, least = int(np.argmax(weights.ratios)), int(np.argmin(weights.ratios))
    return f"Against {runs.other}, {described(most)} and {described(least)}."


def _name_batches(runs: Runs, batches: Sequence[Batch]) -> str:
    ranks = name_ranks(batch.rank for batch in batches)
    micro_steps = {batch.micro_step for batch in batches}
    if runs.job.accumulation == 1:
        return ranks
    return f"micro-batch{'es' if len(micro_steps) > 1 else ''} {spans(micro_steps)} of {ranks}"


def _wrong(pair: StepPair, wrong: Sequence[Gap]) -> Finding:
    runs = pair.runs
    wrong = _in_backward_order(runs, wrong)
    first = wrong[0]
    sentences = [f"the gradient of {first.name} is not that of {runs.other}: it is {how_far([first])}."]
    if len(wrong) > 1:
        sentences.append(f"It is the first in the backward pass. Then {name_list(names_of(wrong[1:]))} differ too.")
    if not first.job.any():
        sentences.append("The job gives it no gradient. Look for `detach()`, or a collective outside autograd.")
    elif not math.isfinite(first.distance):
        sentences.append("Look for a batch without targets, whose mean is 0/0, or for an overflow in the reduction.")
    else:
        sentences.append(
            "Look between its module and the loss for a collective that autograd does not follow, such as "
            "`dist.all_gather`, or for a part of its gradient that is never summed over the ranks."
        )
        sentences += _other_causes(pair)
    finding = pair.finding(codes.GRADIENT_WRONG, sentences, "backward", names_of(wrong))
    return replace(finding, line=runs.facts(first.name).line or finding.line)


def _in_backward_order(runs: Runs, gaps: Sequence[Gap]) -> list[Gap]:
    """Where the order was not seen, it is taken to be the reverse of the model's."""

    def order(gap: Gap) -> float:
        seen = runs.facts(gap.name).backward_order
        return math.inf if seen is None else seen

    last_first = list(reversed(gaps))
    return sorted(last_first, key=order)


def _other_causes(pair: StepPair) -> list[str]:
    runs, batches = pair.runs, pair.job.batches
    causes = [_EARLY_CLIP] if _clips_early(runs) else []
    dependence = list(dict.fromkeys([*runs.job.batch_dependence, *runs.reference.batch_dependence]))
    if runs.kind != "resumed" and runs.counts():
        known = listing(dependence, 3, "; ") or "one with negatives or statistics within a batch, for example"
        causes.append(f"A loss that rightly depends on its batch may be the cause: {known}.")
    if len({batch.tokens for batch in batches}) > 1 and not reweighting.can_fit(pair):
        advice = f" With at most {MAX_PASSES} backward passes a step, that can be told." * (len(batches) > MAX_PASSES)
        causes.append(f"The batches differ in their numbers of targets, so it may be a mean of means.{advice}")
    return causes
