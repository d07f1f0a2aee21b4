"""Where a checkpoint's files are kept. Saving and loading touch files only through this interface."""

from __future__ import annotations

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distgroups.base.errors import CheckpointError
from distgroups.base.text import byte_size
from distgroups.ranks.heartbeat import beat

PARTIAL = ".partial"  # ends the name of a file that waits for its place, so that no loader picks it up
NEVER = threading.Event()  # as the `stop` of work that must finish
_WRITE_BYTES = 8 << 20
_MAX_WHOLE_BYTES = 1_000_000_000  # of anything that is read into memory at once, such as a manifest


class ShortFileError(OSError):
    """A file ends before the range that was asked for."""

    def __init__(self) -> None:
        super().__init__("the file ends too early")


class OversizedFileError(OSError):
    """What would be read whole is too large for that."""


def require_small(what: str, size: int) -> None:
    if size > _MAX_WHOLE_BYTES:
        limit = byte_size(_MAX_WHOLE_BYTES)
        raise OversizedFileError(f"{what} has {byte_size(size)}, and the limit for what is read whole is {limit}")


class Listing(NamedTuple):
    """What is directly in a folder, sorted by name."""

    files: dict[str, int]  # with their sizes. NFS may give an old size here, and gives the true one for an open file.
    folders: list[str]
    links: set[str]  # those of either that are symbolic links


class StoredFile(ABC):
    """A file that is open for reading."""

    size: int

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill the whole buffer, or raise `OSError`."""

    @abstractmethod
    def close(self) -> None: ...

    def view(self, offset: int, length: int) -> memoryview:
        """A range, to look at. A storage that can avoid the copy overrides this."""
        buffer = memoryview(bytearray(length))
        self.read_into(offset, buffer)
        return buffer

    def read(self, offset: int, length: int) -> bytes:
        return bytes(self.view(offset, length))

    def read_whole(self, what: str = "it") -> bytes:
        """`what` names it in the error for a file that is too large."""
        require_small(what, self.size)
        return self.read(0, self.size)


class NewFile(ABC):
    """A file that one process writes from start to end. Leaving its `with` block finishes or abandons it."""

    def __enter__(self) -> NewFile:
        return self

    def __exit__(self, error_class: type[BaseException] | None, *details: object) -> None:
        if error_class is None:
            self.finish()
        else:
            self.abandon()

    def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _WRITE_BYTES):
            self.append(view[start : start + _WRITE_BYTES])
            beat()

    @abstractmethod
    def append(self, block: memoryview) -> None:
        """Add a few megabytes. The memory may change once this returns."""

    @abstractmethod
    def finish(self) -> None:
        """Close it. When this returns, all of it is durable."""

    @abstractmethod
    def abandon(self) -> None:
        """Close it without raising. A part of it may remain."""


class Storage(ABC):
    """A folder, which need not exist yet. Names are relative to it, with forward slashes. Failures are `OSError`s."""

    can_rename: bool  # if not, `publish` copies, and so does not suit large files

    @abstractmethod
    def path(self, name: str = "") -> str:
        """A file's full path or URL, or the folder's."""

    @abstractmethod
    def subfolder(self, name: str) -> Storage: ...

    @abstractmethod
    def is_folder(self) -> bool:
        """False if the location turns out to be a file, or nothing."""

    @abstractmethod
    def listing(self) -> Listing:
        """Empty if there is no folder."""

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def open(self, name: str) -> StoredFile: ...

    @abstractmethod
    def make_folder(self) -> None:
        """Make it and those above it, unless they exist."""

    @abstractmethod
    def create(self, name: str, size: int = 0) -> NewFile:
        """Begin a file under a name that no file has. A large one needs its `size`, to be cut into few enough parts."""

    @abstractmethod
    def publish(self, staged: str, name: str) -> None:
        """Move a finished file to a name that may be taken. A reader finds the old file or the whole new one."""

    @abstractmethod
    def put(self, name: str, data: bytes) -> None:
        """Make a small file that appears whole or not at all, and is durable."""

    @abstractmethod
    def remove(self, names: Sequence[str], stop: threading.Event = NEVER) -> None:
        """Remove those of the files that exist, until `stop` is set. A link is not followed."""

    @abstractmethod
    def remove_folder(self) -> None:
        """Remove it, if it is empty."""

    @abstractmethod
    def require_reachable(self) -> None:
        """Raise if the folder could be missing only because its bucket, or the target of a link, is."""

    @abstractmethod
    def is_link(self, name: str) -> bool: ...

    # What only a file system has.

    def sync(self) -> None:  # noqa: B027 (optional)
        """Make the folder's names durable."""

    def require_writable(self, scratch_name: str) -> None:  # noqa: B027 (optional)
        """Raise if it lacks what a save needs. It may make and remove files whose names start with `scratch_name`."""

    # What follows from the above.

    def list_files(self) -> dict[str, int]:
        return self.listing().files

    def list_folders(self) -> list[str]:
        return self.listing().folders

    def write_bytes(self, name: str, data: bytes) -> None:
        with self.create(name, len(data)) as file:
            file.write(data)

    def read_bytes(self, name: str) -> bytes:
        with contextlib.closing(self.open(name)) as file:
            return file.read_whole(name)


@contextlib.contextmanager
def explained(action: str, storage: Storage, advice: str = "") -> Iterator[None]:
    """Turn a storage's failure into a `CheckpointError`. `action` is such as "save to"."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"Cannot {action} {storage.path()}: {error.strerror or error}. {advice}".strip()
        ) from error
