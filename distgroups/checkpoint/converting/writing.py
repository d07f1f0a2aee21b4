"""Write a `save` folder from one process, a block at a time."""

from __future__ import annotations

import operator
from collections.abc import Mapping

from distgroups.base.errors import warn
from distgroups.base.text import name_list
from distgroups.checkpoint.foreign.frameworks import TRAINER_STATE, placeholder_files
from distgroups.checkpoint.format.names import CONFIG_FILES, staged_file
from distgroups.checkpoint.saving.file_writer import FileWriter
from distgroups.checkpoint.saving.files import FilePlan, pack_files
from distgroups.checkpoint.saving.staging import failing_untouched, staged_save
from distgroups.checkpoint.split.totals import Summand, Total, add_up, scan_pieces
from distgroups.checkpoint.storage.interface import Storage
from distgroups.checkpoint.storage.locations import FileLocation
from distgroups.checkpoint.storage.progress import Progress
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.checkpoint.stored.digests import require_digests
from distgroups.checkpoint.stored.files import File, reading
from distgroups.checkpoint.stored.source import Source
from distgroups.checkpoint.stored.streaming import stream
from distgroups.checkpoint.stored.tensors import BLOCK_BYTES, StoredTensor
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.checksum import LATEST
from distgroups.sharding.pieces import Region


def write(checkpoint: Checkpoint, storage: Storage, max_file_bytes: int) -> None:
    """The source is read once. As in a save, nothing is switched before all of it has read back as it was written."""
    manifest = checkpoint.manifest
    assert manifest is not None
    side_files = dict(checkpoint.side_files)
    placeholders = placeholder_files() if TRAINER_STATE in side_files and manifest.optimizer is not None else {}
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
        for name, content in placeholders.items():
            storage.write_bytes(staged_file(staged.save_id, name), content)
        staged.commit(manifest, totals, side_files=[*side_files, *placeholders])


def _write_tensors(tensors: Mapping[str, StoredTensor], writer: FileWriter) -> dict[str, Total]:
    """Each block counts towards its tensor's digest as a rank's piece does in a save."""
    keys = list(tensors)
    sums = dict.fromkeys(keys, Summand(numel=0, checksum=0))
    for number, block in stream((tensor, Region.whole(tensor.spec.shape)) for tensor in tensors.values()):
        writer.write(block.data)
        key = keys[number]
        sums[key] = Summand(*map(operator.add, sums[key], scan_pieces({key: block})[key]))
    return add_up({key: tensor.spec for key, tensor in tensors.items()}, sums, LATEST, sum_over_ranks=list)


def _text_of(source: FileLocation) -> str:
    with reading(source) as file:
        return file.read_whole().decode(errors="replace")


def _copy_file(source: FileLocation, storage: Storage, name: str) -> None:
    """A callback may have put anything into Trainer's folder, such as a second model."""
    with reading(source) as file:
        size = file.size
    with storage.create(name, size) as copy:
        for start in range(0, size, BLOCK_BYTES):
            copy.write(File(source).view(start, min(start + BLOCK_BYTES, size)))
