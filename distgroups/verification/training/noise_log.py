"""The noise that a rank draws for its samples, in a few of the first steps."""

from __future__ import annotations

import os
from collections import defaultdict
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from distgroups.backends.hooks.draws import hear_draws
from distgroups.backends.hooks.quiet_hooks import QuietHooks, has_compiled
from distgroups.base.call_sites import Line, user_line
from distgroups.base.patches import Patches
from distgroups.verification.training.data_log import hash_tensors

LAST_STEP = 5  # the steps from the second to this one are heard
_MOST_LINES = 16
_MOST_HASHES = 64


class _Draw(NamedTuple):
    rows: int
    content: str | None


class Noise(NamedTuple):
    line: Line
    hashes: list[str]  # of its first draw before each backward pass


class NoiseLog:
    """A draw is noise for the samples if it has a row for each. A global batch, or a choice for all, has not."""

    def __init__(self, hooks: QuietHooks) -> None:
        self.has_listened = False
        self._hooks = hooks
        self._patches: Patches | None = None
        self._is_over = False
        self._hashes: dict[Line, list[str]] = defaultdict(list)
        self._other_lines: set[Line] = set()  # that have drawn something else as well
        # Since the last backward pass:
        self._draws: dict[Line, _Draw] = {}
        self._drawn_without_gradients: set[Line] = set()
        self._batch_sizes: set[int] = set()
        hooks.patches.on_undo(self._stop)

    @property
    def noise(self) -> dict[str, Noise]:
        """By a name that is the same on every node."""
        lines = [line for line in self._hashes if line not in self._other_lines]
        return {f"{os.path.basename(line.file)}:{line.number}": Noise(line, self._hashes[line]) for line in lines}

    def before_backward(self) -> None:
        for line, draw in self._draws.items():
            if draw.rows in self._batch_sizes and draw.content and len(self._hashes[line]) < _MOST_HASHES:
                self._hashes[line].append(draw.content)
        self._forget_draws()

    def after_step(self, step: int) -> None:
        """An optimizer's own draws, as for rounding, are forgotten here."""
        self._forget_draws()
        if step >= LAST_STEP or has_compiled():  # to patch torch would have it compile again
            self._stop()
        elif self._patches is None and not self._is_over and dist.is_initialized() and dist.get_world_size() > 1:
            self._patches = hear_draws(self._hooks, self._on_draw, self._on_call)
            self.has_listened = True

    def _stop(self) -> None:
        self._is_over = True
        if self._patches is not None:
            self._patches.undo()

    def _forget_draws(self) -> None:
        self._draws, self._drawn_without_gradients, self._batch_sizes = {}, set(), set()

    def _on_draw(self, values: torch.Tensor) -> None:
        line = user_line() if values.numel() > 1 else None
        if line is None:
            return
        if line in self._draws:
            if self._draws[line].rows != len(values):
                self._other_lines.add(line)
        elif len(self._draws) < _MOST_LINES:
            self._draws[line] = _Draw(len(values), hash_tensors([values]))
            if not torch.is_grad_enabled():
                self._drawn_without_gradients.add(line)

    def _on_call(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.is_grad_enabled():
            self._drawn_without_gradients.clear()
            if not self._batch_sizes:
                self._batch_sizes = {len(arg) for arg in args if _has_rows(arg)}
        elif self._drawn_without_gradients and any(one.requires_grad for one in module.parameters(recurse=False)):
            for line in self._drawn_without_gradients:  # they were for an evaluation
                del self._draws[line]
            self._drawn_without_gradients.clear()


def _has_rows(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0 and not value.is_nested
