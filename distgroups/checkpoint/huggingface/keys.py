"""Match a checkpoint's keys to the catalog's names."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from distgroups.backends.models.plain import WRAPPER_SEGMENTS
from distgroups.base.errors import CheckpointError
from distgroups.catalog import Buffer, Catalog, Entry
from distgroups.checkpoint.format import values
from distgroups.checkpoint.stored.checkpoint import Checkpoint

_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_MAX_WRAPPERS = 8


class KeyMatch(NamedTuple):
    keys: dict[str, list[str]]  # for each canonical name that was found, the keys that hold it
    missing: list[str]
    unexpected: list[str]


def match_keys(
    catalog: Catalog, checkpoint: Checkpoint, base_prefix: str = "", obsolete: Sequence[str] = ()
) -> KeyMatch:
    """`base_prefix` may be added or removed. Keys that match an `obsolete` pattern are passed over."""
    canonical = {alias: item.name for item in saved_items(catalog) for alias in item.aliases}
    # This also knows a buffer that is no longer persistent. Its key is not wanted, and is no surprise either.
    find_alias = alias_finder(catalog, base_prefix)

    keys = defaultdict(list)
    unexpected = []
    in_values = {key for data in checkpoint.module_values.values() for key in values.tensor_keys(data)}
    for key in checkpoint.weights.specs:
        if key in in_values:
            continue
        matches = map(find_alias, checkpoint.ties.get(key, (key,)))
        aliases = [alias for alias in matches if alias is not None]
        for name in dict.fromkeys(canonical[alias] for alias in aliases if alias in canonical):
            keys[name].append(key)
        if not aliases and not any(re.search(pattern, key) for pattern in obsolete):
            unexpected.append(key)

    left_out = _left_out_on_purpose(checkpoint)
    wanted = [item.name for item in saved_items(catalog)]
    left_out |= checkpoint.module_values.keys()  # a sparse buffer is among those
    missing = [name for name in wanted if name not in keys and name not in left_out]
    return KeyMatch({name: keys[name] for name in wanted if name in keys}, missing, unexpected)


def alias_finder(catalog: Catalog, base_prefix: str) -> Callable[[str], str | None]:
    """A function that gives the model's name for a key, if it has one."""
    canonical = {alias: item.name for item in all_items(catalog) for alias in item.aliases}
    return lambda key: _find_alias(key, canonical, base_prefix)


def all_items(catalog: Catalog) -> list[Entry | Buffer]:
    return [*catalog.entries, *catalog.buffers]


def saved_items(catalog: Catalog) -> list[Entry | Buffer]:
    return [*catalog.entries, *(buffer for buffer in catalog.buffers if buffer.persistent)]


def _left_out_on_purpose(checkpoint: Checkpoint) -> set[str]:
    if checkpoint.catalog is None or checkpoint.manifest is None or not checkpoint.manifest.trainable_only:
        return set(checkpoint.left_out)
    return {*checkpoint.left_out, *(entry.name for entry in checkpoint.catalog if not entry.trainable)}


def _find_alias(key: str, canonical: Mapping[str, str], base_prefix: str) -> str | None:
    for spellings in _spellings(key, base_prefix):
        found = sorted(name for name in spellings if name in canonical)
        if len({canonical[name] for name in found}) > 1:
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
        if key.endswith(old):
            key = key.removesuffix(old) + new
    segments = key.split(".")
    wrappers = [at for at, segment in enumerate(segments) if segment in WRAPPER_SEGMENTS][:_MAX_WRAPPERS]
    for count in range(len(wrappers) + 1):
        shortened = {_without(segments, dropped) for dropped in itertools.combinations(wrappers, count)}
        yield shortened
        if base_prefix:
            with_prefix = {f"{base_prefix}.{name}" for name in shortened}
            without_prefix = {name.removeprefix(f"{base_prefix}.") for name in shortened}
            yield with_prefix | without_prefix


def _without(segments: Sequence[str], dropped: Sequence[int]) -> str:
    return ".".join(segment for at, segment in enumerate(segments) if at not in dropped)
