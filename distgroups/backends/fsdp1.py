"""FullyShardedDataParallel with ``use_orig_params=True``: each rank holds a flat range of each tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from distgroups._errors import BackendError
from distgroups._exchange import this_rank
from distgroups._pieces import Piece, Region, Shape
from distgroups.backends.adapter import Adapter, Originals, loaded, reads

NEEDS_ORIG_PARAMS = (
    "FSDP1 with use_orig_params=False merges each unit's parameters into one, so they cannot have their own "
    "options. Pass use_orig_params=True, or set fsdp_use_orig_params: true in the accelerate config."
)


class Fsdp1(Adapter):
    def __init__(self, originals: Originals) -> None:
        super().__init__()
        self._originals = originals
        self._units: list[Any] = []
        self._places: dict[int, tuple[Any, int]] = {}

    @staticmethod
    def module_types() -> tuple[Any, ...]:
        return (loaded("torch.distributed.fsdp", "FullyShardedDataParallel"),)

    @reads("torch")
    def visit(self, module: Any) -> nn.Module:
        if not module._use_orig_params:
            raise BackendError(NEEDS_ORIG_PARAMS)
        if module._handle is not None:
            self._units.append(module)
            flat = module._flat_param
            if any(extension is not None for extension in flat._param_extensions):
                raise BackendError("FSDP1 over tensor parallelism is not supported. Use FSDP2 (fully_shard).")
            # Between forward and backward the modules hold temporary views in place of the parameters.
            for index, (param, (name, owner, _)) in enumerate(zip(flat._params, flat._param_infos, strict=True)):
                self._places[id(param)] = (module, index)
                self._originals[id(owner)][name] = param
            for name, owner, _, first_name, first_owner, _ in flat._shared_param_infos:
                self._originals[id(owner)][name] = self._originals[id(first_owner)][first_name]
        return module._fsdp_wrapped_module

    def name(self, tensor: torch.Tensor) -> str:
        return "fsdp1"

    def owns(self, tensor: torch.Tensor) -> bool:
        if id(tensor) in self._places:
            return True
        if "_fsdp_flattened" in tensor.__dict__:
            raise BackendError(
                "This module's parameters are sharded by an FSDP1 wrapper around it. Pass the wrapper, "
                "not the module inside it."
            )
        return False

    @reads("torch")
    def shape(self, tensor: torch.Tensor) -> Shape:
        unit, index = self._places[id(tensor)]
        return tuple(unit._flat_param._shapes[index])

    @reads("torch")
    def piece(self, tensor: torch.Tensor) -> Piece:
        unit, index = self._places[id(tensor)]
        flat = unit._flat_param
        if not unit._handle.uses_sharded_strategy:
            return Piece.whole(tensor, self.ranks_of(unit.process_group))
        info = flat._shard_param_infos[index]
        length = info.numel_in_shard if info.in_shard else 0
        data = tensor.detach()
        if data.shape != (length,):  # gathered at the moment
            data = flat._local_shard.detach().narrow(0, info.offset_in_shard or 0, length)
        hybrid = "HYBRID" in unit.sharding_strategy.name
        holders = self.ranks_of(unit._inter_node_pg) if hybrid else frozenset({this_rank()})
        return Piece(Region.flat(flat._shapes[index].numel(), info.intra_param_start_idx, length), data, holders)

    def gradient(self, tensor: torch.Tensor) -> Piece | None:
        piece = super().gradient(tensor)
        # Under no_sync() the gradient is whole and not yet reduced.
        return piece if piece is not None and piece.data.shape == piece.region.sizes else None

    @reads("torch")
    def release(self) -> None:
        for unit in self._units:
            if unit._is_root is not None and unit._handle.uses_sharded_strategy:  # None before any forward
                unit._handle.reshard(free_unsharded_flat_param=True)
                unit._handle._prefetched = False
