"""Bring the tensors of a `LoadPlan` into memory, and into their places."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from distgroups.checkpoint.format.tensor_files import TensorSpec
from distgroups.checkpoint.loading.optimizer_restore import restore_state
from distgroups.checkpoint.loading.plan import CopyItem, LoadPlan
from distgroups.checkpoint.storage.progress import Progress
from distgroups.checkpoint.stored.blocks import UNDER_WAY_BYTES, Block, fill_blocks
from distgroups.checkpoint.stored.digests import StoredRegion
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.pieces import Piece

# It gives host tensors of these shapes and dtypes, which are on their way to or from the device.
Allocate = Callable[[Sequence[TensorSpec], torch.device | None], list[torch.Tensor]]


def read_once(plan: LoadPlan, allocate: Allocate, ranks: Ranks) -> LoadPlan:
    """Read all into memory now, if that takes little more than this rank's share of a save does.

    Otherwise, as under DDP, it is read twice: once to check it, and once into its place.
    """
    reads = plan.reads
    own_share = sum(read.stored.nbytes / len(ranks.among_members(read.replicas)) for read in reads)
    nbytes = sum(read.stored.nbytes for read in reads)
    if nbytes > own_share + UNDER_WAY_BYTES:
        return plan
    regions = [read.stored for read in reads]
    device = plan.destination.state.live.accelerator_device()
    tensors = allocate([TensorSpec(one.region.sizes, one.spec.dtype) for one in regions], device)
    read_already = dict(zip(regions, tensors, strict=True))
    blocks = (block for one, data in read_already.items() for block in one.tensor.blocks(Piece(one.region, data)))
    fill_blocks(blocks, Progress(f"reading {plan.checkpoint.title}", nbytes, ranks.is_first))
    return replace(plan, read_already=read_already)


def copy_tensors(plan: LoadPlan, ranks: Ranks) -> dict[str, dict[str, Any]]:
    """Returns each parameter's new optimizer state, by name."""
    copies = list(plan.copies.values())
    total = sum(one.target.data.nbytes for one in copies) + sum(one.stored.nbytes for one in plan.state_reads)
    progress = Progress(f"loading {plan.checkpoint.title}", total, ranks.is_first)
    for replacement in plan.replacements:
        buffer = replacement.source.read(replacement.key).to(replacement.refs[0].tensor)
        for ref in replacement.refs:
            setattr(ref.module, ref.attribute, buffer)
    _copy(copies, plan, progress)
    return (
        {} if plan.optimizer is None else restore_state(plan.optimizer, functools.partial(_copy_state, plan, progress))
    )


def _copy_state(plan: LoadPlan, progress: Progress, targets: Sequence[tuple[str, Piece]]) -> None:
    saved = plan.checkpoint.optimizer_state
    assert saved is not None
    copies = []
    for key, target in targets:
        own = plan.own_state.get(key)
        if own is not None and own.region == target.region:
            copies.append(CopyItem(own.source, key, Piece.whole(target.data)))
        else:
            copies.append(CopyItem(saved, key, target))
    _copy(copies, plan, progress)


def _copy(copies: Sequence[CopyItem], plan: LoadPlan, progress: Progress) -> None:
    unread: list[Block] = []
    for source, key, target in copies:
        data = plan.read_already.get(StoredRegion(source, key, target.region))
        if data is None:
            unread += source.tensors[key].blocks(target)
        else:
            target.data.copy_(data)
            progress.advance(target.data.nbytes)
    fill_blocks(unread, progress)
