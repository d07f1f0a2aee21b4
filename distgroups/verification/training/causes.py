"""Trace a finding to the line of the user's script that is its likely cause."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from distgroups.backends.hooks.training_events import Action
from distgroups.base.call_sites import Line, shown
from distgroups.base.report import Finding

# For a finding whose check has not seen the cause itself: what to suspect, in order. The last resort is the step.
_SUSPECTS = {
    ("tie-broken", "tie-split", "memory-shared", "tie-declared"): (Action.REPLACE_PARAMETERS, Action.WRAP),
    ("ranks-differ-model", "on-meta", "buffer-unset", "gradient-unreduced"): (Action.WRAP,),
    ("replicas-differ",): (Action.CAST_WRAPPED, Action.BYPASS_WRAPPER, Action.LOAD_WEIGHTS, Action.WRAP),
    ("gradients-differ",): (Action.CAST_WRAPPED, Action.BYPASS_WRAPPER, Action.BACKWARD),
    ("master-differs",): (Action.LOAD_WEIGHTS,),
    ("lr-flattened", "lr-differs", "lr-bent", "lr-scaled", "lr-default", "lr-invalid"): (Action.BUILD_SCHEDULER,),
    ("option-differs", "state-differs"): (Action.LOAD_STATE,),
    ("gradient-missing", "not-training"): (Action.BACKWARD,),
    ("data-repeated",): (Action.FETCH, Action.FORWARD, Action.BACKWARD),
    (
        "optimizer-stale",
        "optimizer-unsuited",
        "param-missing",
        "param-duplicated",
        "param-excluded",
        "param-foreign",
        "ranks-differ-optimizer",
        "stages-differ-groups",
        "update-lost",
        "wrong-group",
    ): (Action.BUILD_OPTIMIZER,),
}
_SUSPECTS_OF = {code: actions for codes, actions in _SUSPECTS.items() for code in codes}


def with_cause(finding: Finding, step: int, lines: Mapping[Action, Line]) -> Finding:
    if finding.line is not None:
        file, _, number = finding.line.rpartition(":")
        line: Line | None = Line(file, int(number))
    else:
        suspects = (*_SUSPECTS_OF.get(finding.code, ()), Action.STEP, Action.BACKWARD)
        line = next((lines[action] for action in suspects if action in lines), None)
    message = f"{finding.message}\nFound at step {step}." if step else f"{finding.message}\nFound before any step."
    if line is None:
        return dataclasses.replace(finding, message=message, step=step)
    message += f" The likely cause is {shown(line)}" + (f":\n  {line.code}" if line.code else ".")
    return dataclasses.replace(finding, message=message, step=step, line=str(line))
