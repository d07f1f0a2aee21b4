"""Which attributes of a scheduler are its settings, and which say how far it has come."""

from __future__ import annotations

import inspect
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

LAST_RATES = "_last_lr"  # what `get_last_lr()` returns
# Neither settings nor progress.
TRANSIENT = frozenset({"optimizer", "_get_lr_called_within_step", "_is_initial"})

# What changes as the schedulers of torch and DeepSpeed step. All else is a setting.
_PROGRESS = frozenset({"last_epoch", "last_batch_iteration", "_step_count", LAST_RATES, "T_cur", "T_i"})
# A scheduler that follows a metric works these out from its arguments. All else that is no argument is progress.
_DERIVED_SETTINGS = frozenset({"min_lrs", "max_lrs", "default_min_lr", "mode_worse", "reset_start_original"})
_COUNTDOWNS = frozenset({"reset_start"})  # an argument of GreedyLR that is also progress
_LIBRARIES = ("torch", "deepspeed", "transformers")
_PER_GROUP_ENDINGS = ("lr", "lrs", "momentums", "lambdas")


def is_progress(scheduler: Any, attribute: str, follows_metric: bool) -> bool:
    if not follows_metric or attribute in _COUNTDOWNS:
        return attribute in _PROGRESS | _COUNTDOWNS
    is_argument = attribute in inspect.signature(type(scheduler)).parameters
    return not (is_argument or attribute in _DERIVED_SETTINGS or callable(getattr(scheduler, attribute)))


def users_own_attributes(scheduler: Any) -> list[str]:
    """Of the user's subclass of torch's: the attributes that must be progress, since they are no arguments.

    That can be told only if it keeps each argument under its own name. Otherwise any attribute may hide one.
    """
    cls = type(scheduler)
    if cls.__module__.partition(".")[0] in _LIBRARIES or not isinstance(scheduler, LRScheduler):
        return []
    _, *after_optimizer = inspect.signature(cls).parameters or [""]
    arguments = set(after_optimizer) - {"last_epoch", "verbose"}
    if not arguments <= {name.lstrip("_") for name in vars(scheduler)}:
        return []
    return [name for name in vars(scheduler) if name.lstrip("_") not in arguments and name != "base_lrs"]


def is_per_group(attribute: str, value: Any, group_count: int) -> bool:
    return isinstance(value, list) and len(value) == group_count and attribute.endswith(_PER_GROUP_ENDINGS)
