"""Trace a finding to the line of the user's script that is its likely cause. Where none is known, none is named."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.backends.hooks.training_events import Action
from distgroups.base.call_sites import Line, shown, user_line
from distgroups.base.report import Finding
from distgroups.verification.training.history import History
from distgroups.verification.training.recorder import Recorder

# For a finding whose check has not seen the cause itself: what to suspect, in order.
_SUSPECTS = {
    ("tie-broken", "tie-declared", "memory-shared"): (Action.BREAK_TIE, Action.UNTIE),
    ("tie-split",): (Action.BREAK_TIE, Action.WRAP),
    ("gradient-unreduced",): (Action.WRAP,),
    ("replicas-differ",): (Action.CAST_WRAPPED, Action.BYPASS_WRAPPER, Action.LOAD_WEIGHTS),
    ("gradients-differ",): (Action.CAST_WRAPPED, Action.BYPASS_WRAPPER, Action.BACKWARD),
    ("master-differs",): (Action.LOAD_WEIGHTS,),
    ("lr-flattened", "lr-differs", "lr-bent", "lr-scaled", "lr-default", "lr-invalid"): (Action.BUILD_SCHEDULER,),
    ("option-differs", "state-differs"): (Action.LOAD_STATE,),
    ("gradient-missing", "not-training", "loss-summed"): (Action.BACKWARD,),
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
_LOADS_REMEMBERED = 16


class _WeightLoad(NamedTuple):
    module: weakref.ref[nn.Module]
    line: Line | None


class Causes:
    """Of all that the script has done, it picks what has to do with one optimizer and its model."""

    def __init__(self, hooks: QuietHooks, recorder: Recorder) -> None:
        self._recorder = recorder
        self._loads: list[_WeightLoad] = []  # that no look at their model has followed yet
        hooks.surround(nn.Module, "load_state_dict", before=self._on_load)

    def lines_at_look(self, history: History, model: nn.Module, unwrapped: nn.Module) -> dict[Action, Line]:
        recorder = self._recorder
        found: dict[Action, Line | None] = dict(recorder.lines)
        found[Action.BUILD_OPTIMIZER] = history.built_at
        found[Action.LOAD_WEIGHTS] = self._take_load_into(model)
        first_module = recorder.first_module and recorder.first_module()
        if first_module is unwrapped and unwrapped is not model:
            found[Action.BYPASS_WRAPPER] = recorder.lines.get(Action.FORWARD)
        return {action: line for action, line in found.items() if line is not None}

    def _on_load(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        self._loads = [*self._loads, _WeightLoad(weakref.ref(module), user_line())][-_LOADS_REMEMBERED:]

    def _take_load_into(self, model: nn.Module) -> Line | None:
        """The latest. One that an earlier look has found harmless explains nothing."""
        if not self._loads:
            return None
        module_ids = set(map(id, model.modules()))
        lines = [load.line for load in self._loads if id(load.module()) in module_ids]
        self._loads = [load for load in self._loads if id(load.module()) not in module_ids]
        return lines[-1] if lines else None


def with_cause(finding: Finding, step: int, lines: Mapping[Action, Line]) -> Finding:
    if finding.line is not None:
        file, _, number = finding.line.rpartition(":")
        line: Line | None = Line(file, int(number))
    else:
        line = next((lines[action] for action in _SUSPECTS_OF.get(finding.code, ()) if action in lines), None)
    message = f"{finding.message}\nFound at step {step}." if step else f"{finding.message}\nFound before any step."
    if line is None:
        return dataclasses.replace(finding, message=message, step=step)
    message += f" The likely cause is {shown(line)}" + (f":\n  {line.code}" if line.code else ".")
    return dataclasses.replace(finding, message=message, step=step, line=str(line))
