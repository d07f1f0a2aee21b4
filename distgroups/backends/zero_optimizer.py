"""DeepSpeed's optimizers: which parameter sits where in their flat master copies."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from distgroups._exchange import this_rank
from distgroups._pieces import Piece, Region
from distgroups.backends.adapter import LiveOptimizer, Slot, loaded, reads

_KINDS = {
    "stage3": ("deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3"),
    "stage12": ("deepspeed.runtime.zero.stage_1_and_2", "DeepSpeedZeroOptimizer"),
    "bf16": ("deepspeed.runtime.bf16_optimizer", "BF16_Optimizer"),
    "fused": ("deepspeed.runtime.fp16.fused_optimizer", "FP16_Optimizer"),
    "unfused": ("deepspeed.runtime.fp16.unfused_optimizer", "FP16_UnfusedOptimizer"),
}


def kind_of(optimizer: Any) -> str | None:
    """Which of DeepSpeed's wrappers this is. Stage 0 in fp32 has none."""
    return next((kind for kind, place in _KINDS.items() if isinstance(optimizer, loaded(*place))), None)


@reads("deepspeed")
def open_optimizer(optimizer: Any) -> LiveOptimizer:
    kind = kind_of(optimizer)
    unreachable = None
    if kind == "stage3" and optimizer.swap_optimizer:
        unreachable = "ZeRO-3 keeps the optimizer on NVMe"
    elif kind == "stage3" and optimizer.offload_optimizer and optimizer.partial_offload != 1:
        unreachable = "a partial offload (offload_optimizer.ratio) splits the state between two optimizers"
    slots = _stage3_slots(optimizer) if kind == "stage3" else _slots(optimizer, kind)
    # Stage 0's wrappers step their master copies once, with zero gradients, to create the state.
    ahead = kind in ("fused", "unfused")
    return LiveOptimizer(optimizer.optimizer, list(slots), kind != "unfused", unreachable, ahead)


def partition_piece(param: Any, tensor: torch.Tensor, offset: int = 0) -> Piece:
    """A ZeRO-3 parameter's partition, found at `offset` in `tensor`, without its padding."""
    size = param.ds_tensor.ds_numel
    start = size * dist.get_rank(param.ds_process_group)
    length = max(0, min(size, param.ds_numel - start))
    data = tensor.detach().narrow(0, offset, length)
    return Piece(Region.flat(param.ds_numel, start, length), data, frozenset({this_rank()}))


def _stage3_slots(optimizer: Any) -> Iterator[Slot]:
    for index, params in enumerate(optimizer.fp16_groups):
        master, offset = optimizer.fp32_partitioned_groups_flat[index], 0
        for param in params:
            locate = functools.partial(partition_piece, param, offset=offset)
            yield Slot(param, optimizer.sub_group_to_group_id[index], master, locate)
            offset += param.ds_tensor.ds_numel


def _slots(optimizer: Any, kind: str | None) -> Iterator[Slot]:
    if kind == "unfused":
        for index, pair in enumerate(zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True)):
            yield from (Slot(param, index, master, Piece.whole) for param, master in zip(*pair, strict=True))
        return
    for index, group in enumerate(optimizer.optimizer.param_groups):
        (master,) = group["params"]
        for param, region, offset in _windows(optimizer, kind, index):
            holders = None if kind == "fused" else frozenset({this_rank()})
            yield Slot(param, index, master, functools.partial(_window, region, offset, holders))


def _window(region: Region, offset: int, holders: frozenset[int] | None, tensor: torch.Tensor) -> Piece:
    return Piece(region, tensor.detach().narrow(0, offset, region.numel), holders)


def _windows(optimizer: Any, kind: str | None, index: int) -> Iterator[tuple[torch.Tensor, Region, int]]:
    """Each parameter of a group, the part of it in this rank's partition, and where that part starts."""
    # Not from `_hp_mapping`, which ignores the order that `round_robin_gradients` gives the flat buffer.
    lists = {"stage12": "round_robin_bit16_groups", "bf16": "bf16_groups", "fused": "fp16_groups"}
    params = getattr(optimizer, lists[kind or ""])[index]
    if hasattr(optimizer, "round_robin_bit16_offsets"):  # releases that may pad between parameters
        starts = optimizer.round_robin_bit16_offsets[index]
    else:
        starts = itertools.accumulate((param.numel() for param in params), initial=0)
    size = optimizer.optimizer.param_groups[index]["params"][0].numel()
    low = 0 if kind == "fused" else size * dist.get_rank(optimizer.real_dp_process_group[index])
    for param, start in zip(params, starts, strict=False):
        first = max(start, low)
        length = max(0, min(start + param.numel(), low + size) - first)
        yield param, Region.flat(param.numel(), first - start, length), first - low if length else 0


@reads("deepspeed")
def gradients(optimizer: Any) -> dict[int, Piece] | None:
    """The reduced gradients between backward and step, by parameter id. None where `.grad` holds them."""
    kind = kind_of(optimizer)
    if kind == "stage3":
        # The partitions keep their old contents after a step. Newer releases count a backward pass late.
        ready = optimizer.micro_step_id > 0 or getattr(optimizer, "_epilogue_ran_this_backward", False)
        params = itertools.chain(*optimizer.fp16_groups) if ready else ()
        return {id(p): partition_piece(p, optimizer.get_local_fp32_grad_for_param(p)) for p in params}
    if kind not in ("stage12", "bf16"):
        return None
    found = {}
    for index, group in enumerate(optimizer.optimizer.param_groups):
        if kind == "bf16":
            ready = any(optimizer.fp32_groups_has_gradients[index])
            parts = [optimizer.fp32_groups_gradient_flat_partition[index]] if ready else []
        elif optimizer.cpu_offload:
            parts = [group["params"][0].grad] if optimizer.micro_step_id >= 0 else []
        else:
            parts = optimizer.averaged_gradients.get(index) or []
        starts = list(itertools.accumulate((part.numel() for part in parts), initial=0))
        for param, region, offset in _windows(optimizer, kind, index) if parts else ():
            at = bisect.bisect_right(starts, offset) - 1
            found[id(param)] = _window(region, offset - starts[at], frozenset({this_rank()}), parts[at].reshape(-1))
    return found


@reads("deepspeed")
def loss_scale(optimizer: Any) -> float:
    kind = kind_of(optimizer)
    if kind in ("fused", "unfused"):  # older releases scale bf16 here too
        return float(getattr(optimizer, "loss_scale_config", optimizer).cur_scale)
    return float(optimizer.loss_scale) if kind in ("stage12", "stage3") else 1.0
