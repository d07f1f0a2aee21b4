"""Tell what wrote a source, read it, and write it as a `save` folder."""

from __future__ import annotations

import contextlib
import os

from distgroups.base.errors import CheckpointError
from distgroups.base.text import listing
from distgroups.checkpoint import names
from distgroups.checkpoint.conversion import dcp, frameworks, ours, overlap, trees
from distgroups.checkpoint.conversion.contents import Contents, Request
from distgroups.checkpoint.conversion.naming import name_contents
from distgroups.checkpoint.conversion.pickles import read_archive
from distgroups.checkpoint.conversion.writing import Conversion, write
from distgroups.checkpoint.locations import file_at, storage_at
from distgroups.checkpoint.running.steps import step_folders
from distgroups.checkpoint.storage import Storage, explained

_STATE_FILES = (".pt", ".bin", ".distcp", ".safetensors", "latest")  # how their names end


def convert(
    source: str,
    destination: str,
    request: Request,
    max_file_bytes: int,
    overwrite: bool,
    model_path: str | None = None,
) -> Conversion:
    """Returns what was written. Neither the source nor `model_path`, where the model came from, is ever changed."""
    origin, target = storage_at(source), storage_at(destination)
    with explained("write to", target):
        _require_apart(target, origin, model_path)
        _require_free(target, overwrite)
    with contextlib.ExitStack() as open_files:
        with explained("read", origin):
            conversion = _read(source, origin, request, open_files)
        if frameworks.TRAINER_STATE in conversion.files and conversion.manifest.optimizer is not None:
            conversion = conversion._replace(files={**conversion.files, **frameworks.placeholder_files()})
        write(conversion, target, max_file_bytes)
    return conversion


def _require_apart(target: Storage, origin: Storage, model_path: str | None) -> None:
    if overlap.overlaps(origin, target):
        raise CheckpointError(
            f"Writing to {target.path()} could change the source, {origin.path()}: one is the other or lies in it, "
            "or they have the same files. Pass a new folder outside the source."
        )
    if model_path is not None and os.path.exists(model_path):
        folder = storage_at(model_path) if os.path.isdir(model_path) else file_at(model_path).storage
        if overlap.shares_files(folder, target):
            raise CheckpointError(f"Writing to {target.path()} could change --model {model_path}. Pass a new folder.")


def _require_free(target: Storage, overwrite: bool) -> None:
    """`overwrite` lets a save of ours be replaced, also one that was killed, but never another tool's checkpoint."""
    folders = target.list_folders()
    saves = [name for name in folders if name.startswith(names.SAVE_FOLDER_PREFIX)]
    present = [name for name in [*target.list_files(), *folders] if not name.startswith(".") and name not in saves]
    has_others_state = not saves and any(name.endswith(_STATE_FILES) for name in present)
    if has_others_state or step_folders(target):
        raise CheckpointError(f"{target.path()} holds a checkpoint that would be lost or hidden. Pass a new folder.")
    if present and not overwrite:
        raise CheckpointError(f"{target.path()} has {listing(present, 3)}. Pass a new folder, or --overwrite.")


def _read(source: str, origin: Storage, request: Request, open_files: contextlib.ExitStack) -> Conversion:
    conversion = ours.read(origin, request, open_files) if origin.is_folder() else None
    return conversion or name_contents(_read_foreign(source, origin, request, open_files), request, origin.path())


def _read_foreign(source: str, origin: Storage, request: Request, open_files: contextlib.ExitStack) -> Contents:
    title = origin.path()
    if not origin.is_folder():
        location = file_at(source)
        if not location.storage.exists(location.name):
            raise CheckpointError(f"There is no checkpoint at {title}.")
        if ".safetensors" in location.name:
            raise CheckpointError(
                f"distgroups.load reads {title} as it is. To convert an optimizer too, pass the folder."
            )
        return trees.read_contents(read_archive(location), "torch.save", title, request)
    files = origin.list_files()
    if any(map(dcp.METADATA.fullmatch, files)):
        return trees.read_contents(dcp.read_tree(origin), "torch.distributed.checkpoint", title, request)
    contents = frameworks.read_contents(origin, request, open_files)
    if contents is not None:
        return contents
    if any(name.endswith(".distcp") for name in files):
        raise CheckpointError(f"{title} lacks .metadata. That save was not finished, or a copy skipped hidden files.")
    inside = listing([*origin.list_folders(), *files]) or "nothing"
    raise CheckpointError(
        f"{title} is no checkpoint of DeepSpeed, torch.distributed.checkpoint, accelerate, Trainer or distgroups. "
        f"It holds {inside}. Pass the folder of one checkpoint, or one file of torch.save."
    )
