"""On resuming: whether each of a group's options comes from the checkpoint or stays as this run has it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from distgroups.base import text
from distgroups.base.errors import CheckpointError
from distgroups.catalog.entry import freeze
from distgroups.checkpoint.format import values
from distgroups.checkpoint.format.manifest import Manifest, PlannedGroup, SavedGroup
from distgroups.checkpoint.loading.schedule_restore import CYCLED_OPTIONS, Change, ScheduleUpdate
from distgroups.checkpoint.state.optimizer_state import NamedParam
from distgroups.checkpoint.state.saved_options import RATE_OPTIONS, plain_options, set_options
from distgroups.checkpoint.state.schedule_records import GROUP_SETTINGS
from distgroups.planning import Plan
from distgroups.planning.options import BOOKKEEPING, LABEL, MATRIX_OPTIONS

Winner = Literal["auto", "checkpoint", "optimizer"]
Options = Mapping[str, Any]

# These say how this process computes, not what; or belong to the optimizer's class.
_NEVER_RESTORED = BOOKKEEPING | {LABEL, "foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay"}
_NEVER_RESTORED |= set(MATRIX_OPTIONS)  # the optimizer is built for them
# A scheduler has written these. They mean nothing to a run that has no such scheduler.
_SCHEDULERS_OWN = frozenset(GROUP_SETTINGS) - RATE_OPTIONS


class GroupUpdate(NamedTuple):
    """What a load will do to one live group."""

    param_group: dict[str, Any]
    restored: dict[str, Any]
    notes: list[str]  # for each option that differs, whose value won

    def apply(self) -> None:
        set_options(self.param_group, self.restored)


class _Plans(NamedTuple):
    """One parameter's planned options, at the save and now."""

    old: Options
    new: Options


class _Schedule(NamedTuple):
    """What the schedulers of one group come to."""

    options: dict[str, Any]  # what they set, if they had to be stepped forward
    change: Change
    follows_metric: bool


class _Sides(NamedTuple):
    """A live group's options, and those of each saved group that its members came from."""

    title: str
    live: Options
    saved: list[Options]
    plans: list[_Plans]  # for each member; empty unless both plans are known
    schedule: _Schedule | None
    is_same_optimizer: bool

    @property
    def was_stepped_forward(self) -> bool:
        """If so, the live values are those that this run's schedule gives at the saved step."""
        return self.schedule is not None and self.schedule.change is not Change.NONE

    def saved_values(self, option: str) -> list[Any]:
        return list(dict.fromkeys(options.get(option) for options in self.saved))

    def live_value(self, option: str) -> Any:
        if option == "initial_lr":  # where a scheduler would start, if there is none yet
            return self.live.get(option, self.live["lr"])
        return self.live.get(option)


def plan_options(
    manifest: Manifest,
    params: Sequence[NamedParam],
    saved_names: Mapping[str, str],
    plan: Plan | None,
    schedule_updates: Sequence[ScheduleUpdate],
    winner: Winner,
) -> list[GroupUpdate]:
    """With "auto" the checkpoint's values are restored, but for those that the plan or the schedule has changed."""
    saved_optimizer_groups = manifest.optimizer.groups if manifest.optimizer else []
    saved_options = _options_by_name(saved_optimizer_groups)
    old_plan = {} if manifest.plan is None or plan is None else _options_by_name(manifest.plan.groups)
    schedules = _schedules_by_group(schedule_updates)
    saved_groups = {name: one for one in saved_optimizer_groups for name in one.names}
    members_by_group = defaultdict(list)
    for param in params:
        if saved_names.get(param.name) in saved_options:
            members_by_group[id(param.param_group)].append(param)
    updates = []
    for members in members_by_group.values():
        first = members[0]
        schedule = schedules.get(id(first.param_group))
        live = plain_options(first.param_group | (schedule.options if schedule else {}))
        saved_group = saved_groups[saved_names[first.name]]
        plans = []
        if plan is not None and old_plan:
            plans = [_Plans(old_plan.get(saved_names[one.name], {}), plan.options(one.own_name)) for one in members]
        sides = _Sides(
            title=live.get("group_id", f"group {first.held.group_index}"),
            live=live,
            saved=list(dict.fromkeys(saved_options[saved_names[member.name]] for member in members)),
            plans=plans,
            schedule=schedule,
            is_same_optimizer=saved_group.optimizer_class == type(first.delegate).__name__,
        )
        if winner == "auto":
            sides = _with_metrics_reductions(sides)
        device = first.held.stepped.device
        exact = {option: values.decode(data, device=device) for option, data in saved_group.exact_options.items()}
        updates.append(_update(first.param_group, sides, _kept_options(sides, winner), exact))
    return updates


def _schedules_by_group(updates: Iterable[ScheduleUpdate]) -> dict[int, _Schedule]:
    schedules: dict[int, _Schedule] = {}
    for update in updates:
        for param_group, options in zip(update.live.param_groups, update.options, strict=True):
            schedule = schedules.get(id(param_group), _Schedule({}, Change.NONE, follows_metric=False))
            if update.live.follows_metric:
                schedule = schedule._replace(follows_metric=True)
            elif update.change is not Change.NONE:
                schedule = schedule._replace(options=options, change=update.change)
            schedules[id(param_group)] = schedule
    return schedules


