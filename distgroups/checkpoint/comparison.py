"""Compare two checkpoints, a block of one tensor at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from distgroups._pieces import as_bytes, dtype_name
from distgroups.checkpoint.sources import Source

_BLOCK = 1 << 21


class Difference(NamedTuple):
    name: str
    what: str
    largest: float | None = None  # of the absolute differences in value


def compare(first: Source, second: Source) -> Iterator[Difference]:
    a, b = _keys_by_name(first, second), _keys_by_name(second, first)
    yield from (Difference(name, "only in the first") for name in a if name not in b)
    yield from (Difference(name, "only in the second") for name in b if name not in a)
    if first.catalog and second.catalog:
        for side, one, other in (("first", first, second), ("second", second, first)):
            theirs = [set(tie) for tie in other.aliases().values()]
            yield from (
                Difference(" = ".join(tie), f"tied only in the {side}")
                for tie in one.aliases().values()
                if set(tie) not in theirs
            )
    pairs = {(a[name], b[name]): name for name in reversed(a) if name in b}
    for (key_a, key_b), name in reversed(pairs.items()):
        (shape_a, dtype_a), (shape_b, dtype_b) = first.tensors[key_a], second.tensors[key_b]
        if shape_a != shape_b:
            yield Difference(name, f"shape {shape_a} against {shape_b}")
            continue
        if dtype_a != dtype_b:
            yield Difference(name, f"dtype {dtype_name(dtype_a)} against {dtype_name(dtype_b)}")
        ((_, x),), ((_, y),) = first.read([key_a]), second.read([key_b])
        if (largest := largest_difference(x, y)) is not None:
            yield Difference(name, "values differ", largest)


def _keys_by_name(source: Source, other: Source) -> dict[str, str]:
    """The key that holds each name. Files without a manifest do not say what they tie, so take the other's word."""
    keys = {key: key for key in source.tensors}
    for tie in (source if source.catalog else other).aliases().values():
        if stored := next((name for name in tie if name in source.tensors), None):
            keys.update({name: stored for name in tie if name not in keys})
    return keys


def largest_difference(first: torch.Tensor, second: torch.Tensor) -> float | None:
    """None if the values are the same: bit for bit, where the dtypes agree."""
    wide = torch.complex128 if first.is_complex() or second.is_complex() else torch.float64
    largest = []
    for x, y in zip(first.reshape(-1).split(_BLOCK), second.reshape(-1).split(_BLOCK), strict=True):
        same = torch.equal(as_bytes(x), as_bytes(y)) if x.dtype == y.dtype else torch.equal(x.to(wide), y.to(wide))
        if not same:
            largest.append(torch.where(x.to(wide) == y.to(wide), 0, x.to(wide) - y.to(wide)).abs().max())
    return float(torch.stack(largest).max()) if largest else None
