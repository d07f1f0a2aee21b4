"""Decide what a save will write, and into which files. Nothing here touches the storage."""

from __future__ import annotations

import json
import secrets
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from distgroups.backends import LiveModel, open_optimizers, peft_models, transformers_models
from distgroups.base.errors import CheckpointError, warn
from distgroups.catalog import Catalog
from distgroups.checkpoint import extra_data, model_state, module_entries, names, optimizer_state, schedule_records
from distgroups.checkpoint.adapters import AdapterFiles, plan_adapter
from distgroups.checkpoint.global_view import GlobalView
from distgroups.checkpoint.manifest import FORMAT_VERSION, Manifest, SavedOptimizer, SavedPlan, SavedScheduler
from distgroups.checkpoint.model_state import ShardedItem
from distgroups.checkpoint.optimizer_additions import with_additions
from distgroups.checkpoint.original_format import StoredWeights, plan_writing
from distgroups.checkpoint.placing import place
from distgroups.checkpoint.save_records import Records, join_records
from distgroups.checkpoint.stored.tilings import record_tiling
from distgroups.checkpoint.tensor_files import DTYPE_CODES
from distgroups.planning import Plan, catalog_of
from distgroups.sharding.layout import Layout
from distgroups.sharding.ranks import Ranks
from distgroups.sharding.tiles import Tiling


@dataclass(frozen=True, kw_only=True)
class SaveRequest:
    """The arguments of `save`."""

    plan_or_catalog: Plan | Catalog
    model: nn.Module
    path: str
    optimizer: Any
    scheduler: Any
    extra: Mapping[str, Any]
    trainable_only: bool
    original_format: bool
    allow_nan: bool
    max_file_bytes: int
    layout: Layout


@dataclass(frozen=True, kw_only=True)
class SavePlan:
    """The same on every rank, but for the pieces in the items and the entries."""

    request: SaveRequest
    catalog: Catalog  # of the whole model, if ranks hold different experts or stages
    live: LiveModel
    global_view: GlobalView
    weights: list[ShardedItem]  # as the model has them
    tilings: dict[str, Tiling]  # by name, those that are stored in another form
    weight_files: list[list[ShardedItem]]
    adapter: AdapterFiles | None
    optimizer_files: list[list[ShardedItem]]
    optimizer: SavedOptimizer | None
    schedulers: list[SavedScheduler]
    entries: dict[str, Any]  # the state dict's further entries, encoded. Only the first rank's are stored.
    entries_left_out: list[str]
    joined_plan: SavedPlan | None  # the ranks' plans together, if they hold different experts or stages

    @property
    def optimizer_items(self) -> list[ShardedItem]:
        return [item for file in self.optimizer_files for item in file]

    @property
    def items(self) -> list[ShardedItem]:
        """Each tensor that gets a digest. A key that the adapter shares with the weights is the same tensor."""
        adapter_items = [] if self.adapter is None else self.adapter.items
        return list({item.key: item for item in self.weights + self.optimizer_items + adapter_items}.values())


def plan_save(request: SaveRequest, ranks: Ranks) -> SavePlan:
    """Collective."""
    with ranks.fail_at_next_collective():
        if ranks.is_first:
            extra_data.require_plain_json(request.extra)
        if request.original_format and request.trainable_only:
            raise CheckpointError("original_format=True writes a whole model. Leave out it or trainable_only=True.")
        live = LiveModel(request.model)
        live_entries = module_entries.live_entries(live)  # first: a layer may unpack its weight when it is asked
        catalog = _with_unfrozen(catalog_of(request.plan_or_catalog), live)
        dense = model_state.dense_catalog(catalog, live)
    global_view = place(catalog, live, live_entries, request.layout, ranks)
    with ranks.fail_at_next_collective():
        frozen = {global_view.name(entry.name) for entry in catalog if request.trainable_only and not entry.trainable}
        weights = model_state.model_items(global_view.rename(dense), global_view.live, left_out=frozen)
        live_entries = global_view.entries(live_entries)
        frozen_entries = module_entries.of_frozen_weights(live_entries, frozen) if request.trainable_only else set()
        entries = module_entries.encode_entries(
            {key: live_entries[key] for key in live_entries if key not in frozen_entries}
        )
        module_entries.require_all_encoded(entries)

        parameters = {entry.name: live.parameters[entry.name].tensor for entry in catalog}
        optimizers = open_optimizers(live, request.optimizer)
        params = with_additions(global_view.params(optimizer_state.name_params(parameters, optimizers)))
        by_global_name = {global_view.name(name): tensor for name, tensor in parameters.items()}
        live_schedulers = schedule_records.open_schedulers(live, by_global_name, request.scheduler)
        records = Records(
            weights=weights,
            entries=entries.values,
            entries_left_out=sorted(frozen_entries),
            groups=optimizer_state.describe_groups(optimizers, params),
            schedulers=[schedule_records.record(one) for one in live_schedulers],
        )
    members = [param_group.names for param_group in records.groups]
    writes_adapter = bool(request.trainable_only) and peft_models.is_peft_model(live)
    options = [bool(request.original_format), bool(request.trainable_only), writes_adapter, request.optimizer is None]
    arguments = [request.path, request.max_file_bytes, options]
    global_view.require_same(arguments, [model_state.describe(weights), members], ranks)
    extra_data.warn_if_ranks_differ(request.extra, ranks)
    with ranks.fail_at_next_collective():  # a warning may be set to raise
        _warn_if_adapter_is_left_out(writes_adapter, global_view, ranks)

    plan = request.plan_or_catalog if isinstance(request.plan_or_catalog, Plan) else None
    records = join_records(records, entries.tensors, plan, global_view, ranks)
    whole, weights = global_view.whole, records.weights
    states = optimizer_state.gather_state(whole, params, ranks)
    adapter = plan_adapter(dense, live, ranks) if writes_adapter and not global_view.is_split else None
    with ranks.fail_together():
        stored = plan_writing(whole, live, weights) if request.original_format else StoredWeights(weights, {})
        weight_files = pack_files(stored.items, request.max_file_bytes) or [[]]
        optimizer_files = pack_files(optimizer_state.state_items(whole, params, states, ranks), request.max_file_bytes)
    return SavePlan(
        request=request,
        catalog=whole,
        live=live,
        global_view=global_view,
        weights=weights,
        tilings=stored.tilings,
        weight_files=weight_files,
        adapter=adapter,
        optimizer_files=optimizer_files,
        optimizer=None if request.optimizer is None else SavedOptimizer(groups=records.groups, state=states),
        schedulers=records.schedulers,
        entries=records.entries,
        entries_left_out=records.entries_left_out,
        joined_plan=records.plan,
    )


