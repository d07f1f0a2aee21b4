"""What the Trainer and Lightning callbacks share."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from distgroups.backends import LiveModel, open_optimizers
from distgroups.backends.hooks.clip_log import ClipLog
from distgroups.base.arguments import require_counts
from distgroups.base.errors import warn
from distgroups.base.patches import Patches
from distgroups.base.report import Report, VerificationError
from distgroups.integrations.training_audit import TrainingAudit
from distgroups.planning import Plan
from distgroups.planning.grouping import Group
from distgroups.ranks.collectives import require_timeout
from distgroups.sharding.layout import Layout, resolve_layout
from distgroups.verification import ignored_codes, verify
from distgroups.verification.stats import Measurement, Stats
from distgroups.verification.training.history import FIRST_STEPS


class Monitor:
    """Verifies and measures a job as the user asked. It holds no model, so a callback that has one can be pickled."""

    def __init__(
        self,
        plan: Plan,
        *,
        every: int,
        layout: Layout | None,
        ignore: str | Iterable[str],
        raise_on_error: bool,
        timeout: float | None = None,
    ) -> None:
        require_counts(every=every)
        if timeout is not None:
            require_timeout(timeout)
        self.plan = plan
        self.every = every
        self._layout = resolve_layout(layout)
        self.ignored = ignored_codes(ignore)
        self._raise_on_error = raise_on_error
        self.timeout = timeout
        self._warned_about: set[Hashable] = set()

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def is_first_rank(self) -> bool:
        return not dist.is_initialized() or dist.get_rank(self._layout.group) == 0

    def verify(
        self, model: nn.Module | None = None, optimizers: Any = None, *, values: bool = True, ignore: Iterable[str] = ()
    ) -> Report:
        report = verify(
            self.plan,
            model,
            optimizers,
            values=values,
            timeout=self.timeout,
            layout=self._layout,
            ignore=[*self.ignored, *ignore],
            raise_on_error=self._raise_on_error,
        )
        if not self._raise_on_error:  # otherwise verify has raised or warned
            self.raise_or_warn(report)
        return report

    def raise_or_warn(self, report: Report) -> None:
        if self._raise_on_error and not report.ok:
            raise VerificationError(report)
        for finding in report.findings:
            self._warn_once((finding.code, finding.names), str(finding))

    def measurement(self, model: nn.Module, optimizer: Any, *, is_only_optimizer: bool) -> Measurement:
        """One of several optimizers is measured on its own parameters: the others' gradients are not final."""
        groups = self.plan.planned_groups if is_only_optimizer else _groups_stepped_by(optimizer, self.plan, model)
        return Measurement(self.plan.catalog, groups, model, optimizer, self._layout, self.timeout)

    def measure_or_warn(self, measure: Callable[[], Stats]) -> Stats:
        try:
            return measure()
        except Exception as error:
            if self._raise_on_error:
                raise
            self._warn_once(
                type(error).__name__, f"The groups' norms could not be measured, and are not logged: {error}"
            )
            return {}

    def _warn_once(self, kind: Hashable, message: str) -> None:
        if self.is_first_rank and kind not in self._warned_about:
            self._warned_about.add(kind)
            warn(message)


class MonitoredRun:
    """One run of training. It measures the groups around every nth step, and verifies after that batch.

    It also follows the training, as `distgroups.watch` does, until it is closed.
    """

    def __init__(self, monitor: Monitor, model: nn.Module, optimizers: Sequence[Any]) -> None:
        self._monitor = monitor
        self._model = model
        self._optimizers = list(optimizers)
        self._steps_in_batch = 0
        self._batches = 0
        self._measured: dict[int, Stats] = {}  # in this batch, by the optimizer's id
        self._unfinished: dict[int, Measurement] = {}  # likewise: those whose update has yet to be measured
        self._audit = TrainingAudit(monitor.plan, model, optimizers, monitor.every, monitor.ignored, monitor.layout)
        hooks = Patches()
        hooks.on_undo(self._audit.close)
        self._clips = ClipLog(hooks)
        self.close = weakref.finalize(self, hooks.undo)  # a run that raises is never told that it has ended

    def end(self) -> None:
        """Collective."""
        self.close()
        self._report_audit()

    def _report_audit(self) -> None:
        self._monitor.raise_or_warn(self._audit.share_news(self._monitor.timeout))

    def verify(self) -> Report:
        return self._monitor.verify(self._model, self._optimizers)

    def is_due(self, optimizer: Any, steps_done: int) -> bool:
        """Whether to measure before the step that `optimizer` is about to take. Ask once for each step.

        A framework counts each optimizer's step. If the nth falls in this batch, all optimizers are measured.
        """
        self._measure_update(id(optimizer))  # of its earlier step in this batch
        steps_left_in_batch = max(1, len(self._optimizers) - self._steps_in_batch)
        self._steps_in_batch += 1
        self._clips.is_on |= self._is_nth_within(steps_done + 1, 1)
        if self._measured:
            return id(optimizer) not in self._measured
        return self._is_nth_within(steps_done, steps_left_in_batch)

    def _is_nth_within(self, steps_done: int, steps: int) -> bool:
        return self._monitor.every - steps_done % self._monitor.every <= steps

    def measure(self, optimizer: Any, loss_scale: float = 1.0) -> None:
        def take() -> Stats:
            is_only_optimizer = len(self._optimizers) == 1
            measurement = self._monitor.measurement(self._model, optimizer, is_only_optimizer=is_only_optimizer)
            stats = measurement.take(self._clips, keeps_weights=True)
            self._unfinished[id(optimizer)] = measurement
            return stats

        stats = self._monitor.measure_or_warn(take)
        for key in stats:
            if key.startswith("grad_norm/"):
                stats[key] /= loss_scale
        self._measured[id(optimizer)] = stats

    def _measure_update(self, optimizer_id: int) -> None:
        measurement = self._unfinished.pop(optimizer_id, None)
        if measurement is not None:
            self._measured[optimizer_id] |= self._monitor.measure_or_warn(measurement.updates)

    def end_batch(self, steps_done: int) -> Stats:
        """What there is to log: nothing, unless a step was measured."""
        for optimizer_id in list(self._unfinished):
            self._measure_update(optimizer_id)
        self._clips.forget()
        self._clips.is_on = self._is_nth_within(steps_done, len(self._optimizers))
        measured = list(self._measured.values())
        self._measured = {}
        self._steps_in_batch = 0
        self._batches += 1
        if measured or self._batches <= FIRST_STEPS:
            self._report_audit()
        if measured:
            self.verify()
        return _merge(measured)


def _groups_stepped_by(optimizer: Any, plan: Plan, model: nn.Module) -> Sequence[Group]:
    """The plan's groups, each narrowed to the parameters that `optimizer` holds."""
    held_ids = {id(held.param) for adapter in open_optimizers(LiveModel(model), optimizer) for held in adapter.params}
    held_names = {name for name, param in plan.catalog.bind(model).items() if id(param) in held_ids}
    narrowed = []
    for param_group in plan.planned_groups:
        names = tuple(name for name in param_group.names if name in held_names)
        if names:
            narrowed.append(param_group._replace(names=names))
    return narrowed


def _merge(measured: Iterable[Stats]) -> Stats:
    """Several optimizers may each hold a part of one group."""
    merged: Stats = {}
    for stats in measured:
        for key, value in stats.items():
            merged[key] = value if key.startswith("lr/") else math.hypot(merged.get(key, 0.0), value)
    return merged
