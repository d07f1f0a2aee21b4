"""The Lightning callback."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Callback

from distgroups.config.arguments import counts
from distgroups.integrations.monitor import Monitor
from distgroups.planning import Plan
from distgroups.verification import verify


class PlanCallback(Callback):
    def __init__(self, plan: Plan, every: int) -> None:
        counts(every=every)
        self.plan, self.every = plan, every

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":  # the ranks have met, and nothing is wrapped yet
            verify(self.plan)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._monitor = Monitor(self.plan, trainer.model, trainer.optimizers, self.every, lambda: trainer.global_step)

    def on_train_batch_end(self, trainer: Any, *args: Any) -> None:
        if stats := self._monitor.after_step():
            for logger in trainer.loggers:
                logger.log_metrics(stats, step=trainer.global_step)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._monitor.close()
        del self._monitor  # ddp_spawn pickles callbacks
