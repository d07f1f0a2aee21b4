"""Whole tensors: no wrapper, DDP, and the wrappers that change only names."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from distgroups.backends.libraries.torchao_internals import unwrapped
from distgroups.backends.models.adapter import Adapter, Handling, HiddenParameters, Stage
from distgroups.backends.models.spread import Spread, only_this_rank
from distgroups.backends.models.transformers_stages import stage_of
from distgroups.backends.upstream import imported_class, reads
from distgroups.sharding.pieces import Piece

_CHECKPOINTING = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
_REPLICATE = "torch.distributed._composable.replicate"
_TRANSFORMERS = "transformers.modeling_utils"

# The segments that wrappers of any backend add to a name.
FABRIC = "lightning.fabric.wrappers"
WRAPPER_SEGMENTS = frozenset({"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


class PlainAdapter(Adapter):
    def __init__(self, hidden_parameters: HiddenParameters) -> None:
        super().__init__(hidden_parameters)
        self._ddp_wrappers: list[DistributedDataParallel] = []
        self._replicated_in_place: dict[int, Spread] = {}  # by the id of each parameter under `replicate()`
        self._unwrapped = Spread.unmanaged(replicas=None)
        self._stage: Stage | None = None

    def module_types(self) -> tuple[type, ...]:
        return (
            DistributedDataParallel,
            nn.DataParallel,
            imported_class("torch._dynamo.eval_frame", "OptimizedModule"),
            imported_class(_CHECKPOINTING, "ActivationWrapper"),
            imported_class(_REPLICATE, "DDP"),
            imported_class(FABRIC, "_FabricModule"),
            imported_class(_TRANSFORMERS, "PreTrainedModel"),
        )

    @reads("torch")
    def visit(self, module: Any) -> nn.Module | None:
        if isinstance(module, imported_class(_REPLICATE, "DDP")):
            self._add_replicated_in_place(module)
            return None
        if isinstance(module, imported_class(_TRANSFORMERS, "PreTrainedModel")):
            self._stage = self._stage or stage_of(module)
            return None
        if isinstance(module, DistributedDataParallel):
            self._ddp_wrappers.append(module)
        if isinstance(module, DistributedDataParallel | nn.DataParallel):
            return module.module
        if isinstance(module, imported_class(_CHECKPOINTING, "ActivationWrapper")):
            return module._checkpoint_wrapped_module
        if isinstance(module, imported_class(FABRIC, "_FabricModule")):
            return module._forward_module
        # accelerate's regional compile shadows `_orig_mod` with the uncompiled model; either will do.
        return module._orig_mod

    def owns(self, tensor: torch.Tensor) -> bool:
        return True

    def name(self, tensor: torch.Tensor) -> str:
        return "ddp" if id(tensor) in self._in_ddp else "plain"

    def piece(self, tensor: torch.Tensor) -> Piece:
        return Piece.whole(unwrapped(tensor), self.spread(tensor).replicas)

    def spread(self, tensor: torch.Tensor) -> Spread:
        return self._in_ddp.get(id(tensor)) or self._replicated_in_place.get(id(tensor), self._unwrapped)

    def handling(self, tensor: torch.Tensor) -> Handling:
        return Handling(is_wrapped=id(tensor) in self._in_ddp)

    def reduces_gradient(self, tensor: torch.Tensor) -> bool:
        # Trainer hooks what was added to a model after `from_pretrained` had sharded it, such as adapters.
        return len(self.spread(tensor).holders) > 1 or "_replicated_grad_hook_registered" in tensor.__dict__

    @reads("torch")
    def broadcast_buffers(self) -> list[torch.Tensor]:
        wrappers = [ddp for ddp in self._ddp_wrappers if ddp.broadcast_buffers]
        named = [(ddp, name, buffer) for ddp in wrappers for name, buffer in ddp.module.named_buffers()]
        return [buffer for ddp, name, buffer in named if name not in ddp.parameters_to_ignore]

    def splits_batch(self) -> bool:
        return any(ddp.process_group.size() > 1 for ddp in self._ddp_wrappers)

    def stage(self) -> Stage | None:
        return self._stage

    def _add_replicated_in_place(self, module: nn.Module) -> None:
        """`replicate()` makes its DDP at the first forward pass. Until then it has only the arguments for that."""
        state = sys.modules[_REPLICATE].replicate.state(module)
        if state.has_initialized:
            process_group = state._ddp.process_group
            managed = set(map(id, state._param_list))
        else:
            mesh = state._init_kwargs.get("device_mesh")
            process_group = state._init_kwargs.get("process_group") if mesh is None else mesh.get_group()
            _, ignored_modules = state._init_args
            ignored = {id(param) for one in ignored_modules for param in one.parameters()}
            managed = set(map(id, module.parameters())) - ignored
        spread = Spread.copied(self._ranks_of(process_group), process_group or dist.group.WORLD)  # type: ignore[arg-type]
        self._replicated_in_place.update(dict.fromkeys(managed, spread))

    @functools.cached_property
    @reads("torch")
    def _in_ddp(self) -> dict[int, Spread]:
        """By the id of each parameter inside a DDP wrapper."""
        spreads = {}
        ignored = Spread.unmanaged(replicas=only_this_rank())
        for ddp in self._ddp_wrappers:
            managed = Spread.copied(self._ranks_of(ddp.process_group), ddp.process_group)
            is_local_sgd = any(getattr(hook, "__name__", "") == "post_localSGD_hook" for hook, _ in ddp._comm_hooks)
            if is_local_sgd or len(managed.holders) == 1:
                managed = managed._replace(process_groups=(), batch_groups=())
            reduced_late = set(map(id, ddp._delay_all_reduce_params))  # DDP lists these as ignored too
            for name, param in ddp.module.named_parameters():
                is_ignored = name in ddp.parameters_to_ignore and id(param) not in reduced_late
                spreads[id(param)] = ignored if is_ignored else managed
        return spreads
