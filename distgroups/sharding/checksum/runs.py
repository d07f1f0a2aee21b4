"""Cutting a piece into runs: stretches that are contiguous both in memory and in the whole tensor."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn import functional

from distgroups.base.errors import BackendError
from distgroups.sharding.pieces import BoxPiece, Piece, Region, as_bytes

WORD_BYTES = 4
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)  # a subclass may keep its values anywhere
# The most that is copied at once. A CPU wants a block in its cache, and a GPU wants few launches.
_CPU_BLOCK_BYTES = 4 << 20
_GPU_BLOCK_BYTES = 16 << 20


class Words(NamedTuple):
    start: int  # in words, from the beginning of the whole tensor
    data: torch.Tensor  # int32, flat


class Run(NamedTuple):
    start: int  # in bytes, from the beginning of the whole tensor
    data: torch.Tensor  # contiguous, of any shape and dtype

    def blocks(self) -> Iterator[Run]:
        """The same memory in runs of at most a block."""
        length = block_length(self.data)
        if self.data.numel() <= length:
            yield self
            return
        for number, block in enumerate(self.data.view(-1).split(length)):
            yield Run(self.start + number * length * block.element_size(), block)

    def words(self) -> Iterator[Words]:
        """The run as 32-bit words. Where it begins or ends inside a word, the rest of that word counts as zeros."""
        data = as_bytes(self.data)
        size = data.numel()
        body_start = min(size, -self.start % WORD_BYTES)
        body_end = size - (size - body_start) % WORD_BYTES
        if body_start > 0:
            yield _partial_word(self.start, data[:body_start])
        if body_start < body_end:
            yield from _whole_words(self.start + body_start, data[body_start:body_end])
        if body_end < size:
            yield _partial_word(self.start + body_end, data[body_end:])


def runs_of(piece: Piece) -> Iterator[Run]:
    """Runs whose checksums add up to the piece's. A piece that is not one run already is copied, a block at a time."""
    data = piece.data
    if data.numel() == 0:
        return
    require_memory(data)
    start = _start_of_only_run(piece.region) if isinstance(piece.region, Region) else None
    if start is not None and is_dense(data):
        yield Run(start * data.element_size(), data)
    else:
        yield from map(_copy_to_run, piece.blocks(block_length(data)))


def require_memory(data: torch.Tensor) -> None:
    """Sharding frees a tensor's storage and keeps its shape. Reading it would crash the process, in torch as in C."""
    if type(data) not in PLAIN_TYPES or data.numel() == 0:
        return
    if data.untyped_storage().nbytes() == 0:
        raise BackendError(
            f"A tensor of shape {tuple(data.shape)} cannot be read, because its memory has been freed. "
            "Call this between steps, and keep no view of a parameter that was gathered for a forward pass."
        )


def is_dense(data: torch.Tensor) -> bool:
    """Whether its memory is its values in row-major order, with no conjugation or negation pending."""
    return data.is_contiguous() and not data.is_conj() and not data.is_neg()


def block_length(data: torch.Tensor) -> int:
    """How many of its elements make a block."""
    block_bytes = _CPU_BLOCK_BYTES if data.is_cpu else _GPU_BLOCK_BYTES
    return block_bytes // data.element_size()


def _start_of_only_run(region: Region) -> int | None:
    """`region.start` if `region.is_one_run`. Those two take longer than the kernel needs for a small tensor."""
    if region.is_whole:
        return 0
    first = last = 0
    for length, offset, size in zip(region.frame, region.offsets, region.sizes, strict=True):
        first = first * length + offset
        last = last * length + offset + size - 1
    return first if last - first + 1 == region.numel else None


def _copy_to_run(block: BoxPiece) -> Run:
    """Other ranks' columns become zeros, which add nothing to a checksum."""
    region, dtype = block.region, block.data.dtype
    data = as_bytes(block.data)
    if region.is_one_run:
        return Run(region.start * dtype.itemsize, data.view(dtype))

    first_column_dim = 1 + next(dim for dim, size in enumerate(region.sizes) if size > 1)
    row_offsets, column_offsets = region.offsets[:first_column_dim], region.offsets[first_column_dim:]
    wide = Region(
        frame=region.frame,
        offsets=row_offsets + (0,) * len(column_offsets),
        sizes=region.sizes[:first_column_dim] + region.frame[first_column_dim:],
    )
    # An element's bytes are a last dimension here, because not every dtype can be filled and copied.
    padded = torch.zeros((*wide.sizes, dtype.itemsize), dtype=torch.uint8, device=data.device)
    own_columns = Region(
        frame=tuple(padded.shape),
        offsets=(0,) * len(row_offsets) + column_offsets + (0,),
        sizes=(*region.sizes, dtype.itemsize),
    )
    own_columns.cut(padded).copy_(data.view(own_columns.sizes))
    return Run(wide.start * dtype.itemsize, padded.view(-1).view(dtype))


def _partial_word(start: int, data: torch.Tensor) -> Words:
    word, zeros_before = divmod(start, WORD_BYTES)
    zeros_after = WORD_BYTES - zeros_before - data.numel()
    return Words(word, functional.pad(data, (zeros_before, zeros_after)).view(torch.int32))


def _whole_words(start: int, data: torch.Tensor) -> Iterator[Words]:
    is_aligned = data.storage_offset() % WORD_BYTES == 0 and data.data_ptr() % WORD_BYTES == 0
    if is_aligned:
        yield Words(start // WORD_BYTES, data.view(torch.int32))
        return
    for block in Run(start, data).blocks():
        yield Words(block.start // WORD_BYTES, block.data.clone().view(torch.int32))
