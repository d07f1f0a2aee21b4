"""What can be told of a DTensor, or of a module that FSDP2 has sharded, without the model around it."""

from __future__ import annotations

from typing import Any

import torch

from distgroups.backends.torchao import unwrapped
from distgroups.backends.upstream import imported_class


def is_dtensor(tensor: Any) -> bool:
    return isinstance(tensor, imported_class("torch.distributed.tensor", "DTensor"))


def local_tensor(tensor: Any) -> torch.Tensor:
    """What this rank stores of a DTensor, whatever its placements. Of any other tensor, all of it."""
    return unwrapped(tensor._local_tensor if is_dtensor(tensor) else tensor)


def is_sharded_unlike(value: Any, param: torch.Tensor) -> bool:
    """Whether `value` is a DTensor that is sharded in another way than `param`, as a Partial one is."""
    return is_dtensor(value) and value.placements != getattr(param, "placements", None)


def unsharded_class(cls: type) -> type:
    """The class of a module before `fully_shard` gave it a made-up subclass."""
    fsdp_module = imported_class("torch.distributed.fsdp", "FSDPModule")
    while len(cls.__bases__) == 2 and issubclass(cls.__bases__[0], fsdp_module):
        cls = cls.__bases__[1]
    return cls
