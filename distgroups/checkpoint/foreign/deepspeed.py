"""One tag's folder of DeepSpeed's `save_checkpoint`: any stage and rank count, with experts or pipeline stages."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from distgroups.base.errors import CheckpointError
from distgroups.base.text import name_ranks
from distgroups.checkpoint.foreign import deepspeed_pipelines, zero_partitions
from distgroups.checkpoint.foreign.contents import (
    ENGINE_COUNTERS,
    Contents,
    Group,
    expecting,
    storable,
    without_wrappers,
)
from distgroups.checkpoint.foreign.deepspeed_experts import Experts
from distgroups.checkpoint.foreign.pickles import read_archive
from distgroups.checkpoint.foreign.positions import Positions, StoredGroup
from distgroups.checkpoint.foreign.torch_optimizers import members_states, own_names, read_groups
from distgroups.checkpoint.foreign.zero_partitions import Partition
from distgroups.checkpoint.storage.interface import Storage
from distgroups.checkpoint.storage.locations import FileLocation
from distgroups.checkpoint.stored.tensors import StoredTensor

MODEL_FILE = re.compile(r"(?:zero_pp_rank_(?P<rank>\d+)_)?mp_rank_(?P<stage>\d+)_model_states\.pt")
_ZERO_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(?P<rank>\d+)_mp_rank_(?P<stage>\d+)_optim_states\.pt")
_EXPERT_OPTIMIZER_FILE = re.compile(r"expp_rank_(?P<rank>\d+)_mp_rank_(?P<stage>\d+)_optim_states\.pt")
_EXPERT_FILE = re.compile(r"(layer_\d+_)?expert_\d+_mp_rank_\d+_model_states\.pt")
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCALER_COUNTERS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
# All else in a model's file is the user's `client_state`.
_ENGINES_KEYS = re.compile(
    r"module|buffer_names|optimizer|(frozen_)?param_shapes|shared_params|frozen_param_fragments|lr_scheduler"
    r"|data_sampler|random_ltd|sparse_tensor_module_names|skipped_steps|global_(steps|samples)|[dm]p_world_size"
    r"|ds_\w+|num_experts|universal_checkpoint_info|checkpoint_parallel_dim\w+"
)


def read_contents(folder: Storage, positions: Positions) -> Contents:
    with expecting("a DeepSpeed checkpoint", folder.path()):
        return _Reader(folder, positions).read()


def read_group_names(folder: Storage) -> list[list[str]] | None:
    """The names in each flat tensor of ZeRO. None if the checkpoint does not list them."""
    files = _by_rank(folder, folder.list_files(), MODEL_FILE, stage=0)
    with expecting("a DeepSpeed checkpoint", folder.path()):
        shapes = read_archive(files[min(files)]).get("param_shapes") if files else None
        return [list(some) for some in shapes] if shapes else None


class _Reader:
    def __init__(self, folder: Storage, positions: Positions) -> None:
        self._folder = folder
        self._title = folder.path()
        self._files = list(folder.list_files())
        self._with_optimizer = positions.request.with_optimizer
        self._positions = positions
        self._loss_scale: dict[str, Any] = {}

    def read(self) -> Contents:
        stages = sorted({int(found["stage"]) for found in map(MODEL_FILE.fullmatch, self._files) if found})
        models = [read_archive(self._in_order(MODEL_FILE, stage, 1)[0]) for stage in range(stages[-1] + 1)]
        first = models[0]
        is_pipeline = first["module"] is None
        self._refuse_unknown_splits(first, is_pipeline, len(models))
        stage = first.get("ds_config", {}).get("zero_optimization", {}).get("stage", 0)
        contents = Contents(f"DeepSpeed at stage {stage} on {first['dp_world_size'] * len(models)} ranks")
        contents.weights = deepspeed_pipelines.read_layers(self._folder) if is_pipeline else dict(first["module"])
        # From stage 2 they are listed, unless it was saved with `exclude_frozen_parameters`.
        contents.lacks_frozen = stage >= 2 and first.get("frozen_param_shapes", {}) is None
        for name in filter(_EXPERT_FILE.fullmatch, self._files):
            contents.weights.update(read_archive(FileLocation(self._folder, name)))

        is_partitioned = any(name.startswith("zero_pp_rank") for name in filter(MODEL_FILE.fullmatch, self._files))
        if self._with_optimizer or is_partitioned or is_pipeline:
            experts = Experts(contents.weights, first.get("ds_config", {}))
            for number, model in enumerate(models):
                contents.groups += self._read_groups(model, number, experts, contents.weights, is_pipeline)
        if is_partitioned:
            self._fill_placeholders(contents, first)
        if is_pipeline:
            deepspeed_pipelines.name_tied_layers(contents, self._title)
        if not self._with_optimizer:
            contents.groups = []

        if first.get("lr_scheduler") is not None:
            contents.add_scheduler("lr_scheduler", first["lr_scheduler"])
        counters = {name: first[name] for name in _COUNTERS if name in first} | self._loss_scale
        contents.add_extra({"step": first["global_steps"], ENGINE_COUNTERS: counters})
        contents.add_extra({key: value for key, value in first.items() if not _ENGINES_KEYS.fullmatch(str(key))})
        return contents

    def _refuse_unknown_splits(self, model: Mapping[str, Any], is_pipeline: bool, file_count: int) -> None:
        is_sliced = deepspeed_pipelines.has_slices(self._files) if is_pipeline else file_count > 1
        if is_sliced or (model.get("mp_world_size", 1) > 1 and not is_pipeline):
            raise CheckpointError(
                f"{self._title} is split by tensor parallelism, or lacks the files of pipeline layers. "
                "It does not say along which dimension each tensor is cut, so it cannot be converted."
            )
        if model.get("ds_autoep_layers"):
            raise CheckpointError(f"{self._title} has experts that DeepSpeed's AutoEP placed, which is not supported.")

    def _in_order(self, pattern: re.Pattern[str], stage: int, count: int) -> list[FileLocation]:
        files = _by_rank(self._folder, self._files, pattern, stage)
        lost = [rank for rank in range(count) if rank not in files]
        if lost:
            raise CheckpointError(
                f"{self._title} lacks a file of {name_ranks(lost)} of mp_rank_{stage:02d}. "
                "If each node saved to its own disk, copy all their files into one folder."
            )
        return [files[rank] for rank in range(count)]

    def _read_groups(
        self, model: Mapping[str, Any], stage: int, experts: Experts, weights: Mapping[str, Any], is_pipeline: bool
    ) -> list[Group]:
        if model.get("param_shapes") is not None:
            return self._zero_groups(model, stage, experts)
        expert_files = _by_rank(self._folder, self._files, _EXPERT_OPTIMIZER_FILE, stage)
        if expert_files:
            files = self._in_order(_EXPERT_OPTIMIZER_FILE, stage, len(expert_files))
            optimizers = [read_archive(file)["optimizer"] for file in files]
        else:
            optimizers = [model["optimizer"]]
        if optimizers[0] is None:
            return []
        if "base_optimizer_state" in optimizers[0]:  # as a pipeline in bf16 has it
            if not self._with_optimizer:
                return []
            raise CheckpointError(
                "At stage 0 in bf16, DeepSpeed has put only the first rank's share of each optimizer into "
                f"{self._title}. Pass --no-optimizer."
            )
        if own_names(optimizers[0].get("optimizer_state_dict", optimizers[0])["param_groups"]) is None:
            if not self._with_optimizer:
                return []
            if is_pipeline or len(optimizers) > 1:
                raise CheckpointError(
                    f"At stage 0, {self._title} does not say which experts or layers its optimizers' state is for. "
                    "Resume it once with DeepSpeed and call distgroups.save, or pass --no-optimizer."
                )
        self._note_loss_scale(optimizers[0], optimizers[0])
        by_rank = [self._stage0_groups(optimizer, weights) for optimizer in optimizers]
        return [experts.join_unsharded(side_by_side) for side_by_side in zip(*by_rank, strict=True)]

    def _zero_groups(self, model: Mapping[str, Any], stage: int, experts: Experts) -> list[Group]:
        files = self._in_order(_ZERO_FILE, stage, model["dp_world_size"])
        saved = [read_archive(file)["optimizer_state_dict"] for file in files]
        if "loss_scaler" in saved[0]:
            self._note_loss_scale(saved[0], saved[0]["loss_scaler"].fields)
        shapes = model["param_shapes"]
        if "fp32_flat_groups" in saved[0]:
            saved = saved[: saved[0]["partition_count"]]
            if not self._with_optimizer:
                return zero_partitions.stage3_masters(saved, shapes, self._title)
            return zero_partitions.stage3_groups(saved, shapes, self._title)
        groups = []
        for index, its_shapes in enumerate(shapes):
            sharers = experts.sharers(len(saved), len(saved) // saved[0]["partition_count"][index])
            parts = [
                zero_partitions.stage12_group([saved[rank] for rank in ranks], index, its_shapes, self._title)
                for ranks in sharers
            ]
            groups.append(experts.join(parts))
        return groups

    def _stage0_groups(self, saved: Mapping[str, Any], weights: Mapping[str, Any]) -> list[Group]:
        """In half precision there are master copies: one for each parameter, or a flat one for each group."""
        if "optimizer_state_dict" not in saved:
            return read_groups([saved], self._positions, self._title)
        inner = saved["optimizer_state_dict"]
        if "fp32_groups" in saved:
            masters = saved["fp32_groups"]
            shapes = [[master.spec.shape for master in some] for some in masters]
            groups = read_groups([inner], self._positions, self._title, shapes)
            for group, some in zip(groups, masters, strict=True):
                for (name, member), master in zip(group.members.items(), some, strict=True):
                    group.members[name] = member._replace(master=master)
            return groups
        flats = saved["fp32_groups_flat"]
        stored_groups = [
            StoredGroup(numel=flat.spec.numel, weight_decay=param_group.get("weight_decay"))
            for param_group, flat in zip(inner["param_groups"], flats, strict=True)
        ]
        names = own_names(inner["param_groups"]) or self._positions.names(stored_groups, self._title)
        by_name = {without_wrappers(key): value for key, value in weights.items()}
        groups = []
        for param_group, its_names, flat in zip(inner["param_groups"], names, flats, strict=True):
            (state,) = members_states(inner, param_group)
            its_shapes = {name: by_name[without_wrappers(name)].spec.shape for name in its_names}
            members = zero_partitions.members_in_a_row([Partition(flat, state)], its_shapes, self._title)
            groups.append(Group(param_group, members))
        return groups

    def _note_loss_scale(self, optimizer: Mapping[str, Any], scaler: Mapping[str, Any]) -> None:
        if optimizer.get("dynamic_loss_scale"):
            self._loss_scale = storable({name: scaler[name] for name in _SCALER_COUNTERS if name in scaler})

    def _fill_placeholders(self, contents: Contents, model: Mapping[str, Any]) -> None:
        """At stage 3 a parameter's place in the state dict shows only its dtype."""
        values: dict[str, Any] = {
            name: member.master for group in contents.groups for name, member in group.members.items()
        }
        frozen = model.get("frozen_param_shapes") or {}
        if frozen:
            files = self._in_order(MODEL_FILE, 0, model["dp_world_size"])
            fragments = [read_archive(file)["frozen_param_fragments"] for file in files]
            for name, shape in frozen.items():
                values[name] = _join_fragments([some[name] for some in fragments], tuple(shape))
        placeholders = {without_wrappers(key): value for key, value in contents.weights.items()}
        filled = {}
        for name, value in values.items():
            key = without_wrappers(name)
            filled[key] = value.to(placeholders[key].spec.dtype)
        for alias, name in (model.get("shared_params") or {}).items():
            if without_wrappers(name) in filled:
                filled[without_wrappers(alias)] = filled[without_wrappers(name)]
        buffers = set(map(without_wrappers, model["buffer_names"]))
        contents.weights = {}
        for key, value in (placeholders | filled).items():
            if isinstance(value, StoredTensor) and value.spec.shape == (0,) and key not in buffers | filled.keys():
                contents.left_out.append(key)
            else:
                contents.weights[key] = value


def _join_fragments(fragments: Sequence[Any], shape: tuple[int, ...]) -> StoredTensor:
    first = fragments[0].spec
    joined = zero_partitions.side_by_side(shape, fragments, 0, first.numel)
    if any(one.spec != first for one in fragments) or first.numel * len(fragments) < joined.spec.numel:
        raise ValueError("the ranks' parts of a frozen parameter do not make it whole")
    return joined


def _by_rank(folder: Storage, names: Iterable[str], pattern: re.Pattern[str], stage: int) -> dict[int, FileLocation]:
    matches = (found for found in map(pattern.fullmatch, names) if found and int(found["stage"]) == stage)
    return {int(found["rank"] or 0): FileLocation(folder, found.string) for found in matches}
