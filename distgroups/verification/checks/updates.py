"""Steps must be taken, at a rate above zero, and must move the weights."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from distgroups.backends.hooks.quiet_hooks import has_compiled
from distgroups.backends.hooks.training_events import Action, engine_scales_loss
from distgroups.backends.optimizers.schedulers import Schedule
from distgroups.verification.check import Code, Fault, local_check
from distgroups.verification.checks.shares import on_all_ranks_check
from distgroups.verification.coverage import Checked, NotChecked
from distgroups.verification.job import Job, Needs
from distgroups.verification.training.history import (
    FIRST_STEPS,
    LONG_WAIT,
    SKIPS_SCALED,
    SKIPS_UNSCALED,
    STEPS_AT_ZERO,
    STEPS_BEFORE_RATE,
)
from distgroups.verification.training.look import Look
from distgroups.verification.training.movement import STEPS_OF_EVIDENCE, STEPS_OF_ZEROS

UPDATE_LOST = Code(
    "update-lost",
    "tensors have gradients and a learning rate, and rounding keeps them where they were",
    "Keep the weights in float32 and use autocast or mixed precision, "
    "or use an optimizer with master weights, Kahan summation or stochastic rounding.",
    severity="warning",
)
NO_GRADIENTS = Code(
    "not-training",
    "backward passes go by, the steps find no gradients, and no weight changes",
    "Call zero_grad after the step, build the optimizer from the model that you run, "
    "and turn gradient sync back on for the last backward pass of each step.",
)
NO_BACKWARD = Code(
    "not-training",
    "steps go by without a backward pass, and no weight changes",
    "Call loss.backward() before each step.",
    case="no backward",
)
ALL_FROZEN = Code(
    "not-training",
    "every tensor of the only optimizer is frozen",
    "Build the optimizer from the tensors that should train, after freezing the others or adding adapters.",
    case="frozen",
)
_ALL_FROZEN_SO_FAR = ALL_FROZEN.tentatively()
ALL_ZERO = Code(
    "not-training",
    f"every gradient has been 0 for {STEPS_OF_ZEROS} steps",
    "Look for a loss that is multiplied or masked to 0, or zero_grad between backward and the step.",
    case="zeros",
)
AT_REST = Code(
    "not-training",
    "backward passes and steps go by, and no weight learns",
    "Look for a loss whose gradient is zero, zero_grad between backward and the step, a rate that is too small, "
    "or code that puts the weights back.",
    severity="warning",
    case="at rest",
)
NEVER_STEPPED = Code(
    "not-training",
    "tensors get gradients, and their optimizer does not step",
    "Unless that is meant, call its step().",
    severity="warning",
    case="never stepped",
)
_NOT_STEPPED_SO_FAR = NEVER_STEPPED.tentatively()
ENGINE_LEFT_BEHIND = Code(
    "not-training",
    "a DeepSpeed engine gets gradients, and another engine is stepped in its place",
    "An accelerator drives only the engine of its first prepare(). Give each model an accelerator of its own.",
    case="engine",
)
ALWAYS_SKIPPED = Code(
    "not-training",
    "every step is skipped, because the gradients are not finite",
    "Look for NaN or inf in the loss, the data or the weights.",
    case="skipped",
)
_SIZE_THE_SCHEDULE = (
    "Size the schedule for all of its steps. accelerate advances a prepared scheduler once for each rank, "
    "so multiply its length by their number."
)
LR_ZERO = Code("lr-zero", "training continues after the schedule has ended at a learning rate of 0", _SIZE_THE_SCHEDULE)
LR_MAYBE_ZERO = Code(
    "lr-zero",
    "an optimizer goes on stepping at a learning rate of 0",
    f"That may be a pause. Otherwise: {_SIZE_THE_SCHEDULE}",
    severity="warning",
    case="pause",
)
LR_NEVER_RISES = Code(
    "lr-zero",
    "the learning rate has been 0 from the start",
    "A warm-up starts at 0. Call scheduler.step() after each optimizer step.",
    severity="warning",
    case="start",
)
_UPDATES = "updates"
_STEPS_AT_REST = 8


def _lost(job: Job) -> list[str]:
    look = job.training
    movement = look.history.movement
    names = []
    for name, trained in look.trained.items():
        # Another library's optimizer may carry the remainders, which take many steps to add up.
        is_torchs = type(look.optimizer.delegate(trained.held.group_index)).__module__.startswith("torch.optim.")
        if not is_torchs and look.history.step <= FIRST_STEPS:
            continue
        is_half = movement.seen[name].weight.element_size() <= 2
        is_stuck = name not in movement.moved and movement.missed_updates[name] >= STEPS_OF_EVIDENCE
        if is_half and is_stuck and (not movement.rate_is_rising or _is_lost_at_peak(look, name)):
            names.append(name)
    return names


def _is_lost_at_peak(look: Look, name: str) -> bool:
    """Adam moves an element by about the rate, whatever the gradient."""
    group_index = look.trained[name].held.group_index
    peak = Schedule(look.optimizer).noted_base_rate(group_index)
    if peak is None or "betas" not in look.optimizer.delegate(group_index).defaults:
        return False
    magnitudes = look.history.movement.seen[name].weight.abs()
    return torch.equal((magnitudes.double() - peak.high).to(magnitudes.dtype), magnitudes)


def _finds_no_gradients(job: Job) -> bool:
    """One of several optimizers may rightly be idle. So may one whose gradients are there, and zero."""
    look = job.training
    is_idle = look.history.movement.steps_without_gradients >= STEPS_OF_EVIDENCE
    others = [other for other in look.recorder.histories if other.step and other is not look.history]
    no_other_trains = look.history.is_alone or all(other.movement.steps_without_gradients for other in others)
    return is_idle and no_other_trains and all(one.gradient is None for one in look.trained.values())


def _without_backward(job: Job) -> list[str]:
    look = job.training
    is_idle = look.history.movement.steps_without_backward >= _STEPS_AT_REST
    return list(look.trained) if is_idle and look.recorder.passes == 0 else []


def _without_gradients(job: Job) -> list[str]:
    return list(job.training.trained) if _finds_no_gradients(job) else []


def _all_frozen(job: Job) -> Iterator[Fault]:
    look = job.training
    history = look.history
    steps = history.movement.steps_all_frozen
    if not steps or (steps < STEPS_OF_EVIDENCE and steps < history.step):
        return
    if any(param.requires_grad for other in look.recorder.histories for param in other.params()):
        return
    code = ALL_FROZEN if steps >= STEPS_OF_EVIDENCE else _ALL_FROZEN_SO_FAR
    yield from (code.fault(name, line=history.built_at) for name, _ in job.named_params(look.optimizer))


def _all_zero(job: Job) -> list[str]:
    """One of several optimizers may rightly be idle."""
    look = job.training
    others = [other for other in look.recorder.histories if other.step and other is not look.history]
    no_other_trains = look.history.is_alone or all(other.movement.steps_with_zeros for other in others)
    return list(look.trained) if look.history.movement.steps_with_zeros >= STEPS_OF_ZEROS and no_other_trains else []


def _at_rest(job: Job) -> Iterator[str | Checked | NotChecked]:
    history = job.training.history
    movement = history.movement
    has_gradients = movement.steps_without_gradients == 0
    is_explained = _finds_no_gradients(job) or (has_gradients and movement.rate_is_rising) or not history.is_alone
    is_at_rest = movement.steps_at_rest >= _STEPS_AT_REST and not is_explained
    if is_at_rest:
        yield from job.training.trained
    if is_at_rest or (movement.moved and not movement.steps_at_rest):
        yield Checked(_UPDATES)
    elif job.training.trained:
        yield NotChecked(_UPDATES, "no weight has been seen to learn")


def _never_stepped(job: Job) -> Iterator[Fault | NotChecked]:
    look = job.training
    if look.history.step > 0 or look.history.skips_in_a_row:
        return
    if has_compiled() and look.history.engine is None and look.optimizer.has_stepped is not False:
        yield NotChecked(_UPDATES, "the optimizer was not seen to step, and may do so inside compiled code")
        return
    stepped_ids = {id(param) for other in look.recorder.histories if other.step for param in other.params()}
    has_others_engine = any(other.step and other.engine for other in look.recorder.histories)
    if look.history.engine and has_others_engine:
        code = ENGINE_LEFT_BEHIND
    elif max(look.history.rounds_since_step, len(look.recorder.gradient_use.discarded)) >= LONG_WAIT:
        code = NEVER_STEPPED
    else:
        code = _NOT_STEPPED_SO_FAR
    for name, trained in look.trained.items():
        had_gradient = look.history.was_cleared or look.history.movement.seen[name].has_gradient
        if had_gradient and id(trained.held.param) not in stepped_ids:
            yield code.fault(name, line=look.history.built_at)


def _always_skipped(job: Job) -> Iterator[Fault]:
    history = job.training.history
    engine = history.live_engine()
    is_scaled = engine is None or engine_scales_loss(engine)
    if history.skips_in_a_row >= (SKIPS_SCALED if is_scaled else SKIPS_UNSCALED) or history.has_only_fused_skips:
        yield from (ALWAYS_SKIPPED.fault(name) for name in job.training.trained)


def _zero_rate(job: Job) -> Iterator[Fault]:
    look = job.training
    history = look.history
    line = look.recorder.lines.get(Action.BUILD_SCHEDULER, history.built_at)
    if not history.has_had_rate and history.steps_before_rate >= STEPS_BEFORE_RATE:
        yield from (LR_NEVER_RISES.fault(name, line=line) for name in look.trained)
    if history.steps_at_zero_rate < STEPS_AT_ZERO:
        return
    # A schedule that moves once an epoch may only be passing through 0.
    moves_with_steps = 2 * (Schedule(look.optimizer).position() or 0) >= history.step
    is_certain = history.is_alone and moves_with_steps
    code = LR_ZERO if is_certain else LR_MAYBE_ZERO
    detail = f"lr has been 0 since step {history.step - history.steps_at_zero_rate + 1}"
    yield from (code.fault(name, detail=detail, line=line) for name in look.trained)


CHECKS = (
    on_all_ranks_check(UPDATE_LOST, _lost),
    on_all_ranks_check(NO_GRADIENTS, _without_gradients, of_every_tensor=True),
    on_all_ranks_check(NO_BACKWARD, _without_backward, of_every_tensor=True),
    local_check([ALL_FROZEN, _ALL_FROZEN_SO_FAR], Needs.TRAINING, _all_frozen),
    on_all_ranks_check(ALL_ZERO, _all_zero, of_every_tensor=True),
    on_all_ranks_check(AT_REST, _at_rest, of_every_tensor=True),
    local_check([NEVER_STEPPED, _NOT_STEPPED_SO_FAR, ENGINE_LEFT_BEHIND], Needs.TRAINING, _never_stepped),
    local_check([ALWAYS_SKIPPED], Needs.TRAINING, _always_skipped),
    local_check([LR_ZERO, LR_MAYBE_ZERO, LR_NEVER_RISES], Needs.TRAINING, _zero_rate),
)
