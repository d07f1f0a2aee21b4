"""A scheduler as data: its settings, and how far it has come, with what it keeps for each group filed by name."""

from __future__ import annotations

import functools
import inspect
import types
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from distgroups.backends import LiveModel, open_optimizers
from distgroups.backends.optimizers import as_list
from distgroups.backends.optimizers.scheduler_state import TRANSIENT, is_per_group, is_progress, users_own_attributes
from distgroups.base.errors import CheckpointError
from distgroups.checkpoint.format import values
from distgroups.checkpoint.format.manifest import SavedScheduler, SchedulerPart

# Settings that schedulers keep in the optimizer's groups.
GROUP_SETTINGS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr")
INCOMPARABLE = "<cannot be compared>"


class LiveScheduler(NamedTuple):
    scheduler: Any
    param_groups: list[dict[str, Any]]
    members: list[list[str]]  # the canonical names in each group

    @property
    def title(self) -> str:
        return type(self.scheduler).__name__

    @property
    def follows_metric(self) -> bool:
        """Whether it is stepped with a measurement, so that its step count does not say where it stands."""
        return "metrics" in inspect.signature(self.scheduler.step).parameters

    def parts(self) -> dict[str, Any]:
        """The scheduler itself, under "", and the objects inside it, such as the schedulers of a `SequentialLR`."""
        return dict(_parts(self.scheduler, ""))

    def step_count(self) -> int:
        for part in self.parts().values():  # a ChainedScheduler leaves the counting to those that it chains
            count = getattr(part, "last_epoch", getattr(part, "last_batch_iteration", None))
            if isinstance(count, int | np.integer):
                return int(count)
        raise CheckpointError(
            f"A {self.title} does not count its steps in last_epoch, so it cannot be resumed. "
            "Leave scheduler= out, and carry what it needs in extra=."
        )


def open_schedulers(live: LiveModel, tensors: Mapping[str, torch.Tensor], given: Any) -> list[LiveScheduler]:
    """`given` is what the user passed: one scheduler, a list or dict of several, or None."""
    names = {id(tensor): name for name, tensor in tensors.items()}
    opened = []
    for one in as_list(given):
        scheduler = getattr(one, "scheduler", one)  # accelerate wraps it
        if not callable(getattr(scheduler, "step", None)):
            raise CheckpointError(f"scheduler= takes a scheduler, not a {type(scheduler).__name__}.")
        param_groups: list[dict[str, Any]] = []
        members: list[list[str]] = []
        for optimizer in open_optimizers(live, getattr(scheduler, "optimizer", None)):
            param_groups = optimizer.param_groups
            members = [[] for _ in param_groups]
            for held in optimizer.params:
                if id(held.param) in names:
                    members[held.group_index].append(names[id(held.param)])
        opened.append(LiveScheduler(scheduler, param_groups, members))
    return opened


def record(live: LiveScheduler, like: SavedScheduler | None = None) -> SavedScheduler:
    """To compare it with a saved one, pass that as `like`. What was a setting there then is one here."""
    settings = {path: part.settings for path, part in ({} if like is None else like.parts).items()}
    return SavedScheduler(
        steps=live.step_count(),
        follows_metric=live.follows_metric,
        members=live.members,
        parts={path: _record_part(part, path, live, settings.get(path, ())) for path, part in live.parts().items()},
    )


def _record_part(part: Any, path: str, live: LiveScheduler, known_settings: Collection[str]) -> SchedulerPart:
    attributes = {name: value for name, value in vars(part).items() if name not in TRANSIENT and not _children(value)}
    progress = {name: value for name, value in attributes.items() if is_progress(part, name, live.follows_metric)}
    for name in users_own_attributes(part):
        if name in attributes and name not in known_settings and _is_storable(attributes[name]):
            progress[name] = attributes[name]
    settings = {name: value for name, value in attributes.items() if name not in progress}
    per_group = [name for name, value in attributes.items() if is_per_group(name, value, len(live.param_groups))]
    if not path:
        for option in GROUP_SETTINGS:
            settings[f"each group's {option}"] = [param_group.get(option) for param_group in live.param_groups]
            per_group.append(f"each group's {option}")
    try:
        encoded = {name: values.encode(value) for name, value in progress.items()}
    except values.UnstorableError as error:
        raise CheckpointError(
            f"The state of this {live.title} cannot be stored: {error}. "
            "Leave scheduler= out, and carry what it needs in extra=."
        ) from error
    return SchedulerPart(
        kind=type(part).__name__,
        settings={name: _describe(value) for name, value in settings.items()},
        progress=encoded,
        per_group=per_group,
    )


def _parts(part: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, part
    for name, value in vars(part).items():
        if name not in TRANSIENT:
            for number, child in enumerate(_children(value)):
                yield from _parts(child, f"{path}/{name}/{number}")


def _children(value: Any) -> Sequence[Any]:
    items = value if isinstance(value, list | tuple) else [value]
    is_part = [
        hasattr(item, "state_dict") and not isinstance(item, torch.optim.Optimizer | torch.nn.Module) for item in items
    ]
    return items if all(is_part) else []


def _is_storable(value: Any) -> bool:
    try:
        values.encode(value)
    except values.UnstorableError:
        return False
    return True


def is_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType | types.MethodType | functools.partial | weakref.ref)


def _describe(setting: Any, in_object: bool = False) -> Any:
    """JSON that is equal for equal settings. Functions cannot be compared, and count as equal."""
    if isinstance(setting, torch.Tensor | np.ndarray | np.generic):
        setting = setting.tolist()
    if setting is None or isinstance(setting, bool | int | float | str):
        return setting
    if isinstance(setting, Mapping):
        return [[_describe(key, in_object), _describe(value, in_object)] for key, value in setting.items()]
    if isinstance(setting, list | tuple):
        return [_describe(item, in_object) for item in setting]
    if is_function(setting):
        return "<function>"
    if hasattr(setting, "__dict__") and not in_object:  # one level is enough, and cannot go round in a circle
        return [type(setting).__name__, _describe(vars(setting), in_object=True)]
    return INCOMPARABLE
