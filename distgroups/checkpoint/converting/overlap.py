"""Whether writing to one location could change another, however the two are spelt or linked."""

from __future__ import annotations

import contextlib
import os
import posixpath
from collections.abc import Hashable, Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from distgroups.checkpoint.storage.interface import Storage

_DEPTH = 3  # of a checkpoint's deepest files, as in distgroups/distgroups-<id>/manifest.json


class _Place(NamedTuple):
    """A file or a folder. On a disk an identity is an inode, so all links to a thing have the same one."""

    itself: set[Hashable]  # empty if it does not exist
    above: set[Hashable]
    inside: set[Hashable]


def overlaps(source: Storage, target: Storage) -> bool:
    """Whether they are one, one lies in the other, or they share a file."""
    read, written = _place(source, _DEPTH), _place(target, _DEPTH)
    reached = written.itself | written.above | written.inside
    if reached & (read.itself | read.inside) or written.itself & read.above:
        return True
    # A mount or a second endpoint gives a folder an address that shows nothing. Its listing is still the same.
    files = source.list_files() if source.is_folder() else {}
    return bool(files) and files == target.list_files() and source.list_folders() == target.list_folders()


def shares_files(folder: Storage, target: Storage) -> bool:
    """As `overlaps`, for a folder of which only the top is read. A target below it changes none of that."""
    read, written = _place(folder, 1), _place(target, 1)
    files = {identity for name in folder.list_files() for identity in _place(folder.subfolder(name), 0).itself}
    return bool(read.itself & written.itself or files & written.inside)


def _place(storage: Storage, depth: int) -> _Place:
    path = storage.path()
    if "://" in path:
        file_system, path = fsspec.core.url_to_fs(path.rpartition("::")[2])  # the last of a chain holds the bytes
        if not isinstance(file_system, LocalFileSystem):
            key = PurePosixPath(posixpath.normpath("/" + path.lstrip("/")))
            store = type(file_system)
            return _Place({(store, key)}, {(store, parent) for parent in key.parents}, set())
    parents = PurePosixPath(os.path.realpath(path)).parents
    above = {inode for parent in parents for inode in _inodes(str(parent), 0)}
    itself = set(_inodes(path, 0))
    return _Place(itself, above, set(_inodes(path, depth)) - itself)


def _inodes(path: str, depth: int) -> Iterator[Hashable]:
    """Of a path and of what is up to `depth` levels below it. Links are followed."""
    with contextlib.suppress(OSError):  # what cannot be reached is neither read nor written
        found = os.stat(path)
        yield found.st_dev, found.st_ino
        for name in os.listdir(path) if depth else ():
            yield from _inodes(os.path.join(path, name), depth - 1)
