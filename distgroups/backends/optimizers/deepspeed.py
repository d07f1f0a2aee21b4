"""DeepSpeed's optimizers: which parameter sits where in their master copies and gradient buffers."""

from __future__ import annotations

import bisect
import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from distgroups.backends.models.autotp import AutoTp, are_even, runs_autotp
from distgroups.backends.optimizers.adapter import OptimizerAdapter, OptimizerParam
from distgroups.backends.upstream import imported_class, reads
from distgroups.base.errors import BackendError, require
from distgroups.base.patches import Patches
from distgroups.ranks.collectives import this_rank
from distgroups.ranks.sets import Replicas
from distgroups.sharding.pieces import AnyRegion, Piece, Region


def partition_piece(param: Any, tensor: torch.Tensor, autotp: AutoTp | None, offset: int = 0) -> Piece:
    """A ZeRO-3 parameter's partition, found at `offset` in `tensor`, without its padding."""
    size = param.ds_tensor.ds_numel
    start = size * dist.get_rank(param.ds_process_group)
    length = max(0, min(size, param.ds_numel - start))
    data = tensor.detach().narrow(0, offset, length)
    if autotp is None:
        return Piece(Region.flat(param.ds_numel, start, length), data, frozenset({this_rank()}))
    region = autotp.region(param, Region.flat(param.ds_numel, start, length))
    return Piece(region, data.view(region.sizes), autotp.partition_replicas(param))


