"""Find damage in one of Trainer's checkpoint folders before anything is loaded. The ranks share the reading."""

from __future__ import annotations

import contextlib
import json
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from distgroups.base.errors import CheckpointError, DamagedCheckpointError
from distgroups.checkpoint.foreign.frameworks import OPTIMIZER_FILE, TRAINER_STATE
from distgroups.checkpoint.foreign.pickles import read_archive
from distgroups.checkpoint.storage.interface import explained
from distgroups.checkpoint.storage.locations import file_at, storage_at
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.checkpoint.stored.digests import require_digests, stored_digests
from distgroups.checkpoint.stored.files import damaged_file, reading
from distgroups.checkpoint.stored.source import TensorFile
from distgroups.checkpoint.stored.tensors import BLOCK_BYTES
from distgroups.integrations.trainer_files import our_save_in
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.heartbeat import beat

_PICKLES = (
    *(OPTIMIZER_FILE, "optimizer.bin", "scheduler.pt", "scaler.pt", "rng_state*.pth"),
    *("pytorch_model*.bin", "adapter_model.bin", "global_step*/*_states.pt"),
)
_Item = TypeVar("_Item")


def require_sound(folder: Path, ranks: Ranks) -> None:
    """Collective. Raises `DamagedCheckpointError`."""
    with ranks.fail_together(long_running=True), explained("read", storage_at(folder)):
        ours = our_save_in(folder)
        if ranks.is_first:
            _require_finished(folder)
            if ours is None:
                _require_trainers_save(folder)
        if ours is not None:
            _require_our_digests(ours, ranks)
    require_sound_pickles(folder, ranks)


def require_sound_pickles(folder: Path, ranks: Ranks) -> None:
    """Collective. A load finds a wrong CRC only as it copies, and torch's never does."""
    with ranks.fail_together(long_running=True):
        for path in _share([path for pattern in _PICKLES for path in sorted(folder.glob(pattern))], ranks):
            _require_crcs(path)


def _share(items: Sequence[_Item], ranks: Ranks) -> Sequence[_Item]:
    return items[ranks.members.index(ranks.rank) :: ranks.size]


def _require_finished(folder: Path) -> None:
    """Trainer writes its state last."""
    if not (folder / TRAINER_STATE).exists():
        raise DamagedCheckpointError(f"{folder} has no {TRAINER_STATE}, so its save or a copy of it was not finished.")
    with reading(file_at(folder / TRAINER_STATE)) as file:
        json.loads(file.read_whole())


def _require_our_digests(save: Path, ranks: Ranks) -> None:
    with Checkpoint.open(save, with_optimizer=True) as ours:
        optimizer_digests = {} if ours.manifest is None else ours.manifest.optimizer_digests
        for source, digests in [(ours.weights, ours.saved_digests), (ours.optimizer_state, optimizer_digests)]:
            if source is not None:
                share = {key: digests[key] for key in _share(list(digests), ranks)}
                require_digests(stored_digests(source, share, ours.digest_algorithm), share, ours.title)


def _require_trainers_save(folder: Path) -> None:
    """Its safetensors have no checksums. It may also be one of ours that has lost the file which says so."""
    for path in folder.glob("*model*.safetensors"):
        with _only_damage(), contextlib.ExitStack() as open_files:
            TensorFile.open(file_at(path), open_files)
    with _only_damage():
        is_zip = zipfile.is_zipfile(folder / OPTIMIZER_FILE)
        state = read_archive(file_at(folder / OPTIMIZER_FILE)) if is_zip else None
        if isinstance(state, dict) and "note" in state and not state.get("param_groups"):
            raise DamagedCheckpointError(f"{folder} was saved by name, and its weights are missing or damaged.")


@contextlib.contextmanager
def _only_damage() -> Iterator[None]:
    """Trainer may be able to load what is not supported here."""
    try:
        yield
    except DamagedCheckpointError:
        raise
    except CheckpointError:
        pass


def _require_crcs(path: Path) -> None:
    location = file_at(path)
    with reading(location) as file:
        if file.read(0, 2) != b"PK":  # a subclass may write another format
            return
    try:
        with zipfile.ZipFile(path) as archive:
            for info in archive.infolist():
                if info.CRC:  # torch can be told to write none
                    with archive.open(info) as member:
                        while member.read(BLOCK_BYTES):
                            beat()
    except Exception as error:  # a damaged archive may raise anything
        raise damaged_file(location, error) from error
