"""Decide what a load will read and where it will go. What does not fit is refused here, and no value changes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from distgroups.backends import LiveModel, OptimizerParam, TensorRef, open_optimizers, transformers_models
from distgroups.backends.module_state import ModuleEntry
from distgroups.backends.optimizers import open_master_keepers
from distgroups.base.errors import CheckpointError
from distgroups.catalog import Catalog
from distgroups.catalog.catalog import split_buffers
from distgroups.checkpoint import group_options, load_fit, model_state, module_entries, names, nested_values, pretrained
from distgroups.checkpoint.digests import StoredRegion
from distgroups.checkpoint.global_view import GlobalView
from distgroups.checkpoint.group_options import GroupUpdate, Winner
from distgroups.checkpoint.keys import KeyMatch, match_keys
from distgroups.checkpoint.manifest import WholeField, damaged_manifest
from distgroups.checkpoint.module_entries import EntriesPlan
from distgroups.checkpoint.optimizer_restore import StatePlan, plan_state
from distgroups.checkpoint.optimizer_state import MASTER, NamedParam, name_params, state_key
from distgroups.checkpoint.placing import place
from distgroups.checkpoint.schedule_records import open_schedulers
from distgroups.checkpoint.schedule_restore import ScheduleUpdate, plan_schedules
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.checkpoint.stored.source import Source
from distgroups.planning import Plan, catalog_of
from distgroups.sharding.layout import Layout
from distgroups.sharding.pieces import Piece, Region, Replicas, Shape, dtype_name
from distgroups.sharding.ranks import Ranks


@dataclass(frozen=True)
class Destination:
    """The live side of a load: what this rank holds, under the names that it has in the whole model."""

    catalog: Catalog
    plan: Plan | None
    live: LiveModel
    global_view: GlobalView
    tensors: dict[str, torch.Tensor]  # parameters and persistent buffers, by canonical name
    pieces: dict[str, Piece]
    # What must change with each tensor: its master copy, or the copies of a shared buffer that a cast has split.
    followers: dict[str, list[Piece]]
    entries: dict[str, ModuleEntry]  # the state dict's further entries
    optimizer_params: list[NamedParam]
    local_names: set[str]

    @classmethod
    def of(
        cls,
        plan_or_catalog: Plan | Catalog,
        model: nn.Module,
        optimizer: Any,
        layout: Layout | None = None,
        ranks: Ranks | None = None,
        stored_keys: Iterable[str] = (),
    ) -> Destination:
        """With `ranks` it is collective, and experts and stages get the global names that `stored_keys` are in."""
        layout = layout or Layout()
        live = LiveModel(model)
        entries = module_entries.live_entries(live)  # first: a layer may unpack its weight when it is asked
        catalog = model_state.dense_catalog(catalog_of(plan_or_catalog), live)
        own_tensors = model_state.real_tensors(catalog, live)
        optimizers = open_optimizers(live, optimizer)
        master_keepers = open_master_keepers(live, optimizers)
        global_view = GlobalView(catalog, live)
        if ranks is not None:
            global_view = place(catalog, live, entries, layout, ranks, stored_keys)
        tensors = {global_view.name(name): tensor for name, tensor in own_tensors.items()}
        followers = {
            global_view.name(name): [global_view.piece(name, Piece.whole(copy)) for copy in copies]
            for name, copies in split_buffers(catalog, live).items()
        }
        for param in global_view.params(name_params(own_tensors, master_keepers)):
            if param.held.has_master:
                followers[param.name] = [param.held.stepped_piece()]
        return cls(
            catalog=global_view.rename(catalog),
            plan=plan_or_catalog if isinstance(plan_or_catalog, Plan) else None,
            live=global_view.live,
            global_view=global_view,
            tensors=tensors,
            pieces={name: global_view.live.piece(tensor) for name, tensor in tensors.items()},
            followers=followers,
            entries=global_view.entries(entries),
            optimizer_params=global_view.params(name_params(own_tensors, optimizers)),
            local_names={global_view.name(name) for name in layout.local_names(catalog)},
        )

    def targets(self, name: str) -> list[Piece]:
        """Master copies take their values from the checkpoint too, not from the model's rounded ones."""
        return [self.pieces[name], *self.followers.get(name, ())]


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
    key: str


@dataclass(frozen=True, kw_only=True)
class LoadPlan:
    destination: Destination
    checkpoint: Checkpoint
    match: KeyMatch  # of the whole model
    weight_reads: list[ReadItem]
    copies: list[CopyItem]  # in order. The state's tensors are not here, since they are yet to be allocated.
    replacements: list[BufferReplacement]
    entries: EntriesPlan
    entry_keys: list[str]  # of the entries that are restored on any rank
    missing_entries: list[str]
    schedule_updates: list[ScheduleUpdate] = field(default_factory=list)
    state: StatePlan | None = None
    state_reads: list[ReadItem] = field(default_factory=list)
    group_updates: list[GroupUpdate] = field(default_factory=list)
    option_notes: list[str] = field(default_factory=list)

    @property
    def reads(self) -> list[ReadItem]:
        return self.weight_reads + self.state_reads

    @property
    def saved_names(self) -> dict[str, str]:
        """For each live name, the name that it has in the checkpoint."""
        manifest = self.checkpoint.manifest
        with_state = {} if manifest is None or manifest.optimizer is None else manifest.optimizer.state
        # A tie may be stored under each of its names, with its state under one.
        return {name: max(keys, key=with_state.__contains__) for name, keys in self.match.keys.items()}

    @property
    def missing(self) -> list[str]:
        return self.match.missing + self.missing_entries

    @property
    def unexpected(self) -> list[str]:
        return [key for key in self.match.unexpected if key not in self.entries.saved] + self.entries.unexpected

    def describe(self) -> list[Any]:
        """What all ranks must have in common, as JSON data."""
        specs = [(read.stored.key, read.stored.spec) for read in self.reads]
        save_id = None if self.checkpoint.manifest is None else self.checkpoint.manifest.id
        return [save_id, self.entry_keys, [(key, spec.shape, dtype_name(spec.dtype)) for key, spec in specs]]


