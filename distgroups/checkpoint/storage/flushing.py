"""Flush a file while it is written, a bounded amount at a time.

A flush shows no progress until it ends. One flush of everything could take so long that the rank seemed stuck.
"""

from __future__ import annotations

import contextlib
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from distgroups.checkpoint.storage.interface import NewFile
from distgroups.ranks.heartbeat import beat

_FLUSH_BYTES = 32 << 20
_THREADS = 4


class FlushedFile(NewFile):
    def __init__(self, path: Path) -> None:
        self._file = open(path, "xb")  # noqa: SIM115 (`finish` or `abandon` closes it)
        self._pool = ThreadPoolExecutor(_THREADS)
        self._flushes: deque[Future[None]] = deque()
        self._unflushed_bytes = 0

    def append(self, block: memoryview) -> None:
        self._file.write(block)
        self._unflushed_bytes += len(block)
        if self._unflushed_bytes >= _FLUSH_BYTES:
            self._wait_for_flushes(leaving=_THREADS - 1)
            self._flushes.append(self._pool.submit(os.fsync, self._file.fileno()))
            self._unflushed_bytes = 0

    def finish(self) -> None:
        with self._file, self._pool:
            self._file.flush()
            self._wait_for_flushes(leaving=0)
            os.fsync(self._file.fileno())
        beat()

    def abandon(self) -> None:
        self._pool.shutdown()
        with contextlib.suppress(OSError):
            self._file.close()

    def _wait_for_flushes(self, leaving: int) -> None:
        while len(self._flushes) > leaving:
            self._flushes.popleft().result()
            beat()
