"""From a path or a URL that the user gives to the storage that serves it."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from distgroups.base.errors import CheckpointError
from distgroups.checkpoint.storage.interface import Storage
from distgroups.checkpoint.storage.local import LocalStorage
from distgroups.checkpoint.storage.urls import FsspecStorage

Location = str | os.PathLike[str]
# A scheme, or fsspec's chain of them. One slash is enough, since `Path("s3://bucket")` keeps only one.
_URL = re.compile(r"([\w+.-]+::)*[A-Za-z][\w+.-]+:/")


class FileLocation(NamedTuple):
    storage: Storage
    name: str

    @property
    def path(self) -> str:
        return self.storage.path(self.name)

    @property
    def is_local(self) -> bool:
        """Whether it is on a disk or a mounted file system, where the kernel reads ahead."""
        return isinstance(self.storage, LocalStorage)


def storage_at(folder: Location) -> Storage:
    text = _as_text(folder).removeprefix("file://")
    if not _URL.match(text):
        return LocalStorage(Path(os.path.expanduser(text)))
    if "://" not in text:
        raise CheckpointError(
            f"{text} is a URL that has lost a slash, as happens in a pathlib.Path. Pass it as a str. "
            "If it is a local folder, give its absolute path."
        )
    return FsspecStorage.at(text)


def absolute(folder: Location) -> str:
    """A path or a URL that means the same after `os.chdir`."""
    storage = storage_at(folder)
    return str(Path(storage.path()).absolute()) if isinstance(storage, LocalStorage) else _as_text(folder)


def file_at(path: Location) -> FileLocation:
    text, chain_mark, chained = _as_text(path), "", ""
    if _URL.match(text) and "://" in text.partition("::")[0]:  # as in zip://inner/name::s3://bucket/archive
        text, chain_mark, chained = text.partition("::")
    folder, slash, name = text.rpartition("/")
    return FileLocation(storage_at(folder + slash + chain_mark + chained), name)


def _as_text(location: Location) -> str:
    if not isinstance(location, str | os.PathLike):
        raise CheckpointError(f"Expected a checkpoint's path, got a {type(location).__name__}.")
    return os.fspath(location)
