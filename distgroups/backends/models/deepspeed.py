"""DeepSpeed's side of a model: the engine, ZeRO-3's partitions, AutoTP's shards, experts and pipeline stages."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from distgroups.backends.libraries.deepspeed_internals import warn_once_if_too_old
from distgroups.backends.models.adapter import Adapter, Handling, HiddenParameters, Stage, StageTie, TensorKind
from distgroups.backends.models.autotp import AutoTp, is_autotp_shard, whole_shape
from distgroups.backends.models.spread import Spread, only_this_rank
from distgroups.backends.optimizers.deepspeed import DeepSpeedOptimizer, adapt_deepspeed_optimizer, partition_piece
from distgroups.backends.upstream import imported_class, reads
from distgroups.base.errors import BackendError
from distgroups.base.patches import Patches
from distgroups.ranks.collectives import this_rank
from distgroups.ranks.sets import Replicas
from distgroups.sharding.pieces import Piece, Shape


class DeepSpeedAdapter(Adapter):
    def __init__(self, hidden_parameters: HiddenParameters) -> None:
        super().__init__(hidden_parameters)
        self._engine: Any = None
        self._pipeline: Any = None
        self._autotp: AutoTp | None = None
        self._partitions_handed_out: list[Any] = []

    def module_types(self) -> tuple[type, ...]:
        return (imported_class("deepspeed.runtime.engine", "DeepSpeedEngine"), _pipeline_class(), _autotp_layer_class())

    @reads("deepspeed")
    def visit(self, module: Any) -> nn.Module | None:
        warn_once_if_too_old()
        if isinstance(module, _pipeline_class()):
            self._pipeline = module
            return None
        if isinstance(module, _autotp_layer_class()):
            if self._autotp is None and module.tp_world_size > 1:
                self._autotp = AutoTp()
            return None
        if module.autotp_size() > 1:
            if module.has_moe_layers:
                raise BackendError(
                    "DeepSpeed's AutoTP together with its expert parallelism is not supported: "
                    "distgroups cannot tell which ranks hold the same expert. Use one of the two."
                )
            self._autotp = AutoTp()
        self._engine = module
        return module.module

    def owns(self, tensor: torch.Tensor) -> bool:
        if self._engine is not None or self._autotp is not None:
            return True
        return _is_partitioned(tensor) or _expert_group_name(tensor) is not None

    @reads("deepspeed")
    def name(self, tensor: torch.Tensor) -> str:
        if self._engine is None:
            return "zero3" if self._autotp is None or _is_partitioned(tensor) else "tp"
        return f"zero{int(self._engine.zero_optimization_stage())}"

    @reads("deepspeed")
    def shape(self, tensor: Any) -> Shape:
        if is_autotp_shard(tensor):
            return whole_shape(tensor)
        return tuple(tensor.ds_shape if _is_partitioned(tensor) else tensor.shape)

    @reads("deepspeed")
    def piece(self, tensor: Any) -> Piece:
        if not _is_partitioned(tensor):
            return self.piece_like(tensor, tensor)
        if tensor.ds_tensor.final_location == "nvme" or tensor.ds_tensor.dtype != tensor.dtype:
            raise BackendError(
                "ZeRO-3 keeps these parameters on NVMe or quantized, where their values cannot be read. "
                "Offload to the CPU instead, or pass values=False to verify."
            )
        self._partitions_handed_out.append(tensor)
        return partition_piece(tensor, tensor.ds_tensor, self._autotp)

    def piece_like(self, tensor: torch.Tensor, other: torch.Tensor) -> Piece:
        if self._autotp is not None and is_autotp_shard(tensor):
            return self._autotp.piece(tensor, other)
        return Piece.whole(other, self._replicas(tensor))

    def gradient(self, tensor: torch.Tensor) -> Piece | None:
        if self._optimizer is None or self._optimizer.gradients is None:
            return super().gradient(tensor)
        return self._optimizer.gradients.get(id(tensor))

    def gradient_scale(self, tensor: torch.Tensor) -> float:
        return 1.0 if self._optimizer is None else self._optimizer.loss_scale()

    def kind(self, tensor: torch.Tensor) -> TensorKind:
        name = _expert_group_name(tensor)
        return super().kind(tensor) if name is None else TensorKind(name, options=(("moe", True), ("name", name)))

    @reads("deepspeed")
    def spread(self, tensor: Any) -> Spread:
        copies = self._replicas(tensor)
        spread = Spread.unmanaged(copies)
        if _is_partitioned(tensor):
            spread = spread._replace(holders=self._ranks_of(tensor.ds_process_group), replicas=only_this_rank())
        elif copies is not None:
            spread = spread._replace(holders=copies)
        if self._engine is not None:
            data_groups: Any = (self._engine.seq_data_parallel_group or dist.group.WORLD,)
            shares_batch = self._engine.sequence_parallel_size > 1
            spread = spread._replace(process_groups=data_groups, batch_groups=() if shares_batch else data_groups)
        if self._autotp is not None and isinstance(tensor, nn.Parameter):
            process_groups = (*spread.process_groups, self._autotp.tensor_group)
            spread = spread._replace(holders=self._autotp.all_ranks, process_groups=process_groups)
            if _is_partitioned(tensor):
                spread = spread._replace(replicas=self._autotp.partition_replicas(tensor))
        return spread

    def handling(self, tensor: torch.Tensor) -> Handling:
        steps_flat_tensors = self._optimizer is not None and self._optimizer.steps_flat_tensors
        return Handling(
            is_flat=steps_flat_tensors or _is_partitioned(tensor) or is_autotp_shard(tensor),
            hides_sharding=is_autotp_shard(tensor),
            fills_missing_gradients=True,
        )

    @reads("deepspeed")
    def stage(self) -> Stage | None:
        if self._pipeline is None:
            return None
        ties = {}
        for key, tie in self._pipeline.tied_comms.items():
            for name in tie["weight_attr"]:
                ties[f"{key}.{name}"] = StageTie(tie["module"].get_parameter(name), tie["ranks"][0] == this_rank())
        return Stage(self._pipeline.stage_id, ties)

    def own_optimizer(self) -> DeepSpeedOptimizer | None:
        return self._optimizer

    @reads("torch")
    def require_wrapper(self, root: nn.Module, params: Sequence[torch.Tensor]) -> None:
        if self._engine is not None:
            return
        is_marked = any("_hp_mapping" in param.__dict__ or "_z3_optimizer" in param.__dict__ for param in params)
        # Stage 0 marks no parameter, and keeps copies only of those in half precision. Every engine hooks its module.
        hook_modules = [getattr(hook, "__module__", "") for hook in root._forward_pre_hooks.values()]
        trains_in_half_precision = any(param.requires_grad and param.element_size() == 2 for param in params)
        if is_marked or ("deepspeed.runtime.engine" in hook_modules and trains_in_half_precision):
            raise BackendError(
                "DeepSpeed keeps master copies of these weights. Pass the engine, not the module inside it."
            )

    @reads("deepspeed")
    def free_gathered(self) -> None:
        if self._engine is not None and self._partitions_handed_out:
            self._engine.empty_partition_cache()
        for param in self._partitions_handed_out:
            param.partition()
            param.ds_secondary_tensor = None

    @reads("deepspeed")
    def gather_again(self, ranks: frozenset[int]) -> None:
        # A step gathers the small parameters in their own dtype. A forward pass would round them to autocast's.
        if self._optimizer is None or not self._partitions_handed_out:
            return
        if not self._ranks_of(self._engine.seq_data_parallel_group) <= ranks:
            return
        self._optimizer.wrapper.checkpoint_event_epilogue()
        if self._engine.global_steps == 0 and self._engine.torch_autocast_enabled():
            _keep_gathered_until_step(self._optimizer)

    @functools.cached_property
    @reads("deepspeed")
    def _optimizer(self) -> DeepSpeedOptimizer | None:
        """None without an engine, and at stage 0 in fp32, where the engine steps the user's optimizer as it is."""
        if self._engine is None:
            return None
        return adapt_deepspeed_optimizer(self._engine.optimizer, self._engine.global_steps)

    @reads("deepspeed")
    def _replicas(self, tensor: torch.Tensor) -> Replicas:
        if self._autotp is not None:
            return self._autotp.replicas(tensor) if isinstance(tensor, nn.Parameter) else None
        if self._engine is None:  # an expert's replicas are not settled before `initialize`
            return only_this_rank()
        if not isinstance(tensor, nn.Parameter):
            return None
        expert_group_name = _expert_group_name(tensor)
        if expert_group_name is not None:
            return self._ranks_of(self._engine.expert_data_parallel_group[expert_group_name])
        return self._ranks_of(self._engine.seq_data_parallel_group)


def _keep_gathered_until_step(optimizer: DeepSpeedOptimizer) -> None:
    """A new engine, unlike the one that saved, would drop the small parameters between forward and backward."""
    patches = Patches()
    for param in optimizer.wrapper.persistent_parameters:
        if not param.is_external_param:
            patches.set_attribute(param, "is_external_param", True)
    # The hook stays, with nothing left to undo: torch does not let one remove itself.
    optimizer.inner.register_step_pre_hook(lambda *args: patches.undo())


def _pipeline_class() -> Any:
    return imported_class("deepspeed.runtime.pipe.module", "PipelineModule")


def _autotp_layer_class() -> Any:
    return imported_class("deepspeed.module_inject.layers", "TensorParallel_Layer")


def _is_partitioned(tensor: torch.Tensor) -> bool:
    """Whether ZeRO-3 or `zero.Init` has split the parameter among the ranks."""
    return "ds_id" in tensor.__dict__


def _expert_group_name(tensor: Any) -> str | None:
    """The name that DeepSpeed's MoE requires of an expert's optimizer group. None if it is no expert."""
    is_expert = not tensor.__dict__.get("allreduce", True)
    return tensor.group_name if is_expert else None
