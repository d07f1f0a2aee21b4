"""Ranks that hold the same part of a parameter must hold the same bits."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from distgroups.base.text import name_ranks
from distgroups.ranks.hashes import ranks_by_value, replicas_key
from distgroups.verification.check import AGREEMENT, Check, Code, Fault, Observation, Variant, When
from distgroups.verification.checks.agreement import SAME_MODEL
from distgroups.verification.coverage import Checked, NotChecked
from distgroups.verification.job import Job, Needs

REPLICAS_DIFFER = Code(
    "replicas-differ",
    "replicas hold other values than the majority",
    "Seed or load all ranks alike (FSDP does not broadcast), and look for a write or a skipped step on those ranks. "
    "If the tensors rightly differ, pass layout=Layout(local=...).",
)
UNWRAPPED_DIFFER = Code(
    "replicas-differ",
    "a model that has no wrapper holds other values than on the majority of ranks",
    "That is harmless if DDP or DeepSpeed is yet to broadcast it. Otherwise seed or load all ranks alike. "
    "If the tensors rightly differ, pass layout=Layout(local=...).",
    severity="warning",
    case="unwrapped",
)
Checksums = dict[str, int]  # by name
_REPLICAS = "replicas"


def _observe(job: Job) -> Iterator[Observation[Checksums] | Checked | NotChecked]:
    """One observation for each set of replicas that this rank is in."""
    if Needs.PEERS not in job.has:
        yield NotChecked(AGREEMENT, "there is only one")
        return
    buffers = [buffer.name for buffer in job.catalog.buffers if buffer.persistent]
    if buffers:
        yield NotChecked("the values", "buffers may rightly differ by rank", buffers)
    if job.local_names:
        yield NotChecked(_REPLICAS, "no wrapper keeps them alike, or each rank has its own", sorted(job.local_names))
    if job.averaged_names:
        yield NotChecked("replicas of an AveragedModel", "one rank alone may keep it up")
    if not all(piece.is_replicated for piece in job.pieces.values()):
        yield NotChecked("replicas of sharded tensors and experts", "no second rank holds them")

    by_replicas: dict[str, Checksums] = defaultdict(dict)
    for name, checksum in job.weight_scans.checksums.items():
        by_replicas[replicas_key(job.pieces[name].replicas)][name] = checksum
    for key, its_checksums in by_replicas.items():
        yield Observation(f"{job.scope}/{key}", its_checksums)
        yield Checked(_REPLICAS, list(its_checksums))


def _compare(code: Code, topic: str, variants: Sequence[Variant[Checksums]]) -> Iterator[Fault]:
    known = [variant.value for variant in variants if variant.value is not None]
    names = dict.fromkeys(name for its_checksums in known for name in its_checksums)
    differing = [name for name in names if len({its_checksums.get(name) for its_checksums in known}) > 1]
    if len(known) < len(variants):  # too many variants for a vote
        yield code.fault(ranks=[rank for variant in variants[1:] for rank in variant.ranks])
        yield from (code.fault(name) for name in differing)
        return
    # The vote is taken for each tensor: two ranks may each be wrong in a different one.
    for name in differing:
        votes = {rank: value.get(name) for one, value in zip(variants, known, strict=True) for rank in one.ranks}
        majority, *others = ranks_by_value(votes)
        minority = [rank for ranks in others for rank in ranks]
        detail = f"{name_ranks(minority)} against {name_ranks(majority)}"
        yield code.fault(name, detail=detail, ranks=minority)


def _is_past_broadcast(job: Job) -> bool:
    """Whether a wrapper or an optimizer step has had the model, so that its replicas must be equal by now."""
    has_wrapper = any(job.live.spread(param).process_groups for param in job.params.values())
    return has_wrapper or any(optimizer.has_stepped for optimizer in job.optimizers)


def _replicas_check(code: Code, applies: Callable[[Job], bool]) -> Check[Checksums]:
    return Check(
        codes=(code,),
        needs=Needs.VALUES,
        observe=lambda job: _observe(job) if applies(job) else (),
        value_type=Checksums,
        when=When.RANKS_DIFFER,
        compare=functools.partial(_compare, code),
        explained_by=SAME_MODEL,
    )


CHECKS = (
    _replicas_check(REPLICAS_DIFFER, _is_past_broadcast),
    _replicas_check(UNWRAPPED_DIFFER, lambda job: not _is_past_broadcast(job)),
)
