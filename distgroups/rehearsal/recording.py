"""Make the record of a rehearsal's steps, on a rank or in the single process."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from distgroups.backends import LiveModel, open_optimizers
from distgroups.comparing.record import Batch, Record, Step, Tensor
from distgroups.comparing.terms import Group, Terms, own_magnitudes, own_term
from distgroups.comparing.totals import join_parts, leave_part
from distgroups.planning import Plan
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.pieces import Piece, dtype_name
from distgroups.sharding.sketch import SIZE, Sketch

_OPTIONS = ("lr", "weight_decay", "betas", "eps", "momentum")


class Recorder:
    def __init__(self, plan: Plan, model: nn.Module, optimizers: Any, ranks: Ranks, precision: str) -> None:
        tensors = {entry.name: Tensor.of(entry) for entry in plan.catalog}
        self._record = Record(ranks.size, precision="bf16" if precision == "bf16" else "fp32", tensors=tensors)
        self._terms = Terms()
        self._plan = plan
        self._model = model
        self._optimizers = optimizers
        self._ranks = ranks

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Around all of a step."""
        self._record.steps.append(Step(len(self._record.steps) + 1))
        for name, weight in self._weights().items():
            self._terms.put(name, "weight", weight)
        yield
        for name, weight in self._weights().items():
            self._terms.put_update(name, weight)
        self._terms.end_step()

    def note_pass(self, computing: nn.Module, rank: int, micro_step: int) -> None:
        """After the single process has made a rank's backward pass through `computing`."""
        params = self._plan.catalog.bind(computing)
        gradients = [(name, Piece.whole(param.grad)) for name, param in params.items() if param.grad is not None]
        so_far = sum((own_term(name, piece, self._ranks) for name, piece in gradients), np.zeros(SIZE))
        batches = self._record.steps[-1].batches
        earlier = sum(batch.gradient for batch in batches if batch.gradient is not None)
        batches.append(Batch(rank, micro_step, gradient=so_far - earlier))

    def note_gradients(self) -> None:
        """After the last backward pass, and before clipping."""
        live = LiveModel(self._model)
        names = self._names()
        for param, name in names.items():
            adapter = live.adapter(param)
            gradient = adapter.gradient(param)
            if gradient is not None:
                scale = 1 / adapter.gradient_scale(param)
                self._terms.put(name, "gradient", own_term(name, gradient, self._ranks, scale))
                self._terms.put(name, "magnitudes", own_magnitudes(gradient, self._ranks, scale))
        for optimizer in open_optimizers(live, self._optimizers):
            for held in optimizer.params:
                options = optimizer.options(held.group_index)
                kept = {key: options[key] for key in _OPTIONS if key in options}
                # No script scales the rate here. With one initial rate in all runs, any other rate is a fault.
                self._terms.put_group(Group({**kept, "initial_lr": 1.0}, None, [names[held.param]]))

    def leave_part(self, folder: Path, device: torch.device | None = None) -> None:
        """Collective."""
        leave_part(folder, self._record, self._terms, self._ranks, device)

    def record_of_one_process(self) -> Record:
        with tempfile.TemporaryDirectory() as folder:
            self.leave_part(Path(folder))
            return join_parts(Path(folder))

    def _names(self) -> dict[torch.Tensor, str]:
        return {param: name for name, param in self._plan.catalog.bind(self._model).items()}

    def _weights(self) -> dict[str, Sketch]:
        """A few steps are lost in the rounding of bf16 weights, so master copies are taken where there are any."""
        live = LiveModel(self._model)
        names = self._names()
        pieces = {name: live.piece(param) for param, name in names.items()}
        for optimizer in open_optimizers(live, self._optimizers):
            pieces.update({names[held.param]: held.stepped_piece() for held in optimizer.params if held.has_master})
        for name, piece in pieces.items():
            self._record.tensors[name].dtype = dtype_name(piece.data.dtype)
        return {name: own_term(name, piece, self._ranks) for name, piece in pieces.items()}
