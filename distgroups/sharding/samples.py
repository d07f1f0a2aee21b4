"""A few elements of each tensor, to notice a change without reading all. A step of an optimizer shows in them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import torch

_ELEMENTS = 64  # of each tensor


def sample(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Copies of the same elements at each call, in one tensor for each dtype and device."""
    parts = defaultdict(list)
    for tensor in tensors:
        if tensor.numel():
            parts[tensor.dtype, tensor.device].append(_spread_over(tensor))
    return [torch.cat(some) for some in parts.values()]


def _spread_over(data: torch.Tensor) -> torch.Tensor:
    numel = data.numel()
    stride = numel // _ELEMENTS | 1  # odd, so that it does not stay in one column
    if data.is_contiguous():
        return data.as_strided(((numel - 1) // stride + 1,), (stride,))
    return data.take(torch.arange(0, numel, stride, device=data.device))
