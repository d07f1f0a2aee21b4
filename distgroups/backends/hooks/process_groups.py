"""What a script does with its process groups."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from distgroups.backends.hooks.quiet_hooks import QuietHooks

_SENDS = ("send", "recv", "recv_anysource")


def hear_world_end(hooks: QuietHooks, callback: Callable[[], None]) -> None:
    """Call back while the default process group is being destroyed, and its store can still be reached.

    Scripts import `destroy_process_group` by name, so the hook goes on what it calls.
    """

    def before(process_group: dist.ProcessGroup | None) -> None:
        if process_group is None:
            callback()

    hooks.surround(dist.distributed_c10d, "_update_default_pg", before)


def hear_sends(hooks: QuietHooks, before: Callable[[Any], None], after: Callable[[Any], None]) -> None:
    """Call back with the process group, as this rank begins to send to one other or to receive from it."""
    for name in _SENDS:
        hooks.surround(
            dist.ProcessGroup,
            name,
            lambda process_group, *args, **kwargs: before(process_group),
            lambda process_group, *args, **kwargs: after(process_group),
        )


def hear_pipelining(hooks: QuietHooks, callback: Callable[[], None]) -> Callable[[], None]:
    """Call back at a sign that this rank is a stage of a pipeline. Returns a function that cancels that.

    A stage sends tensors to another rank or receives some, or runs backward from gradients that it was handed.
    """

    def before_backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
        given = grad_tensors if isinstance(grad_tensors, list | tuple) else [grad_tensors]
        if any(gradient is not None and gradient.numel() > 1 for gradient in given):
            callback()

    removers = [hooks.surround(torch.autograd, "backward", before_backward)]
    for name in _SENDS:
        removers.append(hooks.surround(dist.ProcessGroup, name, before=lambda *args, **kwargs: callback()))

    def cancel() -> None:
        while removers:
            removers.pop()()

    return cancel
