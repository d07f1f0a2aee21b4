"""The loaders that accelerate has prepared, and how their samples are divided among ranks."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler

from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.backends.upstream import imported_class, reads
from distgroups.base.call_sites import Line, user_line

_LOADERS = "accelerate.data_loader"


class Share(NamedTuple):
    """Which of how many equal parts a rank takes."""

    part: int
    parts: int


WHOLE = Share(0, 1)


class Division(NamedTuple):
    """First the script's sampler takes its share of the dataset, and then accelerate takes a share of that."""

    by_sampler: Share
    by_accelerate: Share
    is_dispatched: bool  # the first rank alone reads, and hands the others their batches
    line: Line | None  # that prepared the loader


class PreparedLoaders:
    def __init__(self, hooks: QuietHooks) -> None:
        self._lines: weakref.WeakKeyDictionary[Any, Line | None] = weakref.WeakKeyDictionary()
        hooks.once_imported(_LOADERS, lambda one: hooks.surround(one.DataLoaderAdapter, "__init__", after=self._on_new))

    @reads("accelerate")
    def current_division(self) -> Division | None:
        """That of the loader that the script is looping over, if it is one of accelerate's."""
        states = sys.modules.get("accelerate.state")
        if states is None or not states.GradientState._shared_state:
            return None
        loader = states.GradientState().active_dataloader
        if loader is None:
            return None
        by_sampler = by_accelerate = WHOLE
        for sampler in _samplers_of(loader.base_dataloader._index_sampler):
            if isinstance(sampler, imported_class(_LOADERS, "BatchSamplerShard")):
                by_accelerate = Share(sampler.process_index, sampler.num_processes)
            elif isinstance(sampler, DistributedSampler) and _divides(sampler):
                by_sampler = Share(sampler.rank, sampler.num_replicas)
        is_dispatched = issubclass(type(loader), imported_class(_LOADERS, "DataLoaderDispatcher"))
        return Division(by_sampler, by_accelerate, is_dispatched, self._lines.get(loader))

    def _on_new(self, loader: Any, *args: Any, **kwargs: Any) -> None:
        self._lines[loader] = user_line()


def _samplers_of(sampler: Any) -> Iterator[Any]:
    """Outermost first."""
    while sampler is not None:
        yield sampler
        inner = getattr(sampler, "batch_sampler", None)
        sampler = getattr(sampler, "sampler", None) if inner is None else inner


def _divides(sampler: Any) -> bool:
    """A subclass may give every rank all the samples."""
    if type(sampler).__iter__ is DistributedSampler.__iter__:
        return True
    return hasattr(sampler, "num_replicas") and type(sampler).__len__ is DistributedSampler.__len__
