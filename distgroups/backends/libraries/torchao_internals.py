"""torchao's tensor subclasses, which keep their values in other tensors."""

from __future__ import annotations

from typing import Any

import torch

from distgroups.backends.upstream import imported_class, reads

_QUANTIZING_SUFFIXES = ("8bit", "4bit", "Fp8")


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor inside a float8 training weight, which has the same values. Any other is returned as it is."""
    return _inner_tensor(tensor) if type(tensor) is not torch.Tensor and _is_float8_weight(tensor) else tensor


def forget_scale(tensor: Any) -> None:
    """Before a write to a float8 weight. It may hold a scale that was worked out from its old values."""
    if _is_float8_weight(tensor):
        tensor._precomputed_scale = None


def quantizes_state(optimizer: torch.optim.Optimizer) -> bool:
    """By its class, since a new optimizer has no state to look at."""
    torchaos = [cls for cls in type(optimizer).__mro__ if cls.__module__.startswith("torchao.")]
    return any(cls.__name__.endswith(_QUANTIZING_SUFFIXES) for cls in torchaos)


def _is_float8_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, imported_class("torchao.float8.fsdp_utils", "WeightWithDynamicFloat8CastTensor"))


@reads("torchao")
def _inner_tensor(tensor: Any) -> torch.Tensor:
    return tensor._tensor
