"""Hand one run's weights to another, whatever the two layouts. Nothing is gathered: it goes block by block.

Each rank leaves a file of values and a list of its blocks. Between the runs the lists are sorted by tensor, so that a
rank that reads holds those of one tensor at a time.
"""

from __future__ import annotations

import bisect
import json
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
_BY_TENSOR = "by-tensor"  # a line of JSON for each tensor, with its blocks
_LINES = "lines"  # where each tensor's line begins


class _Block(NamedTuple):
    start: int  # in the flattened whole
    region: Region
    dtype: str
    rank: int
    offset: int  # in that rank's file


def leave_weights(folder: Path, pieces: Iterable[tuple[str, Piece]], ranks: Ranks) -> None:
    """Each rank writes the pieces of which it is the first replica."""
    folder.mkdir(exist_ok=True)
    with (folder / f"{ranks.rank}.bin").open("wb") as file, (folder / f"{ranks.rank}.blocks").open("w") as listed:
        for name, piece in pieces:
            if ranks.is_first_replica(piece.replicas):
                for part in piece.blocks(_BLOCK):
                    region, data = part.region, part.data
                    block = _Block(region.start, region, dtype_name(data.dtype), ranks.rank, file.tell())
                    listed.write(f"{json.dumps(name)}\t{json.dumps(block)}\n")
                    values = as_bytes(data).cpu()
                    file.write(host_memory(values))


def sort_by_tensor(folder: Path) -> None:
    """Once all ranks have left theirs."""
    blocks_by_name = defaultdict(list)
    for path in folder.glob("*.blocks"):
        for line in path.read_text().splitlines():
            name, block = line.split("\t")
            blocks_by_name[name].append(block)
    lines = {}
    with (folder / _BY_TENSOR).open("wb") as file:
        for name, blocks in blocks_by_name.items():
            lines[json.loads(name)] = file.tell()
            file.write(f"[{','.join(blocks)}]\n".encode())
    write_json(folder / _LINES, lines)


class LeftWeights:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lines: dict[str, int] = read_json(folder / _LINES) if folder.exists() else {}

    def copy_into(self, name: str, piece: Piece) -> bool:
        """False unless all of a tensor of that name and size was left, and only once: ranks may each have their own."""
        numel, blocks = math.prod(piece.region.frame), self._blocks_of(name)
        has_its_size = all(math.prod(block.region.frame) == numel for block in blocks)
        if not has_its_size or sum(block.region.numel for block in blocks) != numel:
            return False
        starts = [block.start for block in blocks]
        for wanted in piece.blocks(_BLOCK):
            start, end = wanted.region.start, wanted.region.start + wanted.region.span
            candidates = blocks[bisect.bisect_right(starts, start - _BLOCK) : bisect.bisect_left(starts, end)]
            near = [block for block in candidates if block.start + block.region.span > start]
            # A stretch of the flattened whole, in which the wanted box and all that reach into it have room.
            first = min(start, near[0].start)
            last = max(end, *(block.start + block.region.span for block in near))
            stretch = torch.empty(last - first, dtype=getattr(torch, near[0].dtype), device="cpu")
            for block in near:
                _box_in(stretch, first, block.region).copy_(self._read(block))
            wanted.data.copy_(_box_in(stretch, first, wanted.region))
        return True

    def _blocks_of(self, name: str) -> list[_Block]:
        """In the order of their starts."""
        if name not in self._lines:
            return []
        with (self._folder / _BY_TENSOR).open("rb") as file:
            file.seek(self._lines[name])
            listed = json.loads(file.readline())
        return sorted(_Block(start, Region(*map(tuple, region)), *others) for start, region, *others in listed)

    def _read(self, block: _Block) -> torch.Tensor:
        data = torch.empty(block.region.sizes, dtype=getattr(torch, block.dtype), device="cpu")
        with (self._folder / f"{block.rank}.bin").open("rb") as file:
            file.seek(block.offset)
            file.readinto(host_memory(as_bytes(data)))
        return data


def _box_in(stretch: torch.Tensor, first: int, region: Region) -> torch.Tensor:
    return stretch.as_strided(region.sizes, region.strides, region.start - first)
