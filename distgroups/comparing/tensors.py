"""A model's weights and gradients by canonical name, as this rank holds them at one moment."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from distgroups.backends import LiveModel, OptimizerAdapter, OptimizerParam, open_optimizers
from distgroups.backends.hooks.gradients import FlatMember, flat_members, member_name
from distgroups.backends.models.fsdp1 import allowing_flat_parameters
from distgroups.comparing.settings import CannotCompareError
from distgroups.sharding.pieces import Piece, Region, Shape, has_own_memory

NamedPieces = Iterator[tuple[str, Piece]]


class Slot(NamedTuple):
    """Where a named parameter is. FSDP1 may have merged it with others into `param`."""

    name: str
    shape: Shape
    param: torch.Tensor
    member: FlatMember | None = None

    def cut(self, piece: Piece) -> Piece:
        """Its part of a piece that is laid out like `param`."""
        if self.member is None:
            return piece
        numel, piece_start = torch.Size(self.shape).numel(), piece.region.start
        start = max(self.member.start, piece_start)
        length = max(0, min(self.member.start + numel, piece_start + piece.region.numel) - start)
        data = piece.data.narrow(0, start - piece_start if length else 0, length)
        return Piece(Region.flat(numel, start - self.member.start, length), data, piece.replicas)


class Stepped(NamedTuple):
    adapter: OptimizerAdapter
    held: OptimizerParam


class Tensors:
    """A snapshot, as `LiveModel` is. What an optimizer steps outside the model is called ``outside.N``."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer], stepping: Optimizer | None = None) -> None:
        """With `stepping`, only that optimizer's parameters count as stepped."""
        self.model = model
        with allowing_flat_parameters():
            self.live = LiveModel(model)
        self.stepped = self._stepped_by(optimizers)
        self.names: dict[int, str] = {}  # by parameter id
        params = {}
        for name, ref in self.live.parameters.items():
            if not ref.tensor.is_meta and self.names.setdefault(id(ref.tensor), name) == name:
                params[name] = ref.tensor
        outside = [one.held.param for one in self.stepped.values() if id(one.held.param) not in self.names]
        for number, param in enumerate(outside):
            self.names[id(param)] = f"outside.{number}"
            params[f"outside.{number}"] = param
        self.slots = [slot for name, param in params.items() for slot in self._slots_of(name, param)]
        if stepping is not None and len(optimizers) > 1:
            self.stepped = self._stepped_by([stepping])

    def _stepped_by(self, optimizers: Sequence[Optimizer]) -> dict[int, Stepped]:
        """By parameter id. Of optimizers that share a parameter, the last counts."""
        found = {}
        for adapter in open_optimizers(self.live, list(optimizers)):
            if adapter.why_state_unreadable() and adapter.steps_flat_tensors:
                raise CannotCompareError(f"{adapter.why_state_unreadable()}. Compare the job without that feature.")
            found.update({id(held.param): Stepped(adapter, held) for held in adapter.params})
        return found

    def stepped_slots(self) -> list[Slot]:
        return [slot for slot in self.slots if id(slot.param) in self.stepped and slot.param.requires_grad]

    def computed_with(self, slot: Slot) -> Piece:
        return slot.cut(self.live.piece(slot.param))

    def master(self, slot: Slot) -> Piece | None:
        stepped = self.stepped.get(id(slot.param))
        return slot.cut(stepped.held.stepped_piece()) if stepped and stepped.held.has_master else None

    def weights(self, slots: Iterable[Slot]) -> NamedPieces:
        """The master copies, where there are any. Weights that cannot be read, as quantized ones, are left out."""
        for slot in slots:
            piece = self.master(slot) or self.computed_with(slot)
            if has_own_memory(piece.data):
                yield slot.name, piece

    def gradients(self, slots: Iterable[Slot]) -> NamedPieces:
        """Still multiplied by `gradient_scale`."""
        for slot in slots:
            piece = self.live.adapter(slot.param).gradient(slot.param)
            if piece is not None:
                yield slot.name, slot.cut(piece)

    def gradient_scale(self) -> float:
        param = self.slots[0].param
        return self.live.adapter(param).gradient_scale(param)

    def gradients_being_used(self, optimizer: Optimizer) -> NamedPieces:
        """Inside an engine's step. Its optimizer then shows only the tensors that it is about to update."""
        shown = {id(tensor) for param_group in optimizer.param_groups for tensor in param_group["params"]}
        for slot in self.stepped_slots():
            held = self.stepped[id(slot.param)].held
            if id(held.stepped) in shown and held.stepped.grad is not None:
                yield slot.name, slot.cut(held.piece_in(held.stepped.grad))

    def group_of(self, slot: Slot) -> dict[str, Any]:
        adapter, held = self.stepped[id(slot.param)]
        return adapter.param_groups[held.group_index]

    def buffers(self, only_persistent: bool = False) -> NamedPieces:
        for name, ref in self.live.buffers.items():
            if not ref.tensor.is_meta and (ref.persistent or not only_persistent):
                piece = self.live.piece(ref.tensor)
                if has_own_memory(piece.data):
                    yield name, piece

    def _slots_of(self, name: str, param: torch.Tensor) -> Iterator[Slot]:
        if not self.live.handling(param).is_merged:
            yield Slot(name, self.live.shape(param), param)
            return
        for member in flat_members(param):
            yield Slot(member_name(name, member), member.shape, param, member)
