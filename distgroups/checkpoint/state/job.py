"""`describe`: what one rank has of a job at this moment. Every save, load and digest starts here."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from distgroups.backends import LiveModel, OptimizerAdapter, TensorRef, open_optimizers
from distgroups.backends.models import module_state
from distgroups.backends.models.module_state import ModuleValue
from distgroups.backends.optimizers import open_master_keepers
from distgroups.base.errors import CheckpointError
from distgroups.base.text import name_list
from distgroups.catalog import Catalog, changes
from distgroups.checkpoint.format.tensor_files import TensorSpec
from distgroups.checkpoint.state.optimizer_state import NamedParam, name_params
from distgroups.checkpoint.state.schedule_records import LiveScheduler, open_schedulers
from distgroups.checkpoint.state.trained import remember_trained, was_trained
from distgroups.planning import Plan, catalog_of
from distgroups.sharding.pieces import Piece, Shape


class Job(NamedTuple):
    """What a call was given to save or to fill."""

    plan_or_catalog: Plan | Catalog
    model: nn.Module
    optimizer: Any = None
    scheduler: Any = None


class Weight(NamedTuple):
    """A parameter or a dense, persistent buffer."""

    refs: list[TensorRef]  # one for each of its names
    shape: Shape  # of the whole tensor
    piece: Piece
    is_parameter: bool

    @property
    def tensor(self) -> torch.Tensor:
        return self.refs[0].tensor

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.shape, self.piece.data.dtype)

    @property
    def split_copies(self) -> list[torch.Tensor]:
        """`Module.to` keeps a parameter shared, but gives each name of a shared buffer a tensor of its own."""
        return list(dict.fromkeys(ref.tensor for ref in self.refs))[1:]


@dataclass(frozen=True, kw_only=True)
class State:
    """It refers to the live objects, and is good until the job takes its next step.

    The names are this rank's own, until a `GlobalView` gives it those of the whole model.
    """

    live: LiveModel  # this always has the rank's own names
    catalog: Catalog  # in which all is trainable that may have been trained
    plan: Plan | None = None
    weights: dict[str, Weight]
    module_values: dict[str, ModuleValue]  # the rest of the state dict
    optimizers: list[OptimizerAdapter] = field(default_factory=list)
    params: list[NamedParam] = field(default_factory=list)
    schedulers: list[LiveScheduler] = field(default_factory=list)
    masters: list[NamedParam] = field(default_factory=list)  # see `with_masters`


def describe(job: Job) -> State:
    """It sends no message. It runs the modules' own `state_dict` code, which may, so every rank must get here."""
    live = LiveModel(job.model)
    module_values = module_state.module_values(live)  # first: a layer may unpack its weight when it is asked
    state = describe_tensors(catalog_of(job.plan_or_catalog), live)
    parameters = _parameters(state)
    optimizers = open_optimizers(live, job.optimizer)
    return replace(
        state,
        plan=job.plan_or_catalog if isinstance(job.plan_or_catalog, Plan) else None,
        module_values=module_values | state.module_values,
        optimizers=optimizers,
        params=name_params(parameters, optimizers),
        schedulers=open_schedulers(live, parameters, job.scheduler),
    )


def describe_tensors(catalog: Catalog, live: LiveModel) -> State:
    """Of the parameters and buffers alone. A buffer that is sparse, or newer than the catalog, is a module value."""
    found = changes.since(catalog.entries, catalog.buffers, live)
    changes.refuse([change for change in found if not change.comes_with_training])
    refs_by_name = {entry.name: [live.parameters[alias] for alias in entry.aliases] for entry in catalog}
    for buffer in catalog.buffers:
        if buffer.persistent and live.buffers[buffer.name].tensor.layout == torch.strided:
            refs_by_name[buffer.name] = [live.buffers[alias] for alias in buffer.aliases]
    on_meta = [name for name, refs in refs_by_name.items() if refs[0].tensor.is_meta]
    if on_meta:
        raise CheckpointError(
            f"{name_list(on_meta)} are on the meta device. Call distgroups.materialize(model, device) first."
        )
    weights = {}
    for name, refs in refs_by_name.items():
        tensor = refs[0].tensor
        adapter = live.adapter(tensor)
        weights[name] = Weight(refs, adapter.shape(tensor), adapter.piece(tensor), name in live.parameters)
    in_weights = {alias for buffer in catalog.buffers if buffer.name in weights for alias in buffer.aliases}
    other_buffers = {
        name: ModuleValue.of_buffer(ref)
        for name, ref in live.buffers.items()
        if ref.persistent and name not in in_weights
    }
    return State(live=live, catalog=_with_trained(catalog, live), weights=weights, module_values=other_buffers)


def with_masters(state: State) -> State:
    """Add the master copies, which a load must keep in step with the weights even if it is given no optimizer."""
    params = name_params(_parameters(state), open_master_keepers(state.live, state.optimizers))
    return replace(state, masters=[param for param in params if param.held.has_master])


def _parameters(state: State) -> dict[str, torch.Tensor]:
    return {name: weight.tensor for name, weight in state.weights.items() if weight.is_parameter}


def stepped_but_frozen(state: State) -> list[str]:
    """The parameters that the catalog takes for frozen, although this rank's optimizer has stepped them."""
    frozen = [param for param in state.params if not state.catalog[param.name].trainable]
    with_state = [param for param in frozen if param.state]
    return [param.name for param in with_state if param.optimizer.step_counts.get(id(param.held.stepped), 1) > 0]


def with_trained(state: State, names: Iterable[str]) -> State:
    remember_trained(state.live.parameters[name] for name in names if name in state.live.parameters)
    return replace(state, catalog=_with_trained(state.catalog, state.live))


def _with_trained(catalog: Catalog, live: LiveModel) -> Catalog:
    frozen = {entry.name: live.parameters[entry.name] for entry in catalog if not entry.trainable}
    remember_trained(ref for ref in frozen.values() if ref.tensor.requires_grad)
    trained = {name for name, ref in frozen.items() if was_trained(ref)}
    if not trained:
        return catalog
    entries = [replace(entry, trainable=True) if entry.name in trained else entry for entry in catalog]
    return replace(catalog, entries=tuple(entries))
