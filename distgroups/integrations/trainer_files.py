"""What one of Trainer's checkpoint folders holds, and the names of the state in those that Trainer wrote itself."""

from __future__ import annotations

import contextlib
import enum
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from distgroups.base.errors import CheckpointError
from distgroups.base.text import name_list
from distgroups.catalog import Catalog
from distgroups.checkpoint.foreign import deepspeed, frameworks
from distgroups.checkpoint.foreign.contents import expecting
from distgroups.checkpoint.foreign.frameworks import BESIDE, OPTIMIZER_FILE, deepspeed_tag, placeholder_files
from distgroups.checkpoint.foreign.pickles import StandIn, read_archive
from distgroups.checkpoint.foreign.positions import NameGroups
from distgroups.checkpoint.foreign.torch_optimizers import own_names
from distgroups.checkpoint.format import names
from distgroups.checkpoint.format.saved_folder import current_save_id, read_manifest
from distgroups.checkpoint.storage.locations import file_at, storage_at

_FSDP_OPTIMIZER_FILE = "optimizer.bin"
_TRAINERS_WEIGHTS = ("model.safetensors*", "model-*-of-*.safetensors")
_TRAINERS_STATE = ("optimizer.bin", "optimizer_0*", "pytorch_model_fsdp*", "global_step*", "latest")


class Format(enum.Enum):
    """The values are for messages."""

    BY_NAME = "distgroups"
    PLAIN = "one process or DDP"
    FSDP_WHOLE = "FSDP"
    FSDP_SHARDED = "FSDP with a sharded state dict"
    DEEPSPEED = "DeepSpeed"
    NO_STATE = "save_only_model"


_FSDP_OPTIMIZERS = {"optimizer_0": Format.FSDP_SHARDED, _FSDP_OPTIMIZER_FILE: Format.FSDP_WHOLE}


def our_save_in(folder: Path) -> Path | None:
    save = frameworks.our_save_in(storage_at(folder))
    return None if save is None else Path(save.path())


def format_of(folder: Path) -> Format:
    if not folder.is_dir():
        raise CheckpointError(f"There is no checkpoint at {folder}.")
    storage = storage_at(folder)
    if deepspeed_tag(storage) is not None:
        return Format.DEEPSPEED
    for name, saved_as in _FSDP_OPTIMIZERS.items():
        if (folder / name).exists():
            return saved_as
    ours = frameworks.our_save_in(storage)
    save_id = None if ours is None else current_save_id(ours)
    if ours is not None and save_id is not None and read_manifest(ours, save_id).optimizer is not None:
        return Format.BY_NAME
    return Format.PLAIN if (folder / OPTIMIZER_FILE).exists() else Format.NO_STATE


@contextlib.contextmanager
def trainers_save_aside(folder: Path, destination: Path) -> Iterator[None]:
    """What an earlier run left at this step must not mix with the new state, which the block saves to `destination`.

    It is deleted once that save has taken effect, and otherwise put back.
    """
    paths = _matching(folder, _TRAINERS_STATE)
    if not _has_our_weights(folder):
        paths += _matching(folder, _TRAINERS_WEIGHTS)
    if not paths:
        yield
        return
    earlier_save_id = current_save_id(storage_at(destination))
    aside = Path(tempfile.mkdtemp(prefix="replaced-", dir=folder))
    try:
        for path in paths:
            shutil.move(path, aside)
        yield
    finally:
        if current_save_id(storage_at(destination)) == earlier_save_id:
            for path in list(aside.iterdir()):
                shutil.move(path, folder)
        shutil.rmtree(aside)


def remove_our_save(folder: Path) -> None:
    paths = _matching(folder, _TRAINERS_WEIGHTS) if _has_our_weights(folder) else []
    paths += _matching(folder, [BESIDE, f"{names.SAVE_FOLDER_PREFIX}*"])
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _has_our_weights(folder: Path) -> bool:
    return current_save_id(storage_at(folder)) is not None


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def write_placeholders(folder: Path) -> None:
    for name, content in placeholder_files().items():
        (folder / name).write_bytes(content)


def read_groups(folder: Path, catalog: Catalog, trainers_groups: NameGroups) -> NameGroups | None:
    """The names in each group of a whole optimizer, if known. `trainers_groups` are those that Trainer alone makes."""
    is_fsdp = (folder / _FSDP_OPTIMIZER_FILE).is_file()
    path = folder / (_FSDP_OPTIMIZER_FILE if is_fsdp else OPTIMIZER_FILE)
    saved = read_archive(file_at(path))
    if isinstance(saved, StandIn):
        raise CheckpointError(f"{path} holds more than tensors and plain data, so it is not opened.")
    with expecting("a torch optimizer", str(path)):
        param_groups = saved["param_groups"]
        groups = own_names(param_groups)
        if groups is None:
            has_their_sizes = [len(one["params"]) for one in param_groups] == list(map(len, trainers_groups))
            return trainers_groups if has_their_sizes and not param_groups[-1].get("weight_decay") else None
    unknown = [name for members in groups for name in members if name not in catalog]
    if unknown:
        raise CheckpointError(f"{path} has state for {name_list(unknown)}, which this model lacks.")
    return [[catalog[name].name for name in members] for members in groups]


def read_deepspeed_groups(folder: Path) -> NameGroups | None:
    """The names in each group of a ZeRO checkpoint. None if it does not list them, or cannot be read safely."""
    try:
        tag = deepspeed_tag(storage_at(folder))
        return None if tag is None else deepspeed.read_group_names(tag)
    except CheckpointError:
        return None
