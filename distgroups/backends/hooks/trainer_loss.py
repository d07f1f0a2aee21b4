"""Hear Trainer run backward on a mean that it takes for a share of the step's sum.

Trainer hands a model the number of targets in the whole step, and then neither divides the loss by the accumulation nor
lets the ranks average it. Many models accept that number and ignore it. The loss's own graph shows so, at no cost.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from distgroups.backends.hooks.loss_graphs import factor_on_cross_entropy
from distgroups.backends.hooks.quiet_hooks import QuietHooks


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
        factor = accumulation * factor_on_cross_entropy(loss)
        if accelerator.distributed_type != "DEEPSPEED":
            factor /= accelerator.gradient_accumulation_steps
        if factor > 1 and factor in (accumulation, accumulation * ranks):
            callback(round(factor))

    hooks.once_imported("transformers.trainer", lambda one: hooks.surround(one.Trainer, "training_step", before_step))
    hooks.once_imported(
        "accelerate.accelerator", lambda one: hooks.surround(one.Accelerator, "backward", before_backward)
    )
