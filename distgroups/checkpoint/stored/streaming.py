"""Look at regions of stored tensors a block at a time, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from distgroups.checkpoint.stored import tensors
from distgroups.checkpoint.stored.blocks import UNDER_WAY_BYTES, Block, fill_blocks
from distgroups.checkpoint.stored.tensors import StoredTensor
from distgroups.sharding.pieces import AnyRegion, BoxPiece, Region

_ALIGNMENT = 64  # bytes


def stream(wanted: Iterable[tuple[StoredTensor, AnyRegion]]) -> Iterator[tuple[int, BoxPiece]]:
    """Each region's blocks in order, with the region's number. One is valid until the next is asked for."""
    batch = _Batch()
    for number, (tensor, region) in enumerate(wanted):
        for box in region.blocks(tensors.BLOCK_BYTES // tensor.spec.dtype.itemsize):
            in_place = tensor.in_place(box)
            if in_place is not None or not batch.has_room(tensor, box):
                yield from batch.read()
            if in_place is None:
                batch.add(number, tensor, box)
            else:
                yield number, BoxPiece(box, in_place)
    yield from batch.read()


class _Batch:
    """Boxes that are read together. On a disk they stay in the processor's cache. At a URL they fill the requests."""

    def __init__(self) -> None:
        self._memory = torch.empty(tensors.BLOCK_BYTES, dtype=torch.uint8, device="cpu")
        self._used_bytes = 0
        self._pieces: list[tuple[int, BoxPiece]] = []
        self._blocks: list[Block] = []

    def has_room(self, tensor: StoredTensor, box: Region) -> bool:
        return self._used_bytes + box.numel * tensor.spec.dtype.itemsize <= self._memory.numel()

    def add(self, number: int, tensor: StoredTensor, box: Region) -> None:
        dtype = tensor.spec.dtype
        nbytes = box.numel * dtype.itemsize
        piece = BoxPiece(box, self._memory.narrow(0, self._used_bytes, nbytes).view(dtype).view(box.sizes))
        self._used_bytes += nbytes + -nbytes % _ALIGNMENT
        self._pieces.append((number, piece))
        self._blocks += tensor.blocks(piece)
        if self._memory.numel() < UNDER_WAY_BYTES and self._blocks[-1].is_at_url:
            self._memory, self._used_bytes = torch.empty(UNDER_WAY_BYTES, dtype=torch.uint8, device="cpu"), 0

    def read(self) -> list[tuple[int, BoxPiece]]:
        fill_blocks(self._blocks)
        pieces = self._pieces
        self._used_bytes, self._pieces, self._blocks = 0, [], []
        return pieces
