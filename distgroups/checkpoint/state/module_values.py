"""What a state dict has besides a catalog's dense tensors: quantization scales, extra state, and other buffers."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from distgroups.backends.models import module_state
from distgroups.backends.models.module_state import ModuleValue
from distgroups.base.errors import CheckpointError
from distgroups.base.text import Problem, bullets, by_reason
from distgroups.checkpoint.format import values


class EncodedValue(NamedTuple):
    data: Any  # JSON
    tensors: dict[str, torch.Tensor]  # those that it refers to, by key

    @classmethod
    def of(cls, value: Any, key: str) -> EncodedValue:
        tensors: dict[str, torch.Tensor] = {}
        return cls(values.encode(value, key, tensors), tensors)


def encode(module_values: Mapping[str, ModuleValue]) -> dict[str, EncodedValue]:
    encoded = {}
    in_extra_state: list[Problem] = []
    in_weights: list[Problem] = []
    for key, one in module_values.items():
        try:
            encoded[key] = EncodedValue.of(one.value, key)
        except values.UnstorableError as error:
            (in_extra_state if one.is_extra_state else in_weights).append(Problem(key, str(error)))
    if in_weights:
        raise CheckpointError(
            f"The model's state dict has entries that safetensors cannot store:{bullets(by_reason(in_weights))}"
            "Its weights would be wrong without them. Save before quantizing, or pass trainable_only=True."
        )
    if in_extra_state:
        raise CheckpointError(
            f"What get_extra_state() returns cannot be stored without pickle:{bullets(by_reason(in_extra_state))}"
            "Return tensors, arrays, numbers, text and bytes, in lists, tuples and dicts."
        )
    return encoded


def of_frozen_weights(module_values: Mapping[str, ModuleValue], frozen: Collection[str]) -> set[str]:
    """Those that only say how to read a frozen weight, or hold one that is no parameter at all."""
    keys = set()
    for key, one in module_values.items():
        has_frozen_weight = f"{key.removesuffix(one.local_key)}weight" in frozen
        is_about_weight = not one.is_extra_state and not one.is_buffer
        if is_about_weight and (has_frozen_weight or module_state.has_packed_weight(one.module)):
            keys.add(key)
    return keys
