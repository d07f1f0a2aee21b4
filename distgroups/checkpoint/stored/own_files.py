"""What one rank has stored for itself: its objects' state, and its copies of what differs from the lowest rank's."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch

from distgroups.base.errors import DamagedCheckpointError
from distgroups.checkpoint.format import values
from distgroups.checkpoint.format.run_manifest import OWN, OWN_RECORD, OwnRecord
from distgroups.checkpoint.storage.locations import FileLocation
from distgroups.checkpoint.stored.digests import require_digests, stored_digests
from distgroups.checkpoint.stored.source import Source, TensorFile
from distgroups.checkpoint.stored.tensors import StoredTensor
from distgroups.sharding.checksum import LATEST
from distgroups.sharding.pieces import AnyRegion, Piece, Region, region_from_lists


class StoredValue(NamedTuple):
    data: Any  # encoded
    source: Source  # of the tensors that it refers to
    region: AnyRegion | None = None  # for a rank's own piece of a weight or of its state: where that is in the whole


class OwnFile(NamedTuple):
    record: OwnRecord
    source: Source

    @classmethod
    def open(cls, location: FileLocation, sha256: str, open_files: contextlib.ExitStack) -> OwnFile:
        return cls.read(Source.of_files(location.path, [TensorFile.open(location, open_files)]), sha256)

    @classmethod
    def read(cls, source: Source, sha256: str) -> OwnFile:
        data = source.read(OWN_RECORD).numpy().tobytes() if OWN_RECORD in source.specs else b""
        if hashlib.sha256(data).hexdigest() != sha256:
            raise DamagedCheckpointError(f"That rank's own state in {source.title} does not match its checksum.")
        return cls(OwnRecord.model_validate(json.loads(data)), source)

    def check(self, keys: Iterable[str]) -> None:
        """Hold these tensors to their digests."""
        saved = {key: self.record.digests.get(key, "") for key in keys}
        found = stored_digests(self.source, [key for key in saved if key in self.source.specs], LATEST)
        require_digests(found, saved, self.source.title)

    def load(self, keys: Collection[str]) -> dict[str, torch.Tensor]:
        """Read these tensors together, and hold them to their digests."""
        tensors = {key: self.source.specs[key].empty() for key in keys if key in self.source.specs}
        self.source.read_into({key: Piece.whole(tensor) for key, tensor in tensors.items()})
        in_memory = Source(self.source.title, {key: StoredTensor.in_memory(tensor) for key, tensor in tensors.items()})
        self._replace(source=in_memory).check(keys)
        return tensors

    def copies(self, prefix: str) -> dict[str, StoredValue]:
        """Those of one model, by name. They have been checked."""
        in_version_2 = {name: values.reference(name.removeprefix(prefix)) for name in self.record.buffers}
        stored = in_version_2 | self.record.copies
        by_name = {name.removeprefix(prefix): data for name, data in stored.items() if name.startswith(prefix)}
        keys = {key: OWN + prefix + key for key in values.tensor_keys(list(by_name.values()))}
        self.check(keys.values())
        source = Source(self.source.title, {key: self.source.tensors[own_key] for key, own_key in keys.items()})
        regions: dict[str, AnyRegion] = {key: Region.whole(spec.shape) for key, spec in source.specs.items()}
        regions |= {
            key: region_from_lists(self.record.regions[own]) for key, own in keys.items() if own in self.record.regions
        }
        return {name: StoredValue(data, source, regions.get(name)) for name, data in by_name.items()}
