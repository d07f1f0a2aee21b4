"""Tell which tool wrote a checkpoint, and open it as a `Checkpoint` with the manifest that a save would write."""

from __future__ import annotations

import contextlib

from distgroups.base.errors import CheckpointError
from distgroups.base.text import listing
from distgroups.catalog import Catalog
from distgroups.checkpoint.foreign import dcp, frameworks, trees
from distgroups.checkpoint.foreign.contents import Contents, Request
from distgroups.checkpoint.foreign.naming import name_contents
from distgroups.checkpoint.foreign.pickles import read_archive
from distgroups.checkpoint.storage.interface import explained
from distgroups.checkpoint.storage.locations import Location, file_at, storage_at
from distgroups.checkpoint.stored.checkpoint import Checkpoint


def open_foreign(path: Location, request: Request, open_files: contextlib.ExitStack) -> Checkpoint:
    """Its tensors stay in their files. Every rank that opens it finds the same."""
    origin = storage_at(path)
    if request.model is not None and request.catalog is None:
        request = request._replace(catalog=Catalog.of(request.model))
    with explained("read", origin):
        return name_contents(_read(path, request, open_files), request, origin.path())


def _read(path: Location, request: Request, open_files: contextlib.ExitStack) -> Contents:
    origin = storage_at(path)
    title = origin.path()
    if not origin.is_folder():
        location = file_at(path)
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