class DeepSpeedOptimizer(OptimizerAdapter):
    """`wrapper` is DeepSpeed's object. It has rewritten the groups of the user's optimizer, which is `inner`."""

    steps_flat_tensors = True

    @reads("deepspeed")
    def __init__(self, wrapper: Any, steps_taken: int) -> None:
        super().__init__(wrapper.optimizer)
        self.wrapper = wrapper
        self._steps_taken = steps_taken
        self._autotp = AutoTp() if runs_autotp(wrapper) else None

    @functools.cached_property
    @reads("deepspeed")
    def params(self) -> list[OptimizerParam]:
        return list(self._find_params())

    @functools.cached_property
    @reads("deepspeed")
    def gradients(self) -> Mapping[int, Piece] | None:
        """The reduced gradients between backward and step, by parameter id. None if `.grad` holds them."""
        return self._find_gradients()

    @functools.cached_property
    def has_stepped(self) -> bool:
        # While it starts, it may step once with zero gradients, to create the state.
        return self._steps_taken > 0 or any(count > 1 for count in self.step_counts.values())

    def _find_gradients(self) -> Mapping[int, Piece] | None:
        return None

    @reads("deepspeed")
    def loss_scale(self) -> float:
        return float(self.wrapper.loss_scale)

    def add_step_pre_hook(self, patches: Patches, hook: Callable[[], Any]) -> None:
        # A hook on the inner optimizer would come too late: by then the gradients are unscaled or freed.
        def step_after_hook(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            hook()
            return step(*args, **kwargs)

        patches.wrap(self.wrapper, "step", step_after_hook)


class Zero3Optimizer(DeepSpeedOptimizer):
    """Each parameter is partitioned by itself, and a sub-group's partitions lie in a row in one master copy."""

    def _find_params(self) -> Iterator[OptimizerParam]:
        for sub_group, params in enumerate(self.wrapper.fp16_groups):
            master = self.wrapper.fp32_partitioned_groups_flat[sub_group]
            group_index = self.wrapper.sub_group_to_group_id[sub_group]
            offset = 0
            for param in params:
                piece_in = functools.partial(partition_piece, param, autotp=self._autotp, offset=offset)
                yield OptimizerParam(param, group_index, master, piece_in)
                offset += param.ds_tensor.ds_numel

    @reads("deepspeed")
    def why_state_unreadable(self) -> str | None:
        if self.wrapper.swap_optimizer:
            return "ZeRO-3 keeps the optimizer on NVMe"
        if self.wrapper.offload_optimizer and self.wrapper.partial_offload != 1:
            return "a partial offload (offload_optimizer.ratio) splits the state between two optimizers"
        return None

    def _find_gradients(self) -> Mapping[int, Piece]:
        # The partitions keep their old contents after a step. Newer releases count a backward pass late.
        has_run_backward = self.wrapper.micro_step_id > 0 or getattr(self.wrapper, "_epilogue_ran_this_backward", False)
        return _Zero3Gradients(self.wrapper, self._autotp) if has_run_backward else {}


class _Zero3Gradients(Mapping[int, Piece]):
    """By parameter id. Each is found when it is asked for, so that there is never a copy of more than one."""

    def __init__(self, wrapper: Any, autotp: AutoTp | None) -> None:
        self._wrapper = wrapper
        self._autotp = autotp
        self._params = {id(param): param for param in itertools.chain(*wrapper.fp16_groups)}

    @reads("deepspeed")
    def __getitem__(self, param_id: int) -> Piece:
        param = self._params[param_id]
        if self._wrapper.swap_optimizer:  # it comes from NVMe, through a buffer that is used again
            return partition_piece(param, self._wrapper.get_local_fp32_grad_for_param(param), self._autotp)
        # Despite its name, this is the gradient where it lies and in the dtype that it has.
        partition, _ = self._wrapper._get_fp32_grad_state_partition(param, release_swap_buffers=False)
        return partition_piece(param, partition, self._autotp)

    def __iter__(self) -> Iterator[int]:
        return iter(self._params)

    def __len__(self) -> int:
        return len(self._params)


class _Overlap(NamedTuple):
    """The part of a parameter that lies in this rank's partition of its group."""

    param: torch.Tensor
    region: AnyRegion  # in the parameter
    offset: int  # in the partition
    replicas: Replicas

    def piece_in(self, partition: torch.Tensor) -> Piece:
        data = partition.detach().narrow(0, self.offset, self.region.numel)
        return Piece(self.region, data.view(self.region.sizes), self.replicas)

    def in_whole(self, autotp: AutoTp, is_even: bool) -> _Overlap:
        """The same, where the parameter may be one of AutoTP's shards."""
        is_partitioned = self.replicas is not None
        replicas = autotp.partition_replicas(self.param, is_even) if is_partitioned else autotp.replicas(self.param)
        return self._replace(region=autotp.region(self.param, self.region), replicas=replicas)


class _FlatGroupsOptimizer(DeepSpeedOptimizer):
    """A group's parameters lie in a row in one flat tensor, and each rank has a master copy of one range of it."""

    @abstractmethod
    def _flattened_params(self, group_index: int) -> Sequence[torch.Tensor]:
        """In the flat tensor's order. `_hp_mapping` will not do: it ignores `round_robin_gradients`."""

    @abstractmethod
    def _masters(self) -> Sequence[torch.Tensor]:
        """One for each group. `param_groups` will not do: while ZeRO steps a group, it shows no other there."""

    def _param_starts(self, group_index: int) -> Iterable[int]:
        return itertools.accumulate((param.numel() for param in self._flattened_params(group_index)), initial=0)

    def _partition_number(self, group_index: int) -> int:
        return dist.get_rank(self.wrapper.real_dp_process_group[group_index])

    def _master_replicas(self) -> Replicas:
        return frozenset({this_rank()})

    def _master(self, group_index: int) -> torch.Tensor:
        return self._masters()[group_index]

    def _overlaps(self, group_index: int) -> Iterator[_Overlap]:
        partition_size = self._master(group_index).numel()
        partition_start = partition_size * self._partition_number(group_index)
        replicas = self._master_replicas()
        params = self._flattened_params(group_index)
        is_even = self._autotp is None or are_even(params)
        for param, param_start in zip(params, self._param_starts(group_index)):  # noqa: B905
            start = max(param_start, partition_start)
            end = min(param_start + param.numel(), partition_start + partition_size)
            if start < end:
                region = Region.flat(param.numel(), start - param_start, end - start)
                overlap = _Overlap(param, region, start - partition_start, replicas)
            else:
                overlap = _Overlap(param, Region.flat(param.numel(), 0, 0), 0, replicas)
            if self._autotp is not None:
                overlap = overlap.in_whole(self._autotp, is_even)
            yield overlap

    def _find_params(self) -> Iterator[OptimizerParam]:
        for group_index in range(len(self._masters())):
            for overlap in self._overlaps(group_index):
                yield OptimizerParam(overlap.param, group_index, self._master(group_index), overlap.piece_in)

    def _gradients_in(self, chunks_of: Callable[[int], Sequence[torch.Tensor]]) -> dict[int, Piece]:
        """`chunks_of` gives a group's gradient partition as tensors in a row. No parameter straddles two."""
        found = {}
        for group_index in range(len(self.param_groups)):
            chunks = chunks_of(group_index)
            if not chunks:
                continue
            starts = list(itertools.accumulate((chunk.numel() for chunk in chunks), initial=0))
            for overlap in self._overlaps(group_index):
                number = bisect.bisect_right(starts, overlap.offset) - 1
                in_chunk = overlap._replace(offset=overlap.offset - starts[number])
                found[id(overlap.param)] = in_chunk.piece_in(chunks[number].reshape(-1))
        return found


class Zero12Optimizer(_FlatGroupsOptimizer):
    """ZeRO stages 1 and 2."""

    def _flattened_params(self, group_index: int) -> Sequence[torch.Tensor]:
        return self.wrapper.round_robin_bit16_groups[group_index]

    def _masters(self) -> Sequence[torch.Tensor]:
        return self.wrapper.single_partition_of_fp32_groups

    @reads("deepspeed")
    def norms_summed_over_stages(self) -> int | None:
        return len(self._masters()) if getattr(self.wrapper, "compute_grad_norm", True) else None

    def _param_starts(self, group_index: int) -> Iterable[int]:
        if hasattr(self.wrapper, "round_robin_bit16_offsets"):  # releases that may pad between parameters
            return self.wrapper.round_robin_bit16_offsets[group_index]
        return super()._param_starts(group_index)

    def _find_gradients(self) -> dict[int, Piece]:
        if self.wrapper.cpu_offload:  # it only queues their copies to the host, and waits for those in its step
            require("deepspeed").get_accelerator().synchronize()
        return self._gradients_in(self._gradient_chunks)

    def _gradient_chunks(self, group_index: int) -> Sequence[Any]:
        if not self.wrapper.cpu_offload:
            return self.wrapper.averaged_gradients.get(group_index) or []
        has_run_backward = self.wrapper.micro_step_id >= 0
        return [self._master(group_index).grad] if has_run_backward else []


class Bf16Optimizer(_FlatGroupsOptimizer):
    """Stage 1 in bf16, with gradients accumulated in fp32."""

    def _flattened_params(self, group_index: int) -> Sequence[torch.Tensor]:
        return self.wrapper.bf16_groups[group_index]

    def _masters(self) -> Sequence[torch.Tensor]:
        return self.wrapper.fp32_groups_flat_partition

    def _find_gradients(self) -> dict[int, Piece]:
        return self._gradients_in(self._gradient_chunks)

    def _gradient_chunks(self, group_index: int) -> Sequence[torch.Tensor]:
        has_run_backward = any(self.wrapper.fp32_groups_has_gradients[group_index])
        return [self.wrapper.fp32_groups_gradient_flat_partition[group_index]] if has_run_backward else []

    def loss_scale(self) -> float:
        return 1.0


class _Stage0Optimizer(DeepSpeedOptimizer):
    """Stage 0 in half precision: every rank has whole master copies."""

    def masters_match_weights(self) -> bool:
        # While it starts, it steps the master copies once with zero gradients, to create the state.
        return self._steps_taken > 0

    @reads("deepspeed")
    def loss_scale(self) -> float:
        scaler = getattr(self.wrapper, "loss_scale_config", self.wrapper)
        return float(scaler.cur_scale)

    @reads("deepspeed")
    def unapplied_loss_scale(self) -> float | None:
        """The engine scales the loss only for a `ZeROOptimizer`. A script that sets the scale applies it itself."""
        scaled_by_engine = imported_class("deepspeed.runtime.base_optimizer", "ZeROOptimizer")
        is_applied = isinstance(self.wrapper, scaled_by_engine) or getattr(self.wrapper, "custom_loss_scaler", False)
        return None if is_applied or self.loss_scale() == 1 else self.loss_scale()


class FusedStage0Optimizer(_Stage0Optimizer, _FlatGroupsOptimizer):
    """One flat master copy for each group."""

    def _flattened_params(self, group_index: int) -> Sequence[torch.Tensor]:
        return self.wrapper.fp16_groups[group_index]

    def _masters(self) -> Sequence[torch.Tensor]:
        return self.wrapper.fp32_groups_flat

    def _partition_number(self, group_index: int) -> int:
        return 0

    def _master_replicas(self) -> Replicas:
        return None


class UnfusedStage0Optimizer(_Stage0Optimizer):
    """One master copy for each parameter, in its shape."""

    steps_flat_tensors = False

    def _find_params(self) -> Iterator[OptimizerParam]:
        for group_index, params in enumerate(self.wrapper.fp16_groups):
            for param, master in zip(params, self.wrapper.fp32_groups[group_index], strict=True):
                piece_in = Piece.whole if self._autotp is None else functools.partial(self._autotp.piece, param)
                yield OptimizerParam(param, group_index, master, piece_in)

    def norms_summed_over_stages(self) -> int:
        return sum(not param_group.get("moe") for param_group in self.param_groups)


class UnknownDeepSpeedOptimizer(DeepSpeedOptimizer):
    """A class that is not in `_ADAPTERS`. A subclass may keep its state anywhere, as SuperOffload's does."""

    def why_params_unknown(self) -> str:
        name = "ZenFlow" if _runs_zenflow(self.wrapper) else type(self.wrapper).__name__
        return f"distgroups does not know where DeepSpeed's {name} keeps its tensors"

    def _find_params(self) -> Iterator[OptimizerParam]:
        return iter(())

    def _find_gradients(self) -> dict[int, Piece]:
        return {}

    def loss_scale(self) -> float:
        raise BackendError(f"{self.why_params_unknown()}, so its loss scale cannot be told.")


# By the module and the name of DeepSpeed's class. A subclass does not match.
_ADAPTERS: dict[tuple[str, str], type[DeepSpeedOptimizer]] = {
    ("deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3"): Zero3Optimizer,
    ("deepspeed.runtime.zero.stage_1_and_2", "DeepSpeedZeroOptimizer"): Zero12Optimizer,
    ("deepspeed.runtime.bf16_optimizer", "BF16_Optimizer"): Bf16Optimizer,
    ("deepspeed.runtime.fp16.fused_optimizer", "FP16_Optimizer"): FusedStage0Optimizer,
    ("deepspeed.runtime.fp16.unfused_optimizer", "FP16_UnfusedOptimizer"): UnfusedStage0Optimizer,
}


def adapt_deepspeed_optimizer(optimizer: Any, steps_taken: int = 0) -> DeepSpeedOptimizer | None:
    """None if it is not one of DeepSpeed's wrappers."""
    if not isinstance(optimizer, imported_class("deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer")):
        return None
    if _runs_zenflow(optimizer):
        return UnknownDeepSpeedOptimizer(optimizer, steps_taken)
    cls = type(optimizer)
    adapter_class = _ADAPTERS.get((cls.__module__, cls.__name__), UnknownDeepSpeedOptimizer)
    return adapter_class(optimizer, steps_taken)


def _runs_zenflow(wrapper: Any) -> bool:
    """At stage 3 it is no subclass, but a switch that gives the usual class a second optimizer."""
    return bool(getattr(wrapper, "zenflow", False))
