"""Read from a loss's autograd graph whether it is a mean, and by what constant it has been multiplied since."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from distgroups.backends.hooks.quiet_hooks import QuietHooks

_MEAN = 1  # as autograd stores a reduction
_CROSS_ENTROPIES = ("NllLossBackward0", "NllLoss2DBackward0")
_LOSSES = (
    *_CROSS_ENTROPIES,
    "MseLossBackward0",
    "SmoothL1LossBackward0",
    "HuberLossBackward0",
    "BinaryCrossEntropyBackward0",
    "BinaryCrossEntropyWithLogitsBackward0",
    "SoftMarginLossBackward0",
)
_MEANS = ("MeanBackward0", "MeanBackward1")
_PASSING_ON = ("ToCopyBackward0", "ViewBackward0", "CloneBackward0", "AliasBackward0")
_WRAPPERS_OWN = ("_DDPSinkBackward",)  # each output is one of its inputs
_SUMS = ("AddBackward0", "SubBackward0", "NegBackward0")
_SCALING = {"MulBackward0": 1, "MulBackward1": 1, "DivBackward0": -1, "DivBackward1": -1}  # its other input's power
_MOST_TERMS = 16


def factor_on_cross_entropy(loss: torch.Tensor) -> float:
    """The constant by which the loss is a mean cross entropy. NaN if it is anything else."""
    factor, node = _behind_constants(loss.grad_fn, loss.output_nr, ())
    is_mean = node is not None and node.name() in _CROSS_ENTROPIES and node._saved_reduction == _MEAN
    return factor if is_mean else math.nan


def factor_on_means(loss: torch.Tensor, loss_scales: Collection[int]) -> float:
    """The largest constant on any term, if the loss is a sum of means. NaN if it is anything else.

    `loss_scales` are the addresses of tensors that a loss may be multiplied by, and that do not count.
    """
    factors = []
    terms = [(1.0, False, loss.grad_fn, loss.output_nr)]
    for _ in range(_MOST_TERMS):
        outer_factor, is_in_mean, node, position = terms.pop()
        factor, node = _behind_constants(node, position, loss_scales)
        factor *= outer_factor
        name = "" if node is None else node.name()
        if name in _MEANS or (name in _SUMS and not is_in_mean):
            inputs = [edge for edge in node.next_functions if edge[0] is not None]
            terms += [(factor, name in _MEANS, one, its_position) for one, its_position in inputs]
        elif is_in_mean or (name in _LOSSES and node._saved_reduction == _MEAN):
            factors.append(abs(factor))
        else:
            return math.nan
        if not terms:
            return math.nan if any(map(math.isnan, factors)) else max(factors, default=math.nan)
    return math.nan


def plain_loss(
    tensors: Any, grad_tensors: Any = None, retain_graph: Any = None, *args: Any, **kwargs: Any
) -> torch.Tensor | None:
    """From the arguments of a backward pass. None if it has several, weights its loss, or keeps its graph."""
    is_plain = isinstance(tensors, torch.Tensor) and grad_tensors is None and not retain_graph
    return tensors if is_plain and not has_gradient_hook(tensors) else None


def hear_own_reduction(hooks: QuietHooks, callback: Callable[[], None]) -> None:
    """Call back when the script tells a wrapper how to reduce gradients, which may divide them."""

    def before(*args: Any, **kwargs: Any) -> None:
        callback()

    def hook_fsdp(fsdp: Any) -> None:
        hooks.surround(fsdp.FullyShardedDataParallel, "register_comm_hook", before)
        hooks.surround(fsdp.FSDPModule, "set_gradient_divide_factor", before)

    hooks.surround(nn.parallel.DistributedDataParallel, "register_comm_hook", before)
    hooks.once_imported("torch.distributed.fsdp", hook_fsdp)


def has_gradient_hook(tensor: torch.Tensor) -> bool:
    """Other than those of torch's own wrappers."""
    hooks = [*(tensor._backward_hooks or {}).values(), *(tensor._post_accumulate_grad_hooks or {}).values()]
    modules = [str(getattr(getattr(hook, "func", hook), "__module__", "")) for hook in hooks]
    return not all(module.startswith("torch.") for module in modules)


def _behind_constants(node: Any, position: int, loss_scales: Collection[int]) -> tuple[float, Any]:
    """The first node that does more than to pass its input on or to scale it, and the factor up to there."""
    factor = 1.0
    while node is not None:
        name = node.name()
        if name in _WRAPPERS_OWN:
            node, position = node.next_functions[position]
            continue
        inputs = [edge for edge in node.next_functions if edge[0] is not None]
        if name in _SCALING and len(inputs) == 1:
            factor *= _constant(node, loss_scales) ** _SCALING[name]
        elif name not in _PASSING_ON:
            break
        node, position = inputs[0]
    return factor, node


def _constant(node: Any, loss_scales: Collection[int]) -> float:
    """To read a number from a device would wait for it, and to unpack a checkpointed one would run the model."""
    if node.next_functions[0][0] is None:  # the constant is its first input
        return math.nan if _SCALING[node.name()] < 0 else _saved_number(node, "self", loss_scales)
    return _saved_number(node, "other", loss_scales)


def _saved_number(node: Any, name: str, loss_scales: Collection[int]) -> float:
    packed = getattr(node, f"_raw_saved_{name}", None)
    if getattr(packed, "unpack_hook", None) is not None:
        return math.nan
    value = getattr(node, f"_saved_{name}")
    if isinstance(value, torch.Tensor):
        if type(value) is not torch.Tensor:  # to read a DTensor may take a collective
            return math.nan
        if value.data_ptr() in loss_scales:
            return 1.0
        if not value.is_cpu or value.numel() != 1:
            return math.nan
    return math.nan if value is None else float(value) or math.nan
