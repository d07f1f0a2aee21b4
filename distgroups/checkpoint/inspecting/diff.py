"""Compare two checkpoints, a block of one tensor at a time."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from distgroups.checkpoint.huggingface.pretrained import as_other_has_it
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.checkpoint.stored.source import Source
from distgroups.sharding.pieces import Region, as_bytes, dtype_name

_BLOCK_ELEMENTS = 1 << 21


class Difference(NamedTuple):
    name: str
    what: str
    largest: float | None = None  # of the absolute differences in value


class _Stored(NamedTuple):
    source: Source
    key: str


def compare(first: Checkpoint, second: Checkpoint) -> Iterator[Difference]:
    first, second = as_other_has_it(first, second), as_other_has_it(second, first)
    first_keys = _keys_by_name(first, second)
    second_keys = _keys_by_name(second, first)
    yield from (Difference(name, "only in the first") for name in first_keys if name not in second_keys)
    yield from (Difference(name, "only in the second") for name in second_keys if name not in first_keys)
    if first.catalog is not None and second.catalog is not None:
        yield from _ties_only_in(first, second, "first")
        yield from _ties_only_in(second, first, "second")
    yield from _value_differences(first, second)
    compared = set()  # a tie is compared once, under its first name
    for name, first_key in first_keys.items():
        second_key = second_keys.get(name)
        if second_key is not None and (first_key, second_key) not in compared:
            compared.add((first_key, second_key))
            yield from _compare_tensors(name, _Stored(first.weights, first_key), _Stored(second.weights, second_key))


def _keys_by_name(checkpoint: Checkpoint, other: Checkpoint) -> dict[str, str]:
    """The key that holds each name. Files without a manifest do not say what they tie, so take the other's word."""
    keys = {key: key for key in checkpoint.weights.specs}
    ties = other.ties if checkpoint.catalog is None else checkpoint.ties
    for tie in ties.values():
        stored = [name for name in tie if name in checkpoint.weights.specs]
        if stored:
            keys.update({name: stored[0] for name in tie if name not in keys})
    return keys


def _ties_only_in(checkpoint: Checkpoint, other: Checkpoint, side: str) -> Iterator[Difference]:
    others = {frozenset(tie) for tie in other.ties.values()}
    for tie in checkpoint.ties.values():
        if frozenset(tie) not in others:
            yield Difference(" = ".join(tie), f"tied only in the {side}")


def _value_differences(first: Checkpoint, second: Checkpoint) -> Iterator[Difference]:
    """Of the modules' extra state, the part that is no tensor and so is in the manifests."""
    if first.lists_module_values and second.lists_module_values:
        for key in {**first.module_values, **second.module_values}:
            is_tensor = key in first.weights.specs or key in second.weights.specs
            if not is_tensor and json.dumps(first.module_values.get(key)) != json.dumps(second.module_values.get(key)):
                yield Difference(key, "extra state differs")


def _compare_tensors(name: str, first: _Stored, second: _Stored) -> Iterator[Difference]:
    first_spec = first.source.specs[first.key]
    second_spec = second.source.specs[second.key]
    if first_spec.shape != second_spec.shape:
        yield Difference(name, f"shape {first_spec.shape} against {second_spec.shape}")
        return
    if first_spec.dtype != second_spec.dtype:
        yield Difference(name, f"dtype {dtype_name(first_spec.dtype)} against {dtype_name(second_spec.dtype)}")
    blocks = Region.whole([first_spec.numel]).blocks(_BLOCK_ELEMENTS)
    largest = _largest(
        largest_difference(first.source.read(first.key, block), second.source.read(second.key, block))
        for block in blocks
    )
    if largest is not None:
        yield Difference(name, "values differ", largest)


def largest_difference(first: torch.Tensor, second: torch.Tensor) -> float | None:
    """None if the values are the same: bit for bit, where the dtypes agree."""
    pairs = zip(first.reshape(-1).split(_BLOCK_ELEMENTS), second.reshape(-1).split(_BLOCK_ELEMENTS), strict=True)
    return _largest(_block_difference(*pair) for pair in pairs)


def _block_difference(first: torch.Tensor, second: torch.Tensor) -> float | None:
    same_dtype = first.dtype == second.dtype
    if same_dtype and torch.equal(as_bytes(first), as_bytes(second)):
        return None
    wide = torch.complex128 if first.is_complex() or second.is_complex() else torch.float64
    first, second = first.to(wide), second.to(wide)
    if not same_dtype and torch.equal(first, second):
        return None
    differences = torch.where(first == second, 0, first - second)  # so that equal infinities give 0
    return float(differences.abs().max())


def _largest(differences: Iterable[float | None]) -> float | None:
    found = [difference for difference in differences if difference is not None]
    if not found:
        return None
    return float(torch.tensor(found, dtype=torch.float64, device="cpu").max())  # unlike Python's max, it keeps a NaN
