"""Decide what a load will read and where it will go. What does not fit is refused here, and no value changes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from distgroups.backends import OptimizerParam, TensorRef
from distgroups.backends.libraries import transformers_internals
from distgroups.base.errors import CheckpointError
from distgroups.checkpoint.format import names, values
from distgroups.checkpoint.format.manifest import WholeField, damaged_manifest
from distgroups.checkpoint.format.tensor_files import specs_to_json
from distgroups.checkpoint.huggingface import peft_format, pretrained
from distgroups.checkpoint.huggingface.keys import KeyMatch, match_keys
from distgroups.checkpoint.loading import fit, group_options
from distgroups.checkpoint.loading.group_options import GroupUpdate, Winner
from distgroups.checkpoint.loading.module_values import ValuesPlan, plan_values
from distgroups.checkpoint.loading.optimizer_restore import StatePlan, plan_state
from distgroups.checkpoint.loading.schedule_restore import ScheduleUpdate, plan_schedules
from distgroups.checkpoint.split.global_view import GlobalView
from distgroups.checkpoint.split.viewing import make_view
from distgroups.checkpoint.state.inventory import refuse_opaque
from distgroups.checkpoint.state.job import Job, State, describe, with_masters
from distgroups.checkpoint.state.optimizer_additions import AdditionsUpdate
from distgroups.checkpoint.state.optimizer_state import MASTER, state_key
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.checkpoint.stored.digests import StoredRegion
from distgroups.checkpoint.stored.own_files import StoredValue
from distgroups.checkpoint.stored.source import Source
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.sets import Replicas
from distgroups.sharding.layout import Layout
from distgroups.sharding.pieces import Piece, Region, Shape


class Destination(NamedTuple):
    """The job that a load fills, under the names that it has in the whole model."""

    state: State
    view: GlobalView
    local_names: set[str]  # of the parameters that the layout lets differ between ranks, on any rank

    @classmethod
    def of(cls, job: Job, layout: Layout, ranks: Ranks, stored_keys: Iterable[str] | None) -> Destination:
        """Collective. Experts and stages get the global names that `stored_keys` are in, or else a save's."""
        state = with_masters(describe(job))
        view = make_view(state, layout, ranks, stored_keys)
        local_names = view.collect(sorted(map(view.name, layout.local_names(state.catalog))), ranks)
        return cls(view.rename(state), view, {name for names in local_names for name in names})

    def targets(self) -> dict[str, list[Piece]]:
        """For each weight, all that takes its values. A master copy must not get the model's rounded ones."""
        targets = {
            name: [weight.piece, *(weight.piece._replace(data=copy.detach()) for copy in weight.split_copies)]
            for name, weight in self.state.weights.items()
        }
        for param in self.state.masters:
            targets[param.name].append(param.held.stepped_piece())
        return targets


class ReadItem(NamedTuple):
    """A stored tensor that the load uses, and the part of it that this rank checks before anything changes."""

    stored: StoredRegion
    replicas: Replicas  # the ranks that check the same part
    saved_digest: str | None
    name: str  # of what it fills


class CopyItem(NamedTuple):
    source: Source
    key: str
    target: Piece


class BufferReplacement(NamedTuple):
    """A buffer that cannot take its values in place: its shape is to change, or its elements share memory."""

    refs: list[TensorRef]  # one for each of its names
    source: Source
    key: str


@dataclass(frozen=True, kw_only=True)
class LoadPlan:
    destination: Destination
    checkpoint: Checkpoint
    match: KeyMatch  # of the whole model
    weight_reads: list[ReadItem]
    # By a weight's name and the number of its target. The state's tensors are yet to be allocated, and are not here.
    copies: dict[tuple[str, int], CopyItem]
    replacements: list[BufferReplacement]
    values: ValuesPlan
    value_names: list[str]  # of the module values that are restored on any rank
    missing_values: list[str]  # on any rank
    is_strict: bool
    schedule_updates: list[ScheduleUpdate] = field(default_factory=list)
    optimizer: StatePlan | None = None
    state_reads: list[ReadItem] = field(default_factory=list)
    group_updates: list[GroupUpdate] = field(default_factory=list)
    option_notes: list[str] = field(default_factory=list)
    own_state: dict[str, StoredValue] = field(default_factory=dict)  # this rank's own optimizer tensors, by key
    read_already: dict[StoredRegion, torch.Tensor] = field(default_factory=dict)
    lost_copies: str | None = None  # why ranks get the lowest rank's values in place of those that they had

    @property
    def reads(self) -> list[ReadItem]:
        return self.weight_reads + self.state_reads

    @property
    def additions(self) -> Sequence[AdditionsUpdate]:
        return [] if self.optimizer is None else self.optimizer.additions

    @property
    def saved_names(self) -> dict[str, str]:
        """For each live name, the name that it has in the checkpoint."""
        manifest = self.checkpoint.manifest
        with_state = {} if manifest is None or manifest.optimizer is None else manifest.optimizer.state
        # A tie may be stored under each of its names, with its state under one.
        return {
            name: next((key for key in keys if key in with_state), keys[0]) for name, keys in self.match.keys.items()
        }

    @property
    def missing(self) -> list[str]:
        return list(dict.fromkeys(self.match.missing + self.missing_values))

    @property
    def unexpected(self) -> list[str]:
        return self.values.unexpected

    def outline(self) -> list[Any]:
        """What ranks with the same share of the model must have in common, as JSON data."""
        return [self.value_names, specs_to_json({read.stored.key: read.stored.spec for read in self.reads})]


