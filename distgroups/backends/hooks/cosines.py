"""The cosine schedules that know where they end, and that climb again beyond it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch.optim import lr_scheduler

from distgroups.backends.hooks.quiet_hooks import QuietHooks


class Cosine(NamedTuple):
    """Its positions count the calls of the scheduler's `step`."""

    peak: int
    end: int
    argument: str  # that gave it its end, with the value
    may_be_cyclic: bool  # some scripts let it swing on purpose


def hear_schedulers(hooks: QuietHooks, callback: Callable[[Any, list[Any]], None]) -> None:
    """Call back with each new scheduler, and those that it takes charge of."""

    def after(scheduler: Any, *args: Any, **kwargs: Any) -> None:
        callback(scheduler, scheduler._schedulers if isinstance(scheduler, lr_scheduler.SequentialLR) else [])

    for owner in (lr_scheduler.LambdaLR, lr_scheduler.CosineAnnealingLR, lr_scheduler.SequentialLR):
        hooks.surround(owner, "__init__", after=after)


def hear_scheduler_steps(hooks: QuietHooks, ends: Mapping[int, int], callback: Callable[[Any], None]) -> None:
    """While the hooks rest, only of a scheduler that has reached its end. `ends` are by the scheduler's id."""

    def rests(args: tuple[Any, ...]) -> bool:
        return id(args[0]) not in ends or getattr(args[0], "last_epoch", 0) < ends[id(args[0])]

    for owner in (lr_scheduler.LRScheduler, lr_scheduler.SequentialLR):
        hooks.surround(owner, "step", lambda scheduler, *args, **kwargs: callback(scheduler), rests=rests)


def cosine_of(scheduler: Any) -> Cosine | None:
    """A subclass with a formula of its own may stay at the bottom."""
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        last = cosine_of(scheduler._schedulers[-1])
        start = scheduler._milestones[-1] if scheduler._milestones else 0
        return last and last._replace(peak=start + last.peak, end=start + last.end)
    if type(scheduler).get_lr is lr_scheduler.CosineAnnealingLR.get_lr:
        return Cosine(0, int(scheduler.T_max), f"T_max={scheduler.T_max}", may_be_cyclic=True)
    if type(scheduler).get_lr is lr_scheduler.LambdaLR.get_lr:
        return _cosine_with_warm_up(scheduler.lr_lambdas[0])
    return None


def optimizers_of(scheduler: Any) -> list[Any]:
    """Its own, and those inside that: accelerate's, Fabric's and DeepSpeed's are wrappers."""
    found = [scheduler.optimizer]
    while (inner := getattr(found[-1], "optimizer", None)) is not None and inner not in found:
        found.append(inner)
    return found


def position_of(scheduler: Any) -> int:
    return int(scheduler.last_epoch)


def _cosine_with_warm_up(function: Any) -> Cosine | None:
    """As transformers and diffusers write it, and the scripts that copy them."""
    given = _bound_values(function)
    if given.get("num_cycles") != 0.5 or not {"num_warmup_steps", "num_training_steps"} <= given.keys():
        return None
    peak, end = int(given["num_warmup_steps"]), int(given["num_training_steps"])
    if end <= peak or function(end + (end - peak + 1) // 2) <= function(end):
        return None
    return Cosine(peak, end, f"num_training_steps={end}", may_be_cyclic=False)


def _bound_values(function: Any) -> Mapping[str, Any]:
    if isinstance(function, functools.partial):
        return function.keywords
    if inspect.isfunction(function) and "num_cycles" in function.__code__.co_freevars:
        return inspect.getclosurevars(function).nonlocals
    return {}
