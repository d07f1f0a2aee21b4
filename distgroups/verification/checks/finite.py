"""Weights, master weights and moments must be finite. Buffers may hold inf, as masks and observers do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from distgroups.backends import OptimizerAdapter, OptimizerParam
from distgroups.backends.libraries.torch_internals import local_tensor
from distgroups.backends.optimizers import open_master_keepers
from distgroups.catalog.ties import is_unset, was_materialized
from distgroups.sharding.checksum import find_not_finite
from distgroups.verification.check import Code, Fault, local_check
from distgroups.verification.coverage import Checked, NotChecked
from distgroups.verification.job import Job, Needs

HOLDS_NAN = Code(
    "not-finite",
    "tensors hold NaN",
    "Training has diverged, or they were never initialized. Go back to an earlier checkpoint, or initialize them.",
)
HOLDS_INF = Code(
    "not-finite",
    "tensors hold inf",
    "Unless that is meant, look for an overflow in a gradient or in a cast to float16.",
    severity="warning",
    case="inf",
)
STILL_UNSET = Code(
    "not-finite",
    "tensors still hold the NaN that materialize filled them with",
    "Load or initialize them before the first step.",
    severity="warning",
    case="unset",
)
BUFFER_HOLDS_NAN = Code(
    "not-finite",
    "buffers hold NaN",
    "Unless that is meant, look for a batch that has spoilt running statistics.",
    severity="warning",
    case="buffer",
)


class _Kept(NamedTuple):
    """This rank's part of a tensor that an optimizer keeps for a parameter."""

    name: str  # the parameter's
    what: str
    data: torch.Tensor


def _not_finite(job: Job) -> Iterator[Fault | Checked | NotChecked]:
    if job.pieces:
        yield Checked("NaN and inf")
    if job.opaque_names:
        yield NotChecked("the values", "they are made of other tensors", job.opaque_names)
    unset = _unset_weights(job)
    for name, found in job.weight_scans.not_finite.items():
        if name in unset:
            yield STILL_UNSET.fault(name)
        elif found.has_nan:
            yield HOLDS_NAN.fault(name)
        elif found.has_inf:
            yield HOLDS_INF.fault(name)
    yield from _in_buffers(job)
    yield from _in_optimizers(job, unset)


def _in_optimizers(job: Job, unset: set[str]) -> Iterator[Fault | NotChecked]:
    for optimizer in job.optimizers:
        reason = optimizer.why_moments_unreadable()
        if reason is not None:
            yield NotChecked("NaN and inf in the optimizer's state", reason)
    kept = [one for one in (*_masters(job), *_moments(job)) if one.name not in unset]
    for one, found in zip(kept, find_not_finite(one.data for one in kept), strict=True):
        if found.has_nan:
            yield HOLDS_NAN.fault(one.name, detail=f"in {one.what}")
        elif found.has_inf:
            yield HOLDS_INF.fault(one.name, detail=f"in {one.what}")


def _unset_weights(job: Job) -> set[str]:
    """Divergence can also leave nothing but NaN, so this asks for more than that. Only such tensors are read again."""
    with_nan = [name for name, found in job.weight_scans.not_finite.items() if found.has_nan]
    if not with_nan:
        return set()
    if any(optimizer.has_stepped for optimizer in job.optimizers or open_master_keepers(job.live, ())):
        return set()
    return {name for name in with_nan if _is_materialized(job, name) and is_unset(job.pieces[name].data)}


def _is_materialized(job: Job, name: str) -> bool:
    """Of a tie, `materialize` may have seen one module alone."""
    refs = [job.live.parameters[alias] for alias in job.catalog[name].aliases if alias in job.live.parameters]
    return any(was_materialized(ref.module) for ref in refs)


def _in_buffers(job: Job) -> Iterator[Fault]:
    refs = [ref for ref in job.live.buffers.values() if ref.persistent and not ref.tensor.is_meta]
    tensors = [local_tensor(ref.tensor) for ref in refs]
    for ref, tensor, found in zip(refs, tensors, find_not_finite(tensors), strict=True):
        if found.has_nan:
            is_as_filled = was_materialized(ref.module) and is_unset(tensor)
            code = STILL_UNSET if is_as_filled else BUFFER_HOLDS_NAN
            yield code.fault(ref.name)


def _masters(job: Job) -> Iterator[_Kept]:
    """A master copy that rounds to its weight is as finite as that is, and is not read again."""
    for name, master in job.masters.unconfirmed.items():
        yield _Kept(name, "the master weights", master.data)


def _moments(job: Job) -> Iterator[_Kept]:
    for optimizer in job.optimizers:
        if optimizer.why_moments_unreadable() is None:
            for name, held in job.named_params(optimizer):
                for key, data in _state_tensors(optimizer, held).items():
                    yield _Kept(name, key, data)


def _state_tensors(optimizer: OptimizerAdapter, held: OptimizerParam) -> Mapping[str, torch.Tensor]:
    found = {}
    is_whole = optimizer.makes_whole(held.group_index)
    for key, value in _leaves(optimizer.state_of(held)):
        if key == "step" or not isinstance(value, torch.Tensor) or value.is_meta:
            continue
        is_shared_with_others = held.has_master and not is_whole and value.shape == held.stepped.shape
        found[key] = held.piece_in(value).data if is_shared_with_others else local_tensor(value)
    return found


def _leaves(state: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Shampoo keeps lists of matrices."""
    for key, value in state.items() if isinstance(state, Mapping) else enumerate(state):
        if isinstance(value, Mapping | list | tuple):
            yield from _leaves(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


CHECKS = (local_check([HOLDS_NAN, HOLDS_INF, STILL_UNSET, BUFFER_HOLDS_NAN], Needs.VALUES, _not_finite),)
