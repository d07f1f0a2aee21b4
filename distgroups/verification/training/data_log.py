"""What a rank trains on: hashes of its first batches and losses, and the order of each pass over a sampler."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from distgroups.backends.hooks.training_events import Batch
from distgroups.backends.libraries.torch_internals import local_tensor
from distgroups.base.call_sites import Line, user_line
from distgroups.sharding.pieces import as_bytes, has_own_memory, host_memory
from distgroups.verification.training.samples import sample

_HASHED_ELEMENTS = 1 << 14
_HASHED_TENSORS = 16
_BATCHES_THAT_SHOW_TRAINING = 2  # a script may peek at one batch of a loader that it does not train on
_PASSES_REMEMBERED = 16


class StepData(NamedTuple):
    """Hashes of the first of each since the previous step. None if there was none, or it could not be read."""

    batch: str | None = None  # from a data loader
    model_input: str | None = None
    loss: str | None = None


@dataclass
class Epoch:
    """One pass over a shuffling `DistributedSampler`."""

    sampler: weakref.ref[Any]
    dataset_size: int
    replicas: int
    sampler_rank: int
    seed: int
    epoch: int
    first_batch: str | None
    line: Line | None
    batches_trained_on: int = 0

    @property
    def order(self) -> tuple[int, int]:
        return self.dataset_size, self.seed + self.epoch

    def has_same_batches(self, other: Epoch) -> bool:
        return self.first_batch is not None and self.first_batch == other.first_batch


class Repeat(NamedTuple):
    earlier: Epoch
    later: Epoch


class DataLog:
    def __init__(self) -> None:
        self.this_step = StepData()
        self.has_new_batch = False  # since the last backward pass
        self._epochs: dict[int, Epoch] = {}  # the current one of each iterator, by its id
        self._latest: Epoch | None = None  # that of the latest batch

    def fetched(self, batch: Batch, is_hashing: bool) -> None:
        self.has_new_batch = True
        if batch.is_first:
            self._epochs.pop(batch.iterator_id, None)
            if batch.sampler is not None:
                self._epochs[batch.iterator_id] = _epoch_of(batch.sampler, batch.data)
                self._epochs = dict(list(self._epochs.items())[-_PASSES_REMEMBERED:])
        self._latest = self._epochs.get(batch.iterator_id)
        if is_hashing and self.this_step.batch is None and torch.is_grad_enabled():
            self.this_step = self.this_step._replace(batch=_hash_of_batch(batch.data))

    def given_to_model(self, tensors: list[torch.Tensor]) -> None:
        self.this_step = self.this_step._replace(model_input=hash_tensors(tensors))

    def before_backward(self, loss: Any, is_hashing: bool) -> Epoch | None:
        """Returns the epoch that this pass shows to be one of training, if it is the first to."""
        if is_hashing and self.this_step.loss is None:
            self.this_step = self.this_step._replace(loss=hash_tensors(_tensors_in(loss)))
        if not self.has_new_batch or self._latest is None:
            return None
        self._latest.batches_trained_on += 1
        return self._latest if self._latest.batches_trained_on == _BATCHES_THAT_SHOW_TRAINING else None

    def end_step(self) -> StepData:
        ended, self.this_step = self.this_step, StepData()
        return ended


def find_repeat(earlier_epochs: Iterable[Epoch], epoch: Epoch) -> Repeat | None:
    """Another sampler may put other data in the same order, which does no harm."""
    for earlier in earlier_epochs:
        is_same_sampler = earlier.sampler() is not None and earlier.sampler() is epoch.sampler()
        if earlier.order == epoch.order and (is_same_sampler or earlier.has_same_batches(epoch)):
            return Repeat(earlier, epoch)
    return None


def _epoch_of(sampler: Any, first_batch: Any) -> Epoch:
    return Epoch(
        sampler=weakref.ref(sampler),
        dataset_size=len(sampler.dataset),
        replicas=sampler.num_replicas,
        sampler_rank=sampler.rank,
        seed=int(sampler.seed),
        epoch=int(sampler.epoch),
        first_batch=_hash_of_batch(first_batch),
        line=user_line(),
    )


def _hash_of_batch(data: Any) -> str | None:
    """Of its tensors on the host. To read the others would wait for their device."""
    return hash_tensors(tensor for tensor in _tensors_in(data) if tensor.is_cpu)


def _tensors_in(data: Any) -> Iterator[torch.Tensor]:
    if isinstance(data, torch.Tensor):
        yield data
    elif isinstance(data, Mapping):
        yield from _tensors_in(list(data.values()))
    elif isinstance(data, list | tuple):
        for item in data[:_HASHED_TENSORS]:
            yield from _tensors_in(item)


def hash_tensors(tensors: Iterable[torch.Tensor]) -> str | None:
    readable = [local for local in map(local_tensor, tensors) if has_own_memory(local) and local.numel()]
    if not readable:
        return None
    digest = hashlib.sha256()
    for tensor in readable[:_HASHED_TENSORS]:
        values = as_bytes(sample(tensor, _HASHED_ELEMENTS).cpu())
        digest.update(host_memory(values))
    return digest.hexdigest()[:12]
