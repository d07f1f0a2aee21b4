"""DTensor parameters: FSDP2, HSDP, tensor parallelism, and FSDP2 over tensor parallelism."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from distgroups.backends.libraries.torchao_internals import forget_scale, unwrapped
from distgroups.backends.models.adapter import Adapter, HiddenParameters, TensorKind, TensorRef
from distgroups.backends.models.dtensor_regions import region_of
from distgroups.backends.models.fsdp2_records import Record, records_of
from distgroups.backends.models.spread import Spread, only_this_rank
from distgroups.backends.upstream import imported_class, reads
from distgroups.ranks.collectives import this_rank
from distgroups.ranks.sets import Replicas, rank_set
from distgroups.sharding.pieces import AnyRegion, Piece


class _Shard(NamedTuple):
    region: AnyRegion
    replicas: Replicas


class DTensorAdapter(Adapter):
    def __init__(self, hidden_parameters: HiddenParameters) -> None:
        super().__init__(hidden_parameters)
        self._dtensor_class = imported_class("torch.distributed.tensor", "DTensor")
        self._units: list[Any] = []
        self._fully_sharded: dict[int, Any] = {}  # the mesh that FSDP2 reduces over, by parameter id
        self._records: dict[tuple[int, str], Record] = {}  # by module id and attribute
        self._batch_meshes: dict[int, Any] = {}  # those that FSDP2 reduces over, by id
        self._shards: dict[Hashable, _Shard] = {}
        self._shards_by_id: dict[int, _Shard] = {}
        self._spreads: dict[Hashable, Spread] = {}

    def module_types(self) -> tuple[type, ...]:
        return (imported_class("torch.distributed.fsdp", "FSDPModule"),)

    @reads("torch")
    def visit(self, module: Any) -> None:
        self._units.append(module)
        for record in records_of(module):
            parameter, batch_mesh, is_gathered = record.parameter, record.batch_mesh, record.is_gathered
            self._fully_sharded[id(parameter)] = self._batch_meshes[id(batch_mesh)] = batch_mesh
            for owner, attribute in record.slots:
                self._records[id(owner), attribute] = record
                # After a forward pass the modules may hold gathered copies, which no optimizer should see.
                if is_gathered:
                    self._hidden_parameters[id(owner)][attribute] = parameter

    def owns(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, self._dtensor_class)

    def name(self, tensor: Any) -> str:
        if id(tensor) not in self._fully_sharded:
            return "tp"
        return "hsdp" if tensor.placements[0].is_replicate() else "fsdp2"

    @reads("torch")
    def piece(self, tensor: Any) -> Piece:
        region, replicas = self._shard(tensor)
        return Piece(region, _local_data(tensor, region), replicas)

    @reads("torch")
    def piece_like(self, tensor: Any, other: Any) -> Piece:
        if other._spec is not tensor._spec and other.placements != tensor.placements:
            # The one collective here: a Partial gradient has no value until it is summed.
            other = other.redistribute(placements=tensor.placements)
        region, replicas = self._shard(tensor)
        return Piece(region, _local_data(other, region), replicas)

    def _shard(self, tensor: Any) -> _Shard:
        """A model's layers repeat a few shapes, and a parameter is asked about again for each of its moments."""
        its_id = id(tensor)
        shard = self._shards_by_id.get(its_id)
        if shard is None:
            key = (id(tensor.device_mesh), tensor.placements, tensor.shape)
            shard = self._shards.get(key)
            if shard is None:
                shard = self._shards[key] = _Shard(region_of(tensor), self.spread(tensor).replicas)
            if its_id in self._fully_sharded:  # any other may be gone soon, and its id be another's
                self._shards_by_id[its_id] = shard
        return shard

    def gradient_needs_collective(self, tensor: Any) -> bool:
        return tensor.grad is not None and tensor.grad.placements != tensor.placements

    def spread(self, tensor: Any) -> Spread:
        batch_mesh = self._fully_sharded.get(id(tensor))
        key = (id(tensor.device_mesh), tensor.placements, id(batch_mesh))
        if key not in self._spreads:
            with torch.device("cpu"):  # torch works out ranks in tensors on the default device
                self._spreads[key] = _spread(tensor, batch_mesh)
        return self._spreads[key]

    def kind(self, tensor: Any) -> TensorKind:
        mesh = tensor.device_mesh
        dims = mesh.mesh_dim_names or mesh.shape
        return TensorKind("mesh_" + "_".join(map(str, dims)), mesh)

    def reduces_gradient(self, tensor: Any) -> bool:
        if id(tensor) in self._fully_sharded:
            return True
        # Within its own mesh a DTensor sees to its gradient itself.
        return all(_ranks_in(mesh) <= _ranks_in(tensor.device_mesh) for mesh in self._batch_meshes.values())

    def splits_batch(self) -> bool:
        return any(mesh.size() > 1 for mesh in self._batch_meshes.values())

    @reads("torch")
    def splits_tie(self, tie: Sequence[TensorRef]) -> bool:
        found = [self._records.get((id(ref.module), ref.attribute)) for ref in tie]
        records = [record for record in found if record is not None]
        if len({id(ref.tensor) for ref in tie}) > 1:
            # Within one unit FSDP2 keeps a tie, so this one was broken before.
            is_in_one_unit = len(records) == len(tie) and len({id(record.fsdp_group) for record in records}) == 1
            return not is_in_one_unit and any(self.owns(ref.tensor) for ref in tie)
        # Modules that were tied after `fully_shard` have one parameter, and still a record each.
        if len(records) < len(tie):
            return bool(records)  # FSDP2 gathers it for some of the modules only
        if len({id(record.fsdp_param) for record in records}) <= 1:
            return False
        return not all(record.can_share(tie[0].tensor) for record in records)

    def free_gathered(self) -> None:
        for unit in self._units:
            unit.reshard()
            for record in records_of(unit):
                forget_scale(record.fsdp_param.sharded_param._local_tensor)


