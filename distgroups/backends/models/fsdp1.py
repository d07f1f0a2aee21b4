"""FullyShardedDataParallel with ``use_orig_params=True``: each rank holds a flat range of each tensor."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from distgroups.backends.models.adapter import Adapter, Handling, HiddenParameters, TensorRef
from distgroups.backends.models.spread import Spread, only_this_rank
from distgroups.backends.upstream import imported_class, reads
from distgroups.base.errors import BackendError
from distgroups.ranks.collectives import this_rank
from distgroups.ranks.sets import rank_set
from distgroups.sharding.pieces import Piece, Region, Shape

NEEDS_ORIG_PARAMS = (
    "FSDP1 with use_orig_params=False merges each unit's parameters into one, so they cannot have their own "
    "options. Pass use_orig_params=True, or set fsdp_use_orig_params: true in the accelerate config."
)
_ALLOWS_FLAT_PARAMETERS = ContextVar("allows_flat_parameters", default=False)


@contextlib.contextmanager
def allowing_flat_parameters() -> Iterator[None]:
    """For those who must take a job as it is. `FlatParameterAdapter` then answers for the merged parameters."""
    token = _ALLOWS_FLAT_PARAMETERS.set(True)
    try:
        yield
    finally:
        _ALLOWS_FLAT_PARAMETERS.reset(token)


def wrapper_class() -> Any:
    return imported_class("torch.distributed.fsdp", "FullyShardedDataParallel")


class _Position(NamedTuple):
    """Where a parameter is in a unit's flat parameter."""

    unit: Any
    number: int


