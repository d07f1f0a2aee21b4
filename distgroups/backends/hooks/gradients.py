"""A step's gradients on their way: out of autograd, into clipping, and into the optimizer inside an engine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.backends.models import fsdp1
from distgroups.backends.models.fsdp2_records import records_of
from distgroups.backends.models.live import LiveModel
from distgroups.backends.models.plain import WRAPPER_SEGMENTS
from distgroups.backends.upstream import imported_class, reads
from distgroups.base.collector import gc_paused
from distgroups.base.patches import Patches


class FlatMember(NamedTuple):
    """A parameter inside one of FSDP1's flat parameters."""

    name: str  # within the unit
    shape: tuple[int, ...]
    start: int


@reads("torch")
def flat_members(flat: Any) -> Iterator[FlatMember]:
    start = 0
    members = zip(flat._fqns, flat._shapes, strict=True)
    for numel, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask, strict=True):
        if not is_padding:
            name, shape = next(members)
            segments = [one for one in name.split(".") if one == "module" or one not in WRAPPER_SEGMENTS]
            yield FlatMember(".".join(segments), tuple(shape), start)
        start += numel


def member_name(flat_name: str, member: FlatMember) -> str:
    """Within the model that has the flat parameter under `flat_name`."""
    return flat_name.removesuffix("_flat_param") + member.name


@gc_paused()
def hear_autograd(
    hooks: QuietHooks,
    model: nn.Module,
    live: LiveModel,
    names: Mapping[int, str],
    callback: Callable[[str, torch.Tensor], None],
) -> Patches:
    """Call back with each gradient that this rank's autograd gives, before ranks are reduced, until they are undone.

    `names` are by parameter id. Call it after the forward pass, which makes the tensors that FSDP computes with.
    """

    def on_gradient(leaf: _Leaf, gradient: torch.Tensor) -> None:
        if isinstance(leaf.holds, str):
            callback(leaf.holds, gradient)
            return
        for name, shape, start in reversed(leaf.holds):
            callback(name, gradient.narrow(0, start, torch.Size(shape).numel()))

    def remove_all() -> None:
        for handle in handles:
            handle.remove()

    hook = hooks.quiet(on_gradient)  # one for all, since there may be tens of thousands
    leaves = (leaf for leaf in _leaves(model, live, names) if leaf.tensor.requires_grad)
    handles = [leaf.tensor.register_hook(functools.partial(hook, leaf)) for leaf in leaves]
    patches = Patches()
    patches.on_undo(remove_all)
    return patches


class _Leaf(NamedTuple):
    """A tensor at which autograd ends."""

    tensor: torch.Tensor
    holds: str | list[FlatMember]  # a parameter's name, or several parameters


@reads("torch")
def _leaves(model: nn.Module, live: LiveModel, names: Mapping[int, str]) -> Iterator[_Leaf]:
    unplaced = {id(ref.tensor): ref.tensor for ref in live.parameters.values() if id(ref.tensor) in names}
    for module in model.modules():
        if isinstance(module, fsdp1.wrapper_class()) and module._handle is not None:
            flat = module._flat_param
            yield _Leaf(flat, _trained_members(flat, names))
            for param in flat._params or [flat]:
                unplaced.pop(id(param), None)
        elif isinstance(module, imported_class("torch.distributed.fsdp", "FSDPModule")):
            for record in records_of(module):
                gathered = getattr(record.fsdp_param, "_unsharded_param", None)
                if unplaced.pop(id(record.parameter), None) is not None and gathered is not None:
                    yield _Leaf(gathered, names[id(record.parameter)])
    yield from (_Leaf(param, names[param_id]) for param_id, param in unplaced.items())


def _trained_members(flat: Any, names: Mapping[int, str]) -> list[FlatMember]:
    """With their names in the whole model."""
    if flat._params is None:
        prefix = names[id(flat)].removesuffix("_flat_param")
        return [member._replace(name=prefix + member.name) for member in flat_members(flat)]
    pairs = zip(flat_members(flat), flat._params, strict=True)
    return [member._replace(name=names[id(param)]) for member, param in pairs if param.requires_grad]


def hear_other_clipping(hooks: QuietHooks, callback: Callable[[list[torch.Tensor] | None, Any], None]) -> None:
    """The ways of clipping that `training_events` leaves out. The parameters are None where they cannot be listed."""

    def before(parameters: Any, *args: Any, **kwargs: Any) -> None:
        bound = args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value"))
        callback(list(parameters) if isinstance(parameters, list | tuple) else None, bound)

    def hook_fsdp(fsdp: Any) -> None:
        hooks.surround(fsdp.FullyShardedDataParallel, "clip_grad_norm_", before)

    hooks.surround(nn.utils, "clip_grad_value_", before)
    hooks.surround(nn.utils, "clip_grads_with_norm_", before)
    hooks.once_imported("torch.distributed.fsdp", hook_fsdp)


def hear_every_update(
    hooks: QuietHooks, before: Callable[[Optimizer], None], after: Callable[[Optimizer], None]
) -> None:
    """Around each `step` of any torch optimizer. ZeRO makes one for each group, once it has unscaled and clipped."""
    hooks.patches.on_undo(register_optimizer_step_pre_hook(hooks.quiet(lambda one, *args: before(one))).remove)
    hooks.patches.on_undo(register_optimizer_step_post_hook(hooks.quiet(lambda one, *args: after(one))).remove)


def hear_engine_loss(hooks: QuietHooks, callback: Callable[[torch.Tensor], None]) -> None:
    """Call back with the loss that a script gives a DeepSpeed engine, before the engine scales it."""

    def before(engine: Any, loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        if engine.optimizer is not engine.basic_optimizer and engine.gradient_accumulation_steps() == 1:
            callback(loss)

    hooks.once_imported(
        "deepspeed.runtime.engine", lambda engines: hooks.surround(engines.DeepSpeedEngine, "backward", before)
    )


def hear_autocast(hooks: QuietHooks, callback: Callable[[torch.dtype], None]) -> None:
    def before(autocast: Any) -> None:
        if autocast._enabled and torch.is_grad_enabled():
            callback(autocast.fast_dtype)

    hooks.surround(torch.autocast, "__enter__", before)


def uses_tf32(gradient: torch.Tensor) -> bool:
    """Whether the GPU may have rounded its products. By default it does so for convolutions alone."""
    if not gradient.is_cuda:
        return False
    backend: Any = torch.backends.cudnn.conv if gradient.ndim > 2 else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return bool(backend.fp32_precision == "tf32")
