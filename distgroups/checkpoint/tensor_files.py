"""Write one safetensors file from many ranks.

The library's writer needs whole tensors in one process. Here one rank lays out the file, and each writes
its own pieces at their offsets, so nothing is gathered. The library does all the reading.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from distgroups._checksum import MODULUS, checksums
from distgroups._errors import CheckpointError
from distgroups._pieces import Piece, Region, Shape, as_bytes

_BLOCK_BYTES = 8 << 20
CODES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64", torch.bool: "BOOL",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8",
}  # fmt: skip


class Item(NamedTuple):
    """A whole logical tensor, and this rank's piece of it if this rank is the one to speak for that piece."""

    key: str
    shape: Shape
    dtype: torch.dtype
    piece: Piece | None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def pack(items: Iterable[Item], limit: int) -> list[list[Item]]:
    """Fill files of at most `limit` bytes in order. A larger tensor gets a file to itself."""
    files: list[list[Item]] = []
    room = 0
    for item in items:
        if item.dtype not in CODES:
            raise CheckpointError(f"{item.key} is {item.dtype}, which safetensors cannot store. Cast it first.")
        if not files or item.nbytes > room:
            files.append([])
            room = limit
        files[-1].append(item)
        room -= item.nbytes
    return files


class TensorFile:
    """The layout of one file. Every rank works out the same one."""

    def __init__(self, path: Path, items: Sequence[Item], save_id: str) -> None:
        self.path = path
        self.items = sorted(items, key=lambda item: -item.dtype.itemsize)  # so that each starts aligned
        self.mine = [(item, item.piece) for item in self.items if item.piece is not None and item.piece.region.numel]
        header: dict[str, object] = {"__metadata__": {"format": "pt", "distgroups": save_id}}
        starts, end = {}, 0
        for item in self.items:
            starts[item.key], end = end, end + item.nbytes
            header[item.key] = {
                "dtype": CODES[item.dtype],
                "shape": item.shape,
                "data_offsets": [starts[item.key], end],
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text
        self._starts = {key: len(self._header) + start for key, start in starts.items()}
        self._size = len(self._header) + end

    def create(self) -> None:
        with open(self.path, "xb") as file:
            file.write(self._header)
            file.truncate(self._size)
        self.sync()

    def write(self, advance: Callable[[int], None]) -> None:
        """Write this rank's pieces, a block at a time. They are durable only after `sync`."""
        with open(self.path, "r+b") as file:
            for item, piece in self.mine:
                size = item.dtype.itemsize
                for block in piece.blocks(_BLOCK_BYTES // size):
                    runs = as_bytes(block.data).cpu().numpy().reshape(-1, block.region.run_length * size)
                    for start, run in zip(block.region.run_starts(), runs, strict=True):
                        file.seek(self._starts[item.key] + start * size)
                        file.write(run.data)
                    advance(runs.size)

    def sync(self) -> None:
        with open(self.path, "r+b") as file:
            os.fsync(file.fileno())

    def read_back(self, item: Item) -> int:
        """The checksum of what the file system now holds for an item."""
        buffer, total = torch.empty(min(item.nbytes, _BLOCK_BYTES), dtype=torch.uint8), 0
        with open(self.path, "rb") as file:
            file.seek(self._starts[item.key])
            for start in range(0, item.nbytes, _BLOCK_BYTES):
                length = file.readinto(buffer[: item.nbytes - start].numpy().data)
                total += checksums([Piece(Region.flat(item.nbytes, start, length), buffer[:length])])[0]
        return total % MODULUS
