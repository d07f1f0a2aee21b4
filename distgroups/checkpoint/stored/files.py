"""What holds a stored tensor's elements: a file, or a tensor in memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch

from distgroups.base.errors import CheckpointError, DamagedCheckpointError
from distgroups.checkpoint.storage.interface import ShortFileError, StoredFile
from distgroups.checkpoint.storage.locations import FileLocation
from distgroups.ranks.heartbeat import beat
from distgroups.sharding.pieces import host_memory


class Holder(Protocol):
    def elements(self, start: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        """`count` elements in a row, from the byte `start`. Their memory must not be written to."""


class File:
    """Unless the caller holds it open, each read opens it, since another tool's checkpoint can have thousands."""

    def __init__(self, location: FileLocation, opened: StoredFile | None = None) -> None:
        self._location = location
        self._opened = opened

    def elements(self, start: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        with self._open() as file:
            content = torch.frombuffer(file.view(start, count * dtype.itemsize), dtype=torch.uint8)
        beat()
        if content.data_ptr() % dtype.itemsize:  # no format promises alignment
            content = content.clone()
        return content.view(dtype)

    def fill(self, start: int, data: torch.Tensor) -> None:
        """Read straight into contiguous host memory."""
        with self._open() as file:
            file.read_into(start, host_memory(data))
        torch.autograd.graph.increment_version(data)  # as any write in place does

    def _open(self) -> contextlib.AbstractContextManager[StoredFile]:
        return reading(self._location, self._opened)


class Memory(NamedTuple):
    """Its bytes count from the tensor's first element."""

    tensor: torch.Tensor

    def elements(self, start: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        return self.tensor.as_strided((count,), (1,), int(self.tensor.storage_offset()) + start // dtype.itemsize)


@contextlib.contextmanager
def reading(location: FileLocation, opened: StoredFile | None = None) -> Iterator[StoredFile]:
    """The file, which is opened for the block unless it is given. A failure becomes an error that names it."""
    try:
        if opened is not None:
            yield opened
        else:
            with contextlib.closing(location.storage.open(location.name)) as file:
                yield file
    except (OSError, ValueError) as error:
        raise damaged_file(location, error) from error


def damaged_file(location: FileLocation, cause: object, advice: str = "") -> CheckpointError:
    """A failure that may pass, as a network's does, is no `DamagedCheckpointError`, so a resume does not fall back."""
    if isinstance(cause, FileNotFoundError):
        return DamagedCheckpointError(
            f"{location.path} is missing. Every rank must be able to read the whole checkpoint."
        )
    may_pass = isinstance(cause, OSError) and not isinstance(cause, ShortFileError)
    return (CheckpointError if may_pass else DamagedCheckpointError)(
        f"{location.path} is truncated, damaged or unreadable ({cause}). Copy it again. {advice}".strip()
    )
