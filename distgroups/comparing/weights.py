"""Hand one run's weights to another, whatever the two layouts. Nothing is gathered: it goes block by block."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from distgroups.comparing.settings import read_json, write_json
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.pieces import Piece, Region, as_bytes, dtype_name, host_memory

_BLOCK = 1 << 20  # elements of the flattened whole that a block spans at most


class _Block(NamedTuple):
    region: Region
    dtype: torch.dtype
    file: Path
    offset: int

    def read(self) -> torch.Tensor:
        data = torch.empty(self.region.sizes, dtype=self.dtype, device="cpu")
        with self.file.open("rb") as file:
            file.seek(self.offset)
            file.readinto(host_memory(as_bytes(data)))
        return data


def leave_weights(folder: Path, pieces: Iterable[tuple[str, Piece]], ranks: Ranks) -> None:
    """Each rank writes the pieces of which it is the first replica."""
    folder.mkdir(exist_ok=True)
    index = []
    with (folder / f"{ranks.rank}.bin").open("wb") as file:
        for name, piece in pieces:
            if ranks.is_first_replica(piece.replicas):
                for block in piece.blocks(_BLOCK):
                    index.append([name, block.region, dtype_name(block.data.dtype), file.tell()])
                    values = as_bytes(block.data).cpu()
                    file.write(host_memory(values))
    write_json(folder / f"{ranks.rank}.json", index)


class LeftWeights:
    def __init__(self, folder: Path) -> None:
        self._blocks: dict[str, list[_Block]] = defaultdict(list)
        for index in folder.glob("*.json"):
            for name, region, dtype, offset in read_json(index):
                block = _Block(Region(*map(tuple, region)), getattr(torch, dtype), index.with_suffix(".bin"), offset)
                self._blocks[name].append(block)

    def has(self, name: str, piece: Piece) -> bool:
        """Whether all of a tensor of that name and size was left, and only once: ranks may each have their own."""
        numel, blocks = math.prod(piece.region.frame), self._blocks[name]
        has_its_size = all(math.prod(block.region.frame) == numel for block in blocks)
        return has_its_size and sum(block.region.numel for block in blocks) == numel

    def copy_into(self, name: str, piece: Piece) -> None:
        for wanted in piece.blocks(_BLOCK):
            start, end = wanted.region.start, wanted.region.start + wanted.region.span
            near = [one for one in self._blocks[name] if start - one.region.span < one.region.start < end]
            # A stretch of the flattened whole, in which the wanted box and all that reach into it have room.
            first = min(start, *(one.region.start for one in near))
            last = max(end, *(one.region.start + one.region.span for one in near))
            stretch = torch.empty(last - first, dtype=near[0].dtype, device="cpu")
            for block in near:
                _box_in(stretch, first, block.region).copy_(block.read())
            wanted.data.copy_(_box_in(stretch, first, wanted.region))


def _box_in(stretch: torch.Tensor, first: int, region: Region) -> torch.Tensor:
    return stretch.as_strided(region.sizes, region.strides, region.start - first)
