"""Make one set of records for the manifest out of those of all ranks."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from distgroups.base.errors import CheckpointError
from distgroups.checkpoint.format.manifest import ParamState, SavedGroup, SavedPlan, SavedScheduler, SchedulerPart
from distgroups.checkpoint.split.global_view import GlobalView, SplitView, in_rank_order
from distgroups.checkpoint.state.inventory import Records
from distgroups.checkpoint.state.schedule_records import INCOMPARABLE
from distgroups.planning import Plan
from distgroups.ranks.collectives import Ranks


def join_records(own: Records, view: GlobalView, ranks: Ranks) -> Records:
    """Collective, through the store alone. Of each thing it takes the record of the lowest rank that has it."""
    with ranks.fail_at_next_collective():
        module_values = {key: data for key, data in own.module_values.items() if view.describes(key)}
        message = [module_values, _by_record(own.param_states, view)]
    module_values, numbers_by_record = ranks.reduce(message, _merge)
    states = {}
    for text, numbers in numbers_by_record.items():
        states.update(dict.fromkeys(numbers, ParamState.model_validate(json.loads(text))))
    param_states = {view.whole.entries[number].name: states[number] for number in sorted(states)}
    joined = own._replace(module_values=module_values, param_states=param_states)
    return _join_shares(joined, view, ranks) if isinstance(view, SplitView) else joined


def join_planned_groups(plan: Plan | None, view: GlobalView, ranks: Ranks) -> SavedPlan | None:
    """Collective. Of the plans of different shares, only the groups say something about the whole."""
    fields = None if plan is None else json.loads(plan.to_json())
    if not isinstance(view, SplitView):
        return None if fields is None else SavedPlan.model_validate(fields)
    groups = [
        {"options": group["options"], "names": list(filter(view.describes, map(view.name, group["names"])))}
        for group in ([] if fields is None else fields["groups"])
    ]
    shares = view.collect({"has_plan": plan is not None, "groups": groups}, ranks)
    if not all(share["has_plan"] for share in shares):
        return None
    return SavedPlan.model_validate({"groups": _join_groups([one for share in shares for one in share["groups"]])})


def _by_record(states: Mapping[str, ParamState], view: GlobalView) -> dict[str, list[int]]:
    """Most records are alike, so each travels once, with the numbers that its parameters have in the catalog."""
    distinct = {id(record): record for record in states.values()}
    texts = {its_id: json.dumps(record.model_dump()) for its_id, record in distinct.items()}
    numbers_by_record = defaultdict(list)
    for number, entry in enumerate(view.whole):
        if entry.name in states:
            numbers_by_record[texts[id(states[entry.name])]].append(number)
    return numbers_by_record


def _merge(received: Mapping[int, Any]) -> tuple[dict[str, Any], dict[str, list[int]]]:
    module_values = {}
    record_by_number: dict[int, str] = {}
    for its_values, its_states in in_rank_order(received):
        module_values.update(its_values)
        for text, numbers in its_states.items():
            for number in numbers:
                record_by_number.setdefault(number, text)
    numbers_by_record = defaultdict(list)
    for number, text in record_by_number.items():
        numbers_by_record[text].append(number)
    return module_values, numbers_by_record


def _join_shares(own: Records, view: SplitView, ranks: Ranks) -> Records:
    def described(names: Sequence[str]) -> list[str]:
        return list(filter(view.describes, names))

    message = {
        "left_out": own.left_out,
        "groups": [group.model_dump() | {"names": described(group.names)} for group in own.groups],
        "schedulers": [one.model_dump() | {"members": list(map(described, one.members))} for one in own.schedulers],
    }
    shares = view.collect(message, ranks)
    groups = _join_groups([group for share in shares for group in share["groups"]])
    schedulers = [[SavedScheduler.model_validate(one) for one in share["schedulers"]] for share in shares]
    if len({len(some) for some in schedulers}) > 1:
        raise _schedulers_differ("have different numbers of schedulers")
    return own._replace(
        left_out=sorted({key for share in shares for key in share["left_out"]}),
        groups=[SavedGroup.model_validate(group) for group in groups],
        schedulers=[_join_schedulers(side_by_side) for side_by_side in zip(*schedulers, strict=True)],
    )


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
