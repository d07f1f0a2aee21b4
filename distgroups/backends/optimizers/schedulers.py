"""What can be told about the schedulers of an optimizer, which does not know them itself."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch.optim import lr_scheduler

from distgroups.backends.optimizers import OptimizerAdapter
from distgroups.backends.upstream import imported_class, reads

_DEEPSPEED = "deepspeed.runtime.lr_schedules"
_TRANSFORMERS = "transformers.optimization"


class BaseRate(NamedTuple):
    """The rate that a group's schedule is built on. A cycle has a range of them."""

    label: str
    low: float
    high: float
    is_dictated: bool = False  # by a torch scheduler, whatever rate the group was built with

    def nearest(self, rate: float) -> float:
        return min(max(rate, self.low), self.high)


class Floor(NamedTuple):
    """The end of one of transformers' schedules, which keeps it as a fraction of the optimizer's default rate."""

    argument: str
    rate: float
    default_rate: float
    is_certain: bool  # if not, the user may have given the fraction itself


class Schedule:
    """The schedulers of one optimizer. Those that leave no mark in its groups are searched for, which takes time."""

    def __init__(self, optimizer: OptimizerAdapter) -> None:
        self._optimizer = optimizer

    def noted_base_rate(self, group_index: int) -> BaseRate | None:
        """As far as a torch scheduler has written it into the group."""
        options = self._optimizer.options(group_index)
        if "initial_lr" not in options:
            return None
        if "max_lr" in options and "min_lr" in options:  # OneCycleLR
            return BaseRate("max_lr", options["max_lr"], options["max_lr"], is_dictated=True)
        if options["initial_lr"] == options.get("swa_lr"):  # Lightning's weight averaging overwrites it
            return None
        # SWALR joins late, and takes for initial whatever rates an earlier schedule has left.
        has_joined_late = "swa_lr" in options and self._optimizer.has_stepped is not False
        return BaseRate("initial_lr", options["initial_lr"], options["initial_lr"], is_dictated=has_joined_late)

    def base_rate(self, group_index: int) -> BaseRate | None:
        """None if it cannot be told."""
        if self._deepspeed_schedulers:
            return _deepspeed_base_rate(self._deepspeed_schedulers[0], group_index)
        for cycle in self._cycles:
            if group_index < len(cycle.max_lrs):
                low, high = sorted([float(cycle.base_lrs[group_index]), float(cycle.max_lrs[group_index])])
                return BaseRate("the nearest rate of the cycle", low, high, is_dictated=True)
        noted = self.noted_base_rate(group_index)
        if noted is not None:
            return noted
        rate = self._optimizer.options(group_index).get("lr")
        return BaseRate("lr", rate, rate) if rate and self._has_not_begun else None

    @property
    def is_torchs(self) -> bool:
        """Whether a scheduler of torch, or one that works like them, sets the rates."""
        if self._deepspeed_schedulers:
            return False
        return any("initial_lr" in param_group for param_group in self._optimizer.param_groups) or bool(self._adaptive)

    def position(self) -> int | None:
        """How many steps the furthest of its schedulers has taken. None if it has none that counts them."""
        counts = [getattr(one, "last_epoch", 0) for one in self._counting]
        counts += [one.last_batch_iteration for one in self._deepspeed_schedulers]
        return max(0, *counts) if counts else None

    def latest_rates(self) -> list[float] | None:
        """Those that its one scheduler last set, whatever has been loaded into the groups since."""
        if len(self._counting) != 1:
            return None
        return [float(rate) for rate in self._counting[0].get_last_lr()]

    def floors(self) -> Iterator[Floor]:
        if _TRANSFORMERS not in sys.modules:
            return
        for scheduler in self._of_this_optimizer(lr_scheduler.LambdaLR):
            function = scheduler.lr_lambdas[0]
            if not isinstance(function, functools.partial) or function.func.__module__ != _TRANSFORMERS:
                continue
            arguments = function.keywords
            if "lr_init" in arguments:
                yield Floor("lr_end", arguments["lr_end"], float(arguments["lr_init"]), is_certain=True)
            elif arguments.get("min_lr_rate"):
                default_rate = float(self._optimizer.inner.defaults["lr"])
                yield Floor("min_lr", float(arguments["min_lr_rate"]) * default_rate, default_rate, is_certain=False)

    @functools.cached_property
    def _has_not_begun(self) -> bool:
        if self._adaptive:
            return self._optimizer.has_stepped is not True and not any(one.last_epoch > 0 for one in self._adaptive)
        return self._optimizer.has_stepped is False

    @functools.cached_property
    def _counting(self) -> list[Any]:
        """Also those of some of its groups: under DeepSpeed, `prepare` gives each optimizer label a scheduler."""
        group_ids = set(map(id, self._optimizer.param_groups))
        return [
            one
            for one in _instances_of([lr_scheduler.LRScheduler])
            if group_ids.intersection(map(id, _param_groups_of(one) or ())) and one not in self._adaptive
        ]

    @functools.cached_property
    def _cycles(self) -> list[Any]:
        return self._of_this_optimizer(lr_scheduler.CyclicLR)

    @functools.cached_property
    def _adaptive(self) -> list[Any]:
        """The schedulers that follow a metric. They write no `initial_lr`."""
        classes = [lr_scheduler.ReduceLROnPlateau]
        if hasattr(sys.modules.get(_TRANSFORMERS), "GreedyLR"):  # older releases have none
            classes.append(imported_class(_TRANSFORMERS, "GreedyLR"))
        return self._of_this_optimizer(*classes)

    @functools.cached_property
    def _deepspeed_schedulers(self) -> list[Any]:
        names = ("WarmupLR", "WarmupCosineLR", "OneCycle", "LRRangeTest")
        return self._of_this_optimizer(*(imported_class(_DEEPSPEED, name) for name in names))

    def _of_this_optimizer(self, *classes: type) -> list[Any]:
        # Its optimizer may be a wrapper around this one, which shows the same groups.
        return [one for one in _instances_of(classes) if _param_groups_of(one) is self._optimizer.param_groups]


def _instances_of(classes: Iterable[type]) -> list[Any]:
    """An instance refers to its class."""
    family = {member for cls in classes for member in _with_subclasses(cls)}
    return [referrer for referrer in gc.get_referrers(*family) if type(referrer) in family]


def _with_subclasses(cls: type) -> Iterator[type]:
    yield cls
    subclass: type
    for subclass in cls.__subclasses__():
        yield from _with_subclasses(subclass)


def _param_groups_of(scheduler: Any) -> Any:
    optimizer = getattr(scheduler, "optimizer", None)  # absent if its constructor raised
    return getattr(optimizer, "param_groups", None)


@reads("deepspeed")
def _deepspeed_base_rate(scheduler: Any, group_index: int) -> BaseRate | None:
    if isinstance(scheduler, imported_class(_DEEPSPEED, "LRRangeTest")):
        return None
    is_multiplier = isinstance(scheduler, imported_class(_DEEPSPEED, "WarmupCosineLR"))
    peaks = scheduler.org_lrs if is_multiplier else scheduler.max_lrs
    if group_index >= len(peaks):
        return None
    peak = float(peaks[group_index])
    return BaseRate(f"the peak of {type(scheduler).__name__}", peak, peak)
