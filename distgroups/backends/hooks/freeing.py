"""Hear that a script lets go of an optimizer, as when its `main` returns."""

from __future__ import annotations

from collections.abc import Callable

from torch.optim import Optimizer

from distgroups.backends.hooks.quiet_hooks import QuietHooks


def hear_freeing(hooks: QuietHooks, callback: Callable[[Optimizer], None]) -> None:
    """Call back while it still has its tensors. If the garbage collector frees it, weak references are already dead."""
    hooks.patches.set_attribute(Optimizer, "__del__", hooks.quiet(callback))
