"""Which values a model hands out: the master copies where it has any, cast to a dtype."""

from __future__ import annotations

from dataclasses import replace

import torch

from distgroups.base.errors import ConfigError
from distgroups.checkpoint.state.job import State, with_masters


def require_dtype(dtype: object) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ConfigError(f"dtype is a floating-point dtype, such as torch.bfloat16, not {dtype!r}.")


def cast_dtype(own: torch.dtype, dtype: torch.dtype | None) -> torch.dtype:
    """As in `Module.to`, integers and booleans stay as they are."""
    return dtype if dtype is not None and own.is_floating_point else own


def with_exact_values(state: State, dtype: torch.dtype | None) -> State:
    """Each parameter's piece is that of its master copy, if the two could differ once they are cast to `dtype`."""
    dtypes = {weight.tensor.dtype for weight in state.weights.values() if weight.is_parameter}
    if dtypes & {torch.bfloat16, torch.float16} <= {dtype}:
        return state
    weights = dict(state.weights)
    for param in with_masters(state).masters:
        weights[param.name] = weights[param.name]._replace(piece=param.held.stepped_piece())
    return replace(state, weights=weights)
