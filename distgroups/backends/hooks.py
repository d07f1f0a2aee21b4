"""Run code at the one moment when every backend has reduced gradients: just before the step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from distgroups.backends import zero_optimizer
from distgroups.backends.live import LiveModel


def before_step(model: nn.Module, optimizer: Any, callback: Callable[[], Any]) -> Callable[[], None]:
    """Call `callback` before each optimizer step, and return a function that stops that.

    Under accelerate and Trainer, DeepSpeed steps inside `backward` and frees the gradients, so a training
    loop has no other place to call `group_stats` for gradient norms.
    """
    stepper = LiveModel(model).stepper(optimizer)

    def hook(*_: Any) -> None:  # torch would take a returned value for the step's arguments
        callback()

    if not zero_optimizer.kind_of(stepper):
        return stepper.register_step_pre_hook(hook).remove
    step, callbacks = stepper.step, [callback]

    def stepping(*args: Any, **kwargs: Any) -> Any:
        for active in callbacks:
            active()
        return step(*args, **kwargs)

    stepper.step = stepping
    return callbacks.clear
