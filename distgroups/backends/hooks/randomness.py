"""Turn dropout off, and hear draws from a script's own generators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._device
from torch import nn
from torch.nn import functional

from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.base import call_sites

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_SAMPLERS = ("rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial")
_ATTENTION_DROPOUT_POSITION = 4


def turn_dropout_off(hooks: QuietHooks) -> None:
    """That of `torch.nn.functional`, of attention and recurrent layers, and transformers' dropping of whole layers."""
    patches = hooks.patches
    for name in _DROPOUTS:
        patches.wrap(functional, name, _without_dropout)
    patches.wrap(functional, "scaled_dot_product_attention", _attend_without_dropout)
    keep_known_to_torch("rand", functools.partial(patches.wrap, torch, "rand", _keep_layer))
    hooks.surround(nn.RNNBase, "__init__", after=lambda module, *args, **kwargs: setattr(module, "dropout", 0.0))
    # The compiler would keep a graph without dropout under the key of the real job's, which has it.
    hooks.once_imported("torch._functorch.config", functools.partial(_stop_caching_graphs, hooks))
    hooks.once_imported("transformers.modeling_flash_attention_utils", functools.partial(_hook_flash_attention, hooks))


def hear_own_generators(hooks: QuietHooks, callback: Callable[[torch.Generator], None]) -> None:
    """Call back before one of torch's sampling functions draws from a generator that it is given."""

    def before(*args: Any, generator: torch.Generator | None = None, **kwargs: Any) -> None:
        if generator is not None:
            callback(generator)

    for name in _SAMPLERS:
        keep_known_to_torch(name, functools.partial(hooks.surround, torch, name, before))


def keep_known_to_torch(name: str, wrap: Callable[[], object]) -> None:
    """torch knows its functions by identity: to script them, and to give them the device of a ``with device:``."""
    torch.utils._device._device_constructors()  # it keeps the first answer
    torch.jit._builtins._get_builtin_table()
    wrap()
    torch.jit._builtins._register_builtin(getattr(torch, name), f"aten::{name}")


def _without_dropout(original: Callable[..., Any], input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return original(input, 0.0, False)


def _attend_without_dropout(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if len(args) > _ATTENTION_DROPOUT_POSITION:
        return original(*args[:_ATTENTION_DROPOUT_POSITION], 0.0, *args[_ATTENTION_DROPOUT_POSITION + 1 :], **kwargs)
    return original(*args, **{**kwargs, "dropout_p": 0.0})


def _keep_layer(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """transformers drops a layer if ``torch.rand([]) < layerdrop``, and draws that number even for a rate of 0."""
    if len(args) == 1 and isinstance(args[0], list) and not args[0] and not torch.compiler.is_compiling():
        packages = (call_sites.package_of(frame) for frame in call_sites.frames())
        if next(package for package in packages if package != "distgroups") == "transformers":
            return torch.ones([])
    return original(*args, **kwargs)


def _stop_caching_graphs(hooks: QuietHooks, config: Any) -> None:
    hooks.patches.on_undo(functools.partial(setattr, config, "enable_autograd_cache", config.enable_autograd_cache))
    config.enable_autograd_cache = False


def _hook_flash_attention(hooks: QuietHooks, module: Any) -> None:
    def attend(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(*args, **({**kwargs, "dropout": 0.0} if "dropout" in kwargs else kwargs))

    hooks.patches.wrap(module, "_flash_attention_forward", attend)
