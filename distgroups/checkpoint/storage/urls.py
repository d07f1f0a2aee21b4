"""A folder at a URL, through fsspec. Nothing is renamed: a file is taken to appear whole, as in an object store."""

from __future__ import annotations

import contextlib
import errno
import functools
import glob
import posixpath
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.memory import MemoryFileSystem

from distgroups.base.errors import CheckpointError, MissingExtraError
from distgroups.checkpoint.storage.interface import NEVER, Listing, NewFile, ShortFileError, Storage, StoredFile
from distgroups.checkpoint.storage.outages import as_os_error, patiently
from distgroups.checkpoint.storage.uploads import FsspecUpload
from distgroups.ranks.heartbeat import beat

_REQUEST_BYTES = 32 << 20
_RETRY_SECONDS = (0.1, 0.5, 2.0)
_BULK_NAMES = 1000  # the most that S3 deletes in one request
_FEW_NAMES = 3  # for so many, a request in bulk and the listing after it save nothing
_Answer = TypeVar("_Answer")


def _request(method: Callable[..., _Answer], *args: Any, **kwargs: Any) -> _Answer:
    return patiently(as_os_error()(functools.partial(method, *args, **kwargs)))


def _info(file_system: Any, path: str) -> dict[str, Any]:
    file_system.invalidate_cache()  # fsspec keeps listings for ever, and answers for a path from that of its folder
    return _request(file_system.info, path)


def _list(file_system: Any, folder: str) -> dict[str, dict[str, Any]]:
    file_system.invalidate_cache()
    listed = _request(file_system.ls, folder, detail=True)
    inside = [entry for entry in listed if entry["name"].strip("/") != folder.strip("/")]
    return dict(sorted({posixpath.basename(entry["name"].rstrip("/")): entry for entry in inside}.items()))


def _is_link(entry: dict[str, Any]) -> bool:
    return bool(entry.get("islink")) or entry.get("type") == "link"


def _doubting_404(request: Callable[[], _Answer], witness: Callable[[], object], path: str) -> _Answer:
    """A store may say "not found" of what it has. That is believed if it says so twice and `witness` finds nothing."""
    with contextlib.suppress(FileNotFoundError):
        return request()
    for seconds in _RETRY_SECONDS:
        try:
            return request()
        except FileNotFoundError:
            if not witness():
                raise
        time.sleep(seconds)
    raise OSError(errno.EIO, f'the store has {path}, and yet keeps answering "not found"')


class FsspecFile(StoredFile):
    """Each read asks for just its range."""

    def __init__(self, file_system: Any, path: str) -> None:
        self._file_system = file_system
        self._path = path
        self.size = self._ask(functools.partial(_info, file_system, path))["size"]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if offset + len(buffer) > self.size:
            raise ShortFileError
        for start in range(0, len(buffer), _REQUEST_BYTES):
            part = buffer[start : start + _REQUEST_BYTES]
            span = {"start": offset + start, "end": offset + start + len(part)}
            data = self._ask(functools.partial(_request, self._file_system.cat_file, self._path, **span))
            if len(data) != len(part):
                raise OSError(errno.EIO, f"{len(data)} bytes came in answer to a request for {len(part)}")
            part[:] = data
            beat()

    def close(self) -> None:
        pass

    def _ask(self, request: Callable[[], _Answer]) -> _Answer:
        folder, name = posixpath.split(self._path)
        return _doubting_404(request, lambda: name in _list(self._file_system, folder), self._path)


