"""A folder at a URL, through fsspec. Nothing is renamed: a file is taken to appear whole, as in an object store."""

from __future__ import annotations

import contextlib
import errno
import functools
import posixpath
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile

from distgroups.base.errors import CheckpointError, MissingExtraError
from distgroups.checkpoint.storage.interface import NewFile, ShortFileError, Storage, StoredFile
from distgroups.ranks.heartbeat import beat

_REQUEST_BYTES = 32 << 20
_RETRY_SECONDS = (0.1, 0.5, 2.0)
_Answer = TypeVar("_Answer")


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """Each store's client has errors of its own, such as botocore's for a refused connection."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error


def _info(file_system: Any, path: str) -> dict[str, Any]:
    file_system.invalidate_cache(path)  # fsspec keeps listings for ever, and other ranks write too
    return file_system.info(path)


def _list(file_system: Any, folder: str) -> dict[str, dict[str, Any]]:
    file_system.invalidate_cache(folder)
    listed = file_system.ls(folder, detail=True)
    inside = [entry for entry in listed if entry["name"].strip("/") != folder.strip("/")]
    return dict(sorted({posixpath.basename(entry["name"].rstrip("/")): entry for entry in inside}.items()))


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

    @_as_os_error()
    def __init__(self, file_system: Any, path: str) -> None:
        self._file_system = file_system
        self._path = path
        self.size = self._ask(functools.partial(_info, file_system, path))["size"]

    @_as_os_error()
    def read_into(self, offset: int, buffer: memoryview) -> None:
        if offset + len(buffer) > self.size:
            raise ShortFileError
        for start in range(0, len(buffer), _REQUEST_BYTES):
            part = buffer[start : start + _REQUEST_BYTES]
            span = {"start": offset + start, "end": offset + start + len(part)}
            data = self._ask(functools.partial(self._file_system.cat_file, self._path, **span))
            if len(data) != len(part):
                raise OSError(errno.EIO, f"{len(data)} bytes came in answer to a request for {len(part)}")
            part[:] = data
            beat()

    def close(self) -> None:
        pass

    def _ask(self, request: Callable[[], _Answer]) -> _Answer:
        folder, name = posixpath.split(self._path)
        return _doubting_404(request, lambda: name in _list(self._file_system, folder), self._path)


class FsspecUpload(NewFile):
    @_as_os_error()
    def __init__(self, file_system: Any, path: str) -> None:
        self._file_system = file_system
        self._path = path
        self._file = file_system.open(path, "wb")
        self._size = 0

    @_as_os_error()
    def append(self, block: memoryview) -> None:
        self._file.write(block)
        self._size += len(block)

    @_as_os_error()
    def finish(self) -> None:
        try:
            self._file.close()
        except Exception:
            self.abandon()  # or the store would keep the parts, unseen
            raise
        stored_size = _info(self._file_system, self._path)["size"]
        if stored_size != self._size:
            name = posixpath.basename(self._path)
            raise OSError(errno.EIO, f"only {stored_size} of the {self._size} bytes of {name} arrived")
        beat()

    def abandon(self) -> None:
        with contextlib.suppress(Exception):
            if isinstance(self._file, AbstractBufferedFile):
                self._file.closed = True  # or closing it, as the garbage collector does, would finish the upload
                self._file.discard()
            else:
                self._file.close()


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

    def list_files(self) -> dict[str, int]:
        return {name: entry["size"] for name, entry in self._entries().items() if entry["type"] != "directory"}

    def list_folders(self) -> list[str]:
        return [name for name, entry in self._entries().items() if entry["type"] == "directory"]

    def exists(self, name: str) -> bool:
        return bool(self._describe(self._path_of(name)))

    def open(self, name: str) -> StoredFile:
        return FsspecFile(self._file_system, self._path_of(name))

    @_as_os_error()
    def make_folder(self) -> None:
        # In an object store `makedirs` makes nothing but the bucket, and a misspelt one must not be made.
        if self._file_system.exists(self._bucket):
            self._file_system.makedirs(self._folder, exist_ok=True)

    def create(self, name: str) -> NewFile:
        return FsspecUpload(self._file_system, self._path_of(name))

    def publish(self, staged: str, name: str) -> None:
        source = self.open(staged)
        with self.create(name) as target:
            for start in range(0, source.size, _REQUEST_BYTES):
                target.write(source.view(start, min(_REQUEST_BYTES, source.size - start)))
        self.remove([staged])

    def put(self, name: str, data: bytes) -> None:
        self.write_bytes(name, data)

    @_as_os_error()
    def remove(self, names: Sequence[str]) -> None:
        for name in names:  # `rm` would take the brackets and stars in a folder's name for a pattern
            with contextlib.suppress(FileNotFoundError):
                self._file_system.rm_file(self._path_of(name))
            beat()

    def remove_folder(self) -> None:
        if not self._entries():
            with contextlib.suppress(OSError), _as_os_error():  # in an object store it went with its last file
                self._file_system.rmdir(self._folder)

    @_as_os_error()
    def require_reachable(self) -> None:
        if isinstance(self._file_system, MemoryFileSystem) or self._file_system.exists(self._bucket):
            return
        try:
            with contextlib.suppress(PermissionError):  # the keys may be good for one prefix only
                _list(self._file_system, self._bucket)
        except FileNotFoundError as error:
            raise OSError(errno.ENOENT, f"there is no bucket {self._bucket}") from error

    def is_link(self, name: str) -> bool:
        info = self._describe(self._path_of(name))
        return bool(info.get("islink")) or info.get("type") == "link"

    @property
    def _bucket(self) -> str:
        leading_slash = "/" if self._folder.startswith("/") else ""
        return leading_slash + self._folder.lstrip("/").partition("/")[0]

    def _path_of(self, name: str) -> str:
        return posixpath.join(self._folder, name)

    @_as_os_error()
    def _describe(self, path: str) -> dict[str, Any]:
        """Empty if there is nothing. fsspec's `exists` takes a failure to ask for a no."""
        try:
            return _doubting_404(functools.partial(_info, self._file_system, path), lambda: False, path)
        except FileNotFoundError:
            return {}

    @_as_os_error()
    def _entries(self) -> dict[str, dict[str, Any]]:
        try:
            return _doubting_404(functools.partial(_list, self._file_system, self._folder), self.is_folder, self._url)
        except FileNotFoundError:
            return {}
