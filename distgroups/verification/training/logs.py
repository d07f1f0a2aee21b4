"""What is remembered of a job beside each optimizer's history. Each log has hooks of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from distgroups.backends.hooks import loss_graphs, rescaling
from distgroups.backends.hooks.prepared_loaders import PreparedLoaders
from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.backends.hooks.routine import Tally
from distgroups.verification.training.clip_log import ClipLog
from distgroups.verification.training.gradient_use import GradientUse, ParamsByOptimizer
from distgroups.verification.training.noise_log import NoiseLog
from distgroups.verification.training.save_log import SaveLog
from distgroups.verification.training.schedule_log import ScheduleLog
from distgroups.verification.training.write_log import WriteLog


class Logs:
    """A `rescaling.Listener`. While the hooks rest, it follows only schedules, saves and gathered tensors."""

    def __init__(
        self,
        hooks: QuietHooks,
        gradient_use: GradientUse,
        followed_params: Callable[[], ParamsByOptimizer],
        tally: Tally,
        wake: Callable[[Optimizer], None],
    ) -> None:
        self.clips = ClipLog()
        self.loaders = PreparedLoaders(hooks)
        self.noise = NoiseLog(hooks)
        self.saves = SaveLog(hooks)
        self.schedules = ScheduleLog(hooks, lambda: tally.passes, wake)
        self.writes = WriteLog(hooks, lambda: tally.passes)
        self.has_own_reduction = False  # the script has told a wrapper how to reduce gradients
        self._gradient_use = gradient_use
        self._followed_params = followed_params
        self._loss_scales: set[int] = set()  # their addresses
        rescaling.listen(hooks, self)
        loss_graphs.hear_own_reduction(hooks, self._on_own_reduction)

    def before_clipping(self, params: Iterable[torch.Tensor] | None, bound: Any) -> None:
        self.clips.clipping(params, bound)
        self._gradient_use.before_rescaling(self._followed_params())

    def before_unscaling(self, optimizer: Optimizer, scale: torch.Tensor) -> None:
        self._loss_scales.add(scale.data_ptr())
        self.clips.unscaling(optimizer, scale)
        self._gradient_use.before_rescaling(self._followed_params())

    def after_rescaling(self) -> None:
        self._gradient_use.after_rescaling(self._followed_params())

    def read_scale(self) -> None:
        self.clips.has_read_scale = True

    def given_loss(self, loss: torch.Tensor | None) -> None:
        self.clips.before_backward()
        self.noise.before_backward()
        if loss is not None:
            self._gradient_use.next_factor = loss_graphs.factor_on_means(loss, self._loss_scales)

    def _on_own_reduction(self) -> None:
        self.has_own_reduction = True
