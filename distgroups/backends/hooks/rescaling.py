"""The calls by which a library rescales gradients between a backward pass and a step: clipping, and unscaling.

torch's own `clip_grad_norm_` is among the `training_events`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import nn
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from distgroups.backends.hooks.quiet_hooks import QuietHooks


class Listener(Protocol):
    def before_clipping(self, params: Iterable[torch.Tensor] | None, bound: Any) -> None: ...
    def before_unscaling(self, optimizer: Optimizer, scale: torch.Tensor) -> None: ...
    def after_rescaling(self) -> None: ...
    def read_scale(self) -> None: ...


def listen(hooks: QuietHooks, listener: Listener) -> None:
    """Except while the hooks rest. A clip's parameters are None where to list them would use them up."""
    surround = functools.partial(hooks.surround, rests=True)

    def before_clipping(parameters: Any, *args: Any, **kwargs: Any) -> None:
        bound = args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value"))
        if isinstance(parameters, nn.Module):  # FSDP1's own method
            listener.before_clipping(parameters.parameters(), bound)
        else:
            listener.before_clipping(parameters if isinstance(parameters, list | tuple) else None, bound)

    def before_unscaling(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        state = scaler._per_optimizer_states.get(id(optimizer)) if scaler.is_enabled() else None
        is_scaled = scaler.is_enabled() and (state is None or state["stage"] is OptState.READY)
        if is_scaled and scaler._scale is not None:
            listener.before_unscaling(optimizer, scaler._scale)

    def after(*args: Any, **kwargs: Any) -> None:
        listener.after_rescaling()

    def hook_fsdp(fsdp: Any) -> None:
        surround(fsdp.FullyShardedDataParallel, "clip_grad_norm_", before_clipping, after)

    def hook_scaler(name: str, module: Any) -> None:
        surround(getattr(module, name), "unscale_", before_unscaling, after)

    surround(nn.utils, "clip_grads_with_norm_", before_clipping, after)
    surround(nn.utils, "clip_grad_value_", before_clipping, after)
    hooks.once_imported("torch.distributed.fsdp", hook_fsdp)
    hook_scaler("GradScaler", torch.amp)
    hooks.once_imported(
        "torch.distributed.fsdp.sharded_grad_scaler", functools.partial(hook_scaler, "ShardedGradScaler")
    )
    surround(torch.amp.GradScaler, "step", before_unscaling)  # a fused optimizer unscales by itself
    hooks.surround(torch.amp.GradScaler, "get_scale", lambda scaler: listener.read_scale())
