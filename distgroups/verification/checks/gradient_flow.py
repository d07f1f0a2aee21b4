"""Each step must use the gradients of its own backward passes, and every tensor must get some."""

from __future__ import annotations

from collections.abc import Iterator

from distgroups.backends.hooks.training_events import Action
from distgroups.base.text import template
from distgroups.verification.check import Code, Fault, local_check
from distgroups.verification.checks.same_gradients import is_expert
from distgroups.verification.checks.shares import on_all_ranks_check
from distgroups.verification.coverage import Checked, NotChecked, needs_steps
from distgroups.verification.job import Job, Needs
from distgroups.verification.training.gradient_use import UNSEEN
from distgroups.verification.training.history import FIRST_STEPS

GRADIENTS_REUSED = Code(
    "gradients-reused",
    "each step's gradients are added to those of all earlier steps",
    "Call optimizer.zero_grad() after each step.",
)
_REUSED_SO_FAR = GRADIENTS_REUSED.tentatively()
LOSS_SUMMED = Code(
    "loss-summed",
    "Trainer adds up the mean losses of its micro-batches and ranks",
    "The loss ignores the num_items_in_batch that Trainer counts on it to divide by. Pass a compute_loss_func that "
    "divides the summed loss by that, or set trainer.model_accepts_loss_kwargs = False for a mean of the means.",
)
GRADIENT_MISSING = Code(
    "gradient-missing",
    "trainable tensors have had no gradient",
    "If they are unused, freeze them. Otherwise look for detach(), no_grad(), or reentrant checkpointing of a block "
    "whose input needs no gradient: pass use_reentrant=False.",
    severity="warning",
)
_REUSE = "reused gradients"
_MISSING = "missing gradients"
_STEPS_FOR_MISSING = 5


def _reused(job: Job) -> Iterator[Fault | Checked | NotChecked]:
    """A script may clear nothing after a trial step. So once is a fault only if there has been no other chance."""
    history = job.training.history
    if history.engine is not None:  # it clears them itself
        return
    last_two = list(history.uses)[-2:]
    if not any(use.passes for use in last_two):
        yield NotChecked(_REUSE, UNSEEN)
        return
    if history.step < 2:
        yield needs_steps(_REUSE, 2)
        return
    yield Checked(_REUSE)
    code, evidence = (_REUSED_SO_FAR, last_two[1:]) if history.step == 2 else (GRADIENTS_REUSED, last_two)
    if len(last_two) == 2 and all(any(use.reused) for use in evidence):
        line = job.training.recorder.lines.get(Action.STEP)
        yield from (code.fault(name, line=line) for name in job.training.trained)


def _summed(job: Job) -> Iterator[Fault]:
    factor = job.training.recorder.loss_factor
    if factor > 1:
        detail = f"the gradient is about {factor} times too large"
        yield from (LOSS_SUMMED.fault(name, detail=detail) for name in job.training.trained)


def _missing(job: Job) -> Iterator[str | Checked | NotChecked]:
    """A model in which some tensors get gradients only now and then routes its inputs, and is given longer."""
    look = job.training
    movement = look.history.movement
    counts = {name: movement.looks_with_gradient[name] for name in look.trained}
    routed = {template(name) for name, count in counts.items() if 0 < count < movement.looks - 1}
    looks_needed = FIRST_STEPS if routed or movement.steps_with_rate < movement.looks - 2 else _STEPS_FOR_MISSING
    hidden = {name for name, trained in look.trained.items() if trained.is_gradient_hidden}
    if look.trained and len(hidden) == len(look.trained):
        yield NotChecked(_MISSING, "the gradients cannot be read")
        return
    if all(counts.values()):
        yield Checked(_MISSING)
        return
    if movement.looks < looks_needed or movement.steps_without_gradients:  # that is `not-training`
        yield needs_steps(_MISSING, looks_needed)
        return
    yield Checked(_MISSING)
    missing = [name for name, count in counts.items() if not count and template(name) not in routed]
    yield from (name for name in missing if not is_expert(name) and not _is_in_teacher(job, name))


def _is_in_teacher(job: Job, name: str) -> bool:
    """A part that is kept in eval mode while the model trains."""
    return job.live.root.module.training and not job.live.parameters[name].module.training


CHECKS = (
    local_check([GRADIENTS_REUSED, _REUSED_SO_FAR], Needs.TRAINING, _reused),
    local_check([LOSS_SUMMED], Needs.TRAINING, _summed),
    on_all_ranks_check(GRADIENT_MISSING, _missing),
)
