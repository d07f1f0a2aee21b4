"""Find the values that would not survive the cast from a checkpoint's dtype to the model's."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from distgroups.base.errors import CheckpointError
from distgroups.base.text import Problem, bullets, by_reason
from distgroups.checkpoint.stored.digests import StoredRegion
from distgroups.checkpoint.stored.streaming import stream
from distgroups.sharding.pieces import dtype_name


class Cast(NamedTuple):
    stored: StoredRegion
    dtype: torch.dtype

    @property
    def may_overflow(self) -> bool:
        """Rounding is what a cast is for. Only a narrower range, or a cast to integers, needs a look at the values."""
        source = self.stored.spec.dtype
        if source in (self.dtype, torch.bool) or self.dtype.is_complex:
            return False
        if not self.dtype.is_floating_point:
            return True
        largest = torch.finfo(source).max if source.is_floating_point else torch.iinfo(source).max
        return largest / 2 > torch.finfo(self.dtype).max  # bfloat16 has all but a sliver of float32's range


def require_values_fit(casts: Iterable[Cast], title: str) -> None:
    doubtful = [cast for cast in casts if cast.may_overflow]
    blocks = stream((cast.stored.tensor, cast.stored.region) for cast in doubtful)
    unfit = dict.fromkeys(doubtful[number] for number, block in blocks if not _fits(block.data, doubtful[number].dtype))
    misfits = [
        Problem(stored.key, f"{dtype_name(stored.spec.dtype)} to {dtype_name(dtype)}") for stored, dtype in unfit
    ]
    if misfits:
        raise CheckpointError(
            f"{title} has values that the model's dtype cannot hold:{bullets(by_reason(misfits))}"
            "Build the model in a wider dtype; bfloat16 has the range of float32. Nothing was loaded."
        )


def _fits(values: torch.Tensor, dtype: torch.dtype) -> bool:
    exact = values.double()
    if not dtype.is_floating_point:
        return torch.equal(values.to(dtype).double(), exact)
    limits = torch.finfo(dtype)
    largest = exact.nan_to_num(nan=0, posinf=0, neginf=0).abs().max()
    return bool(largest < limits.max * (1 + limits.eps / 4))  # a little above the largest still rounds down to it
