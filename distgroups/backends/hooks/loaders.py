"""The samples that a `DataLoader` hands its `collate_fn`: heard in one run, and served in another."""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Subset, get_worker_info
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

from distgroups.backends.upstream import imported_class
from distgroups.base.call_sites import user_line
from distgroups.base.imports import when_imported
from distgroups.base.patches import Patches

Collate = Callable[[Any], Any]
_ACCELERATE = "accelerate.data_loader"


@dataclass(eq=False)
class Reading:
    """One iterator of a loader."""

    dataset: str  # a name that is the same in each run of the script
    number: int  # among the iterators over that dataset, from 1
    length: int | None  # in batches
    is_batched: bool  # whether `collate` is given a list of samples
    collate: Collate
    ahead: deque[Any] = field(default_factory=deque)  # notes on batches that accelerate has fetched and not handed on


class _Noted(NamedTuple):
    """A tuple, so that pinning finds the tensors."""

    data: Any
    note: Any


class _NotingCollate(NamedTuple):
    """It is pickled for workers that are not forked."""

    collate: Collate
    take_note: Callable[[list[Any]], Any]

    def __call__(self, samples: list[Any]) -> _Noted:
        note = self.take_note(samples)  # first, since collating may change them
        return _Noted(self.collate(samples), note)


