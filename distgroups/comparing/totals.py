"""Join the ranks' records into one. Sketches go through one all-reduce, and each description through the store once."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from distgroups.comparing.record import MAX_PASSES, Batch, RandomState, Record, Step, Tensor, TensorStep
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.hashes import short_hash
from distgroups.sharding.all_to_all import AllToAll
from distgroups.sharding.sketch import MAGNITUDES, SIZE
from distgroups.sharding.transfer import BUCKET_BYTES

_SUMMED = {"weight": SIZE, "gradient": SIZE, "clipped": SIZE, "update": SIZE, "magnitudes": len(MAGNITUDES)}


def add_up(own: Record, ranks: Ranks, device: torch.device | None = None) -> Record:
    """Collective. The first rank gets the whole record. Ranks may hold other tensors, as a pipeline's stages do.

    The steps of `own` are emptied on the way, so that a rank never holds two records.
    NCCL needs this rank's `device`, unless the script has set it.
    """
    numbers = sorted(map(int, _union({str(step.number): None for step in own.steps}, ranks)))
    facts = _union({name: dataclasses.asdict(tensor) for name, tensor in own.tensors.items()}, ranks)
    lines: dict[Any, str] = own.lines
    whole = Record(
        ranks=own.ranks,
        accumulation=own.accumulation,
        precision=own.precision,
        tensors={name: Tensor(**{**fields, "shape": tuple(fields["shape"])}) for name, fields in facts.items()},
        lines=_union(lines, ranks),
        batch_dependence=list(_union(dict.fromkeys(own.batch_dependence), ranks)),
        not_compared=list(_union(dict.fromkeys(own.not_compared), ranks)),
        unseen=list(_union(dict.fromkeys(own.unseen), ranks)),
        follows=own.follows,
        model=own.model,
        backends=tuple(_union(dict.fromkeys(own.backends), ranks)),
        versions=own.versions,
    )
    own_steps = {step.number: step for step in own.steps}
    for number in numbers:
        own_step = own_steps.get(number, Step(number))
        step = _describe(own_step, ranks, device)
        _add_sketches(own_step, step, ranks, device)
        whole.steps.append(step)
    return whole


def _union(own: dict[Any, Any], ranks: Ranks) -> dict[Any, Any]:
    """Every rank's keys, each with the value of the first rank that has it. Of ranks with the same keys, one sends."""
    senders = ranks.reduce(short_hash(sorted(own)), _first_with_each_value)
    return dict(ranks.reduce(own if ranks.rank in senders else {}, _first_value_of_each_key))


def _first_with_each_value(values: dict[int, str]) -> list[int]:
    first: dict[str, int] = {}
    for rank in sorted(values):
        first.setdefault(values[rank], rank)
    return list(first.values())


def _first_value_of_each_key(parts: dict[int, dict[str, Any]]) -> list[tuple[str, Any]]:
    union: dict[str, Any] = {}
    for rank in sorted(parts):
        for key, value in parts[rank].items():
            union.setdefault(key, value)
    return list(union.items())


def _describe(own: Step, ranks: Ranks, device: torch.device | None) -> Step:
    """The whole step, without its sketches."""
    step = Step(own.number)
    step.tensors = {name: TensorStep() for name in _union(dict.fromkeys(own.tensors), ranks)}
    step.buffers = {name: np.zeros(SIZE) for name in _union(dict.fromkeys(own.buffers), ranks)}
    settings = {name: [one.options, one.applied_lr] for name, one in own.tensors.items() if one.options}
    for name, (options, applied_lr) in _union(settings, ranks).items():
        step.tensors[name].options = options
        step.tensors[name].applied_lr = applied_lr
    message = {
        "batches": [[batch.rank, batch.micro_step, batch.samples, batch.tokens] for batch in own.batches],
        "random": [dataclasses.asdict(state) for state in own.random],
        "is_skipped": own.is_skipped,
    }
    for part in _passes_of_all(message, ranks, device):
        for rank, micro_step, samples, tokens in part["batches"]:
            step.batches.append(Batch(rank, micro_step, tuple(samples), tokens))
        step.random += [RandomState(**state) for state in part["random"]]
        step.is_skipped |= part["is_skipped"]
    return step


def _passes_of_all(message: dict[str, Any], ranks: Ranks, device: torch.device | None) -> list[dict[str, Any]]:
    """Each rank needs a few, to add up their sketches. Many go to the first alone: all would read all, in the store."""

    def if_few(messages: dict[int, Any]) -> list[Any] | None:
        are_few = sum(len(one["batches"]) for one in messages.values()) <= MAX_PASSES
        return [messages[rank] for rank in sorted(messages)] if are_few else None

    few = ranks.reduce(message, if_few)
    if few is not None:
        return few
    if ranks.size == 1:
        return [message]
    return AllToAll(None, BUCKET_BYTES, device).gather_objects(message, ranks.members[0])


def _add_sketches(own: Step, step: Step, ranks: Ranks, device: torch.device | None) -> None:
    """A row for each sketch that some rank may have. Its last column counts the ranks that do."""
    fields = [(holder, field) for holder, field, _ in _fields(own, step)]
    rows = np.zeros((len(fields) + len(step.buffers), SIZE + 1))
    terms = itertools.chain((term for _, _, term in _fields(own, step)), map(own.buffers.get, step.buffers))
    for row, term in zip(rows, terms, strict=True):
        if term is not None:
            row[: len(term)] = term
            row[-1] = 1
    own.tensors.clear()
    rows = ranks.all_reduce_floats(rows, device)
    for (holder, field), row in zip(fields, rows[: len(fields)], strict=True):
        if row[-1]:
            setattr(holder, field, row[: _SUMMED[field]].copy())
    step.buffers = dict(zip(step.buffers, rows[len(fields) :, :SIZE].copy(), strict=True))


def _fields(own: Step, step: Step) -> Iterator[tuple[TensorStep | Batch, str, np.ndarray | None]]:
    """Each field of the whole step that is a sum, with this rank's term of it."""
    for name, tensor in step.tensors.items():
        for field in _SUMMED:
            yield tensor, field, getattr(own.tensors.get(name), field, None)
    if len(step.batches) <= MAX_PASSES:  # above that, only the first rank has any
        own_passes = {(batch.rank, batch.micro_step): batch.gradient for batch in own.batches}
        for batch in step.batches:
            yield batch, "gradient", own_passes.get((batch.rank, batch.micro_step))
