"""A step that takes several backward passes must use them all, and should take their mean."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from distgroups.backends.hooks.loss_graphs import has_gradient_hook
from distgroups.backends.hooks.training_events import engine_accumulates_in_grad
from distgroups.base.call_sites import Line
from distgroups.verification.check import Code, Fault, local_check
from distgroups.verification.coverage import Checked, NotChecked, needs_steps
from distgroups.verification.job import Job, Needs
from distgroups.verification.training.gradient_trail import Edit, clearing_line, edits_of
from distgroups.verification.training.gradient_use import STEPS_REMEMBERED, UNSEEN, BackwardPass, StepUse
from distgroups.verification.training.loops import written_out_items

_CLEAR_ONCE = "Clear the gradients once for each step, after it, and not in each micro-batch."
GRADIENTS_DISCARDED = Code(
    "gradients-discarded", "the gradients of whole batches are cleared before any step uses them", _CLEAR_ONCE
)
GRADIENTS_MAYBE_DISCARDED = Code(
    "gradients-discarded",
    "gradients are cleared before any step uses them",
    f"That is harmless if those passes serve something else. Otherwise: {_CLEAR_ONCE}",
    severity="warning",
    case="no batch",
)
_DISCARDED_CODES = (GRADIENTS_DISCARDED, GRADIENTS_MAYBE_DISCARDED)
LOSS_UNDIVIDED = Code(
    "loss-undivided",
    "a step adds up the mean losses of several batches, and nothing divides them",
    "Clipping and the learning rate then act on a gradient that grows with the accumulation. Unless they are terms "
    "of one loss, divide each loss by the number of batches in its step.",
    severity="warning",
)
_DISCARDING = "discarded gradients"
_DIVISION = "that accumulated losses are divided"


class _Passes(NamedTuple):
    """Those that led up to one step."""

    discarded: list[BackwardPass]
    kept: list[BackwardPass]


def _sort_passes(job: Job, use: StepUse) -> _Passes:
    """Those up to one whose gradients were gone by the next have been cleared by hand."""
    engine = job.training.history.live_engine()
    if engine is not None and not engine_accumulates_in_grad(engine, len(use.passes)):
        return _Passes(use.discarded, use.passes)
    by_hand: list[BackwardPass] = []
    kept: list[BackwardPass] = []
    for one in use.passes:
        kept.append(one)
        if one.is_gone:
            by_hand += kept if one.was_wasted else []
            kept = []
    used_sites = {one.route for one in kept}
    return _Passes(use.discarded + [one for one in by_hand if one.route in used_sites], kept)


def _discarded(job: Job) -> Iterator[Fault | Checked | NotChecked]:
    """A loop that drops a batch now and then, after an overflow or a spike, does not drop as many at every step."""
    look = job.training
    uses = look.history.uses
    if not any(use.passes for use in uses):
        yield NotChecked(_DISCARDING, UNSEEN)
        return
    if len(uses) < min(max(2, look.history.step), STEPS_REMEMBERED):
        yield needs_steps(_DISCARDING, 2)
        return
    discarded = [_sort_passes(job, use).discarded for use in uses]
    is_steady = len(set(map(len, discarded))) == 1 and bool(discarded[0])
    # The script may have kept what it cleared, and put it back. Or it may only have reduced the last pass itself.
    is_rewritten = is_steady and look.history.engine is None and _is_rewritten(job)
    if is_rewritten and not _may_reduce_by_hand(job):
        yield NotChecked(_DISCARDING, "the script rewrites the gradients before each step")
        return
    yield Checked(_DISCARDING)
    if not is_steady:
        return
    passes = discarded[-1]
    is_certain = all(one.had_own_batch for one in passes) and not is_rewritten
    code = GRADIENTS_DISCARDED if is_certain else GRADIENTS_MAYBE_DISCARDED
    if len(uses) < STEPS_REMEMBERED:
        code = code.tentatively()
    detail = f"{len(passes)} of the backward passes of each step"
    line = passes[0].cleared_at or clearing_line(passes[0].call_site) or _line_of(passes[0])
    yield from (code.fault(name, detail=detail, line=line) for name in look.trained)


def _is_rewritten(job: Job) -> bool:
    return any(edits_of(use.stretches) is Edit.REWRITTEN for use in job.training.history.uses)


def _may_reduce_by_hand(job: Job) -> bool:
    return Needs.PEERS in job.has and bool(job.training.peers.uncoupled_names)


def _undivided(job: Job) -> Iterator[Fault | Checked | NotChecked]:
    """DeepSpeed divides by itself, and Trainer's own sum is `loss-summed`."""
    look = job.training
    if look.history.engine is not None or look.recorder.loss_factor > 1 or not look.history.uses:
        return
    last_two = list(look.history.uses)[-2:]
    earlier, latest = (_from_one_line(job, use) for use in (last_two[0], last_two[-1]))
    if len(latest) < 2 or _are_terms_of_one_loss(latest):
        return
    are_means = all(one.factor == 1 for one in earlier + latest)
    edits = {edits_of(use.stretches) for use in last_two} if are_means else set()
    has_hooks = any(has_gradient_hook(one.held.param) for one in look.trained.values())
    if are_means and (has_hooks or look.recorder.logs.has_own_reduction or edits & {None, Edit.REWRITTEN}):
        yield NotChecked(_DIVISION, "the script's own code may divide the gradients")
        return
    if any(math.isnan(one.factor) for one in latest):
        yield NotChecked(_DIVISION, "the loss was not seen to be a mean times a constant")
        return
    yield Checked(_DIVISION)
    if edits == {Edit.NONE} and len(earlier) > 1:
        code = LOSS_UNDIVIDED if look.history.step > 1 else LOSS_UNDIVIDED.tentatively()
        detail = f"the gradient is {len(latest)} times that of their mean"
        yield code.fault(detail=detail, line=_line_of(latest[0]))


def _are_terms_of_one_loss(passes: list[BackwardPass]) -> bool:
    """Each task has a head of its own, or the script lists them: a discriminator's real and fake batch."""
    is_listed = any(written_out_items(line) == len(passes) for line in passes[0].call_site)
    return is_listed or all(one.reaches_further for one in passes)


def _from_one_line(job: Job, use: StepUse) -> list[BackwardPass]:
    """The most passes of the step that have one call site."""
    kept = _sort_passes(job, use).kept
    sites = {one.route for one in kept}
    passes = kept + [one for one in use.held_back if one.route in sites]
    commonest = [site for site, _ in Counter(one.route for one in passes).most_common(1)]
    return [one for one in passes if one.route in commonest]


def _line_of(backward_pass: BackwardPass) -> Line | None:
    return next(iter(backward_pass.call_site), None)


CHECKS = (
    local_check([*_DISCARDED_CODES, *(code.tentatively() for code in _DISCARDED_CODES)], Needs.TRAINING, _discarded),
    local_check([LOSS_UNDIVIDED, LOSS_UNDIVIDED.tentatively()], Needs.TRAINING, _undivided),
)
