"""What one rank's tensors are called in the whole model, and how large they are there. Nothing here is collective."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from distgroups.backends import LiveModel
from distgroups.backends.models.experts import expert_paths
from distgroups.base.errors import ConfigError
from distgroups.base.text import listing, name_list, suggest
from distgroups.catalog import Buffer, Catalog, Entry
from distgroups.sharding.layout import Layout
from distgroups.sharding.pieces import Piece, Region, Shape, joined

# Local tensors that have been given no names in the whole model are stored under their rank's number.
RANK_PREFIX = re.compile(r"ranks\.\d+\.")


class GlobalNames:
    """Its methods take the names that this rank's model has."""

    def __init__(self, catalog: Catalog, live: LiveModel, layout: Layout) -> None:
        self._catalog = catalog
        self._layout = layout
        self._experts = expert_paths(live)
        self._given = layout.names or {}
        self._rank_prefix = ""
        self._tie_names: dict[str, Sequence[str]] = {}
        self.local_parameters = layout.local_names(catalog)
        self._is_all_local = _modules_by_locality(catalog, self.local_parameters)
        self.parts = self._find_parts(live)
        self.shared = _shared_parameters(catalog, live, layout)
        self._require_known_keys(live)

    @property
    def changes_nothing(self) -> bool:
        return not (self._experts or self._given or self.local_parameters or self.shared)

    @property
    def first_unnamed(self) -> str | None:
        """The first local parameter, if the layout does not say where those belong in the whole model."""
        if self._layout.names is not None or self._layout.part is not None:
            return None
        return next((entry.name for entry in self._catalog if entry.name in self.local_parameters), None)

    def use_rank_prefix(self, rank: int) -> None:
        self._rank_prefix = f"ranks.{rank}."

    def use_ties(self, names_by_label: Mapping[str, Sequence[str]]) -> None:
        """Each copy of a tie across ranks gets all the names that the tie has on any rank."""
        self._tie_names = {name: names_by_label[label] for label, name in self.shared.items()}

    def of(self, name: str) -> str:
        """The global name of a tensor, a module or a state-dict entry."""
        if name in self._tie_names:
            return self._tie_names[name][0]
        renamed = _replace_start(_replace_start(name, self._experts), self._given)
        if self._rank_prefix and self.is_local(name):
            return (self._rank_prefix + renamed).removesuffix(".")
        return renamed

    def aliases(self, item: Entry | Buffer) -> Sequence[str]:
        return self._tie_names.get(item.name) or [self.of(alias) for alias in item.aliases]

    def is_local(self, name: str) -> bool:
        """What is no parameter is local if the nearest module that has parameters has only local ones."""
        if not self.local_parameters:
            return False
        if name in self._catalog:
            return self._catalog[name].name in self.local_parameters
        return next(self._is_all_local[path] for path in _paths(name) if path in self._is_all_local)

    def is_placed(self, name: str) -> bool:
        """Whether it is known that other ranks of this stage may hold something else in its place."""
        return self.is_local(name) or any(path in self._experts or path in self._given for path in _paths(name))

    def shape(self, name: str, shape: Shape) -> Shape:
        if self._layout.part is None or name not in self.parts:
            return shape
        _, count = self._layout.part
        return (shape[0] * count, *shape[1:])

    def piece(self, name: str, piece: Piece) -> Piece:
        """Parts follow each other in memory, so the same shift suits a flat shard and a box."""
        if self._layout.part is None or name not in self.parts:
            return piece
        index, _ = self._layout.part
        shifted = [
            Region(self.shape(name, frame), (offsets[0] + index * frame[0], *offsets[1:]), sizes)
            for frame, offsets, sizes in piece.region.boxes
        ]
        return piece._replace(region=joined(shifted))

    def rename(self, catalog: Catalog) -> Catalog:
        entries = tuple(self._renamed_entry(entry) for entry in catalog)
        buffers = tuple(
            one._replace(aliases=tuple(self.aliases(one)), shape=self.shape(one.name, one.shape))
            for one in catalog.buffers
        )
        return Catalog(entries, buffers)

    def require_distinct(self) -> None:
        items: list[Entry | Buffer] = [*self._catalog.entries, *self._catalog.buffers]
        sources = defaultdict(list)
        for item in items:
            for alias in set(self.aliases(item)):
                sources[alias].append(item.name)
        for alias, names in sources.items():
            if len(names) > 1:
                raise ConfigError(f"The layout calls both {' and '.join(names)} {alias}. Give each a name of its own.")

    def _renamed_entry(self, entry: Entry) -> Entry:
        own = {self.of(one.name): one for one in reversed(entry.registrations)}
        uses = tuple(own.get(alias, entry.registrations[0])._replace(name=alias) for alias in self.aliases(entry))
        return replace(entry, registrations=uses, shape=self.shape(entry.name, entry.shape))

    def _find_parts(self, live: LiveModel) -> set[str]:
        """The local parameters, and the buffers beside them that have as many rows."""
        if self._layout.part is None:
            return set()
        entries = [self._catalog[name] for name in self.local_parameters]
        scalars = [entry.name for entry in entries if not entry.shape]
        if scalars:
            raise ConfigError(
                f"{name_list(scalars)} have no first dimension for part= to cut. Leave them out of local=."
            )
        row_counts = {entry.shape[:1] for entry in entries}
        buffers = [one.name for one in self._catalog.buffers if one.persistent and self.is_local(one.name)]
        return self.local_parameters | {name for name in buffers if live.buffers[name].tensor.shape[:1] in row_counts}

    def _require_known_keys(self, live: LiveModel) -> None:
        if not self._given:
            return
        known = {_replace_start(name, self._experts) for name in [*live.modules, *live.parameters, *live.buffers]}
        unknown = [key for key in self._given if key not in known]
        if unknown:
            raise ConfigError(
                f"The layout's names has {listing(unknown)}, and this rank's model has no such module or tensor."
                f"{suggest(unknown[0], known)}"
            )


def has_rank_prefixes(keys: Iterable[str], name: str) -> bool:
    """Whether a checkpoint holds the tensor of this name once for each rank."""
    return any(RANK_PREFIX.fullmatch(key.removesuffix(name)) for key in keys if key.endswith(name))


def _paths(name: str) -> Iterator[str]:
    """The name, the names of the modules around it, and last the model's own, which is empty."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


def _replace_start(name: str, replacements: Mapping[str, str]) -> str:
    if not replacements:
        return name
    for path in _paths(name):
        if path in replacements:
            rest = name.removeprefix(path).removeprefix(".")
            return ".".join(filter(None, [replacements[path], rest]))
    return name


def _modules_by_locality(catalog: Catalog, local: Collection[str]) -> dict[str, bool]:
    """For each module that has parameters, itself or further down: whether all are local."""
    is_all_local: dict[str, bool] = {}
    if not local:
        return is_all_local
    for entry in catalog:
        for alias in entry.aliases:
            for path in _paths(alias):
                is_all_local[path] = is_all_local.get(path, True) and entry.name in local
    return is_all_local


def _shared_parameters(catalog: Catalog, live: LiveModel, layout: Layout) -> dict[str, str]:
    """This rank's canonical name for each tie across ranks, by label."""
    shared = {label: catalog[name].name for label, name in layout.shared.items()}
    stage_ties = live.stage_ties()
    if stage_ties:
        names = {id(live.parameters[entry.name].tensor): entry.name for entry in catalog}
        shared |= {label: names[id(tie.tensor)] for label, tie in stage_ties.items()}
    return shared
