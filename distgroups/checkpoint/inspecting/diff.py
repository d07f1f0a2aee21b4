"""Compare two checkpoints, a block of one tensor at a time."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from distgroups.checkpoint.huggingface.pretrained import as_other_has_it
from distgroups.checkpoint.inspecting.untold_ties import BLOCK_ELEMENTS, UntoldTie, untold_ties
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.checkpoint.stored.tensors import StoredTensor
from distgroups.sharding.pieces import Region, as_bytes, dtype_name


class Difference(NamedTuple):
    name: str
    what: str
    largest: float | None = None  # of the absolute differences in value
    relative: float | None = None  # the norm of the difference, over that of the first
    is_tolerated: bool = False  # it is worth saying, and the checkpoints count as the same


def compare(first: Checkpoint, second: Checkpoint, tolerance: float | None = None) -> Iterator[Difference]:
    """`tolerance` is the relative change that a floating-point tensor may have."""
    first, second = as_other_has_it(first, second), as_other_has_it(second, first)
    first_keys = _keys_by_name(first, second)
    second_keys = _keys_by_name(second, first)
    untold_in_first = {tie.name: tie for tie in untold_ties(first, second) if tie.name not in first_keys}
    untold_in_second = {tie.name: tie for tie in untold_ties(second, first) if tie.name not in second_keys}
    yield from (_only_in("first", name, untold_in_second.get(name)) for name in first_keys if name not in second_keys)
    yield from (_only_in("second", name, untold_in_first.get(name)) for name in second_keys if name not in first_keys)
    first_keys |= {tie.name: tie.key for tie in untold_in_first.values() if not tie.is_apart_in_other}
    second_keys |= {tie.name: tie.key for tie in untold_in_second.values() if not tie.is_apart_in_other}
    if first.catalog is not None and second.catalog is not None:
        yield from _ties_only_in(first, second, "first")
        yield from _ties_only_in(second, first, "second")
    yield from _value_differences(first, second)
    compared = set()  # a tie is compared once, under its first name
    for name, first_key in first_keys.items():
        second_key = second_keys.get(name)
        if second_key is not None and (first_key, second_key) not in compared:
            compared.add((first_key, second_key))
            stored = first.weights.tensors[first_key], second.weights.tensors[second_key]
            yield from _compare_tensors(name, *stored, tolerance)


def _keys_by_name(checkpoint: Checkpoint, other: Checkpoint) -> dict[str, str]:
    """The key that holds each name. Files without a manifest do not say what they tie, so take the other's word."""
    keys = {key: key for key in checkpoint.weights.specs}
    ties = other.ties if checkpoint.catalog is None else checkpoint.ties
    for tie in ties.values():
        stored = [name for name in tie if name in checkpoint.weights.specs]
        if stored:
            keys.update({name: stored[0] for name in tie if name not in keys})
    return keys


def _only_in(side: str, name: str, untold: UntoldTie | None) -> Difference:
    """`untold` is how the other side may have it all the same."""
    other_side = "second" if side == "first" else "first"
    if untold is None:
        return Difference(name, f"only in the {side}")
    if untold.is_apart_in_other:
        return Difference(name, f"differs from {untold.key} in the {side}; the {other_side} ties them, or lacks it")
    return Difference(name, f"taken as tied to {untold.key} in the {other_side}", is_tolerated=True)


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


def _compare_tensors(
    name: str, first: StoredTensor, second: StoredTensor, tolerance: float | None
) -> Iterator[Difference]:
    shape, dtype = first.spec
    if shape != second.spec.shape:
        yield Difference(name, f"shape {shape} against {second.spec.shape}")
        return
    if dtype != second.spec.dtype:
        yield Difference(name, f"dtype {dtype_name(dtype)} against {dtype_name(second.spec.dtype)}")
    change = _change(first, second)
    if change is not None:
        largest, relative = change
        is_tolerated = tolerance is not None and (dtype.is_floating_point or dtype.is_complex) and relative <= tolerance
        yield Difference(name, "values differ", largest, relative, is_tolerated)


def _change(first: StoredTensor, second: StoredTensor) -> tuple[float, float] | None:
    """The largest and the relative difference. None if the values are the same: bit for bit, where the dtypes agree."""
    same_blocks = []
    largest, distances, sizes = [], [], []
    for block in Region.whole([first.spec.numel]).blocks(BLOCK_ELEMENTS):
        values = first.read(block)
        differences = _differences(values, second.read(block))
        if differences is None:
            same_blocks.append(block)  # their size is needed only if another differs
        else:
            largest.append(differences.abs().max())
            distances.append(float(differences.norm()))
            sizes.append(_finite_norm(values))
    if not largest:
        return None
    distance = math.hypot(*distances)
    size = math.hypot(*sizes, *(_finite_norm(first.read(block)) for block in same_blocks))
    relative = distance / size if size else math.inf if distance else 0.0
    return float(torch.stack(largest).max()), relative  # unlike Python's max, torch's keeps a NaN


def _differences(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor | None:
    same_dtype = first.dtype == second.dtype
    if same_dtype and torch.equal(as_bytes(first), as_bytes(second)):
        return None
    wide = torch.complex128 if first.is_complex() or second.is_complex() else torch.float64
    first, second = first.to(wide), second.to(wide)
    if not same_dtype and torch.equal(first, second):
        return None
    return torch.where(first == second, 0, first - second)  # so that equal infinities give 0


def _finite_norm(values: torch.Tensor) -> float:
    """A mask's infinities would make any change look like none."""
    wide = values.to(torch.complex128 if values.is_complex() else torch.float64)
    return float(wide.nan_to_num(0.0, 0.0, 0.0).norm())