def _with_metrics_reductions(sides: _Sides) -> _Sides:
    """What a metric did to the rate cannot be worked out again, so the saved rate is scaled to the new base."""
    saved = sides.saved[0]
    if sides.schedule is None or not sides.schedule.follows_metric or len(sides.saved_values("lr")) > 1:
        return sides
    factor = 1.0
    if saved.get("initial_lr"):
        factor = sides.live_value("initial_lr") / saved["initial_lr"]
    elif sides.plans and sides.plans[0].old.get("lr"):
        factor = sides.plans[0].new.get("lr", 0.0) / sides.plans[0].old["lr"]
    return sides._replace(live={**sides.live, "lr": saved["lr"] * factor})


def _options_by_name(param_groups: Iterable[SavedGroup | PlannedGroup]) -> dict[str, Options]:
    found: dict[str, Options] = {}
    for param_group in param_groups:
        found.update(dict.fromkeys(param_group.names, freeze(param_group.options)))
    return found


def _kept_options(sides: _Sides, winner: Winner) -> set[str]:
    """The options that stay as this run has them."""
    saved = sides.saved[0]
    kept = {option for option in saved if len(sides.saved_values(option)) > 1} - _NEVER_RESTORED
    if winner == "checkpoint" and kept:
        raise CheckpointError(
            f"The members of group {sides.title.removeprefix('group ')} were saved with different "
            f'{", ".join(sorted(kept))}, so options="checkpoint" has no one value to give it. Use "auto".'
        )
    if winner == "optimizer":
        kept |= {option for option in saved if option in sides.live or option in RATE_OPTIONS} | _replanned(sides)
    if winner == "auto":
        kept |= _replanned(sides) | _rescheduled(sides)
        if "initial_lr" in saved and saved["initial_lr"] != sides.live_value("initial_lr"):
            kept.add("lr")
    return kept | RATE_OPTIONS if kept & RATE_OPTIONS else kept


def _replanned(sides: _Sides) -> set[str]:
    return {option for old, new in sides.plans for option in {*old, *new} if old.get(option) != new.get(option)}


def _rescheduled(sides: _Sides) -> set[str]:
    """Where it is not known to have changed, the saved rate may be right, unless it is 0 and would stay so."""
    saved = sides.saved[0]
    if sides.schedule is None or sides.schedule.change is Change.NONE:
        return set()
    if sides.schedule.change is Change.UNKNOWN and saved.get("lr") != 0:
        return set()
    was_cycled = "max_momentum" in saved
    return {*sides.schedule.options, *(CYCLED_OPTIONS if was_cycled else ())}


def _update(param_group: dict[str, Any], sides: _Sides, kept: set[str], exact: Options) -> GroupUpdate:
    """`exact` has the saved options that are no plain data."""
    saved = sides.saved[0]
    restored = {}
    if "lr" in kept and sides.schedule is not None and sides.schedule.follows_metric:
        restored["lr"] = sides.live["lr"]  # this run's, with the metric's reductions
    notes = []
    for option, value in saved.items():
        if option in _NEVER_RESTORED or not _is_wanted(option, sides):
            continue
        if option not in kept:
            restored[option] = exact.get(option, value)
        if _is_worth_a_note(sides, option, live_wins=option in kept):
            notes.append(_note(sides, option, live_wins=option in kept))
    return GroupUpdate(param_group, restored, notes)


def _is_wanted(option: str, sides: _Sides) -> bool:
    """A fresh group lacks what a scheduler adds to it, and what its optimizer does at the first step."""
    if option in sides.live or option in RATE_OPTIONS or option == "step":
        return True
    return sides.is_same_optimizer and option not in _SCHEDULERS_OWN


def _is_worth_a_note(sides: _Sides, option: str, live_wins: bool) -> bool:
    live_value = sides.live_value(option)
    saved_values = sides.saved_values(option)
    if live_value is None or saved_values == [live_value]:
        return False
    if sides.was_stepped_forward and isinstance(live_value, float):
        return not all(isinstance(one, float) and math.isclose(one, live_value, rel_tol=1e-9) for one in saved_values)
    # A new optimizer is expected to differ in what a scheduler moves. What matters is where that started.
    saved = sides.saved[0]
    is_scheduled_rate = option == "lr" and ("initial_lr" in saved or (sides.schedule is not None and not live_wins))
    is_cycled = option in CYCLED_OPTIONS and "max_momentum" in saved
    return sides.was_stepped_forward or not (is_scheduled_rate or is_cycled or option == "step")


def _note(sides: _Sides, option: str, live_wins: bool) -> str:
    live = f"this run's {text.format_value(sides.live_value(option))}"
    saved = "the checkpoint's " + " and ".join(map(text.format_value, sides.saved_values(option)))
    winner, loser = (live, saved) if live_wins else (saved, live)
    return f"{sides.title}: {option}: {winner} won over {loser}"