class FsspecStorage(Storage):
    can_rename = False

    def __init__(self, file_system: Any, folder: str, url: str) -> None:
        self._file_system = file_system
        self._folder = folder
        self._url = url

    @classmethod
    def at(cls, url: str) -> FsspecStorage:
        """Endpoints and keys come from the environment or from fsspec's configuration."""
        try:
            file_system, folder = fsspec.core.url_to_fs(url)
            if file_system.async_impl:  # all threads share it, so one could cache a listing just after it was cleared
                file_system, _ = fsspec.core.url_to_fs(url, use_listings_cache=False)
        except ImportError as error:
            raise MissingExtraError(f"{url} needs another package: {error}") from error
        except Exception as error:
            raise CheckpointError(f"fsspec cannot open {url} ({type(error).__name__}: {error}).") from error
        return cls(file_system, folder.rstrip("/"), url if url.endswith("://") else url.rstrip("/"))

    def path(self, name: str = "") -> str:
        return posixpath.join(self._url, name) if name else self._url

    def subfolder(self, name: str) -> Storage:
        return FsspecStorage(self._file_system, self._path_of(name), self.path(name))

    def is_folder(self) -> bool:
        return self._describe(self._folder).get("type") == "directory"

    def listing(self) -> Listing:
        entries = self._entries()
        files = {name: entry["size"] for name, entry in entries.items() if entry["type"] != "directory"}
        folders = [name for name in entries if name not in files]
        return Listing(files, folders, {name for name, entry in entries.items() if _is_link(entry)})

    def exists(self, name: str) -> bool:
        return bool(self._describe(self._path_of(name)))

    def open(self, name: str) -> StoredFile:
        return FsspecFile(self._file_system, self._path_of(name))

    def make_folder(self) -> None:
        # In an object store `makedirs` makes nothing but the bucket, and a misspelt one must not be made.
        if _request(self._file_system.exists, self._bucket):
            _request(self._file_system.makedirs, self._folder, exist_ok=True)

    def create(self, name: str, size: int = 0) -> NewFile:
        return FsspecUpload(self._file_system, self._path_of(name), size, functools.partial(self._require_size, name))

    def write_bytes(self, name: str, data: bytes) -> None:
        patiently(functools.partial(super().write_bytes, name, data))

    def publish(self, staged: str, name: str) -> None:
        """It waits out no outage, since a later job may have taken the name by then."""
        source = self.open(staged)
        with self.create(name, source.size) as target:
            for start in range(0, source.size, _REQUEST_BYTES):
                target.write(source.view(start, min(_REQUEST_BYTES, source.size - start)))
        self.remove([staged])

    def put(self, name: str, data: bytes) -> None:
        self.write_bytes(name, data)

    def remove(self, names: Sequence[str], stop: threading.Event = NEVER) -> None:
        for name in self._left_by_bulk_removal(names, stop):
            if stop.is_set():
                return
            with contextlib.suppress(FileNotFoundError):
                _request(self._file_system.rm_file, self._path_of(name))
            beat()

    def remove_folder(self) -> None:
        if not self._entries():
            with contextlib.suppress(OSError), as_os_error():  # in an object store it went with its last file
                self._file_system.rmdir(self._folder)

    def require_reachable(self) -> None:
        if isinstance(self._file_system, MemoryFileSystem) or _request(self._file_system.exists, self._bucket):
            return
        try:
            with contextlib.suppress(PermissionError):  # the keys may be good for one prefix only
                _list(self._file_system, self._bucket)
        except FileNotFoundError as error:
            raise OSError(errno.ENOENT, f"there is no bucket {self._bucket}") from error

    def is_link(self, name: str) -> bool:
        return _is_link(self._describe(self._path_of(name)))

    @property
    def _bucket(self) -> str:
        leading_slash = "/" if self._folder.startswith("/") else ""
        return leading_slash + self._folder.lstrip("/").partition("/")[0]

    def _path_of(self, name: str) -> str:
        return posixpath.join(self._folder, name)

    def _require_size(self, name: str, size: int) -> None:
        stored_size = _info(self._file_system, self._path_of(name))["size"]
        if stored_size != size:
            raise OSError(errno.EIO, f"only {stored_size} of the {size} bytes of {posixpath.basename(name)} arrived")

    def _left_by_bulk_removal(self, names: Sequence[str], stop: threading.Event) -> Sequence[str]:
        """A listing tells which are left: s3fs hides each file's failure, and some stores have no such request."""
        paths = [self._path_of(name) for name in names]
        has_bulk_removal = self._file_system.async_impl  # the others' `rm` is a loop
        if not has_bulk_removal or len(names) <= _FEW_NAMES or any(map(glob.has_magic, paths)):  # `rm` takes patterns
            return names
        # adlfs would first ask for each file, one after another.
        options = {"expand_path": False} if "abfs" in self._file_system.protocol else {}
        for start in range(0, len(paths), _BULK_NAMES):
            if stop.is_set():
                return names
            with contextlib.suppress(OSError):
                _request(self._file_system.rm, paths[start : start + _BULK_NAMES], **options)
            beat()
        listed = self._entries()
        return [name for name in names if name.partition("/")[0] in listed]

    def _describe(self, path: str) -> dict[str, Any]:
        """Empty if there is nothing. fsspec's `exists` takes a failure to ask for a no."""
        try:
            return _doubting_404(functools.partial(_info, self._file_system, path), lambda: False, path)
        except FileNotFoundError:
            return {}

    def _entries(self) -> dict[str, dict[str, Any]]:
        try:
            return _doubting_404(functools.partial(_list, self._file_system, self._folder), self.is_folder, self._url)
        except FileNotFoundError:
            return {}
