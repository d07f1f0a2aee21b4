"""This rank's terms of a run's sketches. They wait in a file, since they come to 10 kB for each tensor and step.

The file has a row for each tensor of each step, and the row a stretch for each quantity. A stretch ends with a count
of the ranks that have a term. So rows add up over ranks, and zeros stand for what a rank has not written.
"""

from __future__ import annotations

import itertools
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from distgroups.comparing.settings import CannotCompareError
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.pieces import Piece
from distgroups.sharding.sketch import MAGNITUDES, SIZE, Magnitudes, Sketch, magnitudes, seed_of, sketch

Quantity = Literal["weight", "gradient", "clipped", "update", "magnitudes", "buffer"]  # as in `TensorStep` and `Step`

_SIZES: dict[Quantity, int] = {
    "weight": SIZE,
    "gradient": SIZE,
    "clipped": SIZE,
    "update": SIZE,
    "magnitudes": len(MAGNITUDES),
    "buffer": SIZE,
}
_STARTS = dict(zip(_SIZES, itertools.accumulate((size + 1 for size in _SIZES.values()), initial=0), strict=False))
ROW = sum(size + 1 for size in _SIZES.values())  # numbers
NUMBER = np.dtype("<f8")


class Group(NamedTuple):
    """Tensors that a step took with the same options."""

    options: dict[str, Any]
    applied_lr: float | None
    names: list[str]


class _EndedStep(NamedTuple):
    first_row: int
    rows: int
    groups: list[Group]


class Terms:
    """What is put belongs to the step that is under way. The file has no name, and goes with the process."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}  # of each tensor's row, within any step
        self._ended: list[_EndedStep] = []
        self._first_row = 0  # of the step that is under way
        self._groups: list[Group] = []
        self._descriptor: int | None = None  # a launcher never needs one

    @property
    def names(self) -> list[str]:
        return list(self._numbers)

    def put(self, name: str, quantity: Quantity, values: np.ndarray) -> None:
        self._numbers.setdefault(sys.intern(name), len(self._numbers))
        stretch = np.ones(len(values) + 1, NUMBER)
        stretch[:-1] = values
        try:
            written = os.pwrite(self._file(), stretch.data, self._offset(name, quantity))
        except OSError as error:
            raise _unwritable(error.strerror) from error
        if written < stretch.nbytes:
            raise _unwritable("No space left on device")

    def put_update(self, name: str, after: Sketch) -> None:
        """`after` is its weight's term, once the step is taken."""
        before = self.get(name, "weight")
        if before is not None:
            self.put(name, "update", after - before)

    def get(self, name: str, quantity: Quantity) -> np.ndarray | None:
        if name not in self._numbers:
            return None
        stretch = np.zeros(_SIZES[quantity] + 1, NUMBER)
        self._read_into(stretch, self._offset(name, quantity))
        return stretch[:-1] if stretch[-1] else None

    def put_group(self, group: Group) -> None:
        self._groups.append(group._replace(names=list(map(sys.intern, group.names))))

    def end_step(self) -> None:
        self._ended.append(_EndedStep(self._first_row, len(self._numbers), self._groups))
        self._first_row += len(self._numbers)
        self._groups = []

    def drop_step(self) -> None:
        os.ftruncate(self._file(), self._first_row * ROW * NUMBER.itemsize)
        self._groups = []

    def groups(self) -> list[list[Group]]:
        """Of each step that has ended."""
        return [step.groups for step in self._ended]

    def rows(self, step_index: int, names: Sequence[str]) -> np.ndarray:
        """Of a step that has ended."""
        step = self._ended[step_index]
        rows = np.zeros((len(names), ROW), NUMBER)
        for row, name in zip(rows, names, strict=True):
            number = self._numbers.get(name)
            if number is not None and number < step.rows:
                self._read_into(row, (step.first_row + number) * ROW * NUMBER.itemsize)
        return rows

    def _offset(self, name: str, quantity: Quantity) -> int:
        return ((self._first_row + self._numbers[name]) * ROW + _STARTS[quantity]) * NUMBER.itemsize

    def _read_into(self, numbers: np.ndarray, offset: int) -> None:
        """What lies past the file's end stays as it is."""
        found = np.frombuffer(os.pread(self._file(), numbers.nbytes, offset), NUMBER)
        numbers[: len(found)] = found

    def _file(self) -> int:
        if self._descriptor is None:
            with tempfile.TemporaryFile() as file:
                self._descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._descriptor).atexit = False  # the record may be left at exit
        return self._descriptor


def own_term(name: str, piece: Piece, ranks: Ranks, scale: float = 1.0) -> Sketch:
    """This rank's term of the tensor's sketch, times `scale`. Of several replicas only the first counts."""
    return scale * sketch(_counted(piece, ranks), seed_of(name))


def own_magnitudes(piece: Piece, ranks: Ranks, scale: float) -> Magnitudes:
    return magnitudes(_counted(piece, ranks), scale)


def quantities_in(row: np.ndarray) -> Iterator[tuple[Quantity, np.ndarray]]:
    """Those of which some rank had a term."""
    for quantity, start in _STARTS.items():
        end = start + _SIZES[quantity]
        if row[end]:
            yield quantity, row[start:end].copy()


def _counted(piece: Piece, ranks: Ranks) -> Piece:
    return piece if ranks.is_first_replica(piece.replicas) else Piece.whole(piece.data.new_empty(0))


def _unwritable(why: str | None) -> CannotCompareError:
    return CannotCompareError(
        f"A rank's sketches cannot be written to {tempfile.gettempdir()}: {why}. They take 10 kB for each tensor "
        "and step. Pass fewer --steps, or put TMPDIR on another disk."
    )
