"""A few numbers that stand for a tensor: they add over its shards, and keep lengths and angles.

The flattened whole is cut into rows of `SIZE` elements. Each column gets a sign, and each row a sign and a rotation.
The sketch is the sum of the rows. The constants are SplitMix64's outputs from the seed: output c has the sign of
column c in its top bit, and output ``SIZE + r``, modulo ``2 * SIZE``, is row r's rotation, plus `SIZE` to negate it.

The squared length of a sketch is that of the tensor on average, with a relative variance of at most ``4 / SIZE``
whatever the values are. The rotations are what keeps that true of a rank-one matrix. A tensor of one row is exact.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch

from distgroups.sharding.checksum.runs import runs_of
from distgroups.sharding.checksum.weights import splitmix64_at
from distgroups.sharding.pieces import Piece

Sketch = np.ndarray  # SIZE float64 numbers
Magnitudes = np.ndarray  # how many elements are of each size in MAGNITUDES, as float64

SIZE = 241  # a prime, so that the rows of a sketch do not line up with those of a matrix
ERROR = 1 / math.sqrt(SIZE)  # the most that a length's relative standard deviation can be
# The lower end of each class of sizes. The first and the last class also take all that lies beyond them.
MAGNITUDES = 4.0 ** np.arange(-28, 4)

_SLOTS = 2 * SIZE  # a row's slot is its rotation, plus SIZE if it is negated
_COLUMNS = np.arange(SIZE, dtype=np.uint64)
# Rows converted to float64 at once. A CPU wants them in its cache, and a GPU wants few launches.
_CPU_ROWS = 1 << 10
_GPU_ROWS = 1 << 13


def seed_of(name: str) -> int:
    """With a seed for each tensor, the sum of several tensors' sketches is a sketch of them all."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")


def sketch(piece: Piece, seed: int) -> Sketch:
    """The sketch of a tensor that has this piece's values, and zeros elsewhere. Under 1 MB leaves the device."""
    if piece.data.numel() == 0:
        return np.zeros(SIZE)
    device = torch.device("cpu") if piece.data.is_mps else piece.data.device  # MPS has no float64
    with np.errstate(invalid="ignore", over="ignore"):  # a gradient may have overflowed
        return _sketch_on(device, piece, seed)


def _sketch_on(device: torch.device, piece: Piece, seed: int) -> Sketch:
    if not piece.data.is_sparse and piece.region.span <= _SLOTS * SIZE:
        return functools.reduce(np.add, (_of_few_rows(start, values, seed) for start, values in _stretches(piece)))
    # Rows of one slot are added up first, which is many times faster than rotating each.
    sums = torch.zeros((_SLOTS, SIZE), dtype=torch.float64, device=device)
    if piece.data.is_sparse:
        _add_sparse(sums, piece, seed)
    else:
        for rows, slots in _rows(piece, seed, device):
            sums.index_add_(0, torch.from_numpy(slots).to(device), rows)
    return _rotated_sum(sums.cpu().numpy(), np.arange(_SLOTS), splitmix64_at(seed, _COLUMNS))


