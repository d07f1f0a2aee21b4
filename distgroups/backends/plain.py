"""Whole tensors: no wrapper, DDP, and the wrappers that change only names."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from distgroups._exchange import this_rank
from distgroups._pieces import Piece
from distgroups.backends.adapter import Adapter, loaded, reads

_CHECKPOINTING = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"

# The segments that wrappers of any backend add to a name.
WRAPPER_SEGMENTS = frozenset({"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


class Plain(Adapter):
    def __init__(self) -> None:
        super().__init__()
        self._ddp: list[DistributedDataParallel] = []

    @staticmethod
    def module_types() -> tuple[Any, ...]:
        return (
            DistributedDataParallel,
            nn.DataParallel,
            loaded("torch._dynamo.eval_frame", "OptimizedModule"),
            loaded(_CHECKPOINTING, "ActivationWrapper"),
        )

    @reads("torch")
    def visit(self, module: Any) -> nn.Module:
        if isinstance(module, DistributedDataParallel):
            self._ddp.append(module)
        if isinstance(module, DistributedDataParallel | nn.DataParallel):
            return module.module
        if isinstance(module, loaded(_CHECKPOINTING, "ActivationWrapper")):
            return module._checkpoint_wrapped_module
        # accelerate's regional compile shadows `_orig_mod` with the uncompiled model; either will do.
        return module._orig_mod

    def name(self, tensor: torch.Tensor) -> str:
        return "ddp" if id(tensor) in self._holders else "plain"

    def owns(self, tensor: torch.Tensor) -> bool:
        return True

    def piece(self, tensor: torch.Tensor) -> Piece:
        return Piece.whole(tensor, self._holders.get(id(tensor)))

    @functools.cached_property
    @reads("torch")
    def _holders(self) -> dict[int, frozenset[int]]:
        alone = frozenset({this_rank()})
        return {
            id(param): alone if name in ddp.parameters_to_ignore else self.ranks_of(ddp.process_group)
            for ddp in self._ddp
            for name, param in ddp.module.named_parameters()
        }
