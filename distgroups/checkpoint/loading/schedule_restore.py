"""Bring a new scheduler to where the saved one stood.

If its settings are the saved ones, it takes the saved progress. Otherwise it is stepped forward, so that
the run goes on as if it had always had the new schedule.
"""

from __future__ import annotations

import copy
import enum
import json
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import LambdaLR

from distgroups.backends.optimizers.scheduler_state import LAST_RATES, users_own_attributes
from distgroups.base.errors import CheckpointError
from distgroups.checkpoint.format import values
from distgroups.checkpoint.format.manifest import SavedScheduler, SchedulerPart
from distgroups.checkpoint.state.saved_options import set_options
from distgroups.checkpoint.state.schedule_records import (
    GROUP_SETTINGS,
    INCOMPARABLE,
    LiveScheduler,
    is_function,
    record,
)
from distgroups.ranks.heartbeat import beat

Options = dict[str, Any]
CYCLED_OPTIONS = ("betas", "momentum")
_SCHEDULED = ("lr", *GROUP_SETTINGS)
_DISAGREEING: Any = object()


class Change(enum.Enum):
    """Whether a schedule has changed since the save."""

    NONE = enum.auto()
    CHANGED = enum.auto()
    UNKNOWN = enum.auto()  # version 1 of the checkpoint has no settings to compare


class _Pair(NamedTuple):
    live: LiveScheduler
    saved: SavedScheduler
    origins: Sequence[set[int]]  # for each live group, the saved groups that its members were in


class ScheduleUpdate(NamedTuple):
    """What a load will do to one scheduler, and to its optimizer's groups."""

    live: LiveScheduler
    attributes: dict[str, dict[str, Any]]  # by the path of each part
    options: list[Options]  # for each group, the values that the schedule gives at the saved step
    change: Change

    def apply(self) -> None:
        for path, part in self.live.parts().items():
            vars(part).update(self.attributes.get(path, {}))
        for param_group, options in zip(self.live.param_groups, self.options, strict=True):
            set_options(param_group, options)

    def report_current_rates(self) -> None:
        """Make `get_last_lr()` say what the groups have in the end, which may have been set by hand."""
        if LAST_RATES in vars(self.live.scheduler):
            rates = [param_group["lr"] for param_group in self.live.param_groups]
            vars(self.live.scheduler)[LAST_RATES] = [rate.clone() if torch.is_tensor(rate) else rate for rate in rates]


def plan_schedules(
    schedulers: Sequence[LiveScheduler],
    saved: Sequence[SavedScheduler],
    saved_names: Mapping[str, str],
    restores_options: bool,
) -> list[ScheduleUpdate]:
    """`restores_options` says whether the groups' options will come from the checkpoint too."""
    if not schedulers:
        return []
    if len(schedulers) != len(saved):
        raise CheckpointError(
            f"The checkpoint was saved with {len(saved)} schedulers, not {len(schedulers)}. "
            "Pass the same to save and load."
        )
    updates = []
    # Schedulers of one optimizer each build on the rates that the others leave, so they move together.
    counting: dict[int, list[_Pair]] = defaultdict(list)
    for live, its_saved in zip(schedulers, saved, strict=True):
        pair = _Pair(live, its_saved, _origins(live, its_saved, saved_names))
        if live.follows_metric or its_saved.follows_metric:
            _require_same_metric_scheduler(live, its_saved)
            updates.append(_take_progress(*pair, sets_rates=not restores_options))
        else:
            counting[id(live.param_groups)].append(pair)
    stepped = []
    for pairs in counting.values():
        if all(_has_saved_settings(*pair) for pair in pairs):
            stepped += [_take_progress(*pair, sets_rates=True) for pair in pairs]
        else:
            stepped += _step_forward(pairs)
    return stepped + updates  # what a metric has done to the rates goes on top


def _origins(live: LiveScheduler, saved: SavedScheduler, saved_names: Mapping[str, str]) -> list[set[int]]:
    """For each live group, the saved groups that its members were in."""
    index_of = {name: index for index, names in enumerate(saved.members) for name in names}
    return [
        {index_of[saved_names[name]] for name in names if saved_names.get(name) in index_of} for names in live.members
    ]


def _regrouped(by_group: Sequence[Any], origins: Sequence[set[int]]) -> list[Any]:
    """A saved list with a value for each group, for the live groups."""
    regrouped = []
    for indices in origins:
        found = [by_group[index] for index in indices]
        is_unanimous = bool(found) and all(value == found[0] for value in found)
        regrouped.append(found[0] if is_unanimous else _DISAGREEING)
    return regrouped


def _has_saved_settings(live: LiveScheduler, saved: SavedScheduler, origins: Sequence[set[int]]) -> bool:
    current = record(live, like=saved).parts
    if current.keys() != saved.parts.keys():
        return False
    for path, part in live.parts().items():
        then = saved.parts[path]
        settings = {
            name: _regrouped(value, origins) if name in then.per_group else value
            for name, value in then.settings.items()
        }
        if current[path].kind != then.kind or current[path].settings != settings:
            return False
        if INCOMPARABLE in json.dumps(then.settings) or _lambdas_differ(part, then, origins):
            return False
        if _has_unplaced_list(part, then, origins):
            return False
    return True


def _has_unplaced_list(part: Any, saved: SchedulerPart, origins: Sequence[set[int]]) -> bool:
    """Whether the groups have changed, and the user's own class has a list that may go by them."""
    if all(indices == {index} for index, indices in enumerate(origins)):
        return False
    unknown = set(users_own_attributes(part)) - set(saved.per_group)
    return any(name in unknown and isinstance(data, list | dict) for name, data in saved.progress.items())