def plan_weights(destination: Destination, checkpoint: Checkpoint, strict: bool) -> LoadPlan:
    live, global_view = destination.live, destination.global_view
    checkpoint = pretrained.as_model_has_it(checkpoint, global_view, live)
    source = checkpoint.weights
    base_prefix = transformers_models.base_prefix(live)
    match = match_keys(global_view.whole, checkpoint, base_prefix, transformers_models.obsolete_keys(live))
    match = match._replace(unexpected=[key for key in match.unexpected if not global_view.is_elsewhere(key)])
    entries = module_entries.plan_entries(destination.entries, checkpoint)
    entries = replace(entries, unexpected=[key for key in entries.unexpected if not global_view.is_elsewhere(key)])
    load_fit.require_names(match, entries, checkpoint, live, strict)
    own = match._replace(keys={name: keys for name, keys in match.keys.items() if name in destination.tensors})
    replaced = load_fit.buffers_to_replace(own, destination.catalog, live, checkpoint)
    load_fit.require_tensors_fit(own, replaced, destination.catalog, live, checkpoint)
    model_state.refuse_opaque({name: destination.pieces[name] for name in own.keys})

    reads = {}  # by key: one stored tensor may fill two that are no longer tied
    digests = checkpoint.saved_digests
    for name, data in entries.saved.items():
        for key in nested_values.tensor_keys(data):
            reads[key] = ReadItem(StoredRegion.whole(source, key), global_view.replicas(name), digests.get(key), name)
    copies = []
    for name, keys in own.keys.items():
        piece = destination.pieces[name]
        for key in keys:
            stored = StoredRegion.whole(source, key) if name in replaced else StoredRegion(source, key, piece.region)
            reads[key] = ReadItem(stored, piece.replicas, digests.get(key), name)
        if name not in replaced:
            copies += [CopyItem(source, keys[0], target) for target in destination.targets(name)]
    return LoadPlan(
        destination=destination,
        checkpoint=checkpoint,
        match=match,
        weight_reads=list(reads.values()),
        copies=copies,
        replacements=[BufferReplacement(refs, match.keys[name][0]) for name, refs in replaced.items()],
        entries=entries,
        entry_keys=list(entries.saved),
        missing_entries=entries.missing,
    )


def with_schedulers(plan: LoadPlan, scheduler: Any, restores_options: bool) -> LoadPlan:
    manifest = plan.checkpoint.manifest
    saved = [] if manifest is None else manifest.schedulers
    schedulers = open_schedulers(plan.destination.live, plan.destination.tensors, scheduler)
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
    params = plan.destination.optimizer_params
    saved_names = plan.saved_names
    group_updates = group_options.plan_options(
        manifest, params, saved_names, plan.destination.plan, plan.schedule_updates, winner
    )
    state = plan_state(manifest.optimizer, params, saved_names, group_updates)

    reads = {}
    for tensor in state.tensors:
        whole_shape = tuple(tensor.described.shape) if isinstance(tensor.described, WholeField) else None
        reads[tensor.key] = _state_read(
            plan, source, tensor.key, tensor.param.name, tensor.param.for_state, whole_shape
        )
    master_copies = []
    for param in params:
        if param.name not in state.states or not state.states[param.name].master:
            continue
        key = state_key(saved_names[param.name], MASTER)
        reads[key] = _state_read(plan, source, key, param.name, param.held)
        # Whatever is stepped in more precision than the saved weights have takes the saved master copy instead.
        saved_dtype = plan.checkpoint.weights.specs[saved_names[param.name]].dtype
        if param.held.stepped.element_size() > saved_dtype.itemsize:
            targets = plan.destination.targets(param.name)
            master_copies += [CopyItem(source, key, target) for target in targets if target.data.dtype != saved_dtype]
    return replace(
        plan,
        copies=plan.copies + master_copies,
        state=state,
        state_reads=list(reads.values()),
        group_updates=group_updates,
        option_notes=[note for group_update in group_updates for note in group_update.notes],
    )


def _state_read(
    plan: LoadPlan, source: Source, key: str, name: str, held: OptimizerParam, whole_shape: Shape | None = None
) -> ReadItem:
    """A state tensor is laid out like its parameter, unless it has a `whole_shape` of its own."""
    shape = plan.destination.catalog[name].shape if whole_shape is None else whole_shape
    manifest = plan.checkpoint.manifest
    if manifest is None or key not in source.specs or source.specs[key].shape != shape:
        raise damaged_manifest(f"The manifest of {source.title}", f"the optimizer files hold no {key} of shape {shape}")
    stepped = held.stepped_piece()
    region = stepped.region
    if whole_shape is not None:
        region = Region.whole(whole_shape) if held.keeps_state else Region.flat(math.prod(whole_shape), 0, 0)
    return ReadItem(StoredRegion(source, key, region), stepped.replicas, manifest.optimizer_digests.get(key), name)
