"""Ranks that hold copies of a tensor must step on the same gradient."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from distgroups.ranks.hashes import replicas_key, short_hash
from distgroups.verification.check import Check, Code, Fault, Observation, Variant, When
from distgroups.verification.checks.agreement import SAME_MODEL
from distgroups.verification.checks.gradients import GRADIENT_UNREDUCED, REDUCTION
from distgroups.verification.coverage import Checked, NotChecked
from distgroups.verification.job import Job, Needs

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
_SAME_GRADIENTS = "replicas' gradients"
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
    names_by_replicas = defaultdict(list)
    for name, trained in job.training.trained.items():
        if trained.stepped.is_replicated and not trained.is_gradient_hidden and name not in job.rank_specific_names:
            names_by_replicas[replicas_key(trained.stepped.replicas)].append(name)
    for key, names in names_by_replicas.items():
        yield Observation(f"{job.scope}/{key}", _sketches(job, names))
        if with_gradient := _with_gradient(job, names):
            yield Checked(_SAME_GRADIENTS, with_gradient)


def _observe_first_step(job: Job) -> Iterator[Observation[Sketches] | Checked]:
    """What it finds waits for the second step, which shows the line that runs the model."""
    if job.training.history.step == 1:
        yield from _observe_replicas(job)


def _observe_later_steps(job: Job) -> Iterator[Observation[Sketches] | Checked]:
    if job.training.history.step > 1:
        yield from _observe_replicas(job)


def _observe_unwrapped(job: Job) -> Iterator[Observation[Sketches]]:
    """Only ranks whose tensors have the same values are compared, and so only before those have moved."""
    look = job.training
    names = [name for name in _unmanaged(job) if not _is_left_out_of_wrapper(job, name)]
    if names and look.history.step == 1 and not look.recorder.is_pipeline_stage:
        weights = [look.history.movement.seen[name].weight.double().sum().item() for name in names]
        yield Observation(short_hash([names, weights]), _sketches(job, names))


def _observe_left_out(job: Job) -> Iterator[Observation[Sketches] | Checked | NotChecked]:
    """The gradients show whether the script reduces them by hand. Tensors whose shapes differ by rank are no copies."""
    look = job.training
    if len(look.peers.batch_ranks) == 1:
        return
    uncoupled = [name for name in look.trained if name in look.peers.uncoupled_names]
    if uncoupled:
        yield NotChecked(REDUCTION, "no wrapper manages them", uncoupled)
    names = [name for name in _unmanaged(job) if _is_left_out_of_wrapper(job, name)]
    if names and look.history.step:
        shapes = short_hash({name: job.catalog[name].shape for name in names})
        yield Observation(f"{job.scope}/{replicas_key(look.peers.batch_ranks)}/{shapes}", _sketches(job, names))
        if with_gradient := _with_gradient(job, names):
            yield Checked(REDUCTION, with_gradient)


def _unmanaged(job: Job) -> list[str]:
    """The trained tensors that no wrapper keeps alike, and that nothing says should differ by rank."""
    look = job.training
    declared_local = job.layout.local_names(job.catalog)
    uncoupled = [name for name in look.trained if name in look.peers.uncoupled_names]
    return [name for name in uncoupled if name not in declared_local and not is_expert(name)]


def _is_left_out_of_wrapper(job: Job, name: str) -> bool:
    """Whether the rest of the model is data parallel. A tensor that DDP was told to ignore has replicas: itself."""
    look = job.training
    return len(look.peers.batch_ranks) > 1 and look.trained[name].stepped.replicas is None


def _with_gradient(job: Job, names: Sequence[str]) -> list[str]:
    return [name for name in names if job.training.history.movement.seen[name].has_gradient]


def _compare(code: Code, topic: str, variants: Sequence[Variant[Sketches]]) -> Iterator[Fault]:
    known = [variant.value for variant in variants if variant.value is not None]
    if not all(math.isfinite(sketch.norm) for sketches in known for sketch in sketches.values()):
        return  # a loss scaler skips this step, or `not-finite` follows
    first, *others = known or [{}]
    differing = [name for name in first if not all(first[name].is_like(one.get(name, first[name])) for one in others)]
    if differing:
        yield code.fault(ranks=[rank for variant in variants for rank in variant.ranks])
        yield from (code.fault(name) for name in differing)


def is_expert(name: str) -> bool:
    return "expert" in name.lower()


def _sketch_check(
    code: Code, observe: Callable[[Job], Iterator[Observation[Sketches] | Checked | NotChecked]]
) -> Check[Sketches]:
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
    _sketch_check(GRADIENTS_DIFFER.tentatively(), _observe_first_step),
    _sketch_check(GRADIENTS_DIFFER, _observe_later_steps),
    _sketch_check(GRADIENT_UNREDUCED, _observe_left_out),
    _sketch_check(GRADIENTS_UNSHARED, _observe_unwrapped),
)
