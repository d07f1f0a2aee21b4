"""Write a file at a URL, through fsspec."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

from fsspec.spec import AbstractBufferedFile

from distgroups.checkpoint.storage.interface import NewFile
from distgroups.checkpoint.storage.outages import as_os_error
from distgroups.ranks.heartbeat import beat

_MAX_PARTS = 10_000  # of one upload to S3
_PART_UNIT = 1 << 20  # Google's parts are multiples of a quarter of it


class FsspecUpload(NewFile):
    """`check` gets the number of bytes that were written, once the store has taken the file."""

    @as_os_error()
    def __init__(self, file_system: Any, path: str, size: int, check: Callable[[int], None]) -> None:
        self._file = file_system.open(path, "wb", **_options(file_system, size))
        self._part_bytes = self._file.blocksize if isinstance(self._file, AbstractBufferedFile) else _PART_UNIT
        self._check = check
        self._written = 0

    @as_os_error()
    def append(self, block: memoryview) -> None:
        """No write crosses the end of a part. s3fs would send the excess with it, and R2 takes only equal parts."""
        while block:
            head = block[: self._part_bytes - self._written % self._part_bytes]
            self._file.write(head)
            self._written += len(head)
            block = block[len(head) :]

    @as_os_error()
    def finish(self) -> None:
        try:
            self._file.close()
        except Exception:
            self.abandon()  # or the store would keep the parts, unseen
            raise
        self._check(self._written)
        beat()

    def abandon(self) -> None:
        with contextlib.suppress(Exception):
            if isinstance(self._file, AbstractBufferedFile):
                self._file.closed = True  # or closing it, as the garbage collector does, would finish the upload
                self._file.discard()
            else:
                self._file.close()


def _options(file_system: Any, size: int) -> dict[str, Any]:
    options: dict[str, Any] = {}
    part_bytes = math.ceil(size / _MAX_PARTS / _PART_UNIT) * _PART_UNIT
    if part_bytes > getattr(file_system, "default_block_size", file_system.blocksize):
        options["block_size"] = part_bytes
    if "gcs" in file_system.protocol:
        options["finalize_on_close"] = True  # a zonal bucket's object would stay open, and be listed with a stale size
    return options
