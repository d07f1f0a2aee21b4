"""The checks of `distgroups.watch`, for a callback, which has the plan and can wait for the other ranks."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn

from distgroups.backends import LiveModel, open_optimizers
from distgroups.backends.libraries.torch_internals import open_ranks
from distgroups.base.report import Finding, Report, merged, report_from
from distgroups.planning import Plan
from distgroups.sharding.layout import Layout
from distgroups.verification.checks import CHECKS
from distgroups.verification.job import Needs
from distgroups.verification.training.auditor import Auditor, Expectation
from distgroups.verification.training.history import History

# The callback runs the others itself, through `verify`.
_TRAINING_CHECKS = tuple(check for check in CHECKS if Needs.TRAINING in check.needs)
_run_numbers = itertools.count()


class TrainingAudit:
    """Its hooks are global, so it holds the model and the optimizers weakly."""

    def __init__(
        self,
        plan: Plan,
        model: nn.Module,
        optimizers: Sequence[Any],
        every: int,
        ignored: frozenset[str],
        layout: Layout,
    ) -> None:
        self._plan = plan
        self._model = weakref.ref(model)
        adapters = open_optimizers(LiveModel(model), list(optimizers))
        self._optimizers = [weakref.ref(one.group_owner) for one in adapters]
        self._layout = layout
        self._shared: set[tuple[str, str]] = set()
        self._auditor = Auditor(self, f"callback {next(_run_numbers)}", _TRAINING_CHECKS, every, ignored, layout)

    def close(self) -> None:
        self._auditor.close()

    def share_news(self, timeout: float | None) -> Report:
        """Collective. What any rank has found since the last call.

        A callback raises on all ranks after the same batch, or the others would hang in their next collective. The
        looks' own rounds cannot give that: a rank learns their outcome whenever it next looks, some looks are one
        rank's alone, and a round has only the ranks of one wrapper. So this is one round of the waiting kind.
        """
        news = Report(tuple(one for one in self._auditor.findings.values() if one.kind not in self._shared))
        ranks = open_ranks("verify", self._layout.group, timeout)
        report = report_from(ranks.reduce(dataclasses.asdict(news), _merge))
        self._shared.update(finding.kind for finding in report.findings)
        return report

    def expectation_for(self, history: History, histories: Sequence[History]) -> Expectation | None:
        model = self._model()
        if model is None or history.optimizer not in self._optimizers:
            return None
        return Expectation(model, self._plan, [history.optimizer()])

    def found(self, finding: Finding) -> None:
        """It is said by `share_news`."""

    def withdrew(self, finding: Finding) -> None:
        pass

    def looked(self) -> None:
        pass

    def stepped(self, history: History) -> None:
        pass


def _merge(received: dict[int, Any]) -> dict[str, Any]:
    return dataclasses.asdict(merged(map(report_from, received.values())))
