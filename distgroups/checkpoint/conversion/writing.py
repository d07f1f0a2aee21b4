"""Write a `save` folder from one process, a block at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from distgroups.base.errors import CheckpointError, warn
from distgroups.base.text import name_list
from distgroups.checkpoint import names
from distgroups.checkpoint.digests import stored_digests
from distgroups.checkpoint.locations import FileLocation
from distgroups.checkpoint.manifest import Manifest
from distgroups.checkpoint.model_state import ShardedItem
from distgroups.checkpoint.names import CONFIG_FILES
from distgroups.checkpoint.progress import Progress
from distgroups.checkpoint.replacing import Replacement
from distgroups.checkpoint.save_plan import index_text, pack_files
from distgroups.checkpoint.saved_folder import read_manifest
from distgroups.checkpoint.storage import NewFile, Storage, explained
from distgroups.checkpoint.stored.files import reading
from distgroups.checkpoint.stored.source import Source, TensorFile
from distgroups.checkpoint.stored.tensors import BLOCK_BYTES, StoredTensor
from distgroups.checkpoint.tensor_files import lay_out
from distgroups.sharding.checksum import LATEST, scan
from distgroups.sharding.pieces import Piece, as_bytes, dtype_name, host_memory


class Conversion(NamedTuple):
    """What is to be written. The manifest has no files yet, and any digests in it are those that must come out."""

    kind: str  # of the source, for messages
    manifest: Manifest
    weights: Mapping[str, StoredTensor]
    state: Mapping[str, StoredTensor]
    files: Mapping[str, FileLocation | bytes]
    left_out: list[str]

    @property
    def nbytes(self) -> int:
        return sum(tensor.spec.nbytes for tensor in [*self.weights.values(), *self.state.values()])


def write(conversion: Conversion, storage: Storage, max_file_bytes: int) -> None:
    """The source is read once. As in a save, nothing is switched before all of it has read back as it was written."""
    weight_files = pack_files(_items(conversion.weights), max_file_bytes) or [[]]
    state_files = pack_files(_items(conversion.state), max_file_bytes)
    files = dict(conversion.files)
    configs = {name: _text_of(files.pop(name)) for name in CONFIG_FILES if name in files}
    if conversion.manifest.trainable_only:
        configs = {}  # with one, from_pretrained would fill the rest with random values
    listed = {
        "files": names.weight_files(len(weight_files)),
        "optimizer_files": names.optimizer_files(len(state_files)),
    }
    replacement = Replacement(storage)
    try:
        with explained("write to", storage, "A checkpoint that was there is untouched."):
            staging = replacement.begin(conversion.manifest.model_copy(update=listed), configs)
            writer = _Writer(conversion, storage, staging.save_id)
            for name, items in zip(staging.staged_files, weight_files + state_files, strict=True):
                writer.write_file(name, items)
            writer.require_saved_digests()
            writer.read_back(staging.staged_files)
            writer.complete_manifest()
            for name, source in files.items():
                _copy_file(source, storage, name)
            replacement.commit(staging, index_text(weight_files, staging.save_id, staging.weight_names))
    except BaseException:
        with contextlib.suppress(OSError, CheckpointError):  # the first error is the one to show
            replacement.abort()
        raise


def _items(tensors: Mapping[str, StoredTensor]) -> list[ShardedItem]:
    return [ShardedItem(key, tensor.spec, None) for key, tensor in tensors.items()]


def _text_of(source: FileLocation | bytes) -> str:
    return b"".join(_blocks_of(source)).decode(errors="replace")


def _blocks_of(source: FileLocation | bytes) -> Iterator[bytes]:
    if isinstance(source, bytes):
        yield source
        return
    with reading(source) as file:
        for start in range(0, file.size, BLOCK_BYTES):
            yield file.read(start, min(BLOCK_BYTES, file.size - start))


def _copy_file(source: FileLocation | bytes, storage: Storage, name: str) -> None:
    """A callback may have put anything into Trainer's folder, such as a second model."""
    storage.remove([name])
    with storage.create(name) as file:
        for block in _blocks_of(source):
            file.write(block)


class _Writer:
    def __init__(self, conversion: Conversion, storage: Storage, save_id: str) -> None:
        self._conversion = conversion
        self._tensors = {**conversion.weights, **conversion.state}
        self._storage = storage
        self._save_id = save_id
        self._progress = Progress(f"writing {storage.path()}", conversion.nbytes, shown=True, whose="")
        self._digests: dict[str, str] = {}
        self._nan_keys: list[str] = []

    def write_file(self, name: str, items: list[ShardedItem]) -> None:
        layout = lay_out({item.key: item.spec for item in items}, self._save_id)
        with self._storage.create(name) as file:
            file.write(layout.header_bytes)
            for key in layout.header.starts:
                shape, dtype = self._tensors[key].spec
                scans = scan(self._written(self._tensors[key], file))
                self._digests[key] = LATEST.finish(sum(one.checksum for one in scans), dtype_name(dtype), shape)
                if any(one.has_nan for one in scans):
                    self._nan_keys.append(key)

    def _written(self, tensor: StoredTensor, file: NewFile) -> Iterator[Piece]:
        for piece in tensor.stream():
            yield piece  # first, since writing mapped pages that have not been touched is slow
            content = as_bytes(piece.data)
            file.write(host_memory(content))
            self._progress.advance(content.nbytes)

    def require_saved_digests(self) -> None:
        saved = self._conversion.manifest.digests | self._conversion.manifest.optimizer_digests
        damaged = [key for key, digest in self._digests.items() if saved.get(key, digest) != digest]
        if damaged:
            raise CheckpointError(
                f"{name_list(damaged)} do not match the digests that were saved with them. "
                "The source was damaged or edited; use another copy or an earlier step."
            )

    def read_back(self, file_names: list[str]) -> None:
        progress = Progress(f"checking {self._storage.path()}", self._conversion.nbytes, shown=True, whose="")
        for name in file_names:
            file = TensorFile.open(FileLocation(self._storage, name))
            with contextlib.closing(file.file):
                found = stored_digests(
                    Source.of_files(self._storage.path(), [file]), file.header.specs, LATEST, progress
                )
            lost = [key for key, digest in found.items() if digest != self._digests[key]]
            if lost:
                raise CheckpointError(f"{name_list(lost)} did not read back from {self._storage.path()} as written.")

    def complete_manifest(self) -> None:
        if self._nan_keys:
            warn(f"{name_list(self._nan_keys)} hold NaN, and are converted as they are.")
        found = {
            "digests": {key: self._digests[key] for key in self._conversion.weights},
            "optimizer_digests": {key: self._digests[key] for key in self._conversion.state},
            "nan_keys": self._nan_keys,
        }
        manifest = read_manifest(self._storage, self._save_id).model_copy(update=found)
        self._storage.put(names.manifest_file(self._save_id), manifest.to_bytes())
