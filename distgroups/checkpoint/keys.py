"""Match a checkpoint's keys to the catalog's names."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from distgroups._errors import CheckpointError
from distgroups.backends.plain import WRAPPER_SEGMENTS
from distgroups.catalog import Buffer, Catalog, Entry
from distgroups.checkpoint.sources import Source

_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_MAX_WRAPPERS = 8


class Match(NamedTuple):
    keys: dict[str, list[str]]  # for each canonical name that was found, the keys that hold it
    missing: list[str]
    unexpected: list[str]


def match_keys(catalog: Catalog, source: Source, base_prefix: str = "", obsolete: Sequence[str] = ()) -> Match:
    """`base_prefix` may be added or removed. Keys that match an `obsolete` pattern are passed over."""
    wanted: list[Entry | Buffer] = [*catalog.entries, *(buffer for buffer in catalog.buffers if buffer.persistent)]
    canonical = {alias: item.name for items in (catalog.buffers, wanted) for item in items for alias in item.aliases}
    kept = {alias for item in wanted for alias in item.aliases}
    stored_ties = source.aliases()
    keys, unexpected = defaultdict(list), []
    for key in source.tensors:
        found = [name for alias in stored_ties.get(key, (key,)) if (name := _find(alias, canonical, base_prefix))]
        for name in dict.fromkeys(canonical[name] for name in found if name in kept):
            keys[name].append(key)
        if not found and not any(re.search(pattern, key) for pattern in obsolete):
            unexpected.append(key)
    # A save of trainable tensors alone leaves the frozen ones out on purpose.
    partial = source.catalog if source.manifest and source.manifest["trainable_only"] else ()
    left_out = {entry.name for entry in partial or () if not entry.trainable}
    missing = [item.name for item in wanted if item.name not in keys and item.name not in left_out]
    return Match({item.name: keys[item.name] for item in wanted if item.name in keys}, missing, unexpected)


def _find(key: str, known: Mapping[str, str], base_prefix: str) -> str | None:
    for spellings in _spellings(key, base_prefix):
        found = sorted(name for name in spellings if name in known)
        if len({known[name] for name in found}) > 1:
            raise CheckpointError(
                f"The key {key} could mean {' or '.join(found)}. Rename it, and pass the tensors to update()."
            )
        if found:
            return found[0]
    return None


def _spellings(key: str, base_prefix: str) -> Iterator[set[str]]:
    """Ever bolder readings of a key. A user's own child may be called `module`, so the fewest segments go first."""
    yield {key}
    for old, new in _OLD_NAMES.items():
        key = key.removesuffix(old) + new if key.endswith(old) else key
    segments = key.split(".")
    wrappers = [at for at, segment in enumerate(segments) if segment in WRAPPER_SEGMENTS][:_MAX_WRAPPERS]
    for count in range(len(wrappers) + 1):
        dropped = itertools.combinations(wrappers, count)
        names = {".".join(segment for at, segment in enumerate(segments) if at not in some) for some in dropped}
        yield names
        if base_prefix:
            yield {other for name in names for other in (f"{base_prefix}.{name}", name.removeprefix(f"{base_prefix}."))}
