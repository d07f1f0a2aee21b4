"""DTensor parameters: FSDP2, HSDP, tensor parallelism, and FSDP2 over tensor parallelism."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import torch
import torch.distributed as dist

from distgroups._errors import BackendError
from distgroups._exchange import this_rank
from distgroups._pieces import Piece, Region
from distgroups.backends.adapter import Adapter, Originals, loaded, reads


def unsharded_class(cls: type) -> type:
    """The class of a module before `fully_shard` gave it a made-up subclass."""
    while len(cls.__bases__) == 2 and issubclass(cls.__bases__[0], loaded("torch.distributed.fsdp", "FSDPModule")):
        cls = cls.__bases__[1]
    return cls


class DTensors(Adapter):
    def __init__(self, originals: Originals) -> None:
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
            for owner, name in owners if param.sharded_state.name != "SHARDED" else ():
                self._originals[id(owner)][name] = param.sharded_param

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
            axes = list(zip(replicated, mesh.get_coordinate(), strict=True))
            alike = mesh.mesh[tuple(slice(None) if same else at for same, at in axes)].flatten().tolist()
            one_copy = mesh.mesh[tuple(at if same else slice(None) for same, at in axes)].flatten().tolist()
            self._replicas[id(mesh), replicated] = frozenset(alike) | _counterparts(one_copy)
        return self._replicas[id(mesh), replicated]


def _counterparts(one_copy: list[int]) -> frozenset[int]:
    """The ranks that stand where this one does in the other copies, given the ranks that make up its own.

    A tensor on a slice of a mesh is repeated on the other slices, which its placements do not say: a norm
    that FSDP2 shards over "dp" is the same along "tp". Slices tile the world, so they can be found from one.
    """
    first, free, found = min(one_copy), set(range(dist.get_world_size())), set()
    for origin in sorted(free):
        if origin in free:
            tile = {origin + rank - first for rank in one_copy}
            if not tile <= free:
                return frozenset()  # a hand-made mesh, with no slices beside it
            free -= tile
            found.add(origin + this_rank() - first)
    return frozenset(found)


def _local(tensor: Any, region: Region) -> torch.Tensor:
    local = tensor._local_tensor.detach()
    return local if region.numel else local.new_empty(region.sizes)  # an empty shard's shape is arbitrary
