"""Keep an altered run from changing the user's checkpoints.

Holding back the libraries' writers is not enough, since a script opens, renames and rotates checkpoints by itself.
So a file that is older than the run is not removed, replaced or truncated through Python either. What is written in
its place goes to a scratch folder that mirrors the file system, and is found there when it is opened again.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import shutil
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distgroups.base.patches import Patches

_open = io.open
_MADE = "made"  # in the folder: the folders that the run has made, each ended by a zero byte
_MIRROR = "mirror"


class Scratch:
    """Files that have changed since the time `since` are taken for the run's own."""

    def __init__(self, folder: Path, since: float) -> None:
        self._folder = folder
        self._since = since
        self._has_held_back = False
        self._spared: set[str] = set()  # the script believes that it has removed them
        self.has_trained = False

    def guard_files(self, patches: Patches) -> None:
        for module in (builtins, io):
            patches.wrap(module, "open", self._open)
        for module, name in ((os, "remove"), (os, "unlink"), (shutil, "rmtree")):
            patches.wrap(module, name, self._remove)
        for module, name in ((os, "rename"), (os, "replace"), (shutil, "move")):
            patches.wrap(module, name, functools.partial(self._transfer, True))
        for name in ("copy", "copy2", "copyfile", "copytree"):
            patches.wrap(shutil, name, functools.partial(self._transfer, False))
        for name in ("symlink", "link"):
            patches.wrap(os, name, self._link)
        patches.wrap(os, "mkdir", self._make_folder)
        if sys.version_info < (3, 11):  # its pathlib has bound the functions above already
            patches.wrap(Path, "open", self._open)
            patches.wrap(Path, "unlink", self._remove)
            for name in ("rename", "replace"):
                patches.wrap(Path, name, functools.partial(self._transfer, True))

    def divert(self, path: Any) -> Path:
        """Where to write a checkpoint's file instead."""
        self._has_held_back = True
        return self._prepared(path)

    def note_skipped(self, path: Any) -> None:
        """A checkpoint was not written. `path` is where it would be, if that is known."""
        self._has_held_back = True
        if _is_path(path):
            with contextlib.suppress(FileExistsError):
                self._stand_in(path).mkdir(parents=True, exist_ok=True)

    def current(self, path: Any) -> Any:
        """Where to read a file."""
        return self._stand_in(path) if _is_path(path) and os.path.isfile(self._stand_in(path)) else path

    def holds(self, path: Any) -> bool:
        return _absolute(path).startswith(os.path.join(self._folder, ""))

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        # A checkpoint's text files follow its weights. Until then, text is a log or a config that others may read.
        may_be_checkpoint = "b" in mode or self._has_held_back
        overwrites = "w" in mode or ("r" in mode and "+" in mode)
        is_plain = _is_path(file) and kwargs.get("opener") is None
        if is_plain and self.current(file) is not file:
            file = self.current(file)
        elif is_plain and may_be_checkpoint and overwrites and self._is_older(file) and os.path.isfile(file):
            stand_in = self._prepared(file)
            if "r" in mode:
                _copy(file, stand_in)
            file = stand_in
        return original(file, mode, *args, **kwargs)

    def _remove(self, original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        if not _is_path(path) or kwargs.get("dir_fd") is not None:  # `rmtree` has been asked already
            original(path, *args, **kwargs)
        elif self._is_older(path):
            self._spared.add(_absolute(path))
        elif os.path.lexists(path) or not self._may_be_held_back(path):
            original(path, *args, **kwargs)

    def _transfer(
        self, moves: bool, original: Callable[..., Any], src: Any, dst: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not _is_path(src) or not _is_path(dst) or "src_dir_fd" in kwargs or self.holds(dst):
            return original(src, dst, *args, **kwargs)
        target = dst
        if original.__name__ in ("move", "copy", "copy2") and os.path.isdir(dst):
            target = os.path.join(dst, os.path.basename(src))
        is_held_back = self._stand_in(src).exists() or (not os.path.lexists(src) and self._has_held_back)
        if not is_held_back and not self._is_older(target) and not (moves and self._is_older(src)):
            return original(src, dst, *args, **kwargs)
        if self._stand_in(src).is_file() or (os.path.isfile(src) and not self._is_older(src)):
            _copy(self.current(src), self._prepared(target))
        else:
            self.note_skipped(target)
        if moves and os.path.lexists(src) and not os.path.isdir(src):
            os.unlink(src)  # which spares an older file
        return dst

    def _link(self, original: Callable[..., None], src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        """A link such as `latest` must not lead to a checkpoint that was never written."""
        pointed_at = os.path.join(os.path.dirname(_absolute(dst)), os.fsdecode(src))
        if _absolute(dst) not in self._spared and not self._stand_in(pointed_at).exists():
            original(src, dst, *args, **kwargs)

    def _make_folder(self, original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        if _absolute(path) in self._spared:
            return
        original(path, *args, **kwargs)
        if not self.holds(path) and kwargs.get("dir_fd") is None:
            with _open(self._folder / _MADE, "ab") as journal:
                journal.write((b"+" if self.has_trained else b"-") + os.fsencode(_absolute(path)) + b"\0")

    def _may_be_held_back(self, path: Any) -> bool:
        return self._has_held_back or self._stand_in(path).exists()

    def _is_older(self, path: Any) -> bool:
        """Whether it is, or holds, a file from before the run."""
        return not self.holds(path) and _holds_older_file(path, self._since)

    def _stand_in(self, path: Any) -> Path:
        return Path(_absolute(path)) if self.holds(path) else _mirrored(self._folder, path)

    def _prepared(self, path: Any) -> Path:
        stand_in = self._stand_in(path)
        stand_in.parent.mkdir(parents=True, exist_ok=True)
        if stand_in.is_dir():  # the mark of a skipped save
            shutil.rmtree(stand_in)
        return stand_in


def remove_folders_of_unwritten(folder: Path, since: float) -> None:
    """After the run. A script makes `step-2/` for a checkpoint, and the real job would take that for its latest.

    One that was made before training began may have the run's logs, and goes only if it is empty.
    """
    with contextlib.suppress(FileNotFoundError):
        for entry in reversed((folder / _MADE).read_bytes().split(b"\0")[:-1]):
            was_made_in_training, path = entry.startswith(b"+"), os.fsdecode(entry[1:])
            if not _mirrored(folder, path).exists():
                continue
            with contextlib.suppress(OSError):
                if was_made_in_training and not _holds_older_file(path, since):
                    shutil.rmtree(path)
                else:
                    os.rmdir(path)


def _holds_older_file(path: Any, since: float) -> bool:
    try:
        status = os.lstat(path)
        if stat.S_ISDIR(status.st_mode):
            return any(_holds_older_file(os.path.join(path, name), since) for name in os.listdir(path))
        is_link_to_older = stat.S_ISLNK(status.st_mode) and os.path.isfile(path) and os.stat(path).st_ctime < since
    except (OSError, ValueError):
        return False
    return status.st_ctime < since or is_link_to_older


def _copy(source: Any, destination: Path) -> None:
    with _open(source, "rb") as read, _open(destination, "wb") as written:
        shutil.copyfileobj(read, written)


def _mirrored(folder: Path, path: Any) -> Path:
    return folder / _MIRROR / _absolute(path).lstrip(os.sep)


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


def _is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)
