"""FullyShardedDataParallel with ``use_orig_params=False``: each unit is one flat parameter.

No plan can address the tensors inside, so only `watch` accepts such a model. It takes the units for the tensors.
"""

from __future__ import annotations

from typing import Any

import torch

from distgroups.backends.models.adapter import Adapter, Handling, HiddenParameters
from distgroups.backends.models.fsdp1 import spread_of, wrapper_class
from distgroups.backends.models.spread import Spread
from distgroups.backends.upstream import reads
from distgroups.sharding.pieces import Piece, Region, Shape


class FlatParameterAdapter(Adapter):
    def __init__(self, hidden_parameters: HiddenParameters) -> None:
        super().__init__(hidden_parameters)
        self._units: dict[int, Any] = {}  # by the flat parameter's id

    def module_types(self) -> tuple[type, ...]:
        return (wrapper_class(),)

    @reads("torch")
    def visit(self, module: Any) -> None:
        if not module._use_orig_params and module._handle is not None:
            self._units[id(module._flat_param)] = module
            # It is off the module between forward and backward.
            self._hidden_parameters[id(module._fsdp_wrapped_module)]["_flat_param"] = module._flat_param

    def owns(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._units

    def name(self, tensor: torch.Tensor) -> str:
        return "fsdp1"

    @reads("torch")
    def shape(self, tensor: Any) -> Shape:
        """With the padding that makes the shards equal."""
        unit = self._units[id(tensor)]
        shards = unit.world_size if unit._handle.uses_sharded_strategy else 1
        return (tensor._sharded_size.numel() * shards,)

    @reads("torch")
    def piece(self, tensor: Any) -> Piece:
        unit = self._units[id(tensor)]
        replicas = self.spread(tensor).replicas
        if not unit._handle.uses_sharded_strategy:
            return Piece.whole(tensor, replicas)
        length = tensor._sharded_size.numel()
        data = tensor if tensor.shape == (length,) else tensor._local_shard
        return Piece(Region.flat(length * unit.world_size, length * unit.rank, length), data.detach(), replicas)

    @reads("torch")
    def spread(self, tensor: torch.Tensor) -> Spread:
        return spread_of(self._units[id(tensor)], self._ranks_of)

    @reads("torch")
    def handling(self, tensor: torch.Tensor) -> Handling:
        is_sharded = self._units[id(tensor)]._handle.uses_sharded_strategy
        return Handling(is_flat=True, is_merged=True, hides_sharding=is_sharded)

    def splits_batch(self) -> bool:
        return any(unit.world_size > 1 for unit in self._units.values())
