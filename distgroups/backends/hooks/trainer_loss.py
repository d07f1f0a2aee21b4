"""Hear Trainer run backward on a mean that it takes for a share of the step's sum.

Trainer hands a model the number of targets in the whole step, and then neither divides the loss by the accumulation nor
lets the ranks average it. Many models accept that number and ignore it. The loss's own graph shows so, at no cost.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from distgroups.backends.hooks.quiet_hooks import QuietHooks

_MEAN = 1  # as autograd stores a reduction
_MEAN_LOSSES = ("NllLossBackward0", "NllLoss2DBackward0")
_PASSING_ON = ("ToCopyBackward0", "ViewBackward0", "CloneBackward0", "AliasBackward0")
_SCALING = {
    "MulBackward0": 1,
    "MulBackward1": 1,
    "DivBackward0": -1,
    "DivBackward1": -1,
}  # the power of its other input


def hear_oversized_loss(hooks: QuietHooks, callback: Callable[[int], None]) -> None:
    """Call back with the factor by which the step's gradient will be too large."""
    step_sizes: list[tuple[int, int]] = []  # micro-batches and ranks, from Trainer's step until its backward pass

    def before_step(trainer: Any, model: Any, inputs: Any, num_items_in_batch: Any = None) -> None:
        accumulation = getattr(trainer, "current_gradient_accumulation_steps", trainer.args.gradient_accumulation_steps)
        step_sizes[:] = [] if num_items_in_batch is None else [(accumulation, trainer.accelerator.num_processes)]

    def before_backward(accelerator: Any, loss: torch.Tensor, **kwargs: Any) -> None:
        if not step_sizes:
            return
        accumulation, ranks = step_sizes.pop()
        factor = accumulation * _factor_on_mean(loss)
        if accelerator.distributed_type != "DEEPSPEED":
            factor /= accelerator.gradient_accumulation_steps
        if factor > 1 and factor in (accumulation, accumulation * ranks):
            callback(round(factor))

    hooks.once_imported("transformers.trainer", lambda one: hooks.surround(one.Trainer, "training_step", before_step))
    hooks.once_imported(
        "accelerate.accelerator", lambda one: hooks.surround(one.Accelerator, "backward", before_backward)
    )


def _factor_on_mean(loss: torch.Tensor) -> float:
    """The constant by which the loss is a mean cross entropy. NaN if it is anything else."""
    factor = 1.0
    node: Any = loss.grad_fn
    position = loss.output_nr
    while node is not None:
        name = node.name()
        if name in _MEAN_LOSSES:
            return factor if node._saved_reduction == _MEAN else math.nan
        if name == "_DDPSinkBackward":  # each output is one of its inputs
            node, position = node.next_functions[position]
            continue
        if name in _SCALING:
            factor *= _constant(node) ** _SCALING[name]
        elif name not in _PASSING_ON:
            break
        node, position = node.next_functions[0]
    return math.nan


def _constant(node: Any) -> float:
    """To read a number from a device would wait for it."""
    other = node._saved_other
    is_readable = not isinstance(other, torch.Tensor) or (
        other.is_cpu and other.numel() == 1 and not other.requires_grad
    )
    return (float(other) or math.nan) if is_readable and other is not None else math.nan
