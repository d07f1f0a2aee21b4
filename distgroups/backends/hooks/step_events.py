"""The steps of a script's optimizers, be they taken by the script, by a loss scaler or by a DeepSpeed engine."""

from __future__ import annotations

import functools
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.backends.hooks.routine import Routine
from distgroups.backends.optimizers.plain import contained_optimizers, hook_into_step
from distgroups.backends.optimizers.whole import keep_from_delegates, serves_another
from distgroups.base import call_sites

_STEP_CODE = Optimizer.profile_hook_step(lambda: None).__code__  # that of every step which runs hooks
_STEPPING_LIBRARIES = ("deepspeed.", "torch.distributed.checkpoint.")


class StepListener(Protocol):
    def made_engine(self, optimizer: Optimizer, engine: nn.Module) -> None: ...
    def before_scaled_step(self, optimizer: Optimizer) -> None: ...
    def before_step(self, optimizer: Optimizer) -> None: ...
    def after_step(self, optimizer: Optimizer, was_skipped: bool | torch.Tensor) -> None: ...
    def stepped_inside_backward(self) -> None: ...


def hear_steps(hooks: QuietHooks, listener: StepListener, routine: Routine) -> None:
    steps = _Steps(hooks, listener, routine)
    steps.hook_torch()
    hooks.once_imported("deepspeed.runtime.engine", steps.hook_deepspeed)


class _Steps:
    def __init__(self, hooks: QuietHooks, listener: StepListener, routine: Routine) -> None:
        self._hooks = hooks
        self._listener = listener
        self._routine = routine
        self._has_engine = False

    def hook_torch(self) -> None:
        hooks, routine = self._hooks, self._routine
        hooks.surround(torch.amp.GradScaler, "step", before=self._on_scaled_step, rests=routine.skips_scaled_step)
        before = register_optimizer_step_pre_hook(hooks.quiet(self._on_step, rests=routine.skips_step_begin))
        after = register_optimizer_step_post_hook(hooks.quiet(self._on_stepped, rests=routine.skips_step_end))
        for handle in (before, after):
            hooks.patches.on_undo(handle.remove)
            keep_from_delegates(hooks.patches, handle)

    def hook_deepspeed(self, engines: Any) -> None:
        """`step` is called for each micro-batch, and the optimizer's own hooks run after the gradients are freed."""
        surround = functools.partial(self._hooks.surround, engines.DeepSpeedEngine, "_take_model_step")
        surround(before=self._on_engine_step, rests=self._routine.skips_engine_step_begin)
        surround(after=self._on_engine_stepped, rests=self._routine.skips_engine_step_end)

    def _on_scaled_step(self, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if scaler.is_enabled() and not (self._has_engine and is_inside_deepspeed()):
            self._listener.before_scaled_step(optimizer)

    def _on_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_inside_backward():
            self._listener.stepped_inside_backward()
            return None
        self._routine.is_step_unheard = False
        if not _is_scripts_own_step(optimizer):
            return None
        before_step = self._hooks.quiet(functools.partial(self._listener.before_step, optimizer))
        return hook_into_step(before_step, optimizer, args, kwargs)

    def _on_stepped(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not is_inside_backward() and _is_scripts_own_step(optimizer):
            # GradScaler lets a fused optimizer skip the step by itself.
            found_inf = getattr(optimizer, "found_inf", None)
            self._listener.after_step(optimizer, False if found_inf is None else found_inf)

    def _on_engine_step(self, engine: Any, *args: Any, **kwargs: Any) -> None:
        self._has_engine = True
        self._routine.is_engine_step_unheard = False
        self._routine.engine_skips = engine.skipped_steps
        self._listener.made_engine(engine.basic_optimizer, engine)  # it may be older than the hooks
        self._listener.before_step(engine.basic_optimizer)

    def _on_engine_stepped(self, engine: Any, *args: Any, **kwargs: Any) -> None:
        self._listener.after_step(engine.basic_optimizer, engine.skipped_steps > self._routine.engine_skips)


def is_inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_inside_deepspeed() -> bool:
    return any(call_sites.package_of(frame) == "deepspeed" for frame in call_sites.frames())


def _is_scripts_own_step(optimizer: Optimizer) -> bool:
    """Not a part of another optimizer's step, nor one that a library takes to create the state.

    A container's step does not count, and those of the optimizers inside it do.
    A count of the steps under way would go wrong once one of them raised. The stack cannot.
    """
    if serves_another(optimizer) or contained_optimizers(optimizer):
        return False
    steps_under_way = 0
    for frame in call_sites.frames():
        if frame.f_code is _STEP_CODE:
            steps_under_way += not contained_optimizers(frame.f_locals["args"][0])
        if steps_under_way > 1 or str(frame.f_globals.get("__name__")).startswith(_STEPPING_LIBRARIES):
            return False
    return True
