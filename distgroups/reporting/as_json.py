"""The outcome as JSON, with nothing folded."""

from __future__ import annotations

import json
import math
import re
from dataclasses import asdict
from typing import Any

from distgroups.reporting.outcome import Curve, OptimizerStatus, Outcome, Point, name_backends
from distgroups.reporting.redaction import command_without_secrets

BEGINNING = re.compile(r'\{\s*"ok":\s*(true|false),\s*"findings":')


def render(outcome: Outcome) -> str:
    """It begins with the keys of `Report.to_json`."""
    fields = {
        "ok": outcome.report.ok,
        **asdict(outcome.report),
        "checked": outcome.checked,
        "strict": outcome.is_strict,
        "tool": outcome.tool,
        "command": command_without_secrets(outcome.command),
        "versions": dict(outcome.versions),
        "time": outcome.time.isoformat(timespec="seconds"),
        "finished": outcome.is_finished,
        "ending": outcome.ending.value,
        "exit_status": outcome.exit_status,
        "backend": name_backends(outcome.backends) if outcome.optimizers else None,
        "ranks": outcome.ranks,
        "steps": outcome.steps,
        "optimizers": [_without_groups(optimizer) for optimizer in outcome.optimizers],
        "groups": [
            {"optimizer": optimizer.key, "stage": optimizer.stage, **asdict(group)}
            for optimizer in outcome.optimizers
            for group in optimizer.groups
        ],
        "curves": [_in_columns(curve) for curve in outcome.curves],
    }
    if outcome.tool == "compare":
        distances = [asdict(distance) for distance in outcome.distances]
        fields |= {"reference": outcome.reference, "remarks": outcome.remarks, "distances": distances}
    return json.dumps(_with_nulls(fields), indent=2)


def _without_groups(optimizer: OptimizerStatus) -> dict[str, Any]:
    return {
        "key": optimizer.key,
        "stage": optimizer.stage,
        "class": optimizer.class_name,
        "model": optimizer.model,
        "backend": name_backends(optimizer.backends),
        "steps": optimizer.steps,
    }


def _in_columns(curve: Curve) -> dict[str, Any]:
    columns = {name: [getattr(point, name) for point in curve.points] for name in Point._fields}
    place = {"optimizer": curve.optimizer, "stage": curve.stage, "first_rank": curve.first_rank}
    return {**place, "group": curve.group, **columns}


def _with_nulls(value: Any) -> Any:
    """JSON has no NaN or infinity, and a faulty job's rate may be either."""
    if isinstance(value, dict):
        return {key: _with_nulls(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_nulls(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
