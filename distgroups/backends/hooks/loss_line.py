"""Find the user's line that gave a loss its last form. The backward pass may be called far from it, as by Trainer.

In anomaly mode autograd keeps a stack with each operation. That is slow and takes kilobytes, so it is on only from the
model's output.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.base.call_sites import Line, is_users_file, user_lines
from distgroups.base.patches import Patches

_FRAME = re.compile(r'\s*File "(.*)", line (\d+)')


def keep_stacks_after(hooks: QuietHooks, model: nn.Module, patches: Patches) -> None:
    """From the end of the model's forward pass, until `patches` are undone. A second pass is spared like the first."""
    keeping = Patches()
    patches.on_undo(keeping.undo)

    def before_forward(*args: Any) -> None:
        keeping.undo()

    def after_forward(*args: Any) -> None:
        keeping.undo()
        keeping.on_undo(torch.autograd.set_detect_anomaly(True, check_nan=False).__exit__)

    # Lightning runs `training_step`, and so the loss, inside a wrapper's forward pass.
    inner = getattr(model, "module", model)
    for module in [model, *(inner.children() if hasattr(inner, "training_step") else ())]:
        if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
            patches.on_undo(module.register_forward_hook(hooks.quiet(after_forward)).remove)
            if next(module.parameters(), None) is not None:  # one without may be the loss
                patches.on_undo(module.register_forward_pre_hook(hooks.quiet(before_forward)).remove)


def line_of_loss(loss: Any) -> Line | None:
    """Call it as the backward pass begins. What a framework does to the loss on its way there is passed over."""
    callers = user_lines()
    for stack in _stacks(loss):
        line = next((one for one in stack if is_users_file(one.file)), None)
        if line is not None and (line == stack[0] or line not in callers):
            return line
    return None


def _stacks(loss: Any) -> Iterator[list[Line]]:
    """Of the operations that led to it, the last first. Each stack is innermost first."""
    node = getattr(loss, "grad_fn", None)
    while node is not None and "traceback_" in node.metadata:
        frames = filter(None, map(_FRAME.match, reversed(node.metadata["traceback_"])))
        yield [Line(frame[1], int(frame[2])) for frame in frames]
        node = next((earlier for earlier, _ in node.next_functions if earlier is not None), None)
