"""A folder on a local or a mounted file system."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from distgroups.checkpoint.storage.flushing import FlushedFile
from distgroups.checkpoint.storage.interface import NEVER, PARTIAL, Listing, NewFile, Storage, StoredFile
from distgroups.checkpoint.storage.local_file import LocalFile
from distgroups.ranks.heartbeat import beat

_NFS_MEMORY_SECONDS = 65.0  # a little over the default of its acdirmax
_POLL_SECONDS = 0.1
# These say nothing against a file system. A save frees room later, and a rival job may remove a scratch file.
_INCIDENTAL = (errno.ENOSPC, errno.EDQUOT, errno.ENOENT, errno.ESTALE)


class LocalStorage(Storage):
    can_rename = True

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, name: str = "") -> str:
        return str(self._folder / name)

    def subfolder(self, name: str) -> Storage:
        return LocalStorage(self._folder / name)

    def is_folder(self) -> bool:
        _wait_if_listed(self._folder)
        return self._folder.is_dir()

    def listing(self) -> Listing:
        entries = self._entries()
        files = {entry.name: _size_of(entry) for entry in entries if not entry.is_dir()}
        folders = [entry.name for entry in entries if entry.name not in files]
        return Listing(files, folders, {entry.name for entry in entries if entry.is_symlink()})

    def exists(self, name: str) -> bool:
        _wait_if_listed(self._folder / name)
        return (self._folder / name).exists()

    def open(self, name: str) -> StoredFile:
        _wait_if_listed(self._folder / name)
        return LocalFile(self._folder / name)

    def make_folder(self) -> None:
        _wait_if_listed(self._folder)
        if not os.path.lexists(self._folder):
            parent = LocalStorage(self._folder.parent)
            parent.make_folder()
            with contextlib.suppress(FileExistsError):  # another rank was first
                os.mkdir(self._folder)
                parent.sync()

    def create(self, name: str, size: int = 0) -> NewFile:
        _wait_if_listed((self._folder / name).parent)
        return FlushedFile(self._folder / name)

    def publish(self, staged: str, name: str) -> None:
        os.replace(self._folder / staged, self._folder / name)
        beat()

    def put(self, name: str, data: bytes) -> None:
        self.write_bytes(name + PARTIAL, data)
        self.sync()  # so that after a power cut it is not there without the files that were made before it
        self.publish(name + PARTIAL, name)
        self.sync()

    def remove(self, names: Sequence[str], stop: threading.Event = NEVER) -> None:
        for name in names:
            if stop.is_set():
                return
            (self._folder / name).unlink(missing_ok=True)
            beat()

    def remove_folder(self) -> None:
        try:
            self._folder.rmdir()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
                raise

    def require_reachable(self) -> None:
        for path in (self._folder, *self._folder.parents):
            if path.is_symlink() and not path.exists():
                raise OSError(errno.ENOENT, f"{path} is a link to {os.readlink(path)}, which does not exist")

    def is_link(self, name: str) -> bool:
        _wait_if_listed(self._folder / name)
        return (self._folder / name).is_symlink()

    def sync(self) -> None:
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def require_writable(self, scratch_name: str) -> None:
        """A mounted bucket, as of mountpoint-s3, would fail only in a large file or at the end of the save."""
        scratch, renamed = self._folder / scratch_name, self._folder / (scratch_name + PARTIAL)
        scratch_file = open(scratch, "xb", buffering=0)  # noqa: SIM115 (a failure to make it has another cause)
        try:
            with scratch_file:
                scratch_file.write(b"0")
                os.fsync(scratch_file.fileno())
                scratch_file.write(b"0")
            os.replace(scratch, renamed)
            scratch = renamed
        except OSError as error:
            if error.errno not in _INCIDENTAL:
                raise OSError(
                    error.errno,
                    f"a trial file could not be flushed, extended and renamed there ({error.strerror or error}). "
                    "If that is a mounted bucket, pass the bucket's URL instead, such as s3://bucket/folder",
                ) from error
        finally:
            with contextlib.suppress(OSError):
                scratch.unlink()

    def _entries(self) -> list[os.DirEntry[str]]:
        _wait_if_listed(self._folder)
        try:
            with os.scandir(self._folder) as entries:
                return sorted(entries, key=lambda entry: entry.name)
        except FileNotFoundError:
            return []


def _wait_if_listed(path: Path) -> None:
    """From now on, a name that exists can be looked up.

    NFS remembers for up to a minute that a name did not exist, although another node has made it since. Listing its
    folder asks the server. That usually ends the memory too, and otherwise it is waited out.
    """
    if os.path.lexists(path) or path.parent == path:
        return
    _wait_if_listed(path.parent)
    deadline = time.monotonic() + _NFS_MEMORY_SECONDS
    while _is_listed(path) and not os.path.lexists(path) and time.monotonic() < deadline:
        beat()  # this wait has its own end
        time.sleep(_POLL_SECONDS)


def _is_listed(path: Path) -> bool:
    if not os.access(path.parent, os.R_OK | os.X_OK):
        return False
    try:
        return path.name in os.listdir(path.parent)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _size_of(entry: os.DirEntry[str]) -> int:
    """0 for a link that leads nowhere, and for a file that has just been removed."""
    _wait_if_listed(Path(entry.path))
    try:
        return entry.stat().st_size
    except FileNotFoundError:
        return 0
