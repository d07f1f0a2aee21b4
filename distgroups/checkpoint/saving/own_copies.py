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
from distgroups.checkpoint.split.replicas import is_whole_buffer
from distgroups.checkpoint.split.totals import Total
from distgroups.checkpoint.state.objects import OwnValue
from distgroups.checkpoint.storage.locations import FileLocation
from distgroups.checkpoint.stored.digests import digest_of
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.checksum import LATEST
from distgroups.sharding.pieces import Piece, region_to_lists


def whole_buffers(whole: WholeState) -> list[str]:
    return [name for name, weight in whole.inventory.weights.items() if is_whole_buffer(weight)]


def broadcast_buffers(whole: WholeState) -> set[str]:
    return {name for name in whole_buffers(whole) if whole.state.live.is_broadcast(whole.state.weights[name].tensor)}


def own_copies(whole: WholeState, prefix: str, keys: Collection[str], ranks: Ranks) -> dict[str, OwnValue]:
    """This rank's module values, and its pieces of those tensors, as far as a lower rank's are the ones that count."""
    copies = {}
    for name, value in whole.inventory.module_values.items():
        if not whole.agreement.view.describes(name):
            tensors = {OWN + prefix + key: tensor for key, tensor in value.tensors.items()}
            copies[prefix + name] = OwnValue(value.data, tensors)
    pieces = whole.inventory.pieces() if keys else {}
    for key in keys:
        piece = pieces.get(key)
        if piece is not None and not ranks.is_first_replica(piece.replicas):
            copies[prefix + key] = OwnValue(values.reference(key), {OWN + prefix + key: piece.data}, piece.region)
    return copies


def digests_of(own_values: Mapping[str, OwnValue]) -> dict[str, str]:
    """Of their tensors, by key."""
    tensors = _tensors_of(own_values)
    checksums = LATEST.checksums(map(Piece.whole, tensors.values()))
    return {
        key: digest_of(checksum, TensorSpec.of(tensor), LATEST)
        for (key, tensor), checksum in zip(tensors.items(), checksums, strict=True)
    }


def differing(
    copies: Mapping[str, OwnValue],
    digests: Mapping[str, str],
    module_values: Mapping[str, Any],
    totals: Mapping[str, Total],
) -> dict[str, OwnValue]:
    """Those that are not as the checkpoint's `module_values` and `totals` say. These have their prefixes too."""
    stored_digests = {OWN + key: total.digest for key, total in totals.items()} if copies else {}
    found = {}
    for name, copy in copies.items():
        has_same_data = copy.region is not None or json.dumps(copy.data) == json.dumps(module_values.get(name, {}))
        if not has_same_data or any(digests[key] != stored_digests.get(key) for key in copy.tensors):
            found[name] = copy
    return found


class WrittenFile(NamedTuple):
    size: int
    own_sha256: str


def write_rank_file(
    location: FileLocation,
    save_id: str,
    pieces: Mapping[str, Piece],
    copies: Mapping[str, OwnValue],
    objects: Mapping[str, OwnValue],
    digests: Mapping[str, str],
) -> WrittenFile:
    """`digests` has at least those of the tensors in `copies` and `objects`."""
    own_tensors = _tensors_of(objects) | _tensors_of(copies)
    shards = {name: copy.region for name, copy in copies.items() if copy.region and not copy.region.is_whole}
    record = OwnRecord(
        objects={name: value.data for name, value in objects.items()},
        copies={name: copy.data for name, copy in copies.items()},
        regions={OWN + name: region_to_lists(region) for name, region in shards.items()},
        digests={key: digests[key] for key in own_tensors},
        on_device=[key for value in objects.values() for key in value.on_device],
    )
    record_bytes = bytearray(json.dumps(record.model_dump(exclude={"buffers"})).encode())
    tensors = {key: piece.data for key, piece in pieces.items()} | own_tensors
    tensors[OWN_RECORD] = torch.frombuffer(record_bytes, dtype=torch.uint8)
    layout = lay_out({key: TensorSpec.of(tensor) for key, tensor in tensors.items()}, save_id)
    with FileWriter(location.storage, [PlannedFile(location.name, layout)]) as writer:
        for key in layout.header.starts:
            writer.write(tensors[key])
    return WrittenFile(layout.size, hashlib.sha256(record_bytes).hexdigest())


def _tensors_of(own_values: Mapping[str, OwnValue]) -> dict[str, torch.Tensor]:
    return {key: tensor for value in own_values.values() for key, tensor in value.tensors.items()}
