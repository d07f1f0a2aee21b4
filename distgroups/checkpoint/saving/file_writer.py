"""Write safetensors files from their first byte to their last. Every tensor file that we make goes through here."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import torch

from distgroups.checkpoint.format.tensor_files import FileLayout
from distgroups.checkpoint.storage.interface import NewFile, Storage
from distgroups.checkpoint.storage.progress import Progress
from distgroups.sharding.pieces import as_bytes, host_memory


class PlannedFile(NamedTuple):
    name: str
    layout: FileLayout

    @property
    def data_bytes(self) -> int:
        return self.layout.size - len(self.layout.header_bytes)


class FileWriter(contextlib.AbstractContextManager["FileWriter"]):
    """Give it the tensors' bytes in the order of the files and their layouts, in parts of any size.

    A file that has not got all its bytes when the block ends is abandoned.
    """

    def __init__(self, storage: Storage, files: Iterable[PlannedFile], progress: Progress | None = None) -> None:
        self._storage = storage
        self._waiting = deque(files)
        self._progress = progress
        self._file: NewFile | None = None
        self._bytes_due = 0  # in that file

    def __exit__(self, error_class: type[BaseException] | None, *details: object) -> None:
        try:
            if error_class is None and self._file is None:
                self._skip_to_data()
        finally:
            if self._file is not None:
                self._file.abandon()

    def write(self, data: torch.Tensor) -> None:
        """A part of one tensor, on any device."""
        is_plain = data.is_cpu and data.is_contiguous() and not data.is_conj() and not data.is_neg()
        content = data if is_plain else as_bytes(data).cpu()
        if not content.nbytes:
            return
        self._skip_to_data()
        assert self._file is not None, "there are more bytes than the files have room for"
        self._file.write(host_memory(content))
        self._bytes_due -= content.nbytes
        if self._progress is not None:
            self._progress.advance(content.nbytes)
        self._finish_if_full()

    def _skip_to_data(self) -> None:
        """Begin the next file if none is open. One whose tensors are all empty is finished by that."""
        while self._file is None and self._waiting:
            planned = self._waiting.popleft()
            self._file = self._storage.create(planned.name, planned.layout.size)
            self._file.write(planned.layout.header_bytes)
            self._bytes_due = planned.data_bytes
            self._finish_if_full()

    def _finish_if_full(self) -> None:
        if self._file is not None and not self._bytes_due:
            self._file.finish()
            self._file = None
