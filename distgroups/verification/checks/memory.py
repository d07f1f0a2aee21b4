"""Separate parameters must not overlap in memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from distgroups.verification.check import Code, Fault, local_check
from distgroups.verification.coverage import Checked
from distgroups.verification.job import Job, Needs

MEMORY_SHARED = Code(
    "memory-shared",
    "separate parameters cover the same memory",
    "It would be stepped twice, and wrappers split it silently. Tie the objects (b.weight = a.weight), or clone one.",
)


class _Extent(NamedTuple):
    """The addresses from a tensor's first byte to just past its last."""

    device: str
    start: int
    end: int
    name: str


def _overlaps(job: Job) -> Iterator[Fault | Checked]:
    """One sweep over the addresses, keeping the extents that have begun and not yet ended."""
    tensors = {name: piece.data for name, piece in job.pieces.items() if piece.data.numel()}
    extents = [_Extent(str(data.device), data.data_ptr(), _end(data), name) for name, data in tensors.items()]
    # A wrapper that shards has copied each tensor, and so has already parted any that overlapped.
    if len(extents) > 1 and all(piece.region.is_whole for piece in job.pieces.values()):
        yield Checked("shared memory")
    unfinished: list[_Extent] = []
    for extent in sorted(extents):
        unfinished = [other for other in unfinished if other.device == extent.device and other.end > extent.start]
        for other in unfinished:
            if _share_an_element(tensors[other.name], tensors[extent.name]):
                yield MEMORY_SHARED.fault(other.name, extent.name)
                break
        unfinished.append(extent)


def _end(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def _share_an_element(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Given that `second` begins inside the extent of `first`. Columns of one buffer interleave without touching."""
    size = first.element_size()
    if (first.is_contiguous() and second.is_contiguous()) or size != second.element_size():
        return True
    length = (max(_end(first), _end(second)) - first.data_ptr()) // size
    second_offset = (second.data_ptr() - first.data_ptr()) // size
    in_first = torch.zeros(length, dtype=torch.bool, device="cpu")
    in_first.as_strided(first.shape, first.stride()).fill_(True)
    return bool(in_first.as_strided(second.shape, second.stride(), second_offset).any())


CHECKS = (local_check([MEMORY_SHARED], Needs.VALUES, _overlaps),)
