"""A run starts from 0 only where nothing in its folder could be a checkpoint."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator

from distgroups.base.errors import CheckpointError
from distgroups.checkpoint.format import names, saved_folder
from distgroups.checkpoint.format.run_manifest import MANIFEST, STEP_FOLDER
from distgroups.checkpoint.storage.interface import OversizedFileError, Storage
from distgroups.checkpoint.stored.steps import StepFolder

_PACKED = r"\.(tar|tgz|zip|7z|gz|bz2|xz|zst|pkl|pickle|joblib|npz|h5|msgpack)"  # these may hold anything
# As distgroups, torch, DCP, DeepSpeed, accelerate, Trainer and Lightning name them, and as people do.
_CHECKPOINT_FILE = re.compile(
    r".*\.(safetensors|distcp|pt|pth|ckpt)(\..+)?|(optimizer|.*model).*\.bin|(ckpt|checkpoint)([-_]?\d+)?(\.bin)?"
    rf"|.*(ckpt|checkpoint|model|weights|state|snapshot|step|epoch).*{_PACKED}"
    rf"|trainer_state\.json|\.metadata|{STEP_FOLDER.pattern}.*",
    re.IGNORECASE,
)
_PACKED_FILE = re.compile(rf".*{_PACKED}")
_TEXT_OR_MEDIA = re.compile(r".*\.(txt|log|out|err|md|csv|tsv|jsonl|ya?ml|html|py|pdf|png|jpe?g|gif|svg|wav|mp[34])")
_CHECKPOINT_FOLDER = re.compile(
    rf"(checkpoint|ckpt|global_step|step)[-_]?\d+|{STEP_FOLDER.pattern}.*|{names.SAVE_FOLDER_PREFIX}[0-9a-f]+"
)
_CODE_FOLDERS = (".git", ".venv", "venv", "site-packages", "node_modules")  # Python has .pth files of its own
_MODEL_FOLDER = "model"  # where the manual advises to `save`
_LEVELS = 4  # links may form a circle


def refuse_other_checkpoints(root: Storage) -> None:
    """For a folder in which no step of a run was found."""
    root.require_reachable()
    if StepFolder(root).has_rank_files:
        raise CheckpointError(
            f"{root.path()} is the folder of one step. Give Checkpoints the run's folder above it, and call "
            "resume(step). Or read this one with distgroups.load."
        )
    if saved_folder.main_file(root) is not None:
        raise CheckpointError(
            f"{root.path()} holds a saved model, and no steps of a run. "
            "Load that with distgroups.load, and give Checkpoints a folder of its own."
        )
    found = next(_suspects_in_root(root), None)
    if found is not None:
        raise CheckpointError(
            f"{root.path()} has no step to resume, but {found} could be a checkpoint or a part of one. If it is a "
            "run's, give Checkpoints the folder that has its step-<number>-<id> folders, under those names. Pass "
            "another tool's to `distgroups convert`, and load the result. To start afresh, move it away."
        )


def _suspects_in_root(root: Storage) -> Iterator[str]:
    for name in _unexplained(root.list_files()):
        is_dead_link = root.is_link(name) and not root.exists(name)
        if _is_checkpoint_file(root, name) or _PACKED_FILE.fullmatch(name) or is_dead_link:
            yield root.path(name)
    for name in root.list_folders():
        is_leftover = STEP_FOLDER.fullmatch(name) and StepFolder.in_run(root, name).is_leftover
        is_advised = name == _MODEL_FOLDER and _is_saved_model(root.subfolder(name))
        if not is_leftover and not is_advised:
            yield from _suspects_in(root.subfolder(name), name, _LEVELS)


def _suspects_in(folder: Storage, its_name: str, levels: int) -> Iterator[str]:
    if its_name in _CODE_FOLDERS:
        return
    with contextlib.suppress(PermissionError):  # as of lost+found. This job could not have saved there.
        files, folders = folder.list_files(), folder.list_folders()
        unexplained = _unexplained(files)
        has_only_output = files and not unexplained and not folders  # such as the samples of one step
        is_named_so = _CHECKPOINT_FOLDER.fullmatch(its_name) and not has_only_output
        if is_named_so or any(_is_checkpoint_file(folder, name) for name in unexplained):
            yield folder.path()
        for name in folders if levels > 1 else ():
            yield from _suspects_in(folder.subfolder(name), name, levels - 1)


def _unexplained(files: Iterable[str]) -> list[str]:
    return [name for name in files if not _TEXT_OR_MEDIA.fullmatch(name)]


def _is_checkpoint_file(folder: Storage, name: str) -> bool:
    if name == MANIFEST:  # data sets have such a file too
        with contextlib.suppress(OversizedFileError):
            return not folder.exists(name) or b'"tensor_sets"' in folder.read_bytes(name)
    return _CHECKPOINT_FILE.fullmatch(name) is not None


def _is_saved_model(folder: Storage) -> bool:
    """Also one whose first save was killed."""
    has_save = any(name.startswith(names.SAVE_FOLDER_PREFIX) for name in folder.list_folders())
    return has_save or not folder.list_files().keys().isdisjoint([*names.MAIN_FILES, names.ADAPTER_WEIGHTS])
