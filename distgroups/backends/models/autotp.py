"""DeepSpeed's AutoTP, which leaves each rank ordinary parameters that are shards of larger ones.

ZeRO takes a shard for a whole tensor, and partitions it over the data-parallel ranks. So a piece is first found in
the shard, as it is without AutoTP, and then placed in the whole by the map that AutoTP has put on the parameter.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from distgroups.backends.upstream import reads
from distgroups.base.errors import BackendError
from distgroups.ranks.collectives import this_rank
from distgroups.ranks.sets import rank_set
from distgroups.sharding.pieces import AnyRegion, Piece, Region, Shape
from distgroups.sharding.stripes import flat_range, striped_region

_DESCRIPTION = "ds_autotp_universal_checkpoint_meta"
_GROUPS = "deepspeed.utils.groups"


def is_autotp_shard(tensor: torch.Tensor) -> bool:
    description = tensor.__dict__.get(_DESCRIPTION)
    return description is not None and not description["replicated"]


def whole_shape(shard: torch.Tensor) -> Shape:
    return tuple(shard.__dict__[_DESCRIPTION]["original_shape"])


def runs_autotp(optimizer: Any) -> bool:
    """Of one of DeepSpeed's optimizers. AutoTP hands it DeepSpeed's module of groups, of which ZeRO-3 keeps one."""
    tensor_group = _tensor_group()
    if tensor_group is None:
        return False
    has_groups = getattr(optimizer, "mpu", None) is sys.modules[_GROUPS]
    return has_groups or getattr(optimizer, "model_parallel_group", None) is tensor_group


@reads("deepspeed")
def _tensor_group() -> Any:
    return sys.modules[_GROUPS]._TENSOR_MODEL_PARALLEL_GROUP


def are_even(params: Iterable[torch.Tensor]) -> bool:
    """Whether all tensor-parallel ranks hold as many elements of each, so that ZeRO partitions them alike."""
    for param in filter(is_autotp_shard, params):
        shards = _affine_map(param)["ranks"].values()
        if len({math.prod(shard["shard_shape"]) for shard in shards}) > 1:
            return False
    return True


class AutoTp:
    """The process's grid of ranks. DeepSpeed has one for all its engines."""

    @reads("deepspeed")
    def __init__(self) -> None:
        groups = sys.modules[_GROUPS]
        self.tensor_group = _tensor_group()
        if self.tensor_group is None:
            raise BackendError(
                "AutoTP has sharded this model for inference, which is not supported. Use deepspeed.initialize."
            )
        self.same_batch = rank_set(dist.get_process_group_ranks(self.tensor_group))
        self.same_shard = rank_set(dist.get_process_group_ranks(groups.get_data_parallel_group()))
        self.all_ranks = rank_set(range(dist.get_world_size()))

    def replicas(self, param: torch.Tensor) -> frozenset[int]:
        """Before any partitioning by ZeRO."""
        return self.same_shard if is_autotp_shard(param) else self.all_ranks

    def piece(self, param: torch.Tensor, tensor: torch.Tensor) -> Piece:
        """Of a parameter that ZeRO has not partitioned, or of a tensor like it."""
        region = self.region(param, Region.whole(tensor.shape))
        return Piece(region, tensor.detach().view(region.sizes), self.replicas(param))

    def region(self, param: torch.Tensor, run: AnyRegion) -> AnyRegion:
        """Where a run of what this rank takes for the parameter lies in the whole."""
        return flat_range(self._shard_region(param), run.start, run.numel) if is_autotp_shard(param) else run

    def partition_replicas(self, param: torch.Tensor, is_even: bool = True) -> frozenset[int]:
        """Of this rank's partition under ZeRO. `is_even` is as `are_even` says of all that is partitioned with it."""
        if is_autotp_shard(param):
            return rank_set([this_rank()])
        partitioned_over = param.__dict__.get("ds_process_group")
        if partitioned_over is not None and partitioned_over.size() > len(self.same_shard):  # as `zero.Init` does
            return rank_set([this_rank()])
        if is_even:
            return self.same_batch
        return rank_set([min(self.same_batch)])  # the ranks cut it at different places, and the first one's cuts count

    @reads("deepspeed")
    def _shard_region(self, param: torch.Tensor) -> AnyRegion:
        affine_map, number = _affine_map(param), self.tensor_group.rank()
        shape = tuple(affine_map["logical_shape"])
        blocks = sorted(affine_map["ranks"][number]["pieces"], key=lambda block: block["dest"][0])
        # Every rank refuses, whichever has the block.
        for block in (block for shard in affine_map["ranks"].values() for block in shard["pieces"]):
            if len(block["locations"]) > 1 or "scale" in block:
                raise _unsupported(param, "some of it is repeated on several ranks")
        dim = param.__dict__[_DESCRIPTION]["partition_dim"]
        strides = Region.whole(shape).strides
        stripes = []
        for block in blocks:
            offset, block_strides = block["source"]
            if dim is None or tuple(block_strides) != strides:
                raise _unsupported(param, "it is not cut along one dimension")
            start = offset // strides[dim]
            stripes.append(range(start, start + block["shape"][dim]))
        region = striped_region(shape, {dim: stripes})
        if region is None:
            raise _unsupported(param, "its columns are interleaved in groups of unequal size")
        return region


@reads("deepspeed")
def _affine_map(shard: torch.Tensor) -> dict[str, Any]:
    conversion = shard.__dict__[_DESCRIPTION]["conversion"]
    if "affine_map" not in conversion:
        raise _unsupported(shard, conversion.get("unsupported_reason") or "this release of DeepSpeed does not say")
    return conversion["affine_map"]


def _unsupported(shard: torch.Tensor, reason: str) -> BackendError:
    return BackendError(
        f"distgroups cannot tell which part of a tensor of shape {whole_shape(shard)} AutoTP has given each rank: "
        f"{reason}. Leave that layer whole in tensor_parallel.partition_config, or use ZeRO alone."
    )
