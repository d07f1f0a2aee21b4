"""Keep an altered run from changing the user's checkpoints.

Holding back the libraries' writers is not enough, since a script opens, renames and rotates checkpoints by itself.
So a file that the run has not made is not removed, replaced or truncated through Python either. What is written in
its place goes to a scratch folder that mirrors the file system, and is found there when it is opened again.

This file needs only the standard library. An interpreter loads it by its path while it starts, before a script can
remove anything or import `rmtree` by name. All that processes share is in the folder.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import json
import os
import shutil
import stat
import sys
from collections.abc import Callable, Container
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from distgroups.base.patches import Patches

_open = io.open
# In the folder. The first three mirror the file system.
_STAND_INS = "stand-ins"  # what was written in a file's place
_SAVES = "saves"  # a folder wherever a save was held back
_APPENDED = "appended"  # a folder for each older file whose time the run has renewed
_TRAINING = "training"  # a folder, from the first backward pass on
_JOURNAL = "journal"  # a line of JSON for each `_Made`
_SOCKETS_FOLDER = "pymp-"  # multiprocessing's, which it removes only at an orderly exit
_NO_FILES = ("/proc/", "/sys/", "/dev/std", "/dev/fd/")


class _Made(NamedTuple):
    """A file or a folder that the run has made."""

    path: str
    follows_save: bool  # and is no log, so that it may point to the save, as `latest` does
    is_in_training: bool  # a file of tensors from before may be a download


class Scratch:
    """A file is the user's if it was last written before the time `since`, or if another job may have made it."""

    def __init__(self, folder: Path, since: float) -> None:
        self._folder = folder
        self._since = since
        self._made: set[str] = set()  # by this process, which may have given them an old time, as `copy2` does
        self._made_by_any: set[str] = set()  # process of the run, as far as the journal has been read
        self._journal_read = 0  # bytes
        self._spared: set[str] = set()  # the script believes that it has removed them

    def guard_files(self, patches: Patches) -> None:
        for module in (builtins, io):
            patches.wrap(module, "open", self._open)
        patches.wrap(os, "open", self._open_descriptor)
        for module, name in ((os, "remove"), (os, "unlink"), (shutil, "rmtree")):
            patches.wrap(module, name, self._remove)
        for name in ("utime", "truncate"):
            patches.wrap(os, name, self._change)
        for module, name in ((os, "rename"), (os, "replace"), (shutil, "move")):
            patches.wrap(module, name, functools.partial(self._transfer, True))
        for module, name in ((os, "link"), *((shutil, name) for name in ("copy", "copy2", "copyfile", "copytree"))):
            patches.wrap(module, name, functools.partial(self._transfer, False))
        patches.wrap(os, "symlink", self._symlink)
        patches.wrap(os, "mkdir", self._make_folder)
        if sys.version_info < (3, 11):  # its pathlib has bound the functions above already
            accessor = vars(Path)["_accessor"]
            for name in ("unlink", "rename", "replace", "mkdir", "link", "symlink"):
                patches.set_attribute(accessor, name, getattr(os, name))
            patches.set_attribute(accessor, "open", io.open)

    def divert(self, path: Any) -> Path:
        """Where to write a checkpoint's file instead."""
        self.note_skipped(path)
        return self._prepared(path)

    def note_skipped(self, path: Any) -> None:
        """A checkpoint was not written. `path` is where it would be, if that is known."""
        mark = self._in(_SAVES, path) if _is_path(path) else self._folder / _SAVES
        mark.mkdir(parents=True, exist_ok=True)

    def note_training(self) -> None:
        (self._folder / _TRAINING).mkdir(exist_ok=True)

    def current(self, path: Any) -> Any:
        """Where to read a file."""
        has_stand_in = _is_path(path) and os.path.isfile(self._in(_STAND_INS, path))
        return self._in(_STAND_INS, path) if has_stand_in else path

    def holds(self, path: Any) -> bool:
        return _absolute(path).startswith(os.path.join(self._folder, ""))

    def clean_up(self) -> None:
        """After the run, remove what it made for saves that were held back. The real job would resume from that."""
        made, _ = self._read_journal(0)
        folders = {path for path, _, _ in made if os.path.isdir(path) and self._in(_SAVES, path).exists()}
        for path, follows_save, is_in_training in reversed(made):
            is_inside_save = any(str(parent) in folders for parent in Path(path).parents)
            is_pointer = follows_save and self._in(_SAVES, os.path.dirname(path)).exists()
            with contextlib.suppress(OSError):
                if stat.S_ISDIR(os.lstat(path).st_mode):
                    if os.path.basename(path).startswith(_SOCKETS_FOLDER):
                        shutil.rmtree(path)
                    else:
                        os.rmdir(path)  # unless something is left in it
                elif self._is_older(path):
                    continue
                elif is_inside_save or is_pointer or (is_in_training and has_tensors(path)):
                    os.unlink(path)

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if _is_path(file) and kwargs.get("opener") is None:  # an opener calls `os.open`
            if "w" in mode or "a" in mode or "+" in mode or "x" in mode:
                is_log = "a" in mode and "b" not in mode
                file = self._for_writing(file, truncates="w" in mode, is_log=is_log, is_binary="b" in mode)
            else:
                file = self.current(file)
        return original(file, mode, *args, **kwargs)

    def _open_descriptor(self, original: Callable[..., int], path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            place = resolved(path, kwargs.get("dir_fd"))
            is_log = bool(flags & os.O_APPEND) and not flags & os.O_TRUNC
            if not (flags & os.O_EXCL and os.path.lexists(place)):
                instead = self._for_writing(place, bool(flags & os.O_TRUNC), is_log, is_binary=False)
                path = path if instead is place else instead
        return original(path, flags, *args, **kwargs)

    def _for_writing(self, path: Any, truncates: bool, is_log: bool, is_binary: bool) -> Any:
        if self.current(path) is not path:
            return self.current(path)
        if not os.path.exists(path):
            self._note_made(path, is_log)
        if not os.path.isfile(path) or not self._is_users(path):
            return path
        if is_log:
            self._in(_APPENDED, path).mkdir(parents=True, exist_ok=True)
            return path
        stand_in = self.divert(path) if is_binary else self._prepared(path)
        if not truncates:
            _copy(path, stand_in)
        return stand_in

    def _remove(self, original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        place = resolved(path, kwargs.get("dir_fd"))
        if self._is_users(place):
            self._spared.add(_absolute(place))
        elif os.path.lexists(place) or not self._has_held_back():
            original(path, *args, **kwargs)

    def _change(self, original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        place = resolved(path, kwargs.get("dir_fd")) if _is_path(path) else None
        if place is not None and self.current(place) is not place:
            original(self.current(place), *args, **kwargs)
        elif place is None or not self._is_users(place):
            original(path, *args, **kwargs)

    def _transfer(
        self, moves: bool, original: Callable[..., Any], src: Any, dst: Any, *args: Any, **kwargs: Any
    ) -> Any:
        source, target = resolved(src, kwargs.get("src_dir_fd")), resolved(dst, kwargs.get("dst_dir_fd"))
        if original.__name__ in ("move", "copy", "copy2") and os.path.isdir(target):
            target = os.path.join(target, os.path.basename(source))
        is_save = os.path.exists(self._in(_SAVES, source)) or (not os.path.lexists(source) and self._has_held_back())
        keeps_source = (moves or original.__name__ == "link") and self._is_users(source)
        if not is_save and not keeps_source and self.current(source) is source and not self._is_users(target):
            if not os.path.lexists(target):
                self._note_made(target)
            return original(src, dst, *args, **kwargs)
        is_new_file = os.path.isfile(source) and not self._is_older(source)
        if keeps_source and is_new_file and not is_save and not self._is_users(target):
            # A library may have written it from C, to be renamed. A copy serves that, and harms no other job.
            shutil.copyfile(source, target)
            return dst
        if is_save or keeps_source:
            self.note_skipped(target)
        if os.path.isfile(self.current(source)) and not self._is_older(self.current(source)):
            _copy(self.current(source), self._prepared(target))
        if moves and os.path.lexists(source) and not os.path.isdir(source):
            os.unlink(source)  # which spares the user's
        return dst

    def _symlink(self, original: Callable[..., None], src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        """A link such as `latest` must not lead to a checkpoint that was never written."""
        pointed_at = os.path.join(os.path.dirname(_absolute(dst)), os.fsdecode(src))
        if _absolute(dst) not in self._spared and not self._in(_SAVES, pointed_at).exists():
            original(src, dst, *args, **kwargs)
            self._note_made(dst)

    def _make_folder(self, original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        place = resolved(path, kwargs.get("dir_fd"))
        if _absolute(place) not in self._spared:
            original(path, *args, **kwargs)
            self._note_made(place)

    def _note_made(self, path: Any, is_log: bool = False) -> None:
        is_comparisons = _absolute(path).startswith(os.path.join(self._folder.parent, ""))
        if not is_comparisons:
            self._made.add(_absolute(path))
            self._made_by_any.add(_real_place(path))
            made = _Made(_absolute(path), self._has_held_back() and not is_log, os.path.isdir(self._folder / _TRAINING))
            with _open(self._folder / _JOURNAL, "a") as journal:
                journal.write(json.dumps(made) + "\n")

    def _has_held_back(self) -> bool:
        return os.path.isdir(self._folder / _SAVES)

    def _is_users(self, path: Any) -> bool:
        if _absolute(path).startswith((os.path.join(self._folder.parent, ""), *_NO_FILES)):
            return False
        return self._is_older(path) or self._holds_unknown_file(_real_place(path))

    def _holds_unknown_file(self, place: str) -> bool:
        """All in a folder that the run has made counts as the run's, since a compiler or a C library is not heard."""
        if not os.path.lexists(place) or self._is_made(place):
            return False
        if os.path.islink(place) or not os.path.isdir(place):
            return True
        with contextlib.suppress(OSError):
            return any(self._holds_unknown_file(os.path.join(place, name)) for name in os.listdir(place))
        return False

    def _is_made(self, place: str) -> bool:
        """It, or a folder around it."""
        places = [place, *map(str, Path(place).parents)]
        if self._made_by_any.isdisjoint(places):
            made, self._journal_read = self._read_journal(self._journal_read)
            self._made_by_any.update(_real_place(one.path) for one in made)
        return not self._made_by_any.isdisjoint(places)

    def _read_journal(self, start: int) -> tuple[list[_Made], int]:
        """The whole lines from that byte on, and where they end."""
        made: list[_Made] = []
        with contextlib.suppress(FileNotFoundError), _open(self._folder / _JOURNAL, "rb") as journal:
            journal.seek(start)
            for line in journal.read().split(b"\n")[:-1]:
                start += len(line) + 1
                with contextlib.suppress(ValueError):  # on NFS, two machines' lines may run into each other
                    made.append(_Made(*json.loads(line)))
        return made, start

    def _is_older(self, path: Any) -> bool:
        """Whether it is, or holds, a file from before the run."""
        if self.holds(path) or _absolute(path).startswith(_NO_FILES):
            return False
        return os.path.exists(self._in(_APPENDED, path)) or holds_older_file(_absolute(path), self._since, self._made)

    def _in(self, mirror: str, path: Any) -> Path:
        return self._folder / mirror / _absolute(path).lstrip(os.sep)

    def _prepared(self, path: Any) -> Path:
        stand_in = self._in(_STAND_INS, path)
        stand_in.parent.mkdir(parents=True, exist_ok=True)
        return stand_in


def holds_older_file(path: str, since: float, made: Container[str] = ()) -> bool:
    """A rename, a link or a chmod renews a file's ctime, and not its mtime."""
    try:
        status = os.lstat(path)
        if stat.S_ISDIR(status.st_mode):
            return any(holds_older_file(os.path.join(path, name), since, made) for name in os.listdir(path))
        is_link_to_file = stat.S_ISLNK(status.st_mode) and os.path.isfile(path)
        if is_link_to_file and holds_older_file(os.path.realpath(path), since, made):
            return True
    except (OSError, ValueError):
        return False
    return min(status.st_mtime, status.st_ctime) < since and path not in made


def has_tensors(path: str) -> bool:
    """Whether it begins as a file of `torch.save` or of safetensors does. Either may have gone through a buffer."""
    if not os.path.isfile(path):
        return False
    with _open(path, "rb") as file:
        head = file.read(512)
    return (head.startswith(b"PK") and b"data.pkl" in head) or head[4:10] == b'\0\0\0\0{"'


def _copy(source: Any, destination: Path) -> None:
    if _absolute(source) != _absolute(destination):
        with _open(source, "rb") as read, _open(destination, "wb") as written:
            shutil.copyfileobj(read, written)


def resolved(path: Any, dir_fd: int | None) -> Any:
    return path if dir_fd is None else os.path.join(os.path.realpath(f"/proc/self/fd/{dir_fd}"), os.fsdecode(path))


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


def _real_place(path: Any) -> str:
    """Without links on the way to it. It may be one itself."""
    folder, name = os.path.split(_absolute(path))
    return os.path.join(os.path.realpath(folder), name)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)
