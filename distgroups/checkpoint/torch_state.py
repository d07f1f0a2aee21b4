"""Restore the state that a torch optimizer's `state_dict()` gave, by name, into any backend and grouping."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from distgroups.base.errors import CheckpointError
from distgroups.base.text import name_list
from distgroups.checkpoint.foreign.torch_optimizers import describe_state
from distgroups.checkpoint.load_plan import Destination
from distgroups.checkpoint.manifest import (
    ParamState,
    SavedGroup,
    SavedOptimizer,
    SavedScheduler,
    WholeField,
)
from distgroups.checkpoint.optimizer_kinds import OptimizerKind
from distgroups.checkpoint.optimizer_restore import StatePlan, plan_state, restore_state
from distgroups.checkpoint.optimizer_state import state_key
from distgroups.checkpoint.schedule_records import open_schedulers
from distgroups.checkpoint.schedule_restore import ScheduleUpdate, plan_schedules
from distgroups.checkpoint.stored.tensors import StoredTensor
from distgroups.planning import Plan

# A state dict does not name its optimizer, so the state itself has to show that it is of the live kind.
_FIELDS_OF_KIND = {"SGD": "momentum_buffer", "RMSprop": "square_avg", "Adagrad": "sum", "Adamax": "exp_inf"}


class TorchState(NamedTuple):
    """Whole tensors that are still in their file, and the number of steps that the scheduler had taken."""

    title: str  # for messages
    by_name: Mapping[str, Mapping[str, Any]]  # each parameter's state, by canonical name
    scheduler_steps: int


class TorchStateRestore(NamedTuple):
    """A restore that is known to fit. The groups keep their options, and the scheduler gives the rates."""

    tensors: dict[str, StoredTensor]
    state: StatePlan
    schedule_updates: list[ScheduleUpdate]

    @torch.no_grad()
    def apply(self) -> None:
        restore_state(self.state, lambda key, piece: self.tensors[key].read_into(piece))
        for update in self.schedule_updates:
            update.apply()
            update.report_current_rates()


def plan_restore(plan: Plan, model: nn.Module, optimizer: Any, scheduler: Any, saved: TorchState) -> TorchStateRestore:
    """Changes nothing, and is no collective. Each rank will read only its own pieces of the tensors."""
    destination = Destination.of(plan, model, optimizer)
    params = destination.optimizer_params
    kind = OptimizerKind.of(params[0].optimizer.inner)
    states = {
        name: describe_state(name, plan.catalog[name].shape, state, saved.title)
        for name, state in saved.by_name.items()
    }
    _require_elementwise(states, saved.title)
    _require_kind(kind, states, saved.title)
    one_group = SavedGroup(optimizer_class=kind.name, library=kind.library, options={}, names=list(states))
    same_names = {name: name for name in states}
    state = plan_state(SavedOptimizer(groups=[one_group], state=states), params, same_names, [])

    tensors = {state_key(one.param.name, one.field): saved.by_name[one.param.name][one.field] for one in state.tensors}
    schedulers = open_schedulers(destination.live, destination.tensors, scheduler)
    updates = plan_schedules(schedulers, [SavedScheduler(steps=saved.scheduler_steps)], same_names, False)
    return TorchStateRestore(tensors, state, updates)


def _require_elementwise(states: Mapping[str, ParamState], title: str) -> None:
    unfit = [
        name for name, state in states.items() if any(isinstance(one, WholeField) for one in state.fields.values())
    ]
    if unfit:
        raise CheckpointError(
            f"In {title}, the state of {name_list(unfit)} does not have one value for each element. "
            "It is another parameter's, or it is factored or quantized, so it cannot be moved by name."
        )


def _require_kind(kind: OptimizerKind, states: Mapping[str, ParamState], title: str) -> None:
    needed = "exp_avg_sq" if kind.is_adam else _FIELDS_OF_KIND.get(kind.name)
    unfit = [name for name, state in states.items() if state.fields and needed not in state.fields]
    if unfit:
        raise CheckpointError(
            f"{title} does not say which optimizer wrote it, "
            f"and the state of {name_list(unfit)} is not known to suit {kind.name}."
        )
