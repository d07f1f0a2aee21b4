"""Whether one optimizer can carry on with the state that another saved."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from distgroups.backends.optimizers.kinds import ADAM_MOMENTS, OptimizerKind
from distgroups.checkpoint.format.manifest import ParamState, SavedGroup, ScalarField


def saved_kind(param_group: SavedGroup, state: ParamState) -> OptimizerKind:
    if param_group.library is None:  # version 1 of the checkpoint does not say
        return OptimizerKind.from_state(param_group.optimizer_class, state.fields)
    return OptimizerKind(param_group.optimizer_class, param_group.library)


def why_incompatible(
    saved: OptimizerKind, live: OptimizerKind, state: ParamState, options: Mapping[str, Any]
) -> str | None:
    """`options` are those that the live group will have."""
    if not _can_take_over(saved, live, state):
        then, now = _title(saved, beside=live), _title(live, beside=saved)
        return f"saved from {then}, but now in {now}; use the same kind of optimizer"
    for option, field in live.fields_of_options.items():
        if options.get(option) and field not in state.fields:
            return f"saved without {option}; turn it off"
    return None


def _can_take_over(saved: OptimizerKind, live: OptimizerKind, state: ParamState) -> bool:
    if saved == live:
        return True
    if saved.is_adam and live.is_adam and state.fields.keys() >= ADAM_MOMENTS:
        return True
    if saved.name != live.name:
        return False
    if saved.library is None:
        return not (live.has_its_own_fields or (live.is_adam and live.is_from_a_library))
    return not (saved.is_from_a_library or live.is_from_a_library)


def with_step(state: ParamState, saved_options: Mapping[str, Any]) -> ParamState:
    """An Adam that counts in its groups leaves the step out of each parameter's state, where others look for it."""
    step = saved_options.get("step")
    if "step" in state.fields or not isinstance(step, int | float) or not state.fields.keys() >= ADAM_MOMENTS:
        return state
    return state.model_copy(update={"fields": {**state.fields, "step": ScalarField(dtype=None, value=step)}})


def with_step_of_kind(state: ParamState, saved: OptimizerKind, live: OptimizerKind) -> ParamState:
    """An optimizer that takes over another's state gets the step count as a number or a tensor, as it keeps its own."""
    step = state.fields.get("step")
    if saved == live or not isinstance(step, ScalarField):
        return state
    if live.counts_steps_in_int or live.name == "SparseAdam":
        step = ScalarField(dtype=None, value=int(step.value or 0))
    elif live.counts_steps_in_tensor:
        step = ScalarField(dtype=step.dtype or "float32", value=step.value)
    return state.model_copy(update={"fields": {**state.fields, "step": step}})


def _title(kind: OptimizerKind, beside: OptimizerKind) -> str:
    return f"{kind.library}'s {kind.name}" if kind.name == beside.name and kind.library else kind.name
