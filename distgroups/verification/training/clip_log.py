"""Clipping that a loss scaler's unscaling comes after. Nothing here waits for a device."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from distgroups.base.call_sites import Line, user_line
from distgroups.verification.training.history import host_number


class _Clip(NamedTuple):
    bound: float
    param_ids: set[int] | None  # None if they are not known


class ScaledClip(NamedTuple):
    """A clip of gradients that were still multiplied by `scale`."""

    bound: float
    scale: torch.Tensor
    param_ids: set[int]


class ClipLog:
    def __init__(self) -> None:
        self.scaled: dict[tuple[Line | None, int], ScaledClip] = {}  # the latest of each line and optimizer
        self.has_clipped = False
        self.has_unscaled = False
        self.has_read_scale = False  # only then can the script have multiplied its bound by it.
        self._clips: dict[Line | None, _Clip] = {}  # since the last backward pass
        self._is_unscaling = False  # since the last backward pass

    def before_backward(self) -> None:
        """A step that the scaler skips leaves its clips behind."""
        self._clips = {}
        self._is_unscaling = False

    def clipping(self, params: Iterable[torch.Tensor] | None, bound: Any) -> None:
        self.has_clipped = True
        number = host_number(bound)
        if number is None or number == math.inf:
            return
        if params is not None:
            self._clips[user_line()] = _Clip(number, {id(param) for param in params if param.grad is not None})
        elif not self._is_unscaling:  # or it may be for an optimizer that has been unscaled
            self._clips[user_line()] = _Clip(number, None)

    def unscaling(self, optimizer: Optimizer, scale: torch.Tensor) -> None:
        self.has_unscaled = self._is_unscaling = True
        own_ids = {id(param) for param_group in optimizer.param_groups for param in param_group["params"]}
        for line, clip in self._clips.items():
            reached = own_ids if clip.param_ids is None else own_ids & clip.param_ids
            if reached:
                self.scaled[line, id(optimizer)] = ScaledClip(clip.bound, scale.clone(), reached)