def _spread(tensor: Any, batch_mesh: Any) -> Spread:
    mesh = tensor.device_mesh
    if mesh.get_coordinate() is None:
        return Spread(_ranks_in(mesh), only_this_rank(), state_peers=())
    is_copied = tuple(placement.is_replicate() for placement in tensor.placements)
    return Spread(
        holders=_ranks_in(mesh),
        replicas=_replicas(mesh, is_copied, this_rank(), dist.get_world_size()),
        state_peers=(None,),
        process_groups=tuple(mesh.get_all_groups()),
        batch_groups=() if batch_mesh is None else tuple(batch_mesh.get_all_groups()),
    )


@functools.lru_cache(maxsize=32)
def _ranks_in(mesh: Any) -> frozenset[int]:
    return rank_set(mesh.mesh.flatten().tolist())


@functools.lru_cache(maxsize=32)  # it takes a pass over all ranks, and a run asks at every save
def _replicas(mesh: Any, is_copied: tuple[bool, ...], rank: int, world_size: int) -> frozenset[int]:
    one_copy = _ranks_along(mesh, [not along for along in is_copied])
    return rank_set(_counterparts(one_copy, rank, world_size).union(_ranks_along(mesh, is_copied)))


def _ranks_along(mesh: Any, free_dims: Sequence[bool]) -> list[int]:
    """The ranks whose coordinates differ from this rank's only in the dimensions that are marked free."""
    index = [slice(None) if is_free else at for is_free, at in zip(free_dims, mesh.get_coordinate(), strict=True)]
    return mesh.mesh[tuple(index)].flatten().tolist()


def _counterparts(one_copy: list[int], rank: int, world_size: int) -> frozenset[int]:
    """The ranks that stand where this one does in the other copies, given the ranks that make up its own.

    A tensor on a slice of a mesh is repeated on the other slices, which its placements do not say: a norm
    that FSDP2 shards over "dp" is the same along "tp". Slices tile the world, so they can be found from one.
    """
    first = min(one_copy)
    uncovered = set(range(world_size))
    found = set()
    for origin in range(world_size):
        if origin not in uncovered:
            continue
        tile = {origin + member - first for member in one_copy}
        if not tile <= uncovered:
            return frozenset()  # a hand-made mesh, with no slices beside it
        uncovered -= tile
        found.add(origin + rank - first)
    return frozenset(found)


def _local_data(tensor: Any, region: AnyRegion) -> torch.Tensor:
    local = unwrapped(tensor._local_tensor).detach()
    if 0 in region.sizes:  # an empty shard's shape is arbitrary
        return local.new_empty(region.sizes)
    return local if local.shape == region.sizes else local.view(region.sizes)