def _lambdas_differ(part: Any, saved: SchedulerPart, origins: Sequence[set[int]]) -> bool:
    """A `LambdaLR`'s functions cannot be compared, but the rates that they give at the saved step can."""
    if not isinstance(part, LambdaLR):
        return False
    step = values.decode(saved.progress["last_epoch"])
    if step < 0:  # a SequentialLR has yet to reach it
        return False
    saved_rates = _regrouped(values.decode(saved.progress[LAST_RATES]), origins)
    for base_rate, function, saved_rate in zip(part.base_lrs, part.lr_lambdas, saved_rates, strict=True):
        try:
            rate = float(base_rate * function(step))
        except Exception:  # stepping forward will meet it again, and say so
            return True
        if saved_rate is _DISAGREEING or not math.isclose(rate, saved_rate, rel_tol=1e-6):
            return True
    return False


def _require_same_metric_scheduler(live: LiveScheduler, saved: SavedScheduler) -> None:
    then = saved.parts.get("")
    now = record(live).parts[""]
    if then is None or then.kind != now.kind or then.settings.get("mode") != now.settings.get("mode"):
        raise CheckpointError(
            f"This {live.title} is not of the kind or the mode that was saved, and one of the two follows a metric, "
            "so it cannot take over. Build the same scheduler, or load without scheduler=."
        )


def _take_progress(
    live: LiveScheduler, saved: SavedScheduler, origins: Sequence[set[int]], sets_rates: bool
) -> ScheduleUpdate:
    attributes = {}
    for path, part in live.parts().items():
        if path in saved.parts:
            attributes[path] = dict(_saved_progress(part, saved.parts[path], origins))
    rates = attributes[""].get(LAST_RATES) if sets_rates else None
    options = [{} for _ in origins] if rates is None else [{"lr": rate} for rate in rates]
    return ScheduleUpdate(live, attributes, options, change=Change.NONE)


def _saved_progress(part: Any, saved: SchedulerPart, origins: Sequence[set[int]]) -> Iterator[tuple[str, Any]]:
    for name, data in saved.progress.items():
        value = values.decode(data)
        if name in saved.per_group:
            value = _regrouped(value, origins)
            for index in range(len(value)):
                if value[index] is _DISAGREEING:  # a new group keeps what it has
                    value[index] = getattr(part, name)[index]
        yield name, value


def _step_forward(pairs: Sequence[_Pair]) -> list[ScheduleUpdate]:
    """Step one optimizer's schedulers, note where they end, and put them back. So a failure changes nothing."""
    for live, saved, _ in pairs:
        if live.step_count() > saved.steps:
            raise CheckpointError(
                f"The scheduler is already past the checkpoint's step {saved.steps}. Build a new one."
            )
    change = Change.CHANGED if all(pair.saved.parts for pair in pairs) else Change.UNKNOWN
    starts = [_snapshot(pair.live, change) for pair in pairs]
    try:
        _step_to(pairs)
        ends = [_snapshot(pair.live, change) for pair in pairs]
    except Exception as error:
        raise CheckpointError(
            f"This {pairs[0].live.title} cannot be stepped to the checkpoint's step {pairs[0].saved.steps}: {error}. "
            "Give it a schedule that is long enough, or load without scheduler=. Nothing was loaded."
        ) from error
    finally:
        for start in starts:
            _go_back_to(start)
    options = [
        {option: value for option, value in after.items() if option in _SCHEDULED or value != before.get(option)}
        for before, after in zip(starts[0].options, ends[0].options, strict=True)
    ]
    return [end._replace(options=options) for end in ends]


def _step_to(pairs: Sequence[_Pair]) -> None:
    if len(pairs) == 1 and _has_no_memory(pairs[0].live.scheduler):
        scheduler = pairs[0].live.scheduler
        scheduler.last_epoch = max(scheduler.last_epoch, pairs[0].saved.steps - 1)
    remaining = [pair.saved.steps - pair.live.step_count() for pair in pairs]
    rounds = max(remaining)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*lr_scheduler\.step\(\)")
        for done in range(rounds):
            for pair, steps in zip(pairs, remaining, strict=True):
                # One that was stepped less often, as once an epoch, has its steps spread evenly.
                is_due = (done + 1) * steps // rounds > done * steps // rounds
                if is_due:
                    pair.live.scheduler.step()
            beat()


def _has_no_memory(scheduler: Any) -> bool:
    """A `LambdaLR` works its rates out from the step alone, unless an object that it calls keeps state."""
    return type(scheduler) is LambdaLR and all(is_function(one) for one in scheduler.lr_lambdas)


def _snapshot(live: LiveScheduler, change: Change) -> ScheduleUpdate:
    attributes = {
        path: {
            name: copy.copy(value) if isinstance(value, list | dict) else value for name, value in vars(part).items()
        }
        for path, part in live.parts().items()
    }
    return ScheduleUpdate(live, attributes, [_numbers_in(one) for one in live.param_groups], change)


def _go_back_to(snapshot: ScheduleUpdate) -> None:
    for path, part in snapshot.live.parts().items():
        for added in vars(part).keys() - snapshot.attributes.get(path, vars(part)).keys():
            del vars(part)[added]
    for param_group, options in zip(snapshot.live.param_groups, snapshot.options, strict=True):
        for added in _numbers_in(param_group).keys() - options.keys():
            del param_group[added]
    snapshot.apply()


def _numbers_in(param_group: Options) -> Options:
    """The options that a scheduler might change."""
    numbers = {}
    for option, value in param_group.items():
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            numbers[option] = value.item()
        elif isinstance(value, int | float | None) or option in CYCLED_OPTIONS:
            numbers[option] = value
    return numbers
