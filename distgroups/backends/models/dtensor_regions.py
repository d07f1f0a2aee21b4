"""Which elements of a DTensor a rank holds."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from distgroups.backends.libraries.torch_internals import is_dtensor
from distgroups.base.errors import BackendError
from distgroups.sharding.pieces import AnyRegion, Region, Shape
from distgroups.sharding.stripes import Stripes, chunk, striped_region


class _Split(NamedTuple):
    """How one dimension of a mesh cuts a tensor."""

    dim: int  # of the tensor
    number: int  # this rank's
    ranks: int
    groups: int  # it takes its chunk from each of so many equal stretches, as from a fused gate and up projection


def region_of(tensor: Any) -> AnyRegion:
    if any(placement.is_partial() for placement in tensor.placements):
        raise BackendError(
            f"A DTensor with placements {tensor.placements} has no values until it is summed. "
            "Redistribute it to Shard or Replicate."
        )
    if tensor.device_mesh.get_coordinate() is None:
        return Region.flat(tensor.numel(), 0, 0)
    return _region(tuple(tensor.shape), _splits(tensor))


def is_misdescribed(tensor: Any) -> bool:
    """Whether torch, going by the placements, takes a rank for the holder of other rows than FSDP2 takes it for."""
    if not is_dtensor(tensor) or tensor.device_mesh.ndim == 1 or tensor.device_mesh.get_coordinate() is None:
        return False
    splits = [split for split in _splits(tensor) if split.ranks > 1]
    return any(
        _is_made_last(first, splits[number + 1 :]) and later.dim == first.dim and later.groups > 1
        for number, first in enumerate(splits)
        for later in _in_order_made(splits[number + 1 :])
    )


def _splits(tensor: Any) -> tuple[_Split, ...]:
    mesh = tensor.device_mesh
    return tuple(
        _Split(placement.dim % tensor.ndim, number, ranks, int(getattr(placement, "split_factor", 1)))
        for placement, number, ranks in zip(tensor.placements, mesh.get_coordinate(), mesh.shape, strict=True)
        if not placement.is_replicate() and not placement.is_partial()
    )


@functools.lru_cache(maxsize=4096)  # a run asks about the same few shapes at every save
def _region(shape: Shape, splits: tuple[_Split, ...]) -> AnyRegion:
    stripes: dict[int, Stripes] = {}
    for split in _in_order_made(splits):
        before = stripes.get(split.dim, [range(shape[split.dim])])
        groups = [chunk(before, group, split.groups) for group in range(split.groups)]
        stripes[split.dim] = [stripe for group in groups for stripe in chunk(group, split.number, split.ranks)]
    region = striped_region(shape, stripes)
    if region is None:
        raise BackendError(
            f"A DTensor of shape {shape} is interleaved in groups of unequal size, along another dimension than the "
            "first. Make that dimension a multiple of the split factor, or redistribute it to Shard."
        )
    return region


def _in_order_made(splits: Sequence[_Split]) -> list[_Split]:
    """Placements apply from left to right, but FSDP2 stands on the left and cuts what tensor parallelism has left.

    It says so by striding over the parts that the later splits make, and interleaves nothing itself.
    """
    if not splits:
        return []
    first, later = splits[0], splits[1:]
    if _is_made_last(first, later):
        return [*_in_order_made(later), first._replace(groups=1)]
    return [first, *_in_order_made(later)]


def _is_made_last(split: _Split, later: Sequence[_Split]) -> bool:
    return split.groups > 1 and split.groups == math.prod(one.ranks for one in later if one.dim == split.dim)
