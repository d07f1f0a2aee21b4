"""The samples of each step: noted in the job, and served to the reference as one batch.

The samples themselves are kept, and not their indices. So a dataset may be a stream, be cut by rank, or be random.
"""

from __future__ import annotations

import hashlib
import io
import os
import pickle
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from distgroups.backends.hooks.loaders import Collate, Reading
from distgroups.comparing.settings import CannotCompareError, Feed, read_json, write_json
from distgroups.sharding.pieces import as_bytes, has_own_memory, host_memory

_MOST_WAITING = 1024  # batches of one iterator, before a backward pass. An evaluation has no end of them.
_IGNORED_LABEL = -100
_AGAINST = "To compare it with another launch, pass --against."


class Note(NamedTuple):
    """On one batch's samples."""

    fingerprints: tuple[str, ...]
    file: str | None = None  # that has them
    problem: str | None = None  # why none has


class Delivery(NamedTuple):
    """A batch that the script was given."""

    reading: Reading
    notes: list[Note]  # several, on the rank that fetches for all
    tokens: int | None


def take_note(folder: Path | None, samples: list[Any]) -> Note:
    """It runs in a loader's workers too."""
    if not isinstance(samples, list | tuple):
        return Note((), problem=f"the dataset gives its collate_fn a {type(samples).__name__}, and no list of samples")
    try:
        fingerprints = tuple(map(fingerprint, samples))
        if folder is None:
            return Note(fingerprints)
        path = folder / f"{os.urandom(12).hex()}.samples"
        with path.open("wb") as file:
            _Pickler(file).dump(list(samples))
    except Exception as error:
        return Note((), problem=f"the samples cannot be stored ({type(error).__name__}: {error})")
    return Note(fingerprints, path.name)


class SampleLog:
    """A batch belongs to the step in which the script is given it, if its iterator is one that training reads.

    That is an iterator whose batch was the last before a backward pass.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._waiting: dict[Reading, list[Delivery]] = defaultdict(list)  # since the last backward pass
        self._latest: Reading | None = None
        self._training: list[Reading] = []
        self._this_step: list[Delivery] = []
        self._others_this_step: set[Reading] = set()
        self._steps_with_other = Counter[Reading]()
        self._steps: list[list[Delivery]] = []
        self._passes: list[int] = []

    def delivered(self, reading: Reading, notes: list[Note], data: Any) -> None:
        self._latest = reading
        waiting = self._waiting[reading]
        waiting.append(Delivery(reading, notes, _count_targets(data)))
        if len(waiting) > _MOST_WAITING:
            self._discard(waiting.pop(0))

    def before_backward(self) -> None:
        if self._latest is not None and self._latest not in self._training:
            self._training.append(self._latest)
        for reading, deliveries in self._waiting.items():
            if reading in self._training:
                self._this_step += deliveries
                continue
            self._others_this_step.add(reading)
            for delivery in deliveries:
                self._discard(delivery)
        self._waiting.clear()

    def drop_step(self) -> None:
        self._this_step = []

    def end_step(self, passes: int) -> list[Delivery]:
        deliveries, self._this_step = self._this_step, []
        self._steps_with_other.update(self._others_this_step)
        self._others_this_step.clear()
        self._steps.append(deliveries)
        self._passes.append(passes)
        return deliveries

    def leave(self, rank: int, accumulation: int) -> Feed:
        """Say which files each step had. It raises unless the steps' samples are known for certain."""
        problem = next(self._problems(), None)
        if problem is not None:
            raise CannotCompareError(f"{problem} {_AGAINST}")
        notes = [[note for delivery in step for note in delivery.notes] for step in self._steps]
        content = fingerprint([[note.fingerprints for note in step] for step in notes])
        files = [[note.file for note in step] for step in notes]
        write_json(self._folder / f"{rank}.json", {"content": content, "files": files})
        first = self._training[0]
        return Feed(first.dataset, first.number, first.length, max(map(len, self._steps)), accumulation)

    def _problems(self) -> Iterator[str]:
        if not self._training:
            yield "The job's batches do not come from a torch DataLoader, so they cannot be merged for one process."
        reads_another = len(self._steps) in self._steps_with_other.values()
        if reads_another and len(self._steps) == 1:
            yield "The job also reads another DataLoader, and one step does not show if it trains on it. Raise --steps."
        if reads_another or len({reading.dataset for reading in self._training}) > 1:
            yield "The job trains on several DataLoaders, and only one's batches can be merged."
        if not all(reading.is_batched for reading in self._training):
            yield "The DataLoader has batch_size=None, so its batches cannot be merged. Let it do the batching."
        for number, (deliveries, passes) in enumerate(zip(self._steps, self._passes, strict=True), start=1):
            if not deliveries:
                yield f"Step {number} took no batch of its own from the DataLoader, as where optimizers take turns."
            if len(deliveries) > passes:
                yield (
                    f"Step {number} took {len(deliveries)} batches and made {passes} backward passes, so it is not "
                    "known which it trained on. The script may fetch ahead, join batches, or skip some as it resumes."
                )
            problems = (note.problem for delivery in deliveries for note in delivery.notes if note.problem)
            yield from (f"The batches cannot be merged, since {problem}." for problem in problems)

    def _discard(self, delivery: Delivery) -> None:
        for note in delivery.notes:
            if note.file is not None:
                (self._folder / note.file).unlink(missing_ok=True)


