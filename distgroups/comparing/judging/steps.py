"""Go through two runs step by step, in the order in which a step happens, until they part."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np

from distgroups.base.report import Finding
from distgroups.base.text import name_list
from distgroups.comparing.judging import allowances, codes, gradients, inputs, reweighting, updates
from distgroups.comparing.judging.pairs import Difference, Gap, Kind, Runs, StepPair, how_far, outside, times
from distgroups.comparing.judging.verdict import Notes, Verdict, clips
from distgroups.comparing.record import Record

_BEYOND_DOUBT = 30  # times the allowance. Rounding that was not measured is not expected to reach this.
_PLAIN_OPTIMIZERS = (None, "SGD", "Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam")  # the allowances are made for them


def judge(job: Record, reference: Record, kind: Kind = "alone", ignored: Collection[str] = ()) -> Verdict:
    """Compare a job with one process, with another run, or after a resume with the whole run that saved.

    After a finding whose code is `ignored`, all that does not follow from it is still compared.
    """
    runs = Runs(job, reference, kind)
    notes = Notes(runs, ignored)
    reasons = list(dict.fromkeys([*job.not_compared, *reference.not_compared])) or _missing_steps(runs)
    if reasons:
        notes.add(_not_compared(*reasons))
        return notes.verdict()
    _remark_on_accumulation(notes)
    with np.errstate(invalid="ignore", over="ignore"):  # sketches of NaN and infinity are judged too
        _judge_steps(notes)
        if all(finding.severity != "error" for finding in notes.findings):
            _require_gradients(notes)
        return notes.verdict()


def _judge_steps(notes: Notes) -> None:
    runs = notes.runs
    first = inputs.resumed_index(runs) if runs.kind == "resumed" else 0
    elsewhere = inputs.resumed_elsewhere(runs, first) if runs.kind == "resumed" else None
    if elsewhere is not None:
        notes.add(elsewhere)
        return
    last = first + len(runs.job.steps)
    if runs.kind == "resumed" and last < len(runs.reference.steps):
        notes.unseen.append(f"steps after {last}, where the resumed run ended")
    earlier: list[StepPair] = []
    for job_step, reference_step in zip(runs.job.steps, runs.reference.steps[first:], strict=False):
        pair = StepPair(runs, job_step, reference_step, tuple(earlier))
        may_have_parted = len(notes.same) < len(earlier) or any(map(updates.applied_rate_ratios, earlier))
        if may_have_parted and inputs.have_parted(pair):
            notes.unseen.append(f"steps from {pair.number} on: other rates or an ignored finding part the weights")
            return
        difference = _first_difference(pair, notes)
        is_reported = difference is not None and _report(difference, pair, notes)
        if job_step.is_skipped != reference_step.is_skipped:
            notes.unseen.append(f"steps from {pair.number} on: a loss scaler skipped that step in one run only")
            return
        notes.note_checked("rates", any("lr" in tensor.options for tensor in job_step.tensors.values()))
        notes.add(updates.schedule_differs(pair))  # it ends nothing: updates are compared for each unit of their rate
        if is_reported:
            return
        earlier.append(pair)
        if difference is None:
            notes.same.append(pair)


def _first_difference(pair: StepPair, notes: Notes) -> Difference | None:
    # A run that follows the job is given its weights, and works out its own buffers.
    notes.note_checked("starting weights", not pair.runs.reference.follows)
    notes.note_checked("buffers", bool(pair.job.buffers.keys() & pair.reference.buffers.keys()))
    notes.note_checked("samples", inputs.have_samples(pair))
    for finding in (None if pair.earlier else inputs.start_differs(pair), inputs.data_differs(pair)):
        if finding is not None and not notes.ignores(finding):
            return Difference(finding)
    if pair.job.is_skipped or pair.reference.is_skipped:
        return None
    gaps = notes.gradients[pair.number] = allowances.gradient_gaps(pair)
    notes.note_checked("gradients", any(gap.size for gap in gaps))
    without_noise = allowances.gradient_gaps(pair, with_noise=False)
    if outside(without_noise) and reweighting.is_mean_of_means(pair, without_noise):  # no noise follows the targets
        return Difference(gradients.explain(pair, without_noise))
    if outside(gaps):
        return _gradient_difference(pair, gaps)
    notes.add(inputs.random_differs(pair, gradients_differ=False))
    notes.note_checked("random state", inputs.should_draw_alike(pair.runs) and bool(pair.job.random))
    finding = updates.clip_differs(pair, gaps, allowances.clipped_gaps(pair, gaps))
    notes.note_checked("clipping", finding is not None or clips(pair))
    if finding is None:
        finding = updates.options_differ(pair)
        notes.note_checked("options", any(job.options and other.options for job, other in pair.tensors.values()))
    return _update_difference(pair, gaps, notes) if finding is None else Difference(finding)


def _gradient_difference(pair: StepPair, gaps: list[Gap]) -> Difference:
    other = pair.runs.other
    broken = [gap.name for gap in gaps if not math.isfinite(gap.size)]
    if broken:
        seen = f"{other} has NaN or infinity in the gradient of {name_list(broken)}."
        return Difference(pair.finding(codes.NOT_COMPARED, [seen, "`distgroups watch` finds the cause."], "backward"))
    wrong = outside(gaps)
    random = inputs.random_differs(pair, gradients_differ=True)
    if random is not None:
        return Difference(random)
    finding = gradients.explain(pair, gaps)
    generators = inputs.drawn_noise(pair)
    if generators and finding.code == codes.GRADIENT_WRONG:
        sentences = [
            f"the gradient is {how_far(wrong)}, but the step draws random numbers ({', '.join(generators)}), "
            f"and {other} draws others.",
            "To compare, draw the noise in the dataset, as a part of each sample, or turn it off. "
            "Where the model samples, pass --against a launch with the same ranks and accumulation.",
        ]
        return Difference(pair.finding(codes.NOT_COMPARED, sentences, "backward"))
    is_certain = finding.code != codes.GRADIENT_WRONG and pair.runs.precision == "fp32" and len(wrong) > 1
    return Difference(finding, may_be_rounding=not is_certain and _may_be_rounding(pair, wrong))


def _update_difference(pair: StepPair, gradient_gaps: list[Gap], notes: Notes) -> Difference | None:
    for title, factor in dict.fromkeys(updates.rate_scales(pair).values()):
        notes.remarks.append(f"The job's rate is {times(factor)} times as high, which is {title}. That is no fault.")
    if len(notes.same) < len(pair.earlier):  # the optimizer's state remembers an ignored difference
        return None
    gaps = notes.updates[pair.number] = allowances.update_gaps(pair, updates.applied_rate_ratios(pair))
    notes.note_checked("updates", any(gap.size for gap in gaps))
    wrong = updates.wrong_updates(pair, gaps, gradient_gaps)
    if not wrong:
        return None
    finding = updates.update_differs(pair, wrong)
    if not all(gap.job.any() and gap.reference.any() for gap in wrong):  # rounding does not leave a tensor out
        return Difference(finding)
    is_plain = all(pair.runs.facts(gap.name).optimizer in _PLAIN_OPTIMIZERS for gap in wrong)
    return Difference(finding, may_be_rounding=not is_plain or _may_be_rounding(pair, wrong))


def _may_be_rounding(pair: StepPair, wrong: Sequence[Gap]) -> bool:
    if pair.runs.precision != "fp32" and inputs.have_parted(pair):
        return all(math.isfinite(gap.distance) for gap in wrong)
    return all(gap.distance < _BEYOND_DOUBT * gap.allowed for gap in wrong)


def _report(difference: Difference, pair: StepPair, notes: Notes) -> bool:
    """False if it is ignored."""
    finding = difference.finding
    if notes.ignores(finding):
        notes.unseen.append(f"the rest of a step that has {finding.code}, and the updates after it")
        return False
    notes.wants_noise = difference.may_be_rounding and not allowances.is_measured(pair)
    if notes.wants_noise and pair.runs.precision != "fp32":
        seen = finding.message.splitlines()[0]
        doubt = f"That may be rounding in {pair.runs.precision}, whose noise was not measured. Compare in fp32."
        finding = pair.finding(codes.NOT_COMPARED, [seen.partition(", ")[2], doubt], "backward", finding.names)
    notes.add(finding)
    return True


def _missing_steps(runs: Runs) -> list[str]:
    for title, record in (("The job", runs.job), (runs.other.capitalize(), runs.reference)):
        if not record.steps:
            return [f"{title} took no step of an optimizer. Give a command that trains."]
    return []


def _require_gradients(notes: Notes) -> None:
    """Runs that agree only on zeros have shown nothing."""
    if not notes.gradients:
        reason = "A loss scaler skipped the steps. Raise --steps, or start from a lower loss scale."
    elif not any(gap.size for gaps in notes.gradients.values() for gap in gaps):
        reason = "All gradients are zero. Check that the batches have targets, and that the loss reaches the model."
    else:
        return
    notes.add(_not_compared(reason))


def _remark_on_accumulation(notes: Notes) -> None:
    job, reference = notes.runs.job, notes.runs.reference
    if job.ranks != reference.ranks and job.ranks * job.accumulation == reference.ranks * reference.accumulation:
        notes.remarks.append(
            f"The job accumulates {job.accumulation} and {notes.runs.other} {reference.accumulation} micro-batches, "
            "in step with the number of ranks. That is no fault."
        )


def _not_compared(*lines: str) -> Finding:
    return Finding(codes.NOT_COMPARED, "error", "\n".join(lines))
