"""Write a `save` folder from one process, a block at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from distgroups.base.errors import warn
from distgroups.base.text import name_list
from distgroups.checkpoint.foreign.frameworks import TRAINER_STATE, placeholder_files
from distgroups.checkpoint.format.names import CONFIG_FILES, staged_file
from distgroups.checkpoint.saving.file_writer import FileWriter
from distgroups.checkpoint.saving.files import FilePlan, pack_files
from distgroups.checkpoint.saving.staging import failing_untouched, staged_save
from distgroups.checkpoint.split.totals import Total
from distgroups.checkpoint.storage.interface import Storage
from distgroups.checkpoint.storage.locations import FileLocation
from distgroups.checkpoint.storage.progress import Progress
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.checkpoint.stored.digests import digest_of, require_digests
from distgroups.checkpoint.stored.files import reading
from distgroups.checkpoint.stored.source import Source
from distgroups.checkpoint.stored.streaming import stream
from distgroups.checkpoint.stored.tensors import BLOCK_BYTES, StoredTensor
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.checksum import LATEST, Scan, scan
from distgroups.sharding.pieces import Piece, Region


def write(checkpoint: Checkpoint, storage: Storage, max_file_bytes: int) -> None:
    """The source is read once. As in a save, nothing is switched before all of it has read back as it was written."""
    manifest = checkpoint.manifest
    assert manifest is not None
    side_files = dict(checkpoint.side_files)
    if TRAINER_STATE in side_files and manifest.optimizer is not None:
        side_files |= placeholder_files()
    configs = {name: _text_of(side_files.pop(name)) for name in CONFIG_FILES if name in side_files}
    weights, state = checkpoint.weights, checkpoint.optimizer_state or Source("", {})
    plan = FilePlan(
        weights=weights.specs,
        weight_files=pack_files(weights.specs, max_file_bytes) or [{}],
        optimizer_tensors=state.specs,
        optimizer_files=pack_files(state.specs, max_file_bytes),
        configs={} if manifest.trainable_only else configs,  # or from_pretrained would fill in the rest
    )
    tensors = {**weights.tensors, **state.tensors}
    progress = Progress(f"writing {storage.path()}", checkpoint.nbytes, shown=True, whose="")
    with staged_save(storage, plan, None, Ranks.alone("convert")) as staged, failing_untouched(storage):
        keys = [key for file in staged.files for key in file.layout.header.starts]
        with FileWriter(storage, staged.files, progress) as writer:
            totals = _write_tensors({key: tensors[key] for key in keys}, writer)
        saved_digests = manifest.digests | manifest.optimizer_digests
        saved = {key: saved_digests.get(key) for key in keys}
        require_digests({key: total.digest for key, total in totals.items()}, saved, "the source")
        nan_keys = [key for key, total in totals.items() if total.has_nan]
        if nan_keys:
            warn(f"{name_list(nan_keys)} hold NaN, and are converted as they are.")
        for name, source in side_files.items():
            _copy_file(source, storage, staged_file(staged.save_id, name))
        staged.commit(manifest, totals, side_files=list(side_files))


def _write_tensors(tensors: Mapping[str, StoredTensor], writer: FileWriter) -> dict[str, Total]:
    keys = list(tensors)
    owners = []  # for each block, the key of its tensor

    def written() -> Iterator[Piece]:
        for number, block in stream((tensor, Region.whole(tensor.spec.shape)) for tensor in tensors.values()):
            owners.append(keys[number])
            writer.write(block.data)
            yield block

    scans: dict[str, list[Scan]] = {key: [] for key in keys}
    for found, key in zip(scan(written()), owners, strict=True):
        scans[key].append(found)
    return {
        key: Total(
            digest_of(sum(one.checksum for one in found), tensors[key].spec, LATEST),
            has_nan=any(one.has_nan for one in found),
            has_inf=any(one.has_inf for one in found),
        )
        for key, found in scans.items()
    }


def _text_of(source: FileLocation | bytes) -> str:
    if isinstance(source, bytes):
        return source.decode(errors="replace")
    with reading(source) as file:
        return file.read_whole().decode(errors="replace")


def _blocks_of(source: FileLocation | bytes) -> Iterator[bytes]:
    if isinstance(source, bytes):
        yield source
        return
    with reading(source) as file:
        for start in range(0, file.size, BLOCK_BYTES):
            yield file.read(start, min(BLOCK_BYTES, file.size - start))


def _copy_file(source: FileLocation | bytes, storage: Storage, name: str) -> None:
    """A callback may have put anything into Trainer's folder, such as a second model."""
    with storage.create(name) as file:
        for block in _blocks_of(source):
            file.write(block)
