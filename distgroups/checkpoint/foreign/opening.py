"""Tell which tool wrote a checkpoint, and open it as a `Checkpoint` with the manifest that a save would write."""

from __future__ import annotations

import contextlib

from distgroups.base.errors import CheckpointError
from distgroups.base.text import listing
from distgroups.catalog import Catalog
from distgroups.checkpoint.foreign import dcp, frameworks, trees
from distgroups.checkpoint.foreign.contents import Request
from distgroups.checkpoint.foreign.pickles import read_archive
from distgroups.checkpoint.storage.interface import Storage, explained
from distgroups.checkpoint.storage.locations import FileLocation, Location, file_at, storage_at
from distgroups.checkpoint.stored.checkpoint import Checkpoint


def open_foreign(path: Location, request: Request, open_files: contextlib.ExitStack) -> Checkpoint:
    """Its tensors stay in their files. Every rank that opens it finds the same."""
    origin = storage_at(path)
    if request.model is not None and request.catalog is None:
        request = request._replace(catalog=Catalog.of(request.model))
    with explained("read", origin):
        if origin.is_folder():
            return _open_folder(origin, request, open_files)
        return _open_file(file_at(path), origin.path(), request)


def _open_file(location: FileLocation, title: str, request: Request) -> Checkpoint:
    if not location.storage.exists(location.name):
        raise CheckpointError(f"There is no checkpoint at {title}.")
    if location.name.endswith(frameworks.SAFETENSORS):
        raise CheckpointError(f"distgroups.load reads {title} as it is. To convert an optimizer too, pass the folder.")
    return trees.open_tree(read_archive(location), "torch.save", title, request)


def _open_folder(origin: Storage, request: Request, open_files: contextlib.ExitStack) -> Checkpoint:
    title, files = origin.path(), origin.list_files()
    if any(map(dcp.METADATA.fullmatch, files)):
        return trees.open_tree(dcp.read_tree(origin), "torch.distributed.checkpoint", title, request)
    checkpoint = frameworks.open_folder(origin, request, open_files)
    if checkpoint is not None:
        return checkpoint
    if any(name.endswith(".distcp") for name in files):
        raise CheckpointError(f"{title} lacks .metadata. That save was not finished, or a copy skipped hidden files.")
    inside = listing([*origin.list_folders(), *files]) or "nothing"
    raise CheckpointError(
        f"{title} is no checkpoint of DeepSpeed, torch.distributed.checkpoint, accelerate, Trainer or distgroups. "
        f"It holds {inside}. Pass the folder of one checkpoint, or one file of torch.save."
    )
