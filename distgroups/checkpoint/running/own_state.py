"""Give each rank back what it stored for itself. All of it is read and checked before any of it is applied."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from distgroups.base.errors import CheckpointError
from distgroups.base.text import name_list
from distgroups.checkpoint.format import values
from distgroups.checkpoint.format.run_manifest import SHARDED
from distgroups.checkpoint.loading.checks import add_up_reads
from distgroups.checkpoint.loading.plan import ReadItem
from distgroups.checkpoint.state.objects import Kept, RunObjects, pieces_of, sharded_tensors
from distgroups.checkpoint.stored.digests import StoredRegion, require_digests, stored_checksums
from distgroups.checkpoint.stored.own_files import OwnFile
from distgroups.checkpoint.stored.rank_files import RankFiles
from distgroups.checkpoint.stored.source import Source
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.checksum import LATEST
from distgroups.sharding.pieces import Piece


class _Stored(NamedTuple):
    value: Any  # encoded
    tensors: dict[str, torch.Tensor]  # those that it refers to, but for DTensors
    on_device: list[str]


class OwnState:
    """Making one is collective."""

    def __init__(self, files: RankFiles, objects: RunObjects, ranks: Ranks) -> None:
        self._files = files
        self._objects = objects
        self._stored: dict[str, _Stored] = {}
        self._sharded: dict[str, dict[str, torch.Tensor]] = {}  # by object and key, the live DTensors
        self.from_lowest_rank: list[str] = []  # the objects that differed between the ranks that saved
        self.has_same_ranks = len(files.manifest.files) == ranks.size
        if not self.has_same_ranks:
            with ranks.fail_at_next_collective(long_running=True):
                shared = self._with_shared_weights() if ranks.is_first else None
            self.from_lowest_rank = ranks.broadcast(shared)
        with ranks.fail_at_next_collective(long_running=True):
            self._read(ranks)
        in_objects = files.source(SHARDED).tensors
        self._stored_whole = Source(files.title, {SHARDED + key: tensor for key, tensor in in_objects.items()})
        if in_objects:
            self._check_sharded(ranks)

    @property
    def restored(self) -> list[str]:
        return list(self._stored)

    def apply(self) -> None:
        for name, kept in self._objects.by_name.items():
            if name in self._stored:
                self._give(name, kept)

    def _with_shared_weights(self) -> list[str]:
        """An EMA must not be lost because its BatchNorm statistics differ. A loss or a position is one rank's."""
        files = self._files
        unbound = {name for name, kept in self._objects.by_name.items() if not kept.is_bound_to_ranks}
        differing = sorted(unbound.difference(files.manifest.alike))
        if not differing:
            return []
        first, last = files.own_file(files.first_file_here()), files.own_file(files.last_file_here())
        return [name for name in differing if _share_weights(first, last, name)]

    def _read(self, ranks: Ranks) -> None:
        files = self._files
        names = {
            name for name, kept in self._objects.by_name.items() if self.has_same_ranks or not kept.is_bound_to_ranks
        }
        from_first_file = names.intersection(files.manifest.alike)
        if self.has_same_ranks:
            self._take(files.own_file(ranks.members.index(ranks.rank)), names - from_first_file)
        else:
            from_first_file.update(self.from_lowest_rank)
        if from_first_file:
            self._take(files.own_file(files.first_file_here()), from_first_file)

    def _take(self, own: OwnFile, names: set[str]) -> None:
        taken = {name: value for name, value in own.record.objects.items() if name in names}
        values.require_classes(list(taken.values()))
        keys = {name: [key for key in values.tensor_keys(taken[name]) if not key.startswith(SHARDED)] for name in taken}
        tensors = own.load([key for its_keys in keys.values() for key in its_keys])
        for name, value in taken.items():
            self._stored[name] = _Stored(value, {key: tensors[key] for key in keys[name]}, own.record.on_device)

    def _check_sharded(self, ranks: Ranks) -> None:
        """Collective. The DTensors in the objects are held to their digests as a model's tensors are."""
        ranks.barrier()  # the objects' `state_dict` may be collective
        saved = self._files.manifest.sharded_digests
        with ranks.fail_at_next_collective(long_running=True):
            reads = [
                ReadItem(StoredRegion(self._stored_whole, key, piece.region), piece.replicas, saved.get(key, ""), name)
                for name in self._stored
                for key, piece in self._place_sharded(name).items()
            ]
            regions = [read.stored for read in reads]
            sums = dict(zip(regions, stored_checksums(regions, LATEST), strict=True))
        ranks.require_same([stored.key for stored in regions])
        found = add_up_reads(reads, sums, LATEST, ranks, self._objects.device)
        require_digests(found, {read.stored.key: read.saved_digest for read in reads}, self._files.title)

    def _place_sharded(self, name: str) -> dict[str, Piece]:
        """The object's present state says how each of its DTensors is to be sharded now."""
        keys = [key for key in values.tensor_keys(self._stored[name].value) if key.startswith(SHARDED)]
        if not keys:
            return {}
        live = sharded_tensors(name, self._objects.by_name[name].target.state_dict())
        unplaced = [
            key for key in keys if key not in live or tuple(live[key].shape) != self._stored_whole.specs[key].shape
        ]
        if unplaced:
            raise CheckpointError(
                f"{name_list(key.removeprefix(SHARDED) for key in unplaced)} were saved as DTensors, and the object "
                "now has none of those shapes there. Build it as it was before you resume. Nothing was loaded."
            )
        self._sharded[name] = {key: live[key] for key in keys}
        return pieces_of(self._sharded[name])

    def _give(self, name: str, kept: Kept) -> None:
        stored = self._stored[name]
        tensors = {key: torch.empty_like(tensor.detach()) for key, tensor in self._sharded.get(name, {}).items()}
        self._stored_whole.read_into(pieces_of(tensors))
        on_device = set(stored.on_device)
        for key, tensor in stored.tensors.items():
            tensors[key] = tensor.to(self._objects.device if key in on_device else None)
        state = values.decode(stored.value, tensors.__getitem__)
        try:
            kept.target.load_state_dict(state)
        except Exception as error:
            raise CheckpointError(
                f"{name} refuses its state from {self._files.title}: {error!r}. Build it as it was when it was saved, "
                "or give it another name to start it afresh."
            ) from error


def _share_weights(first: OwnFile, last: OwnFile, name: str) -> bool:
    """Whether two ranks' copies of an object have a DTensor or a floating-point tensor in common."""
    for key in values.tensor_keys(first.record.objects.get(name)):
        if key.startswith(SHARDED):
            return True
        is_equal = first is not last and first.record.digests[key] == last.record.digests.get(key)
        if is_equal and first.source.specs[key].dtype.is_floating_point:
            return True
    return False