class MergedBatches:
    """Ranks that had the same samples throughout count once, as those of a tensor-parallel group do."""

    def __init__(self, folder: Path, job_ranks: int) -> None:
        self._folder = folder
        lists = [read_json(folder / f"{rank}.json") for rank in range(job_ranks)]
        self._files_by_rank = list({one["content"]: one["files"] for one in lists}.values())
        self._is_known_to_repeat = False

    def make(self, number: int, collate: Collate) -> Any:
        if not self._is_known_to_repeat:
            if fingerprint(collate(self._samples(number))) != fingerprint(collate(self._samples(number))):
                raise CannotCompareError(
                    "The collate_fn gives another batch each time, as one that masks tokens at random does, so the "
                    "merged batch would not be the job's. For the comparison, draw in the dataset instead."
                )
            self._is_known_to_repeat = True
        return collate(self._samples(number))

    def _samples(self, number: int) -> list[Any]:
        names = (name for files in self._files_by_rank for name in files[number - 1])
        return [sample for name in names for sample in pickle.loads((self._folder / name).read_bytes())]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A row of a tensor would be stored with all the others."""
        if type(value) is torch.Tensor and has_own_memory(value) and value.untyped_storage().nbytes() > value.nbytes:
            return value.detach().clone(memory_format=torch.contiguous_format).__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def fingerprint(value: Any) -> str:
    digest = hashlib.sha256()
    _add_to(digest, value)
    return digest.hexdigest()[:12]


def _add_to(digest: Any, value: Any) -> None:
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().cpu()
        digest.update(f"{dense.dtype}{tuple(dense.shape)}".encode())
        if dense.numel():
            content = as_bytes(dense)
            digest.update(host_memory(content))
    elif isinstance(value, np.ndarray) and value.dtype != object:
        digest.update(f"{value.dtype}{value.shape}".encode() + value.tobytes())
    elif isinstance(value, Mapping):
        _add_to(digest, sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple | np.ndarray):
        digest.update(b"[")
        for item in value:
            _add_to(digest, item)
        digest.update(b"]")
    elif isinstance(value, str | bytes | int | float | np.generic | None):
        digest.update(f"{value!r},".encode())
    else:
        pickled = io.BytesIO()
        _ContentPickler(pickled).dump(value)
        digest.update(pickled.getvalue())


class _ContentPickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        """A tensor's own pickle has its address in it."""
        return fingerprint(value) if isinstance(value, torch.Tensor) else None


def _count_targets(data: Any) -> int | None:
    if not isinstance(data, Mapping):
        return None
    labels, mask = data.get("labels"), data.get("attention_mask")
    if isinstance(labels, torch.Tensor):
        return int(labels.ne(_IGNORED_LABEL).sum())
    return int(mask.ne(0).sum()) if isinstance(mask, torch.Tensor) else None