def _of_few_rows(start: int, values: torch.Tensor, seed: int) -> Sketch:
    """In NumPy, whose calls cost less than torch's. For a small tensor they are most of the time."""
    first_row, column = divmod(start, SIZE)
    end = column + values.numel()
    row_count = -(-end // SIZE)
    rows = np.zeros(row_count * SIZE)
    rows[column:end] = values.cpu().double().numpy()
    positions = np.arange(SIZE + row_count, dtype=np.uint64)
    positions[SIZE:] += np.uint64(first_row)
    outputs = splitmix64_at(seed, positions)
    slots = (outputs[SIZE:] % np.uint64(_SLOTS)).astype(np.int64)
    return _rotated_sum(rows.reshape(row_count, SIZE), slots, outputs[:SIZE])


def magnitudes(piece: Piece, scale: float = 1.0) -> Magnitudes:
    """How many of the piece's elements, times `scale`, are in each class of `MAGNITUDES`. Zeros are in none."""
    if piece.data.is_sparse:
        piece = Piece.whole(piece.data.coalesce().values())
    by_exponent = torch.zeros(256, dtype=torch.int64, device=piece.data.device)
    for _, values in _stretches(piece):
        exponents = values.float().view(torch.int32).bitwise_right_shift(23).to(torch.uint8)  # the cast drops the sign
        by_exponent += torch.bincount(exponents, minlength=256)
    return np.bincount(_classes_of_exponents(scale), weights=by_exponent.cpu().numpy()[1:-1], minlength=len(MAGNITUDES))


@functools.lru_cache(maxsize=8)
def _classes_of_exponents(scale: float) -> np.ndarray:
    sizes = scale * 2.0 ** np.arange(-126, 128)  # the lowest exponent is that of zero, and the highest that of NaN
    return np.searchsorted(MAGNITUDES[1:], sizes, side="right")


def length(values: Sketch) -> float:
    """An estimate of the tensor's Euclidean norm. That of a difference of sketches is the tensors' distance."""
    square = float(np.vdot(values, values))
    return math.sqrt(square) if 1e-200 < square < 1e200 else math.hypot(*values.tolist())  # slower, and has more range


def best_factor(values: Sketch, reference: Sketch) -> float:
    """The f that brings ``f * reference`` nearest to `values`.

    Its standard deviation is at most ``2 * ERROR`` times the distance that remains, over the reference's length.
    So it is exact where one tensor is a multiple of the other.
    """
    square = float(np.vdot(reference, reference))
    return float(np.vdot(values, reference)) / square if square else math.nan


def _stretches(piece: Piece) -> Iterator[tuple[int, torch.Tensor]]:
    """Flat, real values that fit the scratch rows, each with its place in the flattened whole."""
    limit = SIZE * (_CPU_ROWS if piece.data.is_cpu else _GPU_ROWS)
    for run in runs_of(piece):
        values = run.data.detach()
        if values.is_complex():
            values = torch.view_as_real(values)
        values = values.reshape(-1)
        start = run.start // values.element_size()
        if values.numel() <= limit:
            yield start, values
        else:
            yield from zip(itertools.count(start, limit), values.split(limit))


def _rows(piece: Piece, seed: int, device: torch.device) -> Iterator[tuple[torch.Tensor, np.ndarray]]:
    """Blocks of rows in float64, with the slot of each row. A block is overwritten by the next."""
    scratch = torch.empty(0, dtype=torch.float64, device=device)
    for start, values in _stretches(piece):
        first_row, column = divmod(start, SIZE)
        end = column + values.numel()
        row_count = -(-end // SIZE)
        if scratch.numel() < row_count * SIZE:
            scratch = scratch.new_empty(row_count * SIZE)
        rows = scratch[: row_count * SIZE]
        rows[:column].zero_()
        rows[column:end].copy_(values)
        rows[end:].zero_()
        yield rows.view(row_count, SIZE), _slots(seed, np.arange(first_row, first_row + row_count))


def _add_sparse(sums: torch.Tensor, piece: Piece, seed: int) -> None:
    """A sparse embedding's gradient: each index has a slice of values, and an index may be repeated."""
    data = piece.data.detach().coalesce()
    (region,) = piece.region.boxes
    strides = np.array(region.strides, dtype=np.int64)
    starts = region.start + strides[: data.sparse_dim()] @ data.indices().cpu().numpy()
    slice_shape = data.shape[data.sparse_dim() :]
    within = strides[data.sparse_dim() :] @ np.indices(slice_shape).reshape(len(slice_shape), math.prod(slice_shape))
    count = max(1, _CPU_ROWS * SIZE // len(within))
    for first in range(0, len(starts), count):
        rows, columns = np.divmod(np.add.outer(starts[first : first + count], within).ravel(), SIZE)
        places = torch.from_numpy(_slots(seed, rows) * SIZE + columns)
        values = data.values()[first : first + count].reshape(-1)
        sums.view(-1).index_add_(0, places.to(sums.device), values.to(sums.device, sums.dtype))


def _slots(seed: int, rows: np.ndarray) -> np.ndarray:
    outputs = splitmix64_at(seed, (rows + SIZE).astype(np.uint64))
    return (outputs % np.uint64(_SLOTS)).astype(np.int64)


def _rotated_sum(rows: np.ndarray, slots: np.ndarray, column_outputs: np.ndarray) -> Sketch:
    signed = rows * (1.0 - 2.0 * (column_outputs >> np.uint64(63)))
    # Each sign has a stretch of twice the size, whose second half takes what wraps around.
    places = np.add.outer(slots + SIZE * (slots >= SIZE), np.arange(SIZE))
    positive, negative = np.bincount(places.ravel(), signed.ravel(), 4 * SIZE).reshape(2, 2, SIZE).sum(1)
    return positive - negative
