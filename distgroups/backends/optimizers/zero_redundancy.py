"""torch's `ZeroRedundancyOptimizer`: every rank has all parameters, and each parameter's state is on one rank."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from distgroups.backends.optimizers.adapter import OptimizerAdapter, OptimizerParam, empty_piece
from distgroups.backends.optimizers.plain import TorchOptimizer
from distgroups.backends.upstream import imported_class, reads
from distgroups.base.patches import Patches
from distgroups.ranks.collectives import this_rank
from distgroups.ranks.sets import Replicas, rank_set
from distgroups.sharding.pieces import Piece

if TYPE_CHECKING:
    from distgroups.backends.models.live import LiveModel


class ZeroRedundancyOptimizer(OptimizerAdapter):
    """`inner` has this rank's share of the state. It takes its options from the wrapper's groups at each step."""

    @reads("torch")
    def __init__(self, wrapper: Any, live: LiveModel) -> None:
        super().__init__(wrapper.optim)
        self._wrapper = wrapper
        self._live = live
        self._members = rank_set(dist.get_process_group_ranks(wrapper.process_group))

    @property
    def group_owner(self) -> Any:
        return self._wrapper

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._wrapper.param_groups

    def _find_params(self) -> Iterator[OptimizerParam]:
        stepped_here = {id(param) for param_group in self.inner.param_groups for param in param_group["params"]}
        for group_index, param_group in enumerate(self.param_groups):
            for param in param_group["params"]:
                if id(param) in stepped_here:
                    yield OptimizerParam(param, group_index, param, functools.partial(self._whole_piece, param))
                else:
                    yield OptimizerParam(param, group_index, param, empty_piece, is_stepped_elsewhere=True)

    def _whole_piece(self, param: torch.Tensor, other: torch.Tensor) -> Piece:
        piece = self._live.adapter(param).piece_like(param, other)
        return piece._replace(replicas=_state_replicas(piece.replicas, self._members))

    def why_state_incomparable(self) -> str:
        return "ZeroRedundancyOptimizer keeps a tensor's state on one rank alone"

    def add_step_pre_hook(self, patches: Patches, hook: Callable[[], Any]) -> None:
        TorchOptimizer(self._wrapper, self._live).add_step_pre_hook(patches, hook)


class _OpaqueOptimizer(TorchOptimizer):
    """A subclass may keep its state anywhere, and with `overlap_with_ddp` it makes its optimizer only while it runs."""

    def why_state_unreadable(self) -> str:
        return "a subclass of ZeroRedundancyOptimizer, or one with overlap_with_ddp, hides it"


@reads("torch")
def adapt_zero_redundancy(optimizer: Any, live: LiveModel) -> OptimizerAdapter:
    is_exact = type(optimizer) is imported_class("torch.distributed.optim", "ZeroRedundancyOptimizer")
    if is_exact and not optimizer._overlap_with_ddp:
        return ZeroRedundancyOptimizer(optimizer, live)
    return _OpaqueOptimizer(optimizer, live)


@functools.lru_cache(maxsize=32)
def _state_replicas(weight_replicas: Replicas, members: frozenset[int]) -> Replicas:
    """If each node shards the state within itself, the copy that counts is on the lowest rank's node."""
    if weight_replicas is None or min(weight_replicas) in members:
        return frozenset({this_rank()})
    return frozenset({min(weight_replicas), this_rank()})
