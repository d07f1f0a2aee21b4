"""A rank's own file. A checkpoint has the lowest rank's copy of each thing, and the others' where they differ."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from distgroups.checkpoint.format import values
from distgroups.checkpoint.format.run_manifest import OWN, OWN_RECORD, OwnRecord
from distgroups.checkpoint.format.tensor_files import TensorSpec, lay_out
from distgroups.checkpoint.saving.file_writer import FileWriter, PlannedFile
from distgroups.checkpoint.split.agreement import WholeState
from distgroups.checkpoint.state.copies import Copy, differing_copies
from distgroups.checkpoint.state.items import held_pieces
from distgroups.checkpoint.storage.interface import Storage
from distgroups.checkpoint.stored.digests import digest_of
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.checksum import LATEST
from distgroups.sharding.pieces import Piece, Region


class OwnCopy(NamedTuple):
    """As an `EncodedValue`, with the region of a piece."""

    data: Any
    tensors: dict[str, torch.Tensor]
    region: Region | None = None


def own_copies(whole: WholeState, keys: Collection[str], ranks: Ranks) -> dict[str, OwnCopy]:
    """This rank's module values, and its pieces of those tensors, as far as a lower rank's are the ones that count."""
    view = whole.agreement.view
    copies = {
        name: OwnCopy(*value) for name, value in whole.inventory.module_values.items() if not view.describes(name)
    }
    pieces = held_pieces(whole.inventory.items) if keys else {}
    for key in keys:
        if key in pieces and not ranks.is_first_replica(pieces[key].replicas):
            copies[key] = OwnCopy(values.reference(key), {key: pieces[key].data}, pieces[key].region)
    return copies


def shard_checksums(whole: WholeState, buffers: Collection[str]) -> list[Copy]:
    """Of this rank's shards of `buffers`. No digest of a whole tensor shows whether replicas of a shard differ."""
    pieces = held_pieces(whole.inventory.weights[name] for name in buffers)
    shards = {key: piece for key, piece in pieces.items() if piece.is_replicated and not piece.region.is_whole}
    checksums = LATEST.checksums(shards.values())
    return [Copy(key, shards[key].replicas, checksum) for key, checksum in zip(shards, checksums, strict=True)]


def equal_shards(checksums: Collection[Copy], ranks: Ranks) -> set[str]:
    """Collective. The keys of those of `shard_checksums` that need no own copy."""
    return {copy.key for copy in checksums}.difference(differing_copies(checksums, ranks))


def digests_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    checksums = LATEST.checksums(map(Piece.whole, tensors.values()))
    return {
        key: digest_of(checksum, TensorSpec.of(tensor), LATEST)
        for (key, tensor), checksum in zip(tensors.items(), checksums, strict=True)
    }


class OwnData(NamedTuple):
    """What goes into a rank's `OwnRecord`, and the tensors that this refers to, by their keys in the file."""

    record: OwnRecord
    tensors: dict[str, torch.Tensor]

    @classmethod
    def empty(cls) -> OwnData:
        return cls(OwnRecord(objects={}, copies={}, digests={}, on_device=[]), {})

    def add_differing(
        self,
        prefix: str,
        copies: Mapping[str, OwnCopy],
        module_values: Mapping[str, Any],
        digests: Mapping[str, str],
    ) -> None:
        """Add those of one model's `copies` that are not as the checkpoint's `module_values` and `digests` say."""
        own_digests = digests_of({key: tensor for copy in copies.values() for key, tensor in copy.tensors.items()})
        for name, copy in copies.items():
            has_same_data = json.dumps(copy.data) == json.dumps(module_values.get(name, values.reference(name)))
            if has_same_data and all(own_digests[key] == digests.get(key) for key in copy.tensors):
                continue
            self.record.copies[prefix + name] = copy.data
            if copy.region is not None and not copy.region.is_whole:
                self.record.regions[OWN + prefix + name] = list(map(list, copy.region))
            for key, tensor in copy.tensors.items():
                self.tensors[OWN + prefix + key] = tensor
                self.record.digests[OWN + prefix + key] = own_digests[key]


class WrittenFile(NamedTuple):
    size: int
    own_sha256: str


def write_rank_file(
    storage: Storage, name: str, save_id: str, own: OwnData, pieces: Mapping[str, torch.Tensor] | None = None
) -> WrittenFile:
    record_bytes = bytearray(json.dumps(own.record.model_dump(exclude={"buffers"})).encode())
    tensors = {**(pieces or {}), **own.tensors}
    tensors[OWN_RECORD] = torch.frombuffer(record_bytes, dtype=torch.uint8)
    layout = lay_out({key: TensorSpec.of(tensor) for key, tensor in tensors.items()}, save_id)
    with FileWriter(storage, [PlannedFile(name, layout)]) as writer:
        for key in layout.header.starts:
            writer.write(tensors[key])
    return WrittenFile(layout.size, hashlib.sha256(record_bytes).hexdigest())
