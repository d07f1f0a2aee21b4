"""What a save says of the model besides its values, and how the records of experts and stages become one."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from distgroups.base.errors import CheckpointError
from distgroups.checkpoint import model_state
from distgroups.checkpoint.format import values
from distgroups.checkpoint.global_view import GlobalView, SplitView, in_rank_order
from distgroups.checkpoint.manifest import PlannedGroup, SavedGroup, SavedPlan, SavedScheduler, SchedulerPart
from distgroups.checkpoint.model_state import ShardedItem
from distgroups.checkpoint.schedule_records import INCOMPARABLE
from distgroups.checkpoint.tensor_files import TensorSpec
from distgroups.planning import Plan
from distgroups.sharding.pieces import Piece
from distgroups.sharding.ranks import Ranks, this_rank

_Group = TypeVar("_Group", SavedGroup, PlannedGroup)


class Records(NamedTuple):
    """All names are global."""

    weights: list[ShardedItem]
    entries: dict[str, Any]  # the state dict's further entries, encoded
    entries_left_out: list[str]
    groups: list[SavedGroup]
    schedulers: list[SavedScheduler]
    plan: SavedPlan | None = None  # only once several have been joined


def join_records(
    own: Records, entry_tensors: Mapping[str, torch.Tensor], plan: Plan | None, global_view: GlobalView, ranks: Ranks
) -> Records:
    """Collective. The whole model's records, with this rank's pieces. The entries' tensors become weights."""
    if not isinstance(global_view, SplitView):
        return own._replace(weights=own.weights + model_state.first_ranks_items(entry_tensors, ranks))
    with ranks.fail_at_next_collective():
        entries = {key: data for key, data in own.entries.items() if global_view.describes(key)}
        in_entries = [_whole_item(key, entry_tensors[key]) for key in values.tensor_keys(list(entries.values()))]
        message = None
        if global_view.speaks_for_share:
            message = {
                "weights": model_state.describe([one for one in own.weights if global_view.describes(one.key)]),
                "in_entries": model_state.describe(in_entries),
                "entries": entries,
                "entries_left_out": own.entries_left_out,
                "groups": [_described(group, global_view).model_dump() for group in own.groups],
                "schedulers": [_with_described_members(one, global_view).model_dump() for one in own.schedulers],
                "plan": None if plan is None else _described_plan(plan, global_view).model_dump(),
            }
    joined = ranks.reduce(message, _join_messages)
    pieces = {item.key: item.piece for item in own.weights + in_entries}
    return Records(
        weights=_as_items(joined["weights"], pieces),
        entries=joined["entries"],
        entries_left_out=joined["entries_left_out"],
        groups=[SavedGroup.model_validate(group) for group in joined["groups"]],
        schedulers=[SavedScheduler.model_validate(one) for one in joined["schedulers"]],
        plan=None if joined["plan"] is None else SavedPlan.model_validate(joined["plan"]),
    )


def _whole_item(key: str, tensor: torch.Tensor) -> ShardedItem:
    piece = Piece.whole(tensor, frozenset({this_rank()}))
    return ShardedItem(key, TensorSpec(tuple(tensor.shape), tensor.dtype), piece)


def _as_items(described: Sequence[Any], pieces: Mapping[str, Piece | None]) -> list[ShardedItem]:
    return [
        ShardedItem(key, TensorSpec(tuple(shape), getattr(torch, dtype)), pieces.get(key))
        for key, shape, dtype in described
    ]


def _described(group: _Group, global_view: SplitView) -> _Group:
    return group.model_copy(update={"names": [name for name in group.names if global_view.describes(name)]})


def _with_described_members(scheduler: SavedScheduler, global_view: SplitView) -> SavedScheduler:
    members = [[name for name in names if global_view.describes(name)] for names in scheduler.members]
    return scheduler.model_copy(update={"members": members})


