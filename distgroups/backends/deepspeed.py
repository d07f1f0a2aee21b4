"""DeepSpeed's side of a model: the engine, ZeRO-3's partitions, experts and pipeline stages."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from distgroups._errors import BackendError, require
from distgroups._exchange import this_rank
from distgroups._pieces import Piece, Shape
from distgroups.backends import zero_optimizer
from distgroups.backends.adapter import Adapter, loaded, reads


def expert_group(tensor: Any) -> str | None:
    """The name that DeepSpeed's MoE requires of an expert's optimizer group."""
    return None if tensor.__dict__.get("allreduce", True) else tensor.group_name


@reads("torch")
def refuse_inner_module(module: nn.Module, params: list[torch.Tensor]) -> None:
    """Raise if an engine that the caller did not pass keeps master copies of these parameters."""
    marked = any(not {"_hp_mapping", "_z3_optimizer"}.isdisjoint(param.__dict__) for param in params)
    # Stage 0 marks no parameter, and keeps copies only of those in half precision. Every engine hooks its module.
    hooked = any(
        getattr(hook, "__module__", "") == "deepspeed.runtime.engine" for hook in module._forward_pre_hooks.values()
    )
    if marked or (hooked and any(param.requires_grad and param.element_size() == 2 for param in params)):
        raise BackendError("DeepSpeed keeps master copies of these weights. Pass the engine, not the module inside it.")


@reads("deepspeed")
def run_on_cpu() -> None:
    """Make DeepSpeed use CPU ranks without compiling anything."""
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    deepspeed = require("deepspeed")
    if (device := deepspeed.get_accelerator().device_name()) != "cpu":
        raise BackendError(f"DeepSpeed has already chosen {device}. Set DS_ACCELERATOR=cpu before importing it.")
    importlib.import_module("deepspeed.ops").__compatible_ops__["deepspeed_shm_comm"] = False


class DeepSpeed(Adapter):
    def __init__(self) -> None:
        super().__init__()
        self.engine: Any = None
        self.pipeline: Any = None
        self._partitioned: list[Any] = []

    @staticmethod
    def module_types() -> tuple[Any, ...]:
        return (
            loaded("deepspeed.runtime.engine", "DeepSpeedEngine"),
            loaded("deepspeed.runtime.pipe.module", "PipelineModule"),
        )

    @reads("deepspeed")
    def visit(self, module: Any) -> nn.Module | None:
        if isinstance(module, loaded("deepspeed.runtime.pipe.module", "PipelineModule")):
            self.pipeline = module
            return None
        self.engine = module
        return module.module

    @reads("deepspeed")
    def name(self, tensor: torch.Tensor) -> str:
        return f"zero{int(self.engine.zero_optimization_stage())}" if self.engine is not None else "zero3"

    def owns(self, tensor: torch.Tensor) -> bool:
        return self.engine is not None or "ds_id" in tensor.__dict__ or expert_group(tensor) is not None

    @reads("deepspeed")
    def shape(self, tensor: Any) -> Shape:
        return tuple(tensor.ds_shape if "ds_id" in tensor.__dict__ else tensor.shape)

    @reads("deepspeed")
    def piece(self, tensor: Any) -> Piece:
        if "ds_id" not in tensor.__dict__:
            return Piece.whole(tensor, self._holders(tensor))
        if tensor.ds_tensor.final_location == "nvme" or tensor.ds_tensor.dtype != tensor.dtype:
            raise BackendError(
                "ZeRO-3 keeps these parameters on NVMe or quantized, where their values cannot be read. "
                "Offload to the CPU instead, or pass values=False to verify."
            )
        self._partitioned.append(tensor)
        return zero_optimizer.partition_piece(tensor, tensor.ds_tensor)

    def piece_like(self, tensor: torch.Tensor, other: torch.Tensor) -> Piece:
        return Piece.whole(other, self._holders(tensor))

    def gradient(self, tensor: torch.Tensor) -> Piece | None:
        if self._gradients is None:
            return super().gradient(tensor)
        return self._gradients.get(id(tensor))

    def family(self, tensor: torch.Tensor) -> tuple[str, Hashable]:
        return expert_group(tensor) or "tensor", expert_group(tensor)

    @reads("deepspeed")
    def release(self) -> None:
        if self.engine is not None and self._partitioned:
            self.engine.empty_partition_cache()
        for param in self._partitioned:
            param.partition()
            param.ds_secondary_tensor = None

    @property
    def optimizer(self) -> Any:
        return None if self.engine is None else self.engine.optimizer

    @property
    def loss_scale(self) -> float:
        return zero_optimizer.loss_scale(self.optimizer)

    @property
    @reads("deepspeed")
    def steps(self) -> int:
        return 0 if self.engine is None else self.engine.global_steps

    @property
    @reads("deepspeed")
    def stage(self) -> int | None:
        return None if self.pipeline is None else self.pipeline.stage_id

    @reads("deepspeed")
    def tied_across_stages(self) -> dict[str, tuple[torch.Tensor, bool]]:
        """Each `TiedLayerSpec` weight by a label that all stages share, and whether this is its first copy."""
        ties = {} if self.pipeline is None else self.pipeline.tied_comms
        return {
            f"{key}.{name}": (tie["module"].get_parameter(name), tie["ranks"][0] == this_rank())
            for key, tie in ties.items()
            for name in tie["weight_attr"]
        }

    @functools.cached_property
    def _gradients(self) -> dict[int, Piece] | None:
        return zero_optimizer.gradients(self.optimizer)

    @reads("deepspeed")
    def _holders(self, tensor: torch.Tensor) -> frozenset[int] | None:
        experts = expert_group(tensor)
        if self.engine is None:  # an expert's replicas are not settled before `initialize`
            return frozenset({this_rank()})
        if not isinstance(tensor, nn.Parameter):
            return None
        if experts:
            return self.ranks_of(self.engine.expert_data_parallel_group[experts])
        return self.ranks_of(self.engine.seq_data_parallel_group)
