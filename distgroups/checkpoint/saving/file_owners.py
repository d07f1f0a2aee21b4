"""Write files of whole tensors. Each has one owner, to which the other ranks' pieces travel a bucket at a time.

Ranks cannot write ranges of one file: an object store has no such thing, and NFS writes back whole pages.
"""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist

from distgroups.checkpoint.saving.file_writer import FileWriter
from distgroups.checkpoint.saving.staging import StagedSave, failing_untouched
from distgroups.checkpoint.storage.interface import Storage
from distgroups.checkpoint.storage.progress import Progress
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.pieces import Piece
from distgroups.sharding.transfer import Route, Span, Transfer

_BUCKET_BYTES = 16 << 20

_Key = tuple[str, str]  # a file's name, and a tensor's key in it


def write_files(
    staged: StagedSave,
    owned: Mapping[str, Piece],
    storage: Storage,
    ranks: Ranks,
    group: dist.ProcessGroup | None,
    device: torch.device | None,
) -> None:
    """Collective on `group`."""
    with ranks.fail_together(long_running=True):
        files = staged.files
        owners = choose_owners([file.layout.size for file in files], ranks.members)
        pieces_by_file = [some for file_set in staged.file_sets for some in file_set.pieces_by_file(owned)]
        routes: dict[_Key, Route] = {}
        pieces: dict[_Key, list[Piece]] = {}
        for file, owner, its_pieces in zip(files, owners, pieces_by_file, strict=True):
            header = file.layout.header
            for key in header.starts:
                pieces[file.name, key] = its_pieces.get(key, [])
                regions = tuple(piece.region for piece in pieces[file.name, key])
                routes[file.name, key] = Route(*header.specs[key], owner, regions[0] if regions else None, regions[1:])
    own_files = [file for file, owner in zip(files, owners, strict=True) if owner == ranks.rank]
    progress = Progress(f"saving {storage.path()}", sum(file.layout.size for file in own_files), ranks.is_first)
    with ranks.fail_together(long_running=True), failing_untouched(storage):
        transfer = Transfer(routes, group, bucket_bytes=_BUCKET_BYTES, model_device=device)
        with FileWriter(storage, own_files, progress) as writer:

            def write(spans: list[Span]) -> None:
                for span in spans:
                    writer.write(span.data)

            transfer.stream(pieces, write, ranks)


def choose_owners(sizes: Sequence[int], members: Sequence[int]) -> list[int]:
    """The largest file goes to the least busy rank. Few files go to ranks far apart, and so to different nodes."""
    stride = max(1, len(members) // max(1, len(sizes)))
    loads = [(0, rank) for rank in members[::stride]]
    owners = {}
    for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
        load, owners[number] = loads[0]
        heapq.heapreplace(loads, (load + sizes[number], owners[number]))
    return [owners[number] for number in range(len(sizes))]
