"""Hear what torch's sampling functions give a script, and what its modules are then called with."""

from __future__ import annotations

import functools
import linecache
import re
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn

from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.backends.hooks.randomness import keep_known_to_torch
from distgroups.base import call_sites
from distgroups.base.patches import Patches

_SAMPLERS = ("rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "normal", "multinomial")
_DROPOUT = re.compile(r"drop|stochastic_?depth", re.IGNORECASE)
# The same positions in each rank's own data are different samples.
_INDICES = re.compile(r"\b(i|ix|(\w+_)?(idxs?|ids|inds|index|indices|offsets?|starts?|rows))\s*=[^=]|\[torch\.rand")


def hear_draws(
    hooks: QuietHooks,
    drew: Callable[[torch.Tensor], None],
    called: Callable[[nn.Module, tuple[Any, ...]], None],
) -> Patches:
    """Until the patches are undone. Left out are choosing and loading samples, noise for weights, and dropout."""

    def on_draw(result: Any, *args: Any, **kwargs: Any) -> None:
        is_for_weight = any(isinstance(arg, nn.Parameter) for arg in args)
        has_values = type(result) is torch.Tensor and not result.is_meta
        if has_values and not is_for_weight and not _serves_something_else(result):
            drew(result)

    def hook(name: str) -> None:
        patches.on_undo(hooks.surround(torch, name, on_result=on_draw))

    patches = Patches()
    for name in _SAMPLERS:
        keep_known_to_torch(name, functools.partial(hook, name))
    patches.on_undo(nn.modules.module.register_module_forward_pre_hook(hooks.quiet(called)).remove)
    return patches


def _serves_something_else(result: torch.Tensor) -> bool:
    if torch._C._current_graph_task_id() != -1:  # checkpointing draws it again
        return True
    frames = [frame for frame in call_sites.frames() if call_sites.package_of(frame) != "distgroups"]
    modules = [str(frame.f_globals.get("__name__")) for frame in frames]
    if any(name.startswith("torch.utils.data.") for name in modules):
        return True
    picks_samples = not result.is_floating_point() and bool(_INDICES.search(_source_of(frames[0])))
    return picks_samples or _is_dropout(frames[0])


def _is_dropout(frame: FrameType) -> bool:
    """By what the function, its class or the line is called."""
    owner = type(call_sites.variables_of(frame).get("self")).__name__
    return bool(_DROPOUT.search(f"{owner} {frame.f_code.co_name} {_source_of(frame)}"))


def _source_of(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno)
