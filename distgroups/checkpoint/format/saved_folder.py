"""Which save a folder of `save` holds, as its files tell."""

from __future__ import annotations

import contextlib
import json

from distgroups.checkpoint.format import names
from distgroups.checkpoint.format.manifest import Manifest, damaged_manifest
from distgroups.checkpoint.storage.interface import OversizedFileError, ShortFileError, Storage, StoredFile

HEADER_LENGTH_BYTES = 8  # a safetensors file starts with the length of its header
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_FIRST_READ_BYTES = 16 << 10  # so that a header of about 150 tensors takes no second request
# What a storage that works raises for a manifest or an index that no save can have left so.
NOT_AS_WRITTEN = (FileNotFoundError, IsADirectoryError, NotADirectoryError, ShortFileError, OversizedFileError)


def read_header_text(file: StoredFile) -> bytes:
    """The JSON at the start of a safetensors file."""
    start = file.read(0, max(HEADER_LENGTH_BYTES, min(_FIRST_READ_BYTES, file.size)))
    length = int.from_bytes(start[:HEADER_LENGTH_BYTES], "little")
    if length > min(_MAX_HEADER_BYTES, file.size):
        raise ValueError("its header is too large")
    text = start[HEADER_LENGTH_BYTES : HEADER_LENGTH_BYTES + length]
    return text + file.read(HEADER_LENGTH_BYTES + len(text), length - len(text))


def read_manifest(storage: Storage, save_id: str) -> Manifest:
    """A storage that fails raises its `OSError`, which says nothing about the manifest."""
    name = names.manifest_file(save_id)
    try:
        data = storage.read_bytes(name)
    except NOT_AS_WRITTEN as error:
        raise damaged_manifest(storage.path(name), error) from error
    manifest = Manifest.from_bytes(data, storage.path(name))
    if manifest.id != save_id:
        raise damaged_manifest(storage.path(name), "it is another save's")
    return manifest


def main_file(storage: Storage) -> str | None:
    """The file that `from_pretrained` would start from."""
    return next((name for name in names.MAIN_FILES if storage.exists(name)), None)


def current_save_id(storage: Storage) -> str | None:
    """The save that a reader would find now, if it is one of ours."""
    main = main_file(storage)
    return None if main is None else writer_of(storage, main)


def writer_of(storage: Storage, name: str) -> str | None:
    """The save that wrote a tensor file or an index, if one did."""
    not_ours = (*NOT_AS_WRITTEN, ValueError, AttributeError, RecursionError)
    with contextlib.suppress(*not_ours):
        if name.endswith(".json"):
            return names.save_id_in(json.loads(storage.read_bytes(name)).get("metadata"))
        with contextlib.closing(storage.open(name)) as file:
            return names.save_id_in(json.loads(read_header_text(file)).get("__metadata__"))
    return None
