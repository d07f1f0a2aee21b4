"""Read a file on a local or a mounted file system."""

from __future__ import annotations

import errno
import io
import mmap
import os
import resource
from pathlib import Path

from distgroups.checkpoint.storage.interface import ShortFileError, StoredFile
from distgroups.ranks.heartbeat import beat

_MIN_MAPPED_BYTES = 256 << 10
_READ_BYTES = 64 << 20


class LocalFile(StoredFile):
    """It stays readable, and the same, if a later save replaces it."""

    def __init__(self, path: Path) -> None:
        self._file = _open_with_room(path)
        self.size = os.fstat(self._file.fileno()).st_size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._file.seek(offset)
        while buffer:
            count = self._file.readinto(buffer[:_READ_BYTES])
            if not count:
                raise ShortFileError
            buffer = buffer[count:]
            beat()

    def view(self, offset: int, length: int) -> memoryview:
        """A large range is mapped, for as long as the view is kept. That is three times as fast as copying it."""
        if length < _MIN_MAPPED_BYTES:
            return super().view(offset, length)
        lead = offset % mmap.ALLOCATIONGRANULARITY
        mapped = mmap.mmap(self._file.fileno(), lead + length, access=mmap.ACCESS_COPY, offset=offset - lead)
        return memoryview(mapped)[lead:]

    def close(self) -> None:
        self._file.close()


def _open_with_room(path: Path) -> io.FileIO:
    """A load holds all its files open, and a large checkpoint has more than the usual limit of 1024."""
    try:
        return io.FileIO(path)
    except OSError as error:
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        if error.errno != errno.EMFILE or soft_limit == hard_limit:
            raise
    doubled = 2 * soft_limit if hard_limit == resource.RLIM_INFINITY else min(2 * soft_limit, hard_limit)
    resource.setrlimit(resource.RLIMIT_NOFILE, (doubled, hard_limit))
    return io.FileIO(path)
