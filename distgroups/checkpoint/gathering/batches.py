"""The pairs that `update` is given, a batch at a time, and on every rank even if only one has them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from distgroups.base.errors import CheckpointError
from distgroups.checkpoint.format.tensor_files import TensorSpec, specs_from_json, specs_to_json
from distgroups.checkpoint.gathering.itinerary import BATCH_BYTES
from distgroups.checkpoint.gathering.under_way import Pair
from distgroups.checkpoint.stored.source import require_whole_tensors
from distgroups.sharding.all_to_all import AllToAll, text_as_tensor
from distgroups.sharding.pieces import host_memory

Batch = dict[str, torch.Tensor]


def in_batches(pairs: Iterable[Pair]) -> Iterator[Batch]:
    """The tensors are copies, since a stream may reuse one buffer for all."""
    batch: Batch = {}
    room = BATCH_BYTES
    for key, tensor in _checked(pairs):
        batch[key] = tensor.detach().clone()
        room -= tensor.nbytes
        if room <= 0:
            yield batch
            batch, room = {}, BATCH_BYTES
    if batch:
        yield batch


def broadcast_batch(batch: Batch, sender: int, wire: AllToAll) -> Batch:
    """Collective. The sender's batch."""
    is_sender = wire.rank == sender
    header = json.dumps(specs_to_json({key: TensorSpec.of(tensor) for key, tensor in batch.items()}))
    (length,) = wire.largest([len(header) if is_sender else 0])
    text = text_as_tensor(header if is_sender else " " * length)
    wire.broadcast([text], sender)
    if not is_sender:
        specs = specs_from_json(json.loads(bytes(host_memory(text))))
        batch = {key: spec.empty(wire.device) for key, spec in specs.items()}
    wire.broadcast(list(batch.values()), sender)
    return batch


def _checked(pairs: Iterable[Any]) -> Iterator[Pair]:
    seen = set()
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise CheckpointError(
                f"update takes pairs of a name and a tensor, and the stream gave a {type(pair).__name__}. "
                "For a model's own, pass named_parameters() or state_dict()."
            )
        key, tensor = pair
        require_whole_tensors({key: tensor})
        if key in seen:
            raise CheckpointError(f"The stream gives {key} twice. Give each name once.")
        seen.add(key)
        yield key, tensor
