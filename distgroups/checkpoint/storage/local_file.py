"""Read a file on a local or a mounted file system."""

from __future__ import annotations

import errno
import io
import os
import resource
from pathlib import Path

from distgroups.checkpoint.storage.interface import ShortFileError, StoredFile
from distgroups.ranks.heartbeat import beat

_READ_BYTES = 64 << 20


class LocalFile(StoredFile):
    """It stays readable, and the same, if a later save replaces it.

    It is never mapped: if another node truncated or deleted it, the next look at it would end the process.
    """

    def __init__(self, path: Path) -> None:
        self._file = _open_with_room(path)
        self.size = os.fstat(self._file.fileno()).st_size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            count = os.preadv(self._file.fileno(), [buffer[:_READ_BYTES]], offset)
            if not count:
                raise ShortFileError
            buffer, offset = buffer[count:], offset + count
            beat()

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
