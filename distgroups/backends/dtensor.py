"""DTensor parameters: FSDP2, HSDP, tensor parallelism, and FSDP2 over tensor parallelism."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import torch

from distgroups._errors import BackendError
from distgroups._exchange import this_rank
from distgroups._pieces import Piece, Region
from distgroups.backends.adapter import Adapter, loaded, reads


def unsharded_class(cls: type) -> type:
    """The class of a module before `fully_shard` gave it a made-up subclass."""
    while len(cls.__bases__) == 2 and issubclass(cls.__bases__[0], loaded("torch.distributed.fsdp", "FSDPModule")):
        cls = cls.__bases__[1]
    return cls


class DTensors(Adapter):
    def __init__(self, originals: dict[tuple[int, str], torch.Tensor]) -> None:
        super().__init__()
        self._originals = originals
        self._type = loaded("torch.distributed.tensor", "DTensor")
        self._units: list[Any] = []
        self._fully_sharded: set[int] = set()
        self._replicas: dict[tuple[int, tuple[bool, ...]], frozenset[int]] = {}

    @staticmethod
    def module_types() -> tuple[Any, ...]:
        return (loaded("torch.distributed.fsdp", "FSDPModule"),)

    @reads("torch")
    def visit(self, module: Any) -> None:
        self._units.append(module)
        state = module._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        # After a forward pass the modules may hold gathered copies, which no optimizer should see.
        for param in (param for group in groups if group for param in group.fsdp_params):
            info = param._module_info
            self._fully_sharded.add(id(param.sharded_param))
            owners = [
                (info.module, info.param_name),
                *zip(info.shared_modules, info.shared_param_names, strict=True),
            ]
            if param.sharded_state.name != "SHARDED":
                self._originals.update({(id(owner), name): param.sharded_param for owner, name in owners})

    def name(self, tensor: Any) -> str:
        if id(tensor) not in self._fully_sharded:
            return "tp"
        return "hsdp" if tensor.placements[0].is_replicate() else "fsdp2"

    def owns(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, self._type)

    @reads("torch")
    def piece(self, tensor: Any) -> Piece:
        mesh = tensor.device_mesh
        for dim, placement in enumerate(tensor.placements):
            later = (
                mesh.size(other)
                for other in range(dim + 1, mesh.ndim)
                if getattr(tensor.placements[other], "dim", None) == getattr(placement, "dim", None)
            )
            # A strided shard is one box only if later mesh dimensions made the splits that it strides over.
            if placement.is_partial() or getattr(placement, "split_factor", None) not in (
                None,
                1,
                math.prod(later),
            ):
                raise BackendError(
                    f"A DTensor with placements {tensor.placements} is not one block of values on each rank. "
                    "Redistribute it to Shard or Replicate."
                )
        if mesh.get_coordinate() is None:
            nothing = Region.flat(tensor.numel(), 0, 0)
            return Piece(nothing, _local(tensor, nothing), frozenset({this_rank()}))
        (chunk,) = tensor.__create_chunk_list__()
        region = Region(tuple(tensor.shape), tuple(chunk.offsets), tuple(chunk.sizes))
        return Piece(region, _local(tensor, region), self._holders(tensor))

    @reads("torch")
    def piece_like(self, tensor: Any, other: Any) -> Piece:
        if other.placements != tensor.placements:
            # The one collective here: a Partial gradient has no value until it is summed.
            other = other.redistribute(placements=tensor.placements)
        piece = self.piece(tensor)
        return piece._replace(data=_local(other, piece.region))

    def family(self, tensor: Any) -> tuple[str, Hashable]:
        mesh = tensor.device_mesh
        return "mesh_" + "_".join(map(str, mesh.mesh_dim_names or mesh.shape)), mesh

    def release(self) -> None:
        for unit in self._units:
            unit.reshard()

    def _holders(self, tensor: Any) -> frozenset[int]:
        mesh = tensor.device_mesh
        replicated = tuple(placement.is_replicate() for placement in tensor.placements)
        if (id(mesh), replicated) not in self._replicas:
            index = [slice(None) if r else at for r, at in zip(replicated, mesh.get_coordinate(), strict=True)]
            self._replicas[id(mesh), replicated] = frozenset(mesh.mesh[tuple(index)].flatten().tolist())
        return self._replicas[id(mesh), replicated]


def _local(tensor: Any, region: Region) -> torch.Tensor:
    local = tensor._local_tensor.detach()
    return local if region.numel else local.new_empty(region.sizes)  # an empty shard's shape is arbitrary
