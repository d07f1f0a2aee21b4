"""A group's options as a checkpoint has them: plain data to compare, and beside it what that would not give back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from distgroups.backends.libraries.torch_internals import is_dtensor
from distgroups.backends.optimizers.adapter import MEMBER_KEYS, as_numbers
from distgroups.backends.optimizers.own_state_dict import leaves
from distgroups.base.errors import CheckpointError
from distgroups.catalog.entry import FrozenDict, freeze
from distgroups.checkpoint.format import values

# A scheduler writes these, so they come from one side together.
RATE_OPTIONS = frozenset({"lr", "initial_lr", "max_lr", "min_lr"})


def describe_options(param_group: Mapping[str, Any]) -> dict[str, Any]:
    """The fields `options` and `exact_options` of a `SavedGroup`."""
    data, exact = _data_in(param_group), {}
    for option, value in data.items():
        try:
            if not (isinstance(option, str) and _is_frozen(value)):
                exact[option] = _encode(option, value)
        except values.UnstorableError as error:
            raise CheckpointError(
                f"A group's {option!r} cannot be saved: {error}. Keep it outside the optimizer's groups, or leave out "
                "optimizer= and store its state_dict() on each rank yourself."
            ) from error
    return {"options": _as_plain(data), "exact_options": exact}


def plain_options(param_group: Mapping[str, Any]) -> dict[str, Any]:
    """What is neither numbers nor text, such as a dtype, is given as its text."""
    return _as_plain(_data_in(param_group))


def _as_plain(options: Mapping[str, Any]) -> dict[str, Any]:
    plain = {}
    for option, value in options.items():
        try:
            plain[option] = value if type(value) in values.PLAIN_TYPES else freeze(as_numbers(value))
        except TypeError:
            plain[option] = str(value)
    return plain


def _data_in(param_group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in param_group.items() if key not in MEMBER_KEYS and not _is_part_of_job(value)}


def _is_part_of_job(value: Any) -> bool:
    """Code, and references to the running job. The script that resumes makes its own."""
    if type(value) in values.PLAIN_TYPES:
        return False
    handles = (nn.Parameter, dist.ProcessGroup, DeviceMesh)
    return any(callable(leaf) or isinstance(leaf, handles) for _, leaf in leaves(value))


def _is_frozen(value: Any) -> bool:
    """Whether `freeze` makes the same of its JSON."""
    if type(value) is FrozenDict:
        return True
    return all(map(_is_frozen, value)) if type(value) is tuple else type(value) in values.PLAIN_TYPES


def _encode(option: Any, value: Any) -> Any:
    if not isinstance(option, str):
        raise values.UnstorableError("its key is not text")
    if any(isinstance(leaf, torch.Tensor) and leaf.numel() > 1 for _, leaf in leaves(value)):
        raise values.UnstorableError("it holds a tensor of no one parameter, which may depend on the sharding")
    if is_dtensor(value):
        value = torch.full(value.shape, value.item(), dtype=value.dtype, device=value.device)
    return values.encode(value)


def set_options(param_group: dict[str, Any], options: Mapping[str, Any]) -> None:
    """Whether the rate is kept in a tensor is this run's choice, like the kernels that need it there."""
    is_rate_in_tensor = isinstance(param_group.get("lr"), torch.Tensor)
    for option, value in options.items():
        is_rate_or_betas = option in RATE_OPTIONS or option == "betas"
        is_saved_tensor = any(isinstance(leaf, torch.Tensor) for _, leaf in leaves(value))
        if is_rate_or_betas and is_saved_tensor and not is_rate_in_tensor:
            param_group[option] = as_numbers(value)
        elif isinstance(param_group.get(option), torch.Tensor) and (is_rate_or_betas or not is_saved_tensor):
            param_group[option].fill_(as_numbers(value))
        else:
            param_group[option] = value
