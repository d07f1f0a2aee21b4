"""What holds a stored tensor's elements: a file, or a tensor in memory."""

from __future__ import annotations

import contextlib
import zipfile
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch

from distgroups.base.errors import CheckpointError, DamagedCheckpointError
from distgroups.checkpoint.storage.interface import ShortFileError, StoredFile
from distgroups.checkpoint.storage.locations import FileLocation
from distgroups.sharding.pieces import host_memory


class Holder(Protocol):
    def elements(self, start: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        """`count` elements in a row, from the byte `start`. Their memory must not be written to."""


class File:
    """Unless the caller holds it open, each read opens it, since another tool's checkpoint can have thousands."""

    def __init__(self, location: FileLocation, opened: StoredFile | None = None) -> None:
        self.location = location
        self._opened = opened

    def view(self, start: int, end: int) -> memoryview:
        with reading(self.location, self._opened) as file:
            return file.view(start, end - start)

    def elements(self, start: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        content = self.view(start, start + count * dtype.itemsize)
        self.require_sound(start, content)
        return elements_in(content, dtype)

    def fill(self, start: int, data: torch.Tensor) -> None:
        """Read straight into contiguous host memory."""
        content = host_memory(data)
        with reading(self.location, self._opened) as file:
            file.read_into(start, content)
        torch.autograd.graph.increment_version(data)  # as any write in place does
        self.require_sound(start, content)

    def require_sound(self, start: int, content: memoryview) -> None:
        """For a format that has checksums of its own. `content` has just been read from `start`."""


def elements_in(content: memoryview, dtype: torch.dtype) -> torch.Tensor:
    as_bytes = torch.frombuffer(content, dtype=torch.uint8)
    is_aligned = as_bytes.data_ptr() % dtype.itemsize == 0  # which no format promises
    return (as_bytes if is_aligned else as_bytes.clone()).view(dtype)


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
    """A storage's failure is no damage: a resume does not fall back for an outage or a denied permission."""
    if isinstance(cause, FileNotFoundError):
        return DamagedCheckpointError(
            f"{location.path} is missing. Every rank must be able to read the whole checkpoint."
        )
    if isinstance(cause, zipfile.BadZipFile) and isinstance(cause.__context__, OSError):
        cause = cause.__context__  # zipfile takes a failure to read the end of a file for a bad archive
    if isinstance(cause, OSError) and not isinstance(cause, ShortFileError):
        return CheckpointError(f"Cannot read {location.path}: {cause.strerror or cause}.")
    return DamagedCheckpointError(f"{location.path} is truncated or damaged ({cause}). Copy it again. {advice}".strip())