def plan_weights(destination: Destination, checkpoint: Checkpoint, strict: bool, ranks: Ranks) -> LoadPlan:
    """Collective."""
    state, view, _ = destination
    live = state.live
    checkpoint = pretrained.as_model_has_it(checkpoint, view.whole, live, view.has_whole_model)
    source = checkpoint.weights
    base_prefix = transformers_internals.base_prefix(live)
    match = match_keys(view.whole, checkpoint, base_prefix, transformers_internals.obsolete_keys(live))
    values_plan = plan_values(state, view, checkpoint, match.unexpected, ranks)
    fit.require_names(match, values_plan, checkpoint, live, strict)
    own = {name: keys for name, keys in match.keys.items() if name in state.weights}
    replaced = fit.buffers_to_replace(own, state.weights, checkpoint)
    fit.require_tensors_fit(own, replaced, state.weights, checkpoint)
    refuse_opaque({name: state.weights[name].piece for name in own})
    fit.require_scales_for_new_weights(own, values_plan, state.weights, checkpoint)
    peft_format.require_same_scaling(checkpoint, live)

    reads = {}  # by key: one stored tensor may fill two that are no longer tied
    digests = checkpoint.saved_digests
    for name, saved in values_plan.saved.items():
        for key in values.tensor_keys(saved.data):
            reads[key] = ReadItem(StoredRegion.whole(source, key), values_plan.replicas[name], digests.get(key), name)
    copies = {}
    targets = destination.targets()
    for name, keys in own.items():
        piece = state.weights[name].piece
        for key in keys:
            stored = StoredRegion.whole(source, key) if name in replaced else StoredRegion(source, key, piece.region)
            reads[key] = ReadItem(stored, piece.replicas, digests.get(key), name)
        if name not in replaced:
            copies.update({(name, at): CopyItem(source, keys[0], target) for at, target in enumerate(targets[name])})
    return LoadPlan(
        destination=destination,
        checkpoint=checkpoint,
        match=match,
        weight_reads=list(reads.values()),
        copies=copies,
        replacements=[BufferReplacement(state.weights[name].refs, source, own[name][0]) for name in replaced],
        values=values_plan,
        value_names=list(values_plan.saved),
        missing_values=values_plan.missing,
        is_strict=bool(strict),
    )


def with_schedulers(plan: LoadPlan, restores_options: bool) -> LoadPlan:
    manifest = plan.checkpoint.manifest
    saved = [] if manifest is None else manifest.schedulers
    schedulers = plan.destination.state.schedulers
    return replace(plan, schedule_updates=plan_schedules(schedulers, saved, plan.saved_names, restores_options))


def with_optimizer(plan: LoadPlan, winner: Winner) -> LoadPlan:
    manifest = plan.checkpoint.manifest
    source = plan.checkpoint.optimizer_state
    if manifest is None or manifest.optimizer is None or source is None:
        title = plan.checkpoint.title
        if manifest is None:
            raise CheckpointError(
                f"{title} holds no optimizer state that load can read. {names.convert_advice(title)} "
                "Or load it without optimizer=."
            )
        raise CheckpointError(f"{title} holds no optimizer state. Load it without optimizer=, or save with one.")
    params = plan.destination.state.params
    saved_names = plan.saved_names
    group_updates = group_options.plan_options(
        manifest, params, saved_names, plan.destination.state.plan, plan.schedule_updates, winner
    )
    state = plan_state(manifest.optimizer, params, saved_names, group_updates)

    reads = {}
    for tensor in state.tensors:
        whole_shape = tuple(tensor.described.shape) if isinstance(tensor.described, WholeField) else None
        reads[tensor.key] = _state_read(
            plan, source, tensor.key, tensor.param.name, tensor.param.for_state, whole_shape
        )
    copies = dict(plan.copies)
    targets = plan.destination.targets()
    for param in params:
        if param.name not in state.states or not state.states[param.name].master:
            continue
        key = state_key(saved_names[param.name], MASTER)
        reads[key] = _state_read(plan, source, key, param.name, param.held)
        # Whatever is stepped in more precision than the saved weights have takes the saved master copy instead.
        saved_dtype = plan.checkpoint.weights.specs[saved_names[param.name]].dtype
        if param.held.stepped.element_size() > saved_dtype.itemsize:
            for at, target in enumerate(targets[param.name]):
                if target.data.dtype != saved_dtype:
                    copies[param.name, at] = CopyItem(source, key, target)
    return replace(
        plan,
        copies=copies,
        optimizer=state,
        state_reads=list(reads.values()),
        group_updates=group_updates,
        option_notes=[note for group_update in group_updates for note in group_update.notes],
    )


def _state_read(
    plan: LoadPlan, source: Source, key: str, name: str, held: OptimizerParam, whole_shape: Shape | None = None
) -> ReadItem:
    """A state tensor is laid out like its parameter, unless it has a `whole_shape` of its own."""
    shape = plan.destination.state.weights[name].shape if whole_shape is None else whole_shape
    manifest = plan.checkpoint.manifest
    if manifest is None or key not in source.specs or source.specs[key].shape != shape:
        raise damaged_manifest(f"The manifest of {source.title}", f"the optimizer files hold no {key} of shape {shape}")
    stepped = held.stepped_piece()
    region = stepped.region
    if whole_shape is not None:
        region = Region.whole(whole_shape) if held.keeps_state else Region.flat(math.prod(whole_shape), 0, 0)
    return ReadItem(StoredRegion(source, key, region), stepped.replicas, manifest.optimizer_digests.get(key), name)
