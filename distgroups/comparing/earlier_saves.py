"""Stop the one run that may save before it removes or replaces what an earlier job has saved."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from distgroups.backends.hooks import writers
from distgroups.base.patches import Patches
from distgroups.comparing.scratch import has_tensors, holds_older_file, resolved
from distgroups.comparing.settings import CannotCompareError

_MOST_NEIGHBOURS = 1000  # that are opened, to see whether a file lies among checkpoints


def protect_earlier_saves(patches: Patches, since: float, stop: Callable[[Exception], None]) -> None:
    """`stop` does not return. Files that were last written before the time `since` are an earlier job's."""

    def before_change(path: Any) -> None:
        if isinstance(path, str | bytes | os.PathLike) and _is_of_earlier_save(Path(os.fsdecode(path)), since):
            stop(
                CannotCompareError(
                    f"The job was about to replace or remove {os.fsdecode(path)}, which is among the checkpoints of "
                    "an earlier run, and was stopped. Under --resumed it saves: give both commands a new output folder."
                )
            )

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        for path in _changed_by(event, arguments):
            before_change(path)

    sys.addaudithook(audit)
    writers.hear_native_writers(patches, before_change)


def _changed_by(event: str, arguments: tuple[Any, ...]) -> Iterable[Any]:
    """For Python's audit events. A `dir_fd` of -1 or None is no folder."""
    match event, arguments:
        case "open", (path, _, flags) if flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_APPEND:
            return [] if isinstance(path, int) or os.path.isdir(path) else [path]  # a folder, for a file with no name
        case "os.remove" | "shutil.rmtree", (path, *folder):
            return [_in(path, *folder)]
        case "os.rename", (source, target, source_folder, target_folder):
            return [_in(source, source_folder), _in(target, target_folder)]
    return []


def _in(path: Any, dir_fd: int | None = None) -> Any:
    return resolved(path, None if dir_fd == -1 else dir_fd)


def _is_of_earlier_save(path: Path, since: float) -> bool:
    """What lies beside a checkpoint may point to it, as `latest` does. An empty file, such as a lock, loses nothing."""
    if not os.path.exists(path) or not holds_older_file(os.path.abspath(path), since) or path.stat().st_size == 0:
        return False
    neighbours = itertools.chain(path.parent.glob("*"), path.parent.glob("*/*"))
    files = itertools.chain([path], path.rglob("*"), itertools.islice(neighbours, _MOST_NEIGHBOURS))
    return any(holds_older_file(str(file), since) and has_tensors(str(file)) for file in files if os.path.isfile(file))
