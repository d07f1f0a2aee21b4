"""Ranks that step one tensor together must have stepped it equally often."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distgroups.base.text import name_ranks
from distgroups.ranks.hashes import replicas_key
from distgroups.ranks.sets import is_replicated
from distgroups.verification.check import Check, Code, Fault, Observation, Variant, When
from distgroups.verification.checks.agreement import SAME_MODEL, SAME_OPTIMIZER
from distgroups.verification.coverage import Checked, NotChecked
from distgroups.verification.job import Job, Needs

_STATE = "agreement of the optimizer's state"
_REMEDY = "Look for a reset, a load or a skipped step on those ranks alone."
STATE_DIFFERS = Code("state-differs", "the optimizer's state is missing or at another step", _REMEDY)
STATE_UNEVEN = Code(
    "state-uneven",
    "the optimizer has stepped its shards more or less often than elsewhere",
    f"{_REMEDY} It is harmless if they hold only tensors that get no gradients.",
    severity="warning",
)


class _Progress(NamedTuple):
    has_state: bool
    steps: int  # 0 if the optimizer does not count them

    def __str__(self) -> str:
        if not self.has_state:
            return "no state"
        return f"step {self.steps}" if self.steps else "state"


ProgressByName = dict[str, _Progress]


def _progress(job: Job) -> ProgressByName:
    """Of the tensors whose state must agree with that on other ranks."""
    found = {}
    for optimizer in job.optimizers:
        if optimizer.why_state_incomparable() is not None:
            continue
        for name, held in job.named_params(optimizer):
            if optimizer.makes_whole(held.group_index):  # its state is on one rank alone
                continue
            if name not in job.rank_specific_names and not job.live.is_unreduced(held.param):
                steps = optimizer.step_counts.get(id(held.stepped), 0)
                found[name] = _Progress(bool(optimizer.state_of(held)), steps)
    return {name: found[name] for name in job.params if name in found}


def _observe_each(job: Job) -> Iterator[Observation[ProgressByName] | Checked | NotChecked]:
    for optimizer in job.optimizers:
        reason = optimizer.why_state_incomparable()
        if reason is not None:
            yield NotChecked(_STATE, reason)
    by_peers: dict[str, ProgressByName] = defaultdict(dict)
    for name, progress in _progress(job).items():
        for peers in filter(is_replicated, job.live.spread(job.params[name]).state_peers):
            by_peers[replicas_key(peers)][name] = progress
    for key, its_progress in by_peers.items():
        yield Observation(f"{job.scope}/{key}", its_progress)
        if any(progress.has_state for progress in its_progress.values()):
            yield Checked(_STATE)


def _observe_furthest(job: Job) -> Iterator[Observation[_Progress] | Checked]:
    """Where each rank steps other tensors, there may be none that two have in common."""
    held_here = []
    for name, progress in _progress(job).items():
        param = job.params[name]
        if param.requires_grad and job.live.spread(param).has_own_share_of_state:
            held_here.append(progress)
    if held_here:
        yield Observation(job.scope, max(held_here))
        if max(held_here).has_state:
            yield Checked(_STATE)


def _compare_each(topic: str, variants: Sequence[Variant[ProgressByName]]) -> Iterator[Fault]:
    """The majority is taken to be right. On a draw it is the side that is ahead, since state is sooner lost."""
    right = max(variants, key=lambda variant: (len(variant.ranks), list((variant.value or {}).values())))
    for other in variants:
        if other is right:
            continue
        if right.value is None or other.value is None:
            yield STATE_DIFFERS.fault(ranks=other.ranks)
            continue
        for name, progress in other.value.items():
            expected = right.value.get(name, progress)
            if progress != expected:
                detail = _contrast(progress, other.ranks, expected, right.ranks)
                yield STATE_DIFFERS.fault(name, detail=detail, ranks=other.ranks)


def _compare_furthest(topic: str, variants: Sequence[Variant[_Progress]]) -> Iterator[Fault]:
    right = max(variants, key=lambda variant: (len(variant.ranks), variant.value or ()))
    for other in variants:
        if other is right:
            continue
        yield STATE_UNEVEN.fault(ranks=other.ranks)
        if right.value is not None and other.value is not None:
            yield STATE_UNEVEN.fault(detail=_contrast(other.value, other.ranks, right.value, right.ranks))


def _contrast(found: _Progress, ranks: list[int], expected: _Progress, other_ranks: list[int]) -> str:
    return f"{found} on {name_ranks(ranks)}, {expected} on {name_ranks(other_ranks)}"


_EACH_TENSOR = Check(
    codes=(STATE_DIFFERS,),
    needs=Needs.OPTIMIZER | Needs.PEERS,
    observe=_observe_each,
    value_type=ProgressByName,
    when=When.RANKS_DIFFER,
    compare=_compare_each,
    explained_by=(*SAME_MODEL, SAME_OPTIMIZER),
)
_EACH_RANK = Check(
    codes=(STATE_UNEVEN,),
    needs=Needs.OPTIMIZER | Needs.PEERS,
    observe=_observe_furthest,
    value_type=_Progress,
    when=When.RANKS_DIFFER,
    compare=_compare_furthest,
    explained_by=(*_EACH_TENSOR.explained_by, _EACH_TENSOR),
)
CHECKS = (_EACH_TENSOR, _EACH_RANK)
