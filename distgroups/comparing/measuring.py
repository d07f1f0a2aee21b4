"""Fill in one step of this rank's record, from the tensors as they are at each moment of it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import numpy as np
import torch
from torch.optim import Optimizer

from distgroups.backends.hooks.gradients import uses_tf32
from distgroups.comparing.record import MAX_PASSES, Batch, Precision, Record, Step, own_magnitudes, own_sketches
from distgroups.comparing.samples import Delivery
from distgroups.comparing.tensors import Slot, Tensors
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.pieces import Piece
from distgroups.sharding.sketch import SIZE, Sketch, seed_of, sketch

_PRECISIONS: dict[torch.dtype, Precision] = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_FINEST_FIRST: tuple[Precision, ...] = ("fp32", "tf32", "fp16", "bf16")


def note_precision(record: Record, dtype: torch.dtype, uses_tf32: bool = False) -> None:
    precision = _PRECISIONS.get(dtype, "tf32" if uses_tf32 else "fp32")
    record.precision = max(record.precision, precision, key=_FINEST_FIRST.index)


class Measurement:
    """Nothing here is collective, but to read a DTensor's gradient that has yet to be summed."""

    def __init__(self, record: Record, number: int, is_reference: bool) -> None:
        self.step = Step(number)
        self.passes: list[Sketch | None] = []  # of each backward pass, summed over the tensors
        self.order: dict[str, None] = {}  # in which the tensors got their gradients
        self.engine_scale: float | None = None  # by which an engine has multiplied the loss of this pass
        self._record = record
        self._is_reference = is_reference
        self._from_autograd: dict[str, Sketch] = {}
        self._before_clipping: set[str] = set()  # the tensors whose gradients were taken there

    @property
    def has_clipped(self) -> bool:
        """Since the last backward pass began."""
        return bool(self._before_clipping)

    def begin_pass(self, ranks: Ranks) -> None:
        is_kept = not self._is_reference and ranks.size * (len(self.passes) + 1) <= MAX_PASSES
        self.passes.append(np.zeros(SIZE) if is_kept else None)
        self._before_clipping.clear()

    def from_autograd(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is None:
            return
        self.order.setdefault(name)
        note_precision(self._record, gradient.dtype, uses_tf32(gradient))
        if type(gradient) is not torch.Tensor:  # under tensor parallelism, no rank has the pass's whole gradient
            self.passes[-1] = None
        elif self._is_reference and self.engine_scale is not None:
            term = sketch(Piece.whole(gradient), seed_of(name)) / self.engine_scale
            self._from_autograd[name] = self._from_autograd.get(name, 0.0) + term
        elif self.passes[-1] is not None:
            self.passes[-1] += sketch(Piece.whole(gradient), seed_of(name))

    def before_clipping(self, tensors: Tensors, params: list[torch.Tensor] | None, ranks: Ranks) -> None:
        ids = None if params is None else set(map(id, params))
        slots = [slot for slot in tensors.stepped_slots() if ids is None or id(slot.param) in ids]
        self._take_gradients(tensors, slots, 1 / tensors.gradient_scale(), ranks)
        self._before_clipping.update(slot.name for slot in slots)

    def take_weights(self, tensors: Tensors, ranks: Ranks) -> None:
        for name, weight in own_sketches(tensors.weights(tensors.slots), ranks).items():
            self.step.tensor(name).weight = weight

    def before_step(self, tensors: Tensors, is_engines: bool, ranks: Ranks) -> None:
        """`tensors` know only the optimizer that is about to step."""
        slots = tensors.stepped_slots()
        if not slots:
            return
        scale = 1 / (tensors.gradient_scale() * tensors.stepped[id(slots[0].param)].adapter.pending_loss_scale())
        self._take_gradients(tensors, slots, scale, ranks)
        clipped_slots = [slot for slot in slots if slot.name in self._before_clipping]
        clipped = own_sketches(tensors.gradients(clipped_slots), ranks, scale)
        options = {}
        for slot in slots:
            adapter, held = tensors.stepped[id(slot.param)]
            key = id(adapter), held.group_index
            if key not in options:
                options[key] = adapter.options(held.group_index)
            tensor = self.step.tensor(slot.name)
            tensor.options = options[key]
            if not is_engines:
                tensor.clipped = clipped.get(slot.name, tensor.gradient)
            elif slot.name in self._from_autograd:  # so that a fault of the engine is not repeated in the reference
                tensor.gradient = self._from_autograd[slot.name]
            if slot.name in self._record.tensors:
                facts = self._record.tensors[slot.name]
                facts.optimizer = type(adapter.delegate(held.group_index)).__name__
                facts.group = adapter.group_title(held.group_index)

    def inside_engines_step(self, tensors: Tensors, optimizer: Optimizer, ranks: Ranks) -> None:
        for name, clipped in own_sketches(tensors.gradients_being_used(optimizer), ranks).items():
            self.step.tensor(name).clipped = clipped

    def after_step(self, tensors: Tensors, ranks: Ranks) -> None:
        for name, weight in own_sketches(tensors.weights(tensors.stepped_slots()), ranks).items():
            tensor = self.step.tensor(name)
            if tensor.weight is not None:
                tensor.update = weight - tensor.weight

    def take_batches(self, deliveries: list[Delivery], ranks: Ranks) -> None:
        for micro_step, (gradient, delivery) in enumerate(itertools.zip_longest(self.passes, deliveries)):
            batch = Batch(ranks.rank, micro_step, gradient=gradient)
            if delivery is not None:
                batch.samples = tuple(one for note in delivery.notes for one in note.fingerprints)
                batch.tokens = delivery.tokens
            self.step.batches.append(batch)

    def _take_gradients(self, tensors: Tensors, slots: Iterable[Slot], scale: float, ranks: Ranks) -> None:
        for named_piece in tensors.gradients(slot for slot in slots if slot.name not in self._before_clipping):
            name = named_piece[0]
            self.step.tensor(name).gradient = own_sketches([named_piece], ranks, scale)[name]
            self.step.tensor(name).magnitudes = own_magnitudes([named_piece], ranks, scale)[name]
