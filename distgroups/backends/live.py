"""A model with its wrappers looked through, and the adapter for each of its tensors."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from distgroups._errors import ConfigError
from distgroups._pieces import Piece, Shape
from distgroups.backends import zero_optimizer
from distgroups.backends.adapter import Adapter, LiveOptimizer, Originals, Slot, loaded
from distgroups.backends.deepspeed import DeepSpeed, expert_group, refuse_inner_module
from distgroups.backends.dtensor import DTensors, unsharded_class
from distgroups.backends.fsdp1 import Fsdp1
from distgroups.backends.plain import Plain


@dataclass(slots=True, eq=False)
class Node:
    """A module that holds tensors, itself or further down. A shared module has a node for each name."""

    name: str
    key: str  # the last segment of the name
    module: Any
    cls: Any  # as it was before any backend subclassed it
    unit: int  # identifies the FSDP1 wrapper around it
    sites: list[Site]
    children: list[Node]

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()


class Site(NamedTuple):
    """One name of a parameter or buffer."""

    name: str
    attribute: str
    tensor: torch.Tensor
    module: nn.Module
    unit: int
    persistent: bool = True


class LiveModel:
    """A snapshot: make a new one after the model is wrapped, stepped or changed."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise ConfigError(f"Expected a torch.nn.Module, got {type(model).__name__}.")
        self._originals: Originals = defaultdict(dict)
        self._deepspeed = DeepSpeed()
        self._fsdp1 = Fsdp1(self._originals)
        # In order of precedence; the last owns whatever is left.
        self._adapters: tuple[Adapter, ...] = (DTensors(self._originals), self._fsdp1, self._deepspeed, Plain())
        self._visitors: dict[type, tuple[list[Adapter], type]] = {}
        self.parameters: dict[str, Site] = {}
        self.buffers: dict[str, Site] = {}
        self.root = self._walk(model, "", "", 0)

    def _walk(self, module: nn.Module, name: str, key: str, unit: int) -> Node:
        visitors, cls = self._visitors.get(type(module)) or self._meet(type(module))
        for adapter in visitors:  # several, if FSDP2 has sharded a checkpointing wrapper
            if (inner := adapter.visit(module)) is not None:
                return self._walk(inner, name, key, id(module) if adapter is self._fsdp1 else unit)
        prefix = name and name + "."
        sites = []
        params: Mapping[str, Any] = module._parameters
        if originals := self._originals.get(id(module)):
            # FSDP1 may have taken some off the module altogether, and then only it knows their order.
            params = {**({} if originals.keys() <= params.keys() else originals), **dict(params.items()), **originals}
        for attribute, tensor in params.items():
            if tensor is not None:
                sites.append(site := Site(prefix + attribute, attribute, tensor, module, unit))
                self.parameters[site.name] = site
        for attribute, buffer in module._buffers.items():
            if buffer is not None:
                persistent = attribute not in module._non_persistent_buffers_set
                self.buffers[prefix + attribute] = Site(prefix + attribute, attribute, buffer, module, unit, persistent)
        children = []
        for attribute, child in module._modules.items():
            if child is not None:
                node = self._walk(child, prefix + attribute, attribute, unit)
                if node.sites or node.children:
                    children.append(node)
        return Node(name, key, module, cls, unit, sites, children)

    def _meet(self, cls: type) -> tuple[list[Adapter], type]:
        visitors = [adapter for adapter in self._adapters if issubclass(cls, adapter.module_types())]
        self._visitors[cls] = visitors, unsharded_class(cls)
        return self._visitors[cls]

    def _adapter(self, tensor: torch.Tensor) -> Adapter:
        for adapter in self._adapters:
            if adapter.owns(tensor):
                break
        return adapter

    def backend(self, tensor: torch.Tensor) -> str:
        return self._adapter(tensor).name(tensor)

    def shape(self, tensor: torch.Tensor) -> Shape:
        return self._adapter(tensor).shape(tensor)

    def piece(self, tensor: torch.Tensor) -> Piece:
        return self._adapter(tensor).piece(tensor)

    def gradient(self, tensor: torch.Tensor) -> Piece | None:
        """This rank's piece of the gradient, still multiplied by `loss_scale`."""
        return self._adapter(tensor).gradient(tensor)

    def family(self, tensor: torch.Tensor) -> tuple[str, Hashable]:
        return self._adapter(tensor).family(tensor)

    def is_flat(self, tensor: torch.Tensor) -> bool:
        """Whether an optimizer would be handed this parameter without its shape."""
        if self._adapter(tensor) is self._deepspeed:
            return "ds_id" in tensor.__dict__ or zero_optimizer.kind_of(self._deepspeed.optimizer) not in (
                None,
                "unfused",
            )
        return self._adapter(tensor) is self._fsdp1 and tuple(tensor.shape) != self.shape(tensor)

    @staticmethod
    def required_options(tensor: torch.Tensor) -> dict[str, Any]:
        """What the backend needs to find in this parameter's optimizer group."""
        experts = expert_group(tensor)
        return {"moe": True, "name": experts} if experts else {}

    def release(self) -> None:
        """Call before writing to pieces."""
        for adapter in self._adapters:
            adapter.release()

    @property
    def accelerator(self) -> torch.device | None:
        """The device of the parameters, unless they are all on the CPU or on meta."""
        devices = (site.tensor.device for site in self.parameters.values())
        return next((device for device in devices if device.type not in ("cpu", "meta")), None)

    @property
    def before_first_step(self) -> bool:
        """Whether DeepSpeed has yet to take a step, or might."""
        return self._deepspeed.steps == 0

    @property
    def loss_scale(self) -> float:
        return self._deepspeed.loss_scale

    @property
    def stage(self) -> int | None:
        """This rank's pipeline stage, where the backend knows it."""
        return self._deepspeed.stage

    def tied_across_stages(self) -> dict[str, tuple[torch.Tensor, bool]]:
        return self._deepspeed.tied_across_stages()

    def optimizers(self, optimizer: Any) -> list[LiveOptimizer]:
        """Open one optimizer, a sequence or a mapping of them, or None."""
        if isinstance(optimizer, Mapping):
            optimizer = list(optimizer.values())
        several = optimizer if isinstance(optimizer, list | tuple) else [] if optimizer is None else [optimizer]
        return [self._open(self.stepper(one)) for one in several]

    def stepper(self, optimizer: Any) -> Any:
        """The object whose `step` really applies the gradients."""
        wrappers = (
            loaded("accelerate.optimizer", "AcceleratedOptimizer"),
            loaded("lightning.pytorch.core.optimizer", "LightningOptimizer"),
        )
        while isinstance(optimizer, wrappers):
            optimizer = optimizer.optimizer
        engines = self._deepspeed.optimizer
        if zero_optimizer.kind_of(engines) and engines.optimizer is optimizer:
            return engines  # the client's optimizer, whose groups the engine has rewritten
        if not zero_optimizer.kind_of(optimizer) and not isinstance(optimizer, torch.optim.Optimizer):
            raise ConfigError(f"Expected an optimizer, got {type(optimizer).__name__}.")
        return optimizer

    def masters(self, given: list[LiveOptimizer]) -> list[LiveOptimizer]:
        """The optimizers that keep master copies of the weights: those given, or else the engine's own."""
        if not given and zero_optimizer.kind_of(self._deepspeed.optimizer):
            given = [self._open(self._deepspeed.optimizer)]
        if not given and self._deepspeed.engine is None:
            refuse_inner_module(self.root.module, [site.tensor for site in self.parameters.values()])
        return [one for one in given if any(slot.key is not slot.param for slot in one.slots)]

    def _open(self, optimizer: Any) -> LiveOptimizer:
        if zero_optimizer.kind_of(optimizer):
            return zero_optimizer.open_optimizer(optimizer)
        slots = [
            Slot(param, index, param, functools.partial(self._piece_like, param))
            for index, group in enumerate(optimizer.param_groups)
            for param in group["params"]
        ]
        hidden = isinstance(optimizer, loaded("torch.distributed.optim", "ZeroRedundancyOptimizer"))
        return LiveOptimizer(optimizer, slots, unreachable="ZeroRedundancyOptimizer hides it" if hidden else None)

    def _piece_like(self, param: torch.Tensor, other: torch.Tensor) -> Piece:
        return self._adapter(param).piece_like(param, other)
