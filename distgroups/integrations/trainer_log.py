"""Add the groups' norms to Trainer's log, and leave the rest of it as it is without a plan."""

from __future__ import annotations

from typing import Any

from distgroups.backends.libraries.trainer_internals import Original
from distgroups.planning import Plan
from distgroups.planning.plan import base_lr
from distgroups.verification.stats import Stats


class TrainerLog:
    """We write no row of our own: TRL's trainers start their running means anew at every row."""

    def __init__(self, trainer: Any, plan: Plan) -> None:
        self.pending: Stats = {}  # the newest that were measured, until a row takes them
        self._trainer = trainer
        self._plan = plan

    def write_row(self, original: Original, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        is_about_training = "loss" in logs or "train_loss" in logs  # a step's row, or the summary
        if not self.pending or not is_about_training:
            return original(logs, *args, **kwargs)
        stats, self.pending = self.pending, {}
        row = {**stats, **logs}
        result = original(row, *args, **kwargs)
        # Trainer returns the summary to the user, with what logging has added to it and taken from it.
        logs.clear()
        logs.update({key: value for key, value in row.items() if key not in stats})
        return result

    def learning_rate(self, original: Original) -> float:
        """Where the schedule has taken the plan's own rate. Trainer gives the first group's, which may be scaled."""
        base = base_lr(self._plan)
        param_groups = self._trainer.optimizer.param_groups
        planned = [self._planned_rate(param_group) for param_group in param_groups]
        index = planned.index(base if base in planned else max(planned))
        if planned[0] == base or not planned[index]:
            return original()
        return float(param_groups[index]["lr"]) * (base / planned[index])

    def _planned_rate(self, param_group: dict[str, Any]) -> float:
        """0 for a group that did not come from the plan."""
        names = param_group.get("param_names")
        if not names or names[0] not in self._plan.catalog:
            return 0.0
        return self._plan.options(names[0]).get("lr", 0.0)