class Loaders:
    """Names the datasets and numbers their iterators. All that a loader does is done inside ``loading()``."""

    def __init__(self, patches: Patches, loading: Callable[[], AbstractContextManager[Any]]) -> None:
        self._patches = patches
        self._loading = loading
        self._names: dict[int, tuple[Any, str]] = {}  # by id. Holding the dataset keeps the id its own.
        self._datasets_at_line = Counter[int]()
        self._readings = Counter[str]()
        self._is_inside_accelerate = False
        self._latest: Reading | None = None
        patches.wrap(DataLoader, "__init__", self._make_loader)
        patches.wrap(_BaseDataLoaderIter, "__init__", self._make_iterator)

    def hear(self, take_note: Callable[[list[Any]], Any], delivered: Callable[[Reading, list[Any], Any], None]) -> None:
        """`take_note` gets a batch's samples, maybe in a worker. `delivered` gets the notes with the script's batch."""

        def make_iterator(original: Callable[..., None], iterator: Any, loader: Any) -> None:
            original(iterator, loader)
            if iterator._auto_collation and get_worker_info() is None:
                iterator._collate_fn = _NotingCollate(iterator._collate_fn, take_note)

        def fetch(original: Callable[[Any], Any], iterator: Any) -> Any:
            if get_worker_info() is not None:
                return original(iterator)
            reading = self._latest = iterator._distgroups_reading
            if iterator._num_yielded == 0:
                reading.ahead.clear()
            with self._loading():
                fetched = original(iterator)
            data, notes = (fetched.data, [fetched.note]) if isinstance(fetched, _Noted) else (fetched, [])
            if self._is_inside_accelerate:
                reading.ahead += notes
            else:
                delivered(reading, notes, data)
            return data

        def hand_on(loader: Any, reading: Reading, data: Any, is_first: bool) -> Any:
            count = _batches_per_yield(loader)
            taken = count * (1 + loader.skip_batches) if is_first else count
            notes = [reading.ahead.popleft() for _ in range(min(taken, len(reading.ahead)))]
            length = _length_of(loader)
            reading.length = None if length is None else length + _batches_skipped(loader)
            delivered(reading, notes[-count:], data)
            return data

        self._patches.wrap(_BaseDataLoaderIter, "__init__", make_iterator)
        self._patches.wrap(_BaseDataLoaderIter, "__next__", fetch)
        self._hook_accelerate(hand_on)

    def serve(
        self,
        dataset: str,
        first_reading: int,
        length: int | None,
        make_batch: Callable[[Collate], Any],
        delivered: Callable[[bool], None],
    ) -> None:
        """From that iterator on, the loaders of that dataset give `length` batches, each from `make_batch`.

        `delivered` hears of each batch that the script gets from any loader, and whether it is one of those.
        """

        def is_served(reading: Reading) -> bool:
            return reading.dataset == dataset and reading.number >= first_reading

        def fetch(original: Callable[[Any], Any], iterator: Any) -> Any:
            reading = self._latest = iterator._distgroups_reading
            with self._loading():
                if not is_served(reading):
                    data = original(iterator)
                elif iterator._num_yielded == length:
                    raise StopIteration
                else:
                    iterator._num_yielded += 1
                    data = make_batch(reading.collate)
            if not self._is_inside_accelerate:
                delivered(is_served(reading))
            return data

        def hand_on(loader: Any, reading: Reading, data: Any, is_first: bool) -> Any:
            """What accelerate has fetched ahead may be of the step before."""
            from accelerate.utils import send_to_device

            if not is_served(reading):
                delivered(False)
                return data
            with self._loading():
                data = make_batch(reading.collate)
            delivered(True)
            device = loader.state.device if _is_dispatcher(loader) else loader.device
            return data if device is None else send_to_device(data, device)

        def measure(original: Callable[[Any], int], loader: Any) -> int:
            return length if length is not None and self._name_of(loader.dataset) == dataset else original(loader)

        self._patches.wrap(_BaseDataLoaderIter, "__next__", fetch)
        self._patches.wrap(DataLoader, "__len__", measure)
        self._hook_accelerate(hand_on)

    def _make_loader(self, original: Callable[..., None], loader: Any, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        self._name_of(loader.dataset)

    def _make_iterator(self, original: Callable[..., None], iterator: Any, loader: Any) -> None:
        with self._loading():
            original(iterator, loader)
        name = self._name_of(loader.dataset)
        self._readings[name] += 1
        self._latest = iterator._distgroups_reading = Reading(
            name, self._readings[name], _length_of(loader), iterator._auto_collation, loader.collate_fn
        )

    def _name_of(self, dataset: Any) -> str:
        if isinstance(dataset, imported_class(_ACCELERATE, "IterableDatasetShard")):
            dataset = dataset.dataset
        if id(dataset) not in self._names:
            line = user_line()
            number = 0 if line is None else line.number
            self._datasets_at_line[number] += 1
            self._names[id(dataset)] = dataset, f"line {number} #{self._datasets_at_line[number]}"
        return self._names[id(dataset)][1]

    def _hook_accelerate(self, hand_on: Callable[[Any, Reading, Any, bool], Any]) -> None:
        """Its loaders fetch one batch ahead, so a batch counts only once they hand it on."""

        def iterate(original: Callable[[Any], Iterator[Any]], loader: Any) -> Iterator[Any]:
            batches, reading = original(loader), None
            while True:
                try:
                    with self._loading(), self._inside_accelerate():
                        data = next(batches)
                except StopIteration:
                    return
                is_first, reading = reading is None, reading or self._latest
                assert reading is not None
                yield hand_on(loader, reading, data, is_first)

        def install(module: Any) -> None:
            self._patches.wrap(module.DataLoaderShard, "__iter__", iterate)
            self._patches.wrap(module.DataLoaderDispatcher, "__iter__", iterate)

        self._patches.on_undo(when_imported(_ACCELERATE, install))

    @contextlib.contextmanager
    def _inside_accelerate(self) -> Iterator[None]:
        before, self._is_inside_accelerate = self._is_inside_accelerate, True
        try:
            yield
        finally:
            self._is_inside_accelerate = before


def seed_each_sample(patches: Patches, seeded: Callable[[Any], AbstractContextManager[Any]]) -> None:
    """Read each sample of a map-style dataset inside ``seeded(index)``, whichever rank or forked worker reads it."""

    def read(dataset: Any, index: Any) -> Any:
        with seeded(index):
            return dataset.__getitems__([index])[0] if _reads_batches(dataset) else dataset[index]

    def fetch(original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        dataset = fetcher.dataset
        # Another class's `__getitems__` need not give a list of samples.
        gives_lists = isinstance(dataset, (Subset, imported_class("datasets.arrow_dataset", "Dataset")))
        if fetcher.auto_collation and (gives_lists or not _reads_batches(dataset)):
            return fetcher.collate_fn([read(dataset, index) for index in indices])
        return original(fetcher, indices)

    patches.wrap(_MapDatasetFetcher, "fetch", fetch)


def _reads_batches(dataset: Any) -> bool:
    return getattr(dataset, "__getitems__", None) is not None


def _is_dispatcher(loader: Any) -> bool:
    return issubclass(type(loader), imported_class(_ACCELERATE, "DataLoaderDispatcher"))


def _batches_per_yield(loader: Any) -> int:
    """A dispatcher's first rank fetches for all ranks."""
    if _is_dispatcher(loader) and not loader.split_batches and not getattr(loader, "submesh_tp", None):
        return loader.state.num_processes
    return 1


def _batches_skipped(loader: Any) -> int:
    """At a resume. They are part of the epoch, and not of the loader's length."""
    sampler, skipped = loader.batch_sampler, 0
    while isinstance(sampler, imported_class(_ACCELERATE, "SkipBatchSampler")):
        sampler, skipped = sampler.batch_sampler, skipped + sampler.skip_batches
    return skipped


def _length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None
