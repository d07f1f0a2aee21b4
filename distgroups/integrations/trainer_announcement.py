"""What `prepare_trainer` says as training begins. A short run would show no other sign of it."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from distgroups.backends import OptimizerAdapter
from distgroups.base import text
from distgroups.base.report import Report
from distgroups.integrations.monitor import Monitor
from distgroups.planning import Plan

_SHOWN_GROUPS = 6


def announcement(
    monitor: Monitor, optimizers: Sequence[OptimizerAdapter], report: Report, resumed_from: str | None, step: int
) -> str:
    groups = monitor.plan.planned_groups
    classes = " and ".join(optimizer.class_name for optimizer in optimizers)
    lines = [_groups_table(monitor.plan, optimizers)]
    if len(groups) > _SHOWN_GROUPS:
        lines.append(f"and {len(groups) - _SHOWN_GROUPS} more")
    found = text.listing([finding.code for finding in report.findings]) or "no findings"
    lines.append(f"Checked the job: {found}. It is checked again every {text.counted(monitor.every, 'step')}.")
    lines.append("Not resumed." if resumed_from is None else f"Resumed from {resumed_from}, after step {step}.")
    details = textwrap.indent("\n".join(lines), "  ")
    return f"distgroups: training with {text.counted(len(groups), 'group')} of {classes}\n{details}"


def _groups_table(plan: Plan, optimizers: Sequence[OptimizerAdapter]) -> str:
    """The rates are those before any schedule."""
    defaults = {key: value for optimizer in optimizers for key, value in optimizer.inner.defaults.items()}
    rows = []
    for planned in plan.planned_groups[:_SHOWN_GROUPS]:
        options = {**defaults, **planned.options}
        elements = sum(plan.catalog[name].numel for name in planned.names)
        values = [text.format_value(options.get(option)) for option in ("lr", "weight_decay")]
        rows.append([planned.id, str(len(planned.names)), text.format_count(elements), *values])
    return text.table(["group", "tensors", "elements", "lr", "decay"], rows)
