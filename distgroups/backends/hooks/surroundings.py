"""What an optimizer is not told: the wrapper that came after it, the group of some ranks, and who wants its state."""

from __future__ import annotations

import enum
import gc
import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from distgroups.backends.models import fsdp1
from distgroups.backends.upstream import reads
from distgroups.base import call_sites
from distgroups.base.patches import Patches


class Collector(enum.Enum):
    """What will make one checkpoint of the ranks' `optimizer.state_dict()`."""

    UNKNOWN = enum.auto()
    SHARDED = enum.auto()  # torch's distributed checkpoint, which stores what every rank has
    FULL = enum.auto()  # the same with `full_state_dict`, which takes any plain tensor from the first rank
    FIRST_RANK = enum.auto()  # accelerate's `save_state`, which asks every rank and stores the first one's
    FSDP1 = enum.auto()  # which takes all state to be laid out like its flat shards


def with_its_wrapper(model: nn.Module) -> nn.Module:
    """The DeepSpeed engine, or the FSDP1 or DDP wrapper, that has been put around the model. Else the model."""
    engine = _engine_around(model)
    if engine is not None:
        return engine
    classes = (fsdp1.wrapper_class(), DistributedDataParallel)
    if isinstance(model, classes) or not dist.is_initialized():
        return model
    # These leave no way back from the module, but an instance refers to its class.
    family = [*classes, *(subclass for cls in classes for subclass in cls.__subclasses__())]
    wrappers = [referrer for referrer in gc.get_referrers(*family) if type(referrer) in family]
    return next((wrapper for wrapper in wrappers if _module_inside(wrapper) is model), model)


def _module_inside(wrapper: nn.Module) -> nn.Module | None:
    inner = next(wrapper.children(), None)  # there is none if its constructor raised
    return getattr(inner, "_orig_mod", inner)


@reads("deepspeed")
def is_deepspeed_starting(model: nn.Module) -> bool:
    """While it starts in half precision, stage 0 steps once with zero gradients, which no single process would."""
    engine = _engine_around(model)
    return engine is not None and engine.optimizer is None


@reads("torch")
def collector_on_stack() -> Collector:
    """torch passes `state_dict()` no argument to tell these by."""
    for frame in call_sites.frames():
        module = frame.f_globals.get("__name__")
        if module == "torch.distributed.fsdp.fully_sharded_data_parallel":
            return Collector.FSDP1
        if module == "accelerate.checkpointing":
            return Collector.FIRST_RANK
        if module == "torch.distributed.checkpoint.state_dict" and "info" in frame.f_locals:
            info = frame.f_locals["info"]
            if info.fsdp_modules:
                return Collector.FSDP1
            return Collector.FULL if info.full_state_dict else Collector.SHARDED
    return Collector.UNKNOWN


def before_engine_saves(model: nn.Module, callback: Callable[[], None]) -> None:
    """Call back before each `save_checkpoint` of the model's DeepSpeed engine, if it has one. All ranks call that."""

    def call_back_then_save(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        callback()
        return original(*args, **kwargs)

    engine = _engine_around(model)
    if engine is not None:
        Patches().wrap(engine, "save_checkpoint", call_back_then_save)  # it goes when the engine does


@reads("torch")
def _engine_around(model: nn.Module) -> Any:
    """Every engine hooks its module, with a function that refers to the engine."""
    for hook in reversed(model._forward_pre_hooks.values()):
        if getattr(hook, "__module__", "") == "deepspeed.runtime.engine":
            return inspect.getclosurevars(hook).nonlocals.get("self")
    return None


@reads("torch")
def process_group_of(ranks: frozenset[int]) -> Any:
    """A process group of just these ranks, which must all ask. A wrapper mostly has one, and a new one costs memory."""
    if len(ranks) == dist.get_world_size():
        return dist.group.WORLD
    for process_group, its_ranks in dist.distributed_c10d._world.pg_group_ranks.items():
        if its_ranks.keys() == ranks and dist.get_backend(process_group) == dist.get_backend():
            return process_group
    # If the world is bound to a device, NCCL splits each new group off it, and waits for every rank to take part.
    # It is still told the device, since from torch 2.15 it would otherwise guess one from LOCAL_RANK.
    world: Any = dist.group.WORLD
    bound_device, world.bound_device_id = world.bound_device_id, None
    try:
        return dist.new_group(sorted(ranks), use_local_synchronization=True, device_id=bound_device)
    finally:
        world.bound_device_id = bound_device