def _described_plan(plan: Plan, global_view: SplitView) -> SavedPlan:
    """Of each rank's plan, only the groups say something about the whole."""
    groups = []
    for group in json.loads(plan.to_json())["groups"]:
        renamed = PlannedGroup(options=group["options"], names=[global_view.name(name) for name in group["names"]])
        groups.append(_described(renamed, global_view))
    return SavedPlan(groups=groups)


def _join_messages(received: Mapping[int, Any]) -> dict[str, Any]:
    messages = in_rank_order(received)
    plans = [message["plan"] for message in messages]
    schedulers = [[SavedScheduler.model_validate(one) for one in message["schedulers"]] for message in messages]
    if len({len(some) for some in schedulers}) > 1:
        raise _schedulers_differ("have different numbers of schedulers")
    return {
        "weights": [one for field in ("weights", "in_entries") for message in messages for one in message[field]],
        "entries": {key: data for message in messages for key, data in message["entries"].items()},
        "entries_left_out": sorted({key for message in messages for key in message["entries_left_out"]}),
        "groups": _join_groups([group for message in messages for group in message["groups"]]),
        "schedulers": [_join_schedulers(side_by_side).model_dump() for side_by_side in zip(*schedulers, strict=True)],
        "plan": None if None in plans else {"groups": _join_groups([one for plan in plans for one in plan["groups"]])},
    }


def _join_groups(groups: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those that differ only in their members become one."""
    joined: dict[str, dict[str, Any]] = {}
    for group in groups:
        if group["names"]:
            empty = {**group, "names": []}
            joined.setdefault(json.dumps(empty, sort_keys=True), empty)["names"] += group["names"]
    return list(joined.values())


def _join_schedulers(schedulers: Sequence[SavedScheduler]) -> SavedScheduler:
    """One scheduler over the groups of all. A load finds each group's values again by its members."""
    first = schedulers[0]
    if len({one.steps for one in schedulers}) > 1:
        raise _schedulers_differ(f"have stepped their schedulers {sorted({one.steps for one in schedulers})} times")
    if len({json.dumps(_outline(one)) for one in schedulers}) > 1:
        raise _schedulers_differ("have schedulers of different kinds, or ones that have seen different metrics")
    members_by_values: dict[str, list[str]] = {}
    for scheduler in schedulers:
        for index, names in enumerate(scheduler.members):
            values = {path: _values_of_group(part, index) for path, part in scheduler.parts.items()}
            if names:
                members_by_values.setdefault(json.dumps(values), []).extend(names)
    groups = [json.loads(values) for values in members_by_values]
    parts = {
        path: _join_parts([one.parts[path] for one in schedulers], [group[path] for group in groups])
        for path in first.parts
    }
    return first.model_copy(update={"members": list(members_by_values.values()), "parts": parts})


def _outline(scheduler: SavedScheduler) -> list[Any]:
    return [
        (
            path,
            part.kind,
            part.per_group,
            {name: one for name, one in part.progress.items() if name not in part.per_group},
        )
        for path, part in scheduler.parts.items()
    ]


def _values_of_group(part: SchedulerPart, index: int) -> dict[str, Any]:
    attributes = part.settings | part.progress
    return {name: attributes[name][index] for name in part.per_group}


def _join_parts(parts: Sequence[SchedulerPart], groups: Sequence[Mapping[str, Any]]) -> SchedulerPart:
    """Where the ranks' settings differ, a load will step each rank's new scheduler forward."""
    first = parts[0]
    settings = {}
    for name, value in first.settings.items():
        is_common = all(part.settings.get(name) == value for part in parts)
        settings[name] = value if is_common else INCOMPARABLE
    progress = dict(first.progress)
    for name in first.per_group:
        attributes = progress if name in progress else settings
        attributes[name] = [group[name] for group in groups]
    return first.model_copy(update={"settings": settings, "progress": progress})


def _schedulers_differ(how: str) -> CheckpointError:
    return CheckpointError(
        f"The ranks {how}, and a checkpoint holds one schedule for the whole model. "
        "Build and step them alike on every rank, or leave out scheduler=."
    )
