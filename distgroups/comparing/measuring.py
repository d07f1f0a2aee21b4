"""Fill in one step of this rank's record, from the tensors as they are at each moment of it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch.optim import Optimizer

from distgroups.backends.hooks.gradients import uses_tf32
from distgroups.comparing.record import MAX_PASSES, Batch, Precision, Record, Step
from distgroups.comparing.samples import Delivery
from distgroups.comparing.tensors import Slot, Tensors
from distgroups.comparing.terms import Group, Terms, own_magnitudes, own_term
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

    def __init__(self, record: Record, terms: Terms, number: int, is_reference: bool) -> None:
        self.step = Step(number)  # its tensors and buffers go to `terms`
        self.passes: list[Sketch | None] = []  # of each backward pass, summed over the tensors
        self.order: dict[str, None] = {}  # in which the tensors got their gradients
        self.engine_scale: float | None = None  # by which an engine has multiplied the loss of this pass
        self._record = record
        self._terms = terms
        self._is_reference = is_reference
        self._from_autograd: set[str] = set()  # the tensors whose gradients were taken there
        self._before_clipping: set[str] = set()  # likewise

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
            earlier = self._terms.get(name, "gradient") if name in self._from_autograd else None
            self._terms.put(name, "gradient", term if earlier is None else earlier + term)
            self._from_autograd.add(name)
        elif self.passes[-1] is not None:
            self.passes[-1] += sketch(Piece.whole(gradient), seed_of(name))

    def before_clipping(self, tensors: Tensors, params: list[torch.Tensor] | None, ranks: Ranks) -> None:
        ids = None if params is None else set(map(id, params))
        slots = [slot for slot in tensors.stepped_slots() if ids is None or id(slot.param) in ids]
        self._take_gradients(tensors, slots, 1 / tensors.gradient_scale(), ranks)
        self._before_clipping.update(slot.name for slot in slots)

    def take_buffers(self, tensors: Tensors, ranks: Ranks) -> None:
        for name, piece in tensors.buffers():
            self._terms.put(name, "buffer", own_term(name, piece, ranks))

    def take_weights(self, tensors: Tensors, ranks: Ranks) -> None:
        for name, piece in tensors.weights(tensors.slots):
            self._terms.put(name, "weight", own_term(name, piece, ranks))

    def before_step(self, tensors: Tensors, is_engines: bool, ranks: Ranks) -> None:
        """`tensors` know only the optimizer that is about to step."""
        slots = tensors.stepped_slots()
        if not slots:
            return
        scale = 1 / (tensors.gradient_scale() * tensors.stepped[id(slots[0].param)].adapter.pending_loss_scale())
        self._take_gradients(tensors, slots, scale, ranks)
        if not is_engines:  # which clips inside its step
            self._take_clipped(tensors, slots, scale, ranks)

    def take_groups(self, tensors: Tensors, applied_rates: Mapping[int, float]) -> None:
        """As the optimizer is about to step. `applied_rates` are by the id of a parameter group."""
        names_by_group = defaultdict(list)
        for slot in tensors.stepped_slots():
            adapter, held = tensors.stepped[id(slot.param)]
            names_by_group[adapter, held.group_index].append(slot.name)
        for (adapter, index), names in names_by_group.items():
            applied_rate = applied_rates.get(id(adapter.param_groups[index]))
            self._terms.put_group(Group(adapter.options(index), applied_rate, names))
            optimizer, title = type(adapter.delegate(index)).__name__, adapter.group_title(index)
            for facts in filter(None, map(self._record.tensors.get, names)):
                facts.optimizer, facts.group = optimizer, title

    def inside_engines_step(self, tensors: Tensors, optimizer: Optimizer, ranks: Ranks) -> None:
        for name, piece in tensors.gradients_being_used(optimizer):
            self._terms.put(name, "clipped", own_term(name, piece, ranks))

    def after_step(self, tensors: Tensors, ranks: Ranks) -> None:
        for name, piece in tensors.weights(tensors.stepped_slots()):
            self._terms.put_update(name, own_term(name, piece, ranks))

    def take_batches(self, deliveries: list[Delivery], ranks: Ranks) -> None:
        for micro_step, (gradient, delivery) in enumerate(itertools.zip_longest(self.passes, deliveries)):
            batch = Batch(ranks.rank, micro_step, gradient=gradient)
            if delivery is not None:
                batch.samples = tuple(one for note in delivery.notes for one in note.fingerprints)
                batch.tokens = delivery.tokens
            self.step.batches.append(batch)

    def _take_gradients(self, tensors: Tensors, slots: Iterable[Slot], scale: float, ranks: Ranks) -> None:
        for name, piece in tensors.gradients(slot for slot in slots if slot.name not in self._before_clipping):
            if name not in self._from_autograd:  # so that a fault of the engine is not repeated in the reference
                self._terms.put(name, "gradient", own_term(name, piece, ranks, scale))
            self._terms.put(name, "magnitudes", own_magnitudes(piece, ranks, scale))

    def _take_clipped(self, tensors: Tensors, slots: list[Slot], scale: float, ranks: Ranks) -> None:
        for slot in slots:
            gradient = self._terms.get(slot.name, "gradient")
            if gradient is not None:
                self._terms.put(slot.name, "clipped", gradient)
        for name, piece in tensors.gradients(slot for slot in slots if slot.name in self._before_clipping):
            self._terms.put(name, "clipped", own_term(name, piece, ranks, scale))
