"""Run code at the one moment when every backend has reduced gradients: just before the step."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import nn

from distgroups.backends import LiveModel, OptimizerAdapter, open_optimizers
from distgroups.backends.hooks.clip_log import ClipLog
from distgroups.base.errors import ConfigError
from distgroups.base.patches import Patches


class Hooked(NamedTuple):
    optimizer: OptimizerAdapter
    clips: ClipLog


ABOUT_TO_STEP: ContextVar[Hooked | None] = ContextVar("about_to_step", default=None)  # set while a callback runs


def before_step(model: nn.Module, optimizer: Any, callback: Callable[[], Any]) -> Callable[[], None]:
    """Call `callback` before each optimizer step, and return a function that stops that.

    Under accelerate and Trainer, DeepSpeed steps inside `backward` and frees the gradients, so a training
    loop has no other place to call `group_stats` for gradient norms. With ``step(closure)``, the callback
    runs after the closure's first call. In the callback, `group_stats` gives gradient norms from before any clipping.

    Example:
        >>> logged = []
        >>> stop = dg.before_step(model, optimizer, lambda: logged.append(dg.group_stats(plan, model)))
        >>> model(torch.tensor([1, 2])).sum().backward()
        >>> optimizer.step()
        >>> "grad_norm/default" in logged[0]
        True
    """
    adapters = open_optimizers(LiveModel(model), optimizer)
    if len(adapters) != 1:
        raise ConfigError(f"Expected an optimizer, got {type(optimizer).__name__}. Call before_step once for each.")

    def call_back() -> None:
        token = ABOUT_TO_STEP.set(Hooked(adapters[0], clips))
        try:
            callback()
        finally:
            ABOUT_TO_STEP.reset(token)
            clips.forget()

    patches = Patches()
    hearing = Patches()  # these are on torch itself, so they end with the optimizer at the latest
    clips = ClipLog(hearing)
    patches.on_undo(weakref.finalize(adapters[0].group_owner, hearing.undo))
    adapters[0].add_step_pre_hook(patches, call_back)
    return patches.undo
