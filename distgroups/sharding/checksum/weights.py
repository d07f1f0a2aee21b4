"""The constants of each version. A word is multiplied by the weight of its column and by the weight of its row."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Protocol

import numpy as np

ROWS_PER_TABLE = 1 << 14  # row weights are computed and cached a table at a time


class Weights(Protocol):
    @property
    def columns(self) -> np.ndarray:
        """The weights, or a row for each of their digits. Times a row of words, they stay exact in float64."""

    def weigh_rows(self, row_sums: np.ndarray, first_row: int) -> int:
        """The unreduced checksum of consecutive rows of one table, from their products with `columns`."""


class PrimeWeights:
    """Version 1: the first 256 primes above 2**13 for the columns, and odd 64-bit numbers for the rows."""

    @functools.cached_property
    def columns(self) -> np.ndarray:
        primes = filter(_is_prime, itertools.count(1 << 13))
        return np.array(list(itertools.islice(primes, 256)))

    def weigh_rows(self, row_sums: np.ndarray, first_row: int) -> int:
        table, offset = divmod(first_row, ROWS_PER_TABLE)
        row_weights = _odd_row_weights(table)[offset : offset + len(row_sums)]
        return int(row_sums.view(np.uint64).dot(row_weights))  # wraps at 2**64, which is the modulus


# The first hex digits of pi's fraction. From seed 0, some of SplitMix64's outputs are twice an earlier one.
_SEED = 0x243F6A8885A308D3
_ROW_WORDS = 1024
_COLUMN_WEIGHT_BITS = 44
_ROW_WEIGHT_BITS = 60
# No product may be rounded or wrap, so each factor is cut into digits, the lowest first.
_COLUMN_DIGIT_SHIFTS = (0, 11, 22, 33)
_SUM_DIGIT_SHIFTS = (0, 26)
_ROW_DIGIT_SHIFTS = (0, 20, 40)
_PRODUCT_SHIFTS = [
    sum(shifts) for shifts in itertools.product(_SUM_DIGIT_SHIFTS, _COLUMN_DIGIT_SHIFTS, _ROW_DIGIT_SHIFTS)
]


class RandomWeights:
    """Version 2: SplitMix64's first 1,024 outputs for the columns, and those that follow for the rows."""

    @functools.cached_property
    def columns(self) -> np.ndarray:
        weights = _top_bits(_splitmix64(_SEED, first=0, count=_ROW_WORDS), _COLUMN_WEIGHT_BITS)
        return _digits(weights, _COLUMN_DIGIT_SHIFTS)

    def weigh_rows(self, row_sums: np.ndarray, first_row: int) -> int:
        table, offset = divmod(first_row, ROWS_PER_TABLE)
        row_count = row_sums.shape[-1]
        row_digits = _row_weight_digits(table)[:, offset : offset + row_count]
        sum_digits = _digits(row_sums, _SUM_DIGIT_SHIFTS).reshape(-1, row_count)
        products = sum_digits @ row_digits.T  # at most 26 + 20 + 14 bits
        return sum(product << shift for product, shift in zip(products.ravel().tolist(), _PRODUCT_SHIFTS, strict=True))


@functools.lru_cache(maxsize=32)
def _odd_row_weights(table: int) -> np.ndarray:
    return _splitmix64(seed=0, first=table * ROWS_PER_TABLE, count=ROWS_PER_TABLE) | np.uint64(1)


@functools.lru_cache(maxsize=16)
def _row_weight_digits(table: int) -> np.ndarray:
    outputs = _splitmix64(_SEED, first=_ROW_WORDS + table * ROWS_PER_TABLE, count=ROWS_PER_TABLE)
    return _digits(_top_bits(outputs, _ROW_WEIGHT_BITS), _ROW_DIGIT_SHIFTS)


def _splitmix64(seed: int, first: int, count: int) -> np.ndarray:
    """`count` outputs of the generator, after skipping `first`."""
    return splitmix64_at(seed, np.arange(first, first + count, dtype=np.uint64))


def splitmix64_at(seed: int, positions: np.ndarray) -> np.ndarray:
    """The generator's outputs at these positions, which are uint64 and count from 0."""
    state = np.uint64(seed) + (positions + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def _top_bits(outputs: np.ndarray, bits: int) -> np.ndarray:
    return (outputs >> np.uint64(64 - bits)).astype(np.int64)


def _digits(numbers: np.ndarray, shifts: tuple[int, ...]) -> np.ndarray:
    """The digits that begin at these bits, along a new first axis. The highest digit keeps the sign."""
    digits = [(numbers >> low) & ((1 << (high - low)) - 1) for low, high in itertools.pairwise(shifts)]
    digits.append(numbers >> shifts[-1])
    return np.stack(digits)


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
