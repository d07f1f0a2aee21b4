"""A model with its wrappers looked through, and the adapter for each of its tensors."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from distgroups.backends.libraries.torch_internals import unsharded_class
from distgroups.backends.models.adapter import (
    Adapter,
    Handling,
    HiddenParameters,
    ModuleNode,
    Stage,
    StageTie,
    TensorRef,
)
from distgroups.backends.models.deepspeed import DeepSpeedAdapter
from distgroups.backends.models.dtensor import DTensorAdapter
from distgroups.backends.models.fsdp1 import Fsdp1Adapter
from distgroups.backends.models.fsdp1_flat import FlatParameterAdapter
from distgroups.backends.models.plain import PlainAdapter
from distgroups.backends.models.spread import Spread
from distgroups.base.errors import ConfigError
from distgroups.sharding.pieces import Piece, Shape

# A tensor belongs to the first that owns it. The last owns whatever is left.
ADAPTERS: tuple[type[Adapter], ...] = (
    DTensorAdapter,
    FlatParameterAdapter,
    Fsdp1Adapter,
    DeepSpeedAdapter,
    PlainAdapter,
)


class _ModuleClass(NamedTuple):
    visitors: list[Adapter]  # several, if FSDP2 has sharded a checkpointing wrapper
    unsharded: type


class LiveModel:
    """A snapshot: make a new one after the model is wrapped, stepped or changed.

    `parameters`, `buffers` and `modules` are by name, with no wrapper's segments in the names.
    """

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise ConfigError(f"Expected a torch.nn.Module, got {type(model).__name__}.")
        self._hidden_parameters: HiddenParameters = defaultdict(dict)
        self.adapters = [make(self._hidden_parameters) for make in ADAPTERS]
        self.parameters: dict[str, TensorRef] = {}
        self.buffers: dict[str, TensorRef] = {}
        self.modules: dict[str, nn.Module] = {}
        self._classes: dict[type, _ModuleClass] = {}
        self.root = self._walk(model, "", "")

    def adapter(self, tensor: torch.Tensor) -> Adapter:
        """The adapter that answers questions about this tensor. One model can mix several."""
        for adapter in self.adapters:
            if adapter.owns(tensor):
                break
        return adapter

    def shape(self, tensor: torch.Tensor) -> Shape:
        return self.adapter(tensor).shape(tensor)

    def piece(self, tensor: torch.Tensor) -> Piece:
        return self.adapter(tensor).piece(tensor)

    def spread(self, tensor: torch.Tensor) -> Spread:
        return self.adapter(tensor).spread(tensor)

    def handling(self, tensor: torch.Tensor) -> Handling:
        return self.adapter(tensor).handling(tensor)

    def splits_tie(self, tie: Sequence[TensorRef]) -> bool:
        return any(adapter.splits_tie(tie) for adapter in self.adapters)

    def is_unreduced(self, tensor: torch.Tensor) -> bool:
        """Whether the model is data parallel, and yet no wrapper sums this parameter's gradient."""
        return self._splits_batch and not self.adapter(tensor).reduces_gradient(tensor)

    @functools.cached_property
    def _splits_batch(self) -> bool:
        return any(adapter.splits_batch() for adapter in self.adapters)

    def is_broadcast(self, buffer: torch.Tensor) -> bool:
        """Whether a wrapper overwrites this rank's copy with the lowest rank's at each forward pass."""
        return id(buffer) in self._broadcast_buffers

    @functools.cached_property
    def _broadcast_buffers(self) -> set[int]:
        return {id(buffer) for adapter in self.adapters for buffer in adapter.broadcast_buffers()}

    def pipeline_stage(self) -> int | None:
        return None if self._stage is None else self._stage.number

    def stage_ties(self) -> dict[str, StageTie]:
        return {} if self._stage is None else self._stage.ties

    @functools.cached_property
    def _stage(self) -> Stage | None:
        stages = (adapter.stage() for adapter in self.adapters)
        return next((stage for stage in stages if stage is not None), None)

    def free_gathered(self) -> None:
        """Call before writing to pieces."""
        if torch.cuda.is_initialized():  # a queued copy, or another stream, may have yet to read them
            device = self.accelerator_device()
            torch.cuda.synchronize(device if device is not None and device.type == "cuda" else None)
        for adapter in self.adapters:
            adapter.free_gathered()

    def gather_again(self, ranks: frozenset[int]) -> None:
        """Call on all of `ranks`, once they have written to their pieces."""
        for adapter in self.adapters:
            adapter.gather_again(ranks)

    def accelerator_device(self) -> torch.device | None:
        """The device of the parameters, unless they are all on the CPU or on meta."""
        devices = (ref.tensor.device for ref in self.parameters.values())
        return next((device for device in devices if device.type not in ("cpu", "meta")), None)

    def _walk(self, module: nn.Module, name: str, attribute: str) -> ModuleNode:
        module_class = self._classes.get(type(module)) or self._learn_class(type(module))
        for adapter in module_class.visitors:
            inner = adapter.visit(module)
            if inner is not None:
                return self._walk(inner, name, attribute)
        self.modules[name] = module
        prefix = f"{name}." if name else ""
        parameters = self._record_parameters(module, prefix)
        if module._buffers:
            self._record_buffers(module, prefix)
        children = []
        for child_attribute, child in module._modules.items():
            if child is not None:
                node = self._walk(child, prefix + child_attribute, child_attribute)
                if node.parameters or node.children:
                    children.append(node)
        return ModuleNode(name, attribute, module, module_class.unsharded, parameters, children)

    def _learn_class(self, cls: type) -> _ModuleClass:
        visitors = [adapter for adapter in self.adapters if issubclass(cls, adapter.module_types())]
        self._classes[cls] = _ModuleClass(visitors, unsharded_class(cls))
        return self._classes[cls]

    def _record_parameters(self, module: nn.Module, prefix: str) -> list[TensorRef]:
        refs = []
        for attribute, tensor in self._real_parameters(module).items():
            if tensor is not None:
                ref = TensorRef(prefix + attribute, attribute, tensor, module)
                self.parameters[ref.name] = ref
                refs.append(ref)
        return refs

    def _real_parameters(self, module: nn.Module) -> Mapping[str, Any]:
        hidden = self._hidden_parameters.get(id(module))
        if not hidden:
            return module._parameters
        shown = dict(module._parameters.items())
        if hidden.keys() <= shown.keys():
            return shown | hidden
        # FSDP1 has taken some off the module altogether, so only it knows their order.
        return hidden | {attribute: tensor for attribute, tensor in shown.items() if attribute not in hidden}

    def _record_buffers(self, module: nn.Module, prefix: str) -> None:
        for attribute, buffer in module._buffers.items():
            if buffer is not None:
                persistent = attribute not in module._non_persistent_buffers_set
                self.buffers[prefix + attribute] = TensorRef(prefix + attribute, attribute, buffer, module, persistent)