def _warn_if_adapter_is_left_out(wants_adapter: bool, global_view: GlobalView, ranks: Ranks) -> None:
    if wants_adapter and global_view.is_split and ranks.is_first:
        warn(
            f"{names.ADAPTER_WEIGHTS} is not written, since no rank has the whole model. "
            "Load this checkpoint into a whole one, and save that."
        )


def _with_unfrozen(catalog: Catalog, live: LiveModel) -> Catalog:
    """A parameter that is trainable now, or was when it was cataloged, may have been trained."""
    trainable_now = {name for name, ref in live.parameters.items() if ref.tensor.requires_grad}
    entries = [
        replace(entry, trainable=True) if entry.name in trainable_now and not entry.trainable else entry
        for entry in catalog
    ]
    return replace(catalog, entries=tuple(entries))


def pack_files(items: Iterable[ShardedItem], max_file_bytes: int) -> list[list[ShardedItem]]:
    """Fill files in order. A tensor that is larger than the limit gets a file to itself."""
    files: list[list[ShardedItem]] = []
    room = 0
    for item in items:
        if item.spec.dtype not in DTYPE_CODES:
            raise CheckpointError(f"{item.key} is {item.spec.dtype}, which safetensors cannot store. Cast it first.")
        if not files or item.spec.nbytes > room:
            files.append([])
            room = max_file_bytes
        files[-1].append(item)
        room -= item.spec.nbytes
    return files


def make_manifest(plan: SavePlan, digests: Mapping[str, str], nan_keys: list[str], ranks: Ranks) -> Manifest:
    request = plan.request
    saved_plan = plan.joined_plan
    if isinstance(request.plan_or_catalog, Plan) and not plan.global_view.is_split:
        saved_plan = SavedPlan.model_validate(json.loads(request.plan_or_catalog.to_json()))
    is_subgroup = dist.is_initialized() and ranks.size < dist.get_world_size()
    return Manifest(
        version=FORMAT_VERSION,
        id=secrets.token_hex(6),
        files=names.weight_files(len(plan.weight_files)),
        configs={},
        catalog=json.loads(plan.catalog.to_json()),
        plan=saved_plan,
        digests={item.key: digests[item.key] for item in plan.weights},
        trainable_only=bool(request.trainable_only),
        subgroup=ranks.members if is_subgroup else None,
        is_joined=plan.global_view.is_split,
        optimizer=plan.optimizer,
        optimizer_files=names.optimizer_files(len(plan.optimizer_files)),
        optimizer_digests={item.key: digests[item.key] for file in plan.optimizer_files for item in file},
        schedulers=plan.schedulers,
        extra=request.extra,
        entries=plan.entries,
        entries_left_out=plan.entries_left_out,
        nan_keys=nan_keys,
        tilings={name: record_tiling(tiling) for name, tiling in plan.tilings.items()},
        adapter_names={} if plan.adapter is None else plan.adapter.names,
    )


def config_files(plan: SavePlan) -> dict[str, str]:
    """The text of each file that `from_pretrained` wants beside the weights."""
    if plan.adapter is not None:
        return {names.ADAPTER_CONFIG: plan.adapter.config}
    if plan.request.trainable_only:  # with a config, from_pretrained would fill the rest with random values
        return {}
    bytes_by_dtype = Counter[torch.dtype]()
    for item in plan.weights:
        if item.spec.dtype.is_floating_point:
            bytes_by_dtype[item.spec.dtype] += item.spec.nbytes
    main_dtype = max(bytes_by_dtype, key=bytes_by_dtype.__getitem__, default=None)
    return transformers_models.config_files(plan.live, main_dtype)


def make_index(plan: SavePlan, save_id: str, file_names: list[str]) -> str | None:
    return index_text(plan.weight_files, save_id, file_names)


def index_text(weight_files: list[list[ShardedItem]], save_id: str, file_names: list[str]) -> str | None:
    """The text of the index that lists the weight files. None if `from_pretrained` finds the one by its name."""
    if file_names == [names.WEIGHTS]:
        return None
    weight_map = {item.key: name for name, file in zip(file_names, weight_files, strict=True) for item in file}
    metadata = {
        "total_size": sum(item.spec.nbytes for file in weight_files for item in file),
        names.SAVE_ID_KEY: save_id,
    }
    return json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2)
