"""The tensor files of a save that has begun: what each rank has for them, and how they are read back."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from distgroups.checkpoint.digests import stored_digests
from distgroups.checkpoint.locations import FileLocation
from distgroups.checkpoint.model_state import ShardedItem, owned_pieces
from distgroups.checkpoint.progress import Progress
from distgroups.checkpoint.replacing import Staging
from distgroups.checkpoint.save_plan import SavePlan
from distgroups.checkpoint.storage import Storage
from distgroups.checkpoint.stored.source import Source, TensorFile
from distgroups.checkpoint.tensor_files import FileLayout, lay_out
from distgroups.sharding.checksum import LATEST
from distgroups.sharding.pieces import Piece
from distgroups.sharding.ranks import Ranks
from distgroups.sharding.tiles import Tiling


class StagedFile(NamedTuple):
    name: str
    layout: FileLayout


class FileSet(NamedTuple):
    """Files that hold some tensors between them: the weights, the optimizer's state, or PEFT's adapter."""

    files: list[StagedFile]
    items: list[ShardedItem]
    tilings: Mapping[str, Tiling]  # for the items that are stored in another form, perhaps in several files

    def pieces_by_file(self, ranks: Ranks) -> list[dict[str, list[Piece]]]:
        """For each file, the pieces that this rank sends of each stored tensor."""
        pieces = defaultdict(list)
        for name, piece in owned_pieces(self.items, ranks).items():
            parts = self.tilings[name].split(piece) if name in self.tilings else [(name, piece)]
            for key, part in parts:
                pieces[key].append(part)
        return [{key: pieces[key] for key in file.layout.header.specs if key in pieces} for file in self.files]

    def read_digests(self, names: Collection[str], storage: Storage, progress: Progress) -> dict[str, str]:
        """The digests of those items that are among `names`, from the bytes in the files."""
        wanted = [item.key for item in self.items if item.key in names]
        tilings = {name: self.tilings[name] for name in wanted if name in self.tilings}
        keys = {name for name in wanted if name not in tilings}
        keys.update(tile.key for tiling in tilings.values() for tile in tiling.tiles)
        with contextlib.ExitStack() as open_files:
            opened = []
            for file in self.files:
                if not keys.isdisjoint(file.layout.header.specs):
                    stored = open_files.enter_context(contextlib.closing(storage.open(file.name)))
                    opened.append(TensorFile(FileLocation(storage, file.name), stored, file.layout.header))
            source = Source.of_files(storage.path(), opened).retiled(self.tilings)
            return stored_digests(source, wanted, LATEST, progress)


def lay_out_files(plan: SavePlan, staging: Staging) -> list[FileSet]:
    def staged(name: str, items: Sequence[ShardedItem]) -> StagedFile:
        return StagedFile(name, lay_out({item.key: item.spec for item in items}, staging.save_id))

    contents = plan.weight_files + plan.optimizer_files
    files = [staged(name, items) for name, items in zip(staging.staged_files, contents, strict=True)]
    weight_count = len(plan.weight_files)
    file_sets = [
        FileSet(files[:weight_count], plan.weights, plan.tilings),
        FileSet(files[weight_count:], plan.optimizer_items, {}),
    ]
    if plan.adapter is not None and staging.staged_adapter is not None:
        file_sets.append(FileSet([staged(staging.staged_adapter, plan.adapter.items)], plan.adapter.items, {}))
    return file_sets
