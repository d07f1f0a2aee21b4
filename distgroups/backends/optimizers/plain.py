"""torch's optimizers, which step the parameters themselves."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from distgroups.backends.optimizers.adapter import OptimizerAdapter, OptimizerParam
from distgroups.base.patches import Patches

if TYPE_CHECKING:
    from distgroups.backends.models.live import LiveModel


def is_optimizer(value: Any) -> bool:
    """Some wrappers inherit from torch's class, and have no groups all the same."""
    return isinstance(value, torch.optim.Optimizer) and hasattr(value, "param_groups")


def contained_optimizers(optimizer: Any) -> list[torch.optim.Optimizer]:
    """Those that it steps, if it is only a container for them, as torchtitan's is. Its own groups then have no rate."""
    if not is_optimizer(optimizer) or any("lr" in one for one in optimizer.param_groups):
        return []
    found = []
    for value in vars(optimizer).values():
        members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        found += [member for member in members if isinstance(member, torch.optim.Optimizer)]
    return list(dict.fromkeys(found))


class TorchOptimizer(OptimizerAdapter):
    def __init__(self, optimizer: torch.optim.Optimizer, live: LiveModel) -> None:
        super().__init__(optimizer)
        self._live = live

    def _find_params(self) -> Iterator[OptimizerParam]:
        for group_index, param_group in enumerate(self.param_groups):
            for param in param_group["params"]:
                piece_in = functools.partial(self._live.adapter(param).piece_like, param)
                yield OptimizerParam(param, group_index, param, piece_in)

    def add_step_pre_hook(self, patches: Patches, hook: Callable[[], Any]) -> None:
        patches.on_undo(self.inner.register_step_pre_hook(functools.partial(hook_into_step, hook)).remove)


def hook_into_step(
    hook: Callable[[], Any], optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the step's arguments. If one is a closure there are no gradients yet, so the hook waits for it."""
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _followed_once_by(hook, kwargs["closure"])}
    _, *positional = args  # the first is the optimizer
    if positional and callable(positional[0]):
        closure, *others = positional
        return (optimizer, _followed_once_by(hook, closure), *others), kwargs
    hook()
    return args, kwargs


def _followed_once_by(hook: Callable[[], Any], closure: Callable[..., Any]) -> Callable[..., Any]:
    """L-BFGS calls its closure many times in one step, and only the first call sees the weights before the step."""
    has_run = False

    def closure_then_hook(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_run
        loss = closure(*args, **kwargs)
        if not has_run:
            has_run = True
            hook()
        return loss

    return closure_then_hook