class Fsdp1Adapter(Adapter):
    def __init__(self, hidden_parameters: HiddenParameters) -> None:
        super().__init__(hidden_parameters)
        self._units: list[Any] = []  # the wrappers that have parameters
        self._positions: dict[int, _Position] = {}  # by parameter id
        self._wrapper_around: dict[int, int] = {}  # the id of the nearest wrapper, by module id

    def module_types(self) -> tuple[type, ...]:
        return (wrapper_class(),)

    @reads("torch")
    def visit(self, module: Any) -> nn.Module:
        if not module._use_orig_params:
            if not _ALLOWS_FLAT_PARAMETERS.get():
                raise BackendError(NEEDS_ORIG_PARAMS)
            return module._fsdp_wrapped_module
        if module._handle is not None:
            self._add_unit(module)
        for inner in _outside_other_wrappers(module._fsdp_wrapped_module):
            self._wrapper_around[id(inner)] = id(module)
        return module._fsdp_wrapped_module

    def _add_unit(self, unit: Any) -> None:
        self._units.append(unit)
        flat = unit._flat_param
        if any(extension is not None for extension in flat._param_extensions):
            raise BackendError("FSDP1 over tensor parallelism is not supported. Use FSDP2 (fully_shard).")
        # Between forward and backward the modules hold temporary views in place of the parameters.
        for number, (param, info) in enumerate(zip(flat._params, flat._param_infos, strict=True)):
            self._positions[id(param)] = _Position(unit, number)
            self._hidden_parameters[id(info.module)][info.param_name] = param
        for info in flat._shared_param_infos:
            param = self._hidden_parameters[id(info.prim_module)][info.prim_param_name]
            self._hidden_parameters[id(info.module)][info.param_name] = param

    def owns(self, tensor: torch.Tensor) -> bool:
        if id(tensor) in self._positions:
            return True
        if "_fsdp_flattened" in tensor.__dict__:
            raise BackendError(
                "This module's parameters are sharded by an FSDP1 wrapper around it. "
                "Pass the wrapper, not the module inside it."
            )
        return False

    def name(self, tensor: torch.Tensor) -> str:
        return "fsdp1"

    @reads("torch")
    def shape(self, tensor: torch.Tensor) -> Shape:
        position = self._positions[id(tensor)]
        return tuple(position.unit._flat_param._shapes[position.number])

    @reads("torch")
    def piece(self, tensor: torch.Tensor) -> Piece:
        unit, number = self._positions[id(tensor)]
        replicas = spread_of(unit, self._ranks_of).replicas
        if not unit._handle.uses_sharded_strategy:
            return Piece.whole(tensor, replicas)
        flat = unit._flat_param
        info = flat._shard_param_infos[number]
        length = info.numel_in_shard if info.in_shard else 0
        data = tensor.detach()
        if data.shape != (length,):  # gathered at the moment
            data = flat._local_shard.detach().narrow(0, info.offset_in_shard or 0, length)
        return Piece(Region.flat(flat._shapes[number].numel(), info.intra_param_start_idx, length), data, replicas)

    def gradient(self, tensor: torch.Tensor) -> Piece | None:
        piece = super().gradient(tensor)
        if piece is None or piece.data.shape != piece.region.sizes:  # under no_sync() it is whole, and not reduced
            return None
        return piece

    @reads("torch")
    def handling(self, tensor: torch.Tensor) -> Handling:
        return Handling(
            is_flat=tuple(tensor.shape) != self.shape(tensor),
            hides_sharding=self._positions[id(tensor)].unit._handle.uses_sharded_strategy,
            fills_missing_gradients=True,
        )

    @reads("torch")
    def spread(self, tensor: torch.Tensor) -> Spread:
        """An empty shard has no state. Any other's is compared with its replicas', and with the shards' next to it."""
        unit, number = self._positions[id(tensor)]
        spread = spread_of(unit, self._ranks_of)
        if not unit._handle.uses_sharded_strategy:
            return spread
        info = unit._flat_param._shard_param_infos[number]
        if not info.in_shard:
            return spread._replace(state_peers=())
        neighbours = []
        if info.intra_param_start_idx > 0:
            neighbours.append(dist.get_global_rank(unit.process_group, unit.rank - 1))
        if info.intra_param_end_idx < unit._flat_param._shapes[number].numel() - 1:
            neighbours.append(dist.get_global_rank(unit.process_group, unit.rank + 1))
        pairs = [frozenset({this_rank(), rank}) for rank in neighbours]
        return spread._replace(state_peers=(spread.replicas, *pairs), has_own_share_of_state=True)

    def splits_batch(self) -> bool:
        return any(unit.world_size > 1 for unit in self._units)

    def splits_tie(self, tie: Sequence[TensorRef]) -> bool:
        wrappers = {self._wrapper_around.get(id(ref.module)) for ref in tie}
        return len(wrappers) > 1 and id(tie[0].tensor) in self._positions

    @reads("torch")
    def free_gathered(self) -> None:
        for unit in self._units:
            has_run_forward = unit._is_root is not None
            if has_run_forward and unit._handle.uses_sharded_strategy:
                unit._handle.reshard(free_unsharded_flat_param=True)
                unit._handle._prefetched = False


def spread_of(unit: Any, ranks_of: Callable[[dist.ProcessGroup], frozenset[int]]) -> Spread:
    """Of the unit's flat parameter."""
    shards = ranks_of(unit.process_group)
    if not unit._handle.uses_sharded_strategy:
        return Spread.copied(shards, unit.process_group)
    holders, replicas = shards, only_this_rank()
    process_groups: tuple[dist.ProcessGroup, ...] = (unit.process_group,)
    if "HYBRID" in unit.sharding_strategy.name:
        replicas = ranks_of(unit._inter_node_pg)
        holders = _grid(shards, replicas, this_rank())
        process_groups = (unit.process_group, unit._inter_node_pg)
    return Spread(holders, replicas, (replicas,), process_groups, batch_groups=process_groups)


@functools.lru_cache(maxsize=8)
def _grid(row: frozenset[int], column: frozenset[int], crossing: int) -> frozenset[int]:
    """All ranks of a mesh, from one row and one column."""
    if len(row) * len(column) == dist.get_world_size():
        return rank_set(range(dist.get_world_size()))
    return rank_set(across + down - crossing for across in row for down in column)


def _outside_other_wrappers(module: nn.Module) -> Iterator[nn.Module]:
    if not isinstance(module, wrapper_class()):
        yield module
        for child in module.children():
            yield from _outside_other_wrappers(child)
