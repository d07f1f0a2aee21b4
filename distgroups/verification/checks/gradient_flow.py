"""Each step must use the gradients of its own backward passes, all of them, and the same on every replica."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from distgroups.backends.hooks.training_events import Action
from distgroups.base.text import template
from distgroups.ranks.hashes import replicas_key, short_hash
from distgroups.verification.check import Check, Code, Fault, Observation, Variant, When, local_check
from distgroups.verification.checks.agreement import SAME_MODEL
from distgroups.verification.checks.shares import on_all_ranks_check
from distgroups.verification.coverage import Checked, NotChecked, needs_steps
from distgroups.verification.job import Job, Needs
from distgroups.verification.training.gradient_use import STEPS_REMEMBERED
from distgroups.verification.training.history import FIRST_STEPS

GRADIENTS_DIFFER = Code(
    "gradients-differ",
    "replicas step on different gradients",
    "They will train apart. Call the wrapper and not its .module, cast the model before wrapping it, "
    "and run the last backward pass of each step outside no_sync().",
)
GRADIENTS_UNSHARED = Code(
    "gradients-differ",
    "tensors that no wrapper manages have the same values and step on different gradients",
    "They will train apart. Unless that is meant, wrap them in DDP or FSDP, or reduce their gradients yourself.",
    severity="warning",
    case="unwrapped",
)
_CLEAR_ONCE = "Call zero_grad once for each step, after it, and not in each micro-batch."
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
GRADIENTS_REUSED = Code(
    "gradients-reused",
    "each step's gradients are added to those of all earlier steps",
    "Call optimizer.zero_grad() after each step.",
)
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
_SAME_GRADIENTS = "replicas' gradients"
_DISCARDING = "discarded gradients"
_REUSE = "reused gradients"
_MISSING = "missing gradients"
_UNSEEN = "no backward pass was seen to write to .grad"
_STEPS_FOR_MISSING = 5
_TOLERANCE = 0.05  # of a gradient's norm. Kernels that are not deterministic stay far below it.


class _Sketch(NamedTuple):
    """Of a sample of a gradient. Two projections, so that different gradients rarely look alike."""

    norm: float
    first_half: float
    second_half: float

    def is_like(self, other: _Sketch) -> bool:
        return math.dist(self, other) <= _TOLERANCE * max(self.norm, other.norm)


Sketches = dict[str, _Sketch]


def _sketches(job: Job, names: Sequence[str]) -> Sketches:
    found = {}
    for name in names:
        gradient = job.training.history.movement.seen[name].gradient
        values = torch.zeros(0, device="cpu") if gradient is None else gradient.double()
        halves = values.tensor_split(2)
        found[name] = _Sketch(float(values.norm()), *(float(half.sum()) for half in halves))
    return found


def _observe_replicas(job: Job) -> Iterator[Observation[Sketches] | Checked]:
    if job.training.history.step < 2:  # only then is it known which line runs the model
        return
    names_by_replicas = defaultdict(list)
    for name, trained in job.training.trained.items():
        if trained.stepped.is_replicated and not trained.is_gradient_hidden and name not in job.rank_specific_names:
            names_by_replicas[replicas_key(trained.stepped.replicas)].append(name)
    for key, names in names_by_replicas.items():
        yield Observation(f"{job.scope}/{key}", _sketches(job, names))
        yield Checked(_SAME_GRADIENTS, names)


def _observe_unwrapped(job: Job) -> Iterator[Observation[Sketches]]:
    """Only ranks whose tensors have the same values are compared, and so only before those have moved."""
    look = job.training
    names = [name for name in look.trained if name in look.peers.uncoupled_names and not _is_expert(name)]
    declared_local = job.layout.local_names(job.catalog)
    names = [name for name in names if name not in declared_local]
    if names and look.history.step == 1:
        weights = [look.history.movement.seen[name].weight.double().sum().item() for name in names]
        yield Observation(short_hash([names, weights]), _sketches(job, names))


def _compare(code: Code, topic: str, variants: Sequence[Variant[Sketches]]) -> Iterator[Fault]:
    known = [variant.value for variant in variants if variant.value is not None]
    if not all(math.isfinite(sketch.norm) for sketches in known for sketch in sketches.values()):
        return  # a loss scaler skips this step, or `not-finite` follows
    first, *others = known or [{}]
    differing = [name for name in first if not all(first[name].is_like(one.get(name, first[name])) for one in others)]
    if differing:
        yield code.fault(ranks=[rank for variant in variants for rank in variant.ranks])
        yield from (code.fault(name) for name in differing)


def _discarded(job: Job) -> Iterator[Fault | Checked | NotChecked]:
    """A loop that drops a batch now and then, after an overflow or a spike, does not drop as many at every step."""
    uses = job.training.history.uses
    if not any(use.used for use in uses):
        yield NotChecked(_DISCARDING, _UNSEEN)
        return
    if len(uses) < STEPS_REMEMBERED:
        yield needs_steps(_DISCARDING, STEPS_REMEMBERED)
        return
    yield Checked(_DISCARDING)
    counts = {len(use.discarded) for use in uses}
    if len(counts) > 1 or 0 in counts:
        return
    passes = uses[-1].discarded
    code = GRADIENTS_DISCARDED if all(one.had_own_batch for one in passes) else GRADIENTS_MAYBE_DISCARDED
    detail = f"{len(passes)} of the backward passes of each step"
    yield from (code.fault(name, detail=detail, line=passes[0].cleared_at) for name in job.training.trained)


def _reused(job: Job) -> Iterator[Fault | Checked | NotChecked]:
    last_two = list(job.training.history.uses)[-2:]
    if not any(use.used for use in last_two):
        yield NotChecked(_REUSE, _UNSEEN)
        return
    yield Checked(_REUSE) if job.training.history.step > 2 else needs_steps(_REUSE, 3)
    if len(last_two) == 2 and all(any(use.reused) for use in last_two):
        line = job.training.recorder.lines.get(Action.STEP)
        yield from (GRADIENTS_REUSED.fault(name, line=line) for name in job.training.trained)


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
    yield from (name for name in missing if not _is_expert(name) and not _is_in_teacher(job, name))


def _is_in_teacher(job: Job, name: str) -> bool:
    """A part that is kept in eval mode while the model trains."""
    return job.live.root.module.training and not job.live.parameters[name].module.training


def _is_expert(name: str) -> bool:
    return "expert" in name.lower()


def _sketch_check(code: Code, observe: Callable[[Job], Iterator[Observation[Sketches] | Checked]]) -> Check[Sketches]:
    return Check(
        codes=(code,),
        needs=Needs.TRAINING | Needs.PEERS,
        observe=observe,
        value_type=Sketches,
        when=When.RANKS_DIFFER,
        compare=functools.partial(_compare, code),
        explained_by=SAME_MODEL,
    )


CHECKS = (
    _sketch_check(GRADIENTS_DIFFER, _observe_replicas),
    _sketch_check(GRADIENTS_UNSHARED, _observe_unwrapped),
    local_check([GRADIENTS_DISCARDED, GRADIENTS_MAYBE_DISCARDED], Needs.TRAINING, _discarded),
    local_check([GRADIENTS_REUSED], Needs.TRAINING, _reused),
    local_check([LOSS_SUMMED], Needs.TRAINING, _summed),
    on_all_ranks_check(GRADIENT_MISSING, _missing),
)
