"""Copies of a tensor that is tied across ranks, as between pipeline stages, must have the same values and options."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from distgroups.base.text import name_ranks
from distgroups.ranks.hashes import ranks_by_value
from distgroups.sharding.checksum import LATEST
from distgroups.sharding.pieces import Piece
from distgroups.verification.check import Check, Code, Fault, Observation, Variant, When
from distgroups.verification.coverage import Checked, NotChecked
from distgroups.verification.job import Job, Needs

SHARED_VALUES_DIFFER = Code(
    "shared-values-differ",
    "copies that are tied across ranks hold different values",
    "Broadcast one copy before training, and sum their gradients before each step.",
)
SHARED_OPTIONS_DIFFER = Code(
    "shared-options-differ",
    "copies that are tied across ranks have different options",
    "Give every copy the same options.",
)


class _Part(NamedTuple):
    """This rank's part of one copy of a shared tensor."""

    name: str
    options: str  # as JSON
    copy_id: str | None  # the same for all parts of one copy; None if this rank has no values to compare
    checksum: int


class _Declared(NamedTuple):
    """The shared tensors of one rank. A rank without any still says which stage it is."""

    stage: str
    parts: dict[str, _Part]  # by label


def _observe(job: Job) -> Iterator[Observation[_Declared] | Checked]:
    names = {label: job.name_of(tie.tensor) for label, tie in job.live.stage_ties().items()}
    names.update({label: job.catalog[name].name for label, name in job.layout.shared.items()})
    parts = {label: _part(job, name) for label, name in names.items() if name is not None}
    yield Observation("", _Declared(str(job.stage), parts))
    if parts:
        yield Checked("copies that stages share")


def _part(job: Job, name: str) -> _Part:
    options = json.dumps(_options(job, name), sort_keys=True)
    piece = job.pieces.get(name) if Needs.VALUES in job.has else None
    if piece is None or piece.region.numel == 0:
        return _Part(name, options, None, 0)
    (checksum,) = LATEST.checksums([piece])
    return _Part(name, options, _copy_id(job, piece), checksum)


def _options(job: Job, name: str) -> dict[str, Any]:
    """The current values of the planned options, and of lr and weight decay in any case."""
    planned = job.plan.options(name) if Needs.PLAN in job.has else {}
    current = job.live_options.get(name, {})
    return planned | {key: value for key, value in current.items() if key in (*planned, "lr", "weight_decay")}


def _copy_id(job: Job, piece: Piece) -> str:
    """A whole tensor is a copy by itself. The nth replicas of a stage's shards make up its nth copy."""
    if piece.region.is_whole:
        return f"rank {job.ranks.rank}"
    replica_number = sorted(piece.replicas or job.ranks.members).index(job.ranks.rank)
    return f"{job.scope}/{replica_number}"


def _compare(topic: str, variants: Sequence[Variant[_Declared]]) -> Iterator[Fault | NotChecked]:
    declared = {rank: variant.value for variant in variants for rank in variant.ranks if variant.value is not None}
    by_label: dict[str, dict[int, _Part]] = defaultdict(dict)
    for rank in sorted(declared):
        for label, part in declared[rank].parts.items():
            by_label[label][rank] = part
    has_stages = len({one.stage for one in declared.values()}) > 1
    for label, parts in by_label.items():
        is_in_one_stage = has_stages and len({declared[rank].stage for rank in parts}) == 1
        if len(parts) == 1 or is_in_one_stage:
            yield NotChecked(f"the shared tensor {label!r}", f"only {name_ranks(parts)} declared it")
        else:
            yield from _compare_copies(parts)


def _compare_copies(parts: Mapping[int, _Part]) -> Iterator[Fault]:
    names = dict.fromkeys(part.name for part in parts.values())
    totals: dict[str | None, int] = defaultdict(int)
    for part in parts.values():
        totals[part.copy_id] = (totals[part.copy_id] + part.checksum) % LATEST.modulus

    by_value = ranks_by_value({rank: totals[part.copy_id] for rank, part in parts.items() if part.copy_id is not None})
    if len(by_value) > 1:
        detail = " against ".join(name_ranks(ranks) for ranks in by_value[:3])
        yield SHARED_VALUES_DIFFER.fault(*names, detail=detail, ranks=_minority(by_value))

    by_options = ranks_by_value({rank: part.options for rank, part in parts.items()})
    if len(by_options) > 1:
        detail = " against ".join(f"{name_ranks(ranks)} {parts[ranks[0]].options}" for ranks in by_options[:3])
        yield SHARED_OPTIONS_DIFFER.fault(*names, detail=detail, ranks=_minority(by_options))


def _minority(alike: Sequence[list[int]]) -> list[int]:
    return [rank for ranks in alike[1:] for rank in ranks]


CHECKS = (
    Check(
        codes=(SHARED_VALUES_DIFFER, SHARED_OPTIONS_DIFFER),
        needs=Needs.PARAMS,
        observe=_observe,
        value_type=_Declared,
        when=When.ALWAYS,
        compare=_compare,
    ),
)
