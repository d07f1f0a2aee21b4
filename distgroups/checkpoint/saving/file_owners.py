"""Write files of whole tensors. Each has one owner, to which the other ranks' pieces travel a bucket at a time.

Ranks cannot write ranges of one file: an object store has no such thing, and NFS writes back whole pages.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.distributed as dist

from distgroups.checkpoint.saving.file_writer import FileWriter
from distgroups.checkpoint.saving.staging import StagedSave, failing_untouched
from distgroups.checkpoint.storage.interface import Storage
from distgroups.checkpoint.storage.progress import Progress
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.sets import deal
from distgroups.sharding.pieces import Piece
from distgroups.sharding.tiles import split_pieces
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
        sizes = {file.name: file.layout.size for file in staged.files}
        stride = max(1, ranks.size // len(sizes))  # few files go to ranks far apart, and so to different nodes
        owners = deal(sizes, ranks.members[::stride])
        routes: dict[_Key, Route] = {}
        pieces: dict[_Key, list[Piece]] = {}
        for files, specs, tilings in staged.file_sets:
            stored = split_pieces({name: owned[name] for name in specs if name in owned}, tilings)
            for name, layout in files:
                for key in layout.header.starts:
                    pieces[name, key] = stored.get(key, [])
                    routes[name, key] = Route.of(*layout.header.specs[key], owners[name], pieces[name, key])
    own_files = [file for file in staged.files if owners[file.name] == ranks.rank]
    progress = Progress(f"saving {storage.path()}", sum(file.layout.size for file in own_files), ranks.is_first)
    with ranks.fail_together(long_running=True), failing_untouched(storage):
        transfer = Transfer(routes, group, bucket_bytes=_BUCKET_BYTES, model_device=device)
        with FileWriter(storage, own_files, progress) as writer:

            def write(spans: list[Span]) -> None:
                for span in spans:
                    writer.write(span.data)

            transfer.stream(pieces, write, ranks)
