"""Several batches as one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch


def merge(batches: Sequence[Any]) -> Any:
    """Tensors are joined along their first dimension, also within containers. It raises if they cannot be."""
    first = batches[0]
    if len(batches) == 1:
        return first
    if isinstance(first, torch.Tensor):
        return torch.cat(list(batches))
    if isinstance(first, Mapping):
        return {key: merge([batch[key] for batch in batches]) for key in first}
    if isinstance(first, tuple | list):
        fields = [merge(values) for values in zip(*batches, strict=True)]
        return first._make(fields) if hasattr(first, "_make") else type(first)(fields)
    if any(batch != first for batch in batches):
        raise ValueError(f"they differ in a value of type {type(first).__name__}")
    return first
