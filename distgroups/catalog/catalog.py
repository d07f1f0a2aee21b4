"""The catalog."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from distgroups.backends import LiveModel
from distgroups.base import text
from distgroups.base.collector import gc_paused
from distgroups.base.errors import UnknownNameError
from distgroups.catalog import changes, serialization
from distgroups.catalog.builder import EntryBuilder, list_buffers
from distgroups.catalog.declarations import record_declarations
from distgroups.catalog.entry import Buffer, Entry
from distgroups.catalog.overrides import Overrides, apply_overrides
from distgroups.catalog.stacks import Stack, list_stacks, with_stack_starts
from distgroups.sharding.pieces import dtype_name


@dataclass(frozen=True, repr=False)
class Catalog:
    """A model's parameters under names that no wrapper changes. It holds no tensors; make one with `of`.

    It is immutable and can be pickled. It iterates over its entries in the order of registration. ``catalog[name]`` and
    ``name in catalog`` take any name of a tied parameter.

    Attributes:
        buffers: Each buffer's `name`, `aliases`, `shape`, `dtype` and `persistent`.
        blocks: The name and the class of each repeated block.

    Example:
        >>> catalog = dg.Catalog.of(model)
        >>> [(entry.name, entry.role) for entry in catalog][:2]
        [('embed.weight', 'embedding.input'), ('norm.weight', 'normalization')]
    """

    entries: tuple[Entry, ...]
    buffers: tuple[Buffer, ...] = ()
    blocks: tuple[tuple[str, str], ...] = ()  # the name and class of each repeated block
    stage: int | None = None  # the pipeline stage, where the model knows it

    def __post_init__(self) -> None:
        object.__setattr__(self, "entries", with_stack_starts(self.entries, [name for name, _ in self.blocks]))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """It is built anew, since a stored pickle may lack the starts of the stacks."""
        Catalog.__init__(self, state["entries"], state["buffers"], state["blocks"], state["stage"])

    @classmethod
    @gc_paused()
    def of(cls, model: nn.Module, overrides: Overrides | None = None) -> Catalog:
        """Catalog a model, wrapped or not, on any device. Nothing is allocated and nothing is collective.

        `overrides` maps a glob to a role, or to a dict of any of role, kind, component, layer, fan_in,
        fan_out and tags. Later ones win.
        """
        live = LiveModel(model)
        builder = EntryBuilder(live)
        entries = builder.build()
        apply_overrides(entries, overrides or {})
        record_declarations(entries, builder.declaring_modules)
        blocks = tuple((node.name, node.cls.__name__) for node in builder.blocks)
        return cls(tuple(entries), list_buffers(live), blocks, live.pipeline_stage())

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __contains__(self, name: object) -> bool:
        return name in self._by_alias

    def __getitem__(self, name: str) -> Entry:
        if name not in self._by_alias:
            raise UnknownNameError(f"No parameter is called {name!r}.{text.suggest(str(name), self._by_alias)}")
        return self._by_alias[name]

    @functools.cached_property
    def _by_alias(self) -> dict[str, Entry]:
        return {one.name: entry for entry in self.entries for one in entry.registrations}

    def select(self, predicate: Callable[[Entry], Any]) -> tuple[Entry, ...]:
        """The entries that a selector, or any function of an entry, is true of."""
        return tuple(filter(predicate, self.entries))

    @property
    def ties(self) -> tuple[tuple[str, ...], ...]:
        """The names of each parameter that has several."""
        return tuple(entry.aliases for entry in self.entries if entry.tied)

    @functools.cached_property
    def stacks(self) -> tuple[Stack, ...]:
        """The separate runs of blocks, such as a vision tower's and a language model's: a `name` and its `layers`."""
        return list_stacks(self.entries, (name for name, _ in self.blocks))

    def fingerprint(self) -> str:
        """SHA-256 over names, aliases, order, shapes, dtypes, trainability, roles and buffers."""
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> str:
        entries = [(e.aliases, e.shape, dtype_name(e.dtype), e.trainable, e.roles) for e in self.entries]
        buffers = [(b.aliases, b.shape, dtype_name(b.dtype), b.persistent) for b in self.buffers]
        return hashlib.sha256(json.dumps([entries, buffers]).encode()).hexdigest()

    @gc_paused()
    def diff(self, other: Catalog) -> list[str]:
        """What changes from this catalog to `other`, in words. Empty exactly if the fingerprints agree."""
        old = changes.metadata_by_name(self.entries, self.buffers)
        new = changes.metadata_by_name(other.entries, other.buffers)
        return text.by_reason(changes.between(old, new))

    def outline(self) -> changes.Metadata:
        """What the fingerprint covers, by name, as plain data."""
        return changes.metadata_by_name(self.entries, self.buffers)

    def bind(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """The live parameter for each canonical name. Raises if the model has changed since it was cataloged."""
        return bind(self, LiveModel(model))

    def to_json(self) -> str:
        """The stored form, which `from_json` reads."""
        return serialization.dumps(self.entries, self.buffers, self.blocks, self.stage)

    @classmethod
    def from_json(cls, text: str | bytes) -> Catalog:
        """Read what `to_json` or ``distgroups inspect --json`` wrote."""
        return cls(**serialization.loads(text))

    def __repr__(self) -> str:
        elements = text.format_count(sum(entry.numel for entry in self.entries))
        return f"Catalog({len(self)} tensors, {elements} elements, {len(self.ties)} tied, {self.fingerprint()[:12]})"


def bind(catalog: Catalog, live: LiveModel) -> dict[str, Any]:
    changes.refuse(changes.since(catalog.entries, catalog.buffers, live))
    return {entry.name: live.parameters[entry.name].tensor for entry in catalog.entries}
