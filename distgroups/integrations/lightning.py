"""The Lightning callback."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Callback

from distgroups.backends.libraries.lightning_internals import logged_step, remaining_loss_scale
from distgroups.integrations.monitor import Monitor, MonitoredRun


class PlanCallback(Callback):
    def __init__(self, monitor: Monitor) -> None:
        self.plan = monitor.plan
        self.every = monitor.every
        self._monitor = monitor
        self._run: MonitoredRun | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":  # the ranks have met, and nothing is wrapped yet
            self._monitor.verify()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._run = MonitoredRun(self._monitor, trainer.model, trainer.optimizers)
        self._run.verify()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        """The last backward pass of the step has run, and the gradients are not yet clipped."""
        if self._run is not None and self._run.is_due(optimizer, trainer.global_step):
            self._run.measure(optimizer, remaining_loss_scale(trainer, optimizer))

    def on_train_batch_end(self, trainer: Any, *args: Any) -> None:
        stats = {} if self._run is None else self._run.end_batch(trainer.global_step)
        if stats:
            for logger in trainer.loggers:
                logger.log_metrics(stats, step=logged_step(trainer))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        run, self._run = self._run, None  # ddp_spawn pickles callbacks
        if run is not None:
            run.end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._run is not None:
            self._run.close()
        self._run = None
