"""Delete one step, so that a kill at any moment leaves a whole checkpoint or a leftover. `Retention` says which."""

from __future__ import annotations

import contextlib
import errno
import threading
from collections.abc import Iterator

from distgroups.checkpoint.format import names
from distgroups.checkpoint.format.run_manifest import MANIFEST, MARKS, RANK_FILE, SEEN_BY, UNFINISHED
from distgroups.checkpoint.storage.interface import PARTIAL, Storage
from distgroups.checkpoint.stored.steps import StepFolder


def delete_step(root: Storage, folder: StepFolder, stop: threading.Event) -> bool:
    """The mark comes first and goes last. Once `stop` is set, the rest stays as a leftover.

    Returns whether the folder stays for good, because the user has files in it.
    """
    if folder.is_link:
        root.remove([folder.name, *(folder.place_of(mark).name for mark in MARKS)])
        return False
    storage = folder.storage
    if folder.files and UNFINISHED not in folder.files:
        with _unless_full():
            storage.write_bytes(UNFINISHED, b"")
    if folder.is_finished:
        storage.remove([MANIFEST])
    storage.remove(sorted(filter(_is_ours, folder.marks.union(folder.files))), stop)
    if stop.is_set():
        return False
    if storage.list_files().keys() - {UNFINISHED}:
        return True  # the mark says that they are no half of a copy
    storage.remove([UNFINISHED])
    storage.remove_folder()
    return False


def _is_ours(name: str) -> bool:
    is_passing = name in (MANIFEST + PARTIAL, *MARKS) or name.startswith(SEEN_BY)
    return is_passing or name in names.CONFIG_FILES or RANK_FILE.fullmatch(name) is not None


@contextlib.contextmanager
def _unless_full() -> Iterator[None]:
    """A disk that has no room even for a mark must still be freed."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
