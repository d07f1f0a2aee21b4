"""The digest kernel: a linear checksum, so that the sums of a tensor's pieces add up to the whole's.

This is a stored format (docs/checkpoints.md). The bytes are read as little-endian int32 words in rows
of 256. Each row is weighted by 256 primes and then by an odd function of its index, and the rows are
added modulo 2**64. A row's sum stays below 2**53, so float64 computes it exactly, in any order, with
the BLAS of any device.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import torch

from distgroups._pieces import Piece, Region, as_bytes

MODULUS = 1 << 64
_ROW = 256
_ROW_BYTES = 4 * _ROW
_BLOCK_BYTES = 8 << 20  # the most that is copied at once from a strided piece
_TABLE_ROWS = 1 << 14
# Rows converted to float64 at once: a CPU wants them in its cache, a GPU wants few launches.
_CPU_ROWS, _GPU_ROWS = 512, 1 << 14


def checksums(pieces: Iterable[Piece]) -> list[int]:
    """The checksum of each piece. The work is done on the piece's device, which is waited for once."""
    kernels: dict[torch.device, _Kernel] = {}
    totals = []
    for piece in pieces:
        device = torch.device("cpu") if piece.data.device.type == "mps" else piece.data.device  # no float64
        if device not in kernels:
            kernels[device] = _Kernel(device)
        totals.append(kernels[device].total(piece))
    return [int(total) % MODULUS for total in totals]


@functools.lru_cache(maxsize=256)
def holders_key(holders: frozenset[int] | None) -> str:
    return hashlib.sha256(str(sorted(holders or ())).encode()).hexdigest()[:16]


def by_holders(pieces: Mapping[str, Piece]) -> dict[str, dict[str, int]]:
    """Checksums by name, under a short key for the ranks that hold the same pieces and so should agree."""
    found: dict[str, dict[str, int]] = {}
    for (name, piece), checksum in zip(pieces.items(), checksums(pieces.values()), strict=True):
        found.setdefault(holders_key(piece.holders), {})[name] = checksum
    return found


def finish(checksum: int, dtype: str, shape: Sequence[int]) -> str:
    """The digest of a whole tensor, from the sum of its pieces' checksums."""
    text = f"{dtype}|{','.join(map(str, shape))}|{checksum % MODULUS}"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class _Kernel:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.primes = torch.tensor(_primes(), dtype=torch.float64, device=device)
        rows = _CPU_ROWS if device.type == "cpu" else _GPU_ROWS
        self.scratch = torch.empty(rows, _ROW, dtype=torch.float64, device=device)
        self.row_sums = torch.empty(_TABLE_ROWS, dtype=torch.float64, device=device)

    def total(self, piece: Piece) -> torch.Tensor:
        total = torch.zeros((), dtype=torch.int64, device=self.device)
        size = piece.data.element_size()
        in_place = piece.data.is_contiguous() and piece.region.run_length == piece.region.numel
        for block in [piece] if in_place else piece.blocks(_BLOCK_BYTES // size):
            if block.region.numel:
                start, data = _as_run(block)
                self._add_bytes(total, data.to(self.device), start * size)
        return total

    def _add_bytes(self, total: torch.Tensor, data: torch.Tensor, start: int) -> None:
        while len(data):
            row, lead = divmod(start, _ROW_BYTES)
            room = (_TABLE_ROWS - row % _TABLE_ROWS) * _ROW_BYTES
            if lead or len(data) < _ROW_BYTES:  # part of a row: the rest of it counts as zeros
                taken = min(len(data), _ROW_BYTES - lead)
                rows = data.new_zeros(_ROW_BYTES)
                rows[lead : lead + taken] = data[:taken]
            else:
                taken = min(len(data) - len(data) % _ROW_BYTES, room)
                rows = data[:taken]
                if rows.storage_offset() % 4 or rows.data_ptr() % 4:
                    rows = rows.clone()
            self._add_rows(total, rows.view(torch.int32).view(-1, _ROW), row)
            data, start = data[taken:], start + taken

    def _add_rows(self, total: torch.Tensor, words: torch.Tensor, first: int) -> None:
        sums, step = self.row_sums[: len(words)], len(self.scratch)
        for some, out in zip(words.split(step), sums.split(step), strict=True):
            scratch = self.scratch if len(some) == step else self.scratch[: len(some)]
            torch.mv(scratch.copy_(some), self.primes, out=out)
        table, offset = divmod(first, _TABLE_ROWS)
        total += sums.long().mul_(_row_weights(table, self.device)[offset : offset + len(sums)]).sum()


def _as_run(block: Piece) -> tuple[int, torch.Tensor]:
    """A block as one run of bytes, and its first element's index. Other ranks' columns become zeros."""
    frame, offsets, sizes = block.region
    if block.region.run_length == block.region.numel:
        return next(block.region.run_starts()), as_bytes(block.data)
    dim = next(dim for dim, size in enumerate(sizes) if size > 1) + 1
    wide = Region(frame, offsets[:dim] + (0,) * len(frame[dim:]), sizes[:dim] + frame[dim:])
    size = block.data.element_size()
    padded = torch.zeros((*wide.sizes, size), dtype=torch.uint8, device=block.data.device)
    inside = Region(tuple(padded.shape), (0,) * dim + offsets[dim:] + (0,), (*sizes, size))
    inside.cut(padded).copy_(as_bytes(block.data).view(inside.sizes))
    return next(wide.run_starts()), padded.view(-1)


@functools.cache
def _primes() -> list[int]:
    """The first 256 primes above 2**13. Being distinct primes, no two flipped bits in a row can cancel."""
    odd = itertools.count((1 << 13) + 1, 2)
    primes = (n for n in odd if all(n % d for d in range(3, math.isqrt(n) + 1, 2)))
    return list(itertools.islice(primes, _ROW))


@functools.lru_cache(maxsize=32)
def _row_weights(table: int, device: torch.device) -> torch.Tensor:
    """SplitMix64's outputs from seed 0, one a row, made odd. int64 wraps as uint64 would."""
    z = torch.arange(table * _TABLE_ROWS + 1, (table + 1) * _TABLE_ROWS + 1, device=device)
    z = z * (0x9E3779B97F4A7C15 - MODULUS)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - MODULUS), (27, 0x94D049BB133111EB - MODULUS), (31, 1)):
        z = (z ^ ((z >> shift) & ((1 << (64 - shift)) - 1))) * factor
    return z | 1
