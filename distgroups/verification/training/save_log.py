"""The files of tensors that a script has written, until they have been judged."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from typing import NamedTuple

from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.backends.hooks.saved_files import SavedFile, hear_saves
from distgroups.base.call_sites import Line, user_line
from distgroups.ranks.collectives import this_rank

_MOST_FILES = 64
_NUMBER = re.compile(r"\d+")
_OTHER_NUMBERS = re.compile(r"-of-\d+|(epoch|step|iter|(?<![a-z])v)[-_=]?\d+|\d+\.\d+", re.IGNORECASE)
_RANK_WORD = re.compile(r"(rank|shard|part|gpu|proc(ess)?|worker|(?<![a-z])([tmpde]p|r))[-_=]?$", re.IGNORECASE)


class _Identity(NamedTuple):
    inode: int
    size: int


class Sharding(NamedTuple):
    whole: tuple[int, ...]
    local: tuple[int, ...]  # the shape that this rank has


class Save(NamedTuple):
    file: SavedFile
    line: Line | None
    rank: int
    identity: _Identity

    @property
    def is_ranks_own(self) -> bool:
        """Whether the path seems to hold the rank, from 0 or 1, or within a group. Each rank may then save its part."""
        path = _OTHER_NUMBERS.sub("", self.file.path)
        folder = os.path.dirname(path)
        numbers = [match for match in _NUMBER.finditer(path) if int(match[0]) <= self.rank + 1]
        return any(
            match.start() > len(folder) or _RANK_WORD.search(path[: match.start()]) for match in numbers
        ) or os.path.basename(folder) == str(self.rank)


class SaveLog:
    """A file is judged at the next look, or at the end. Trainer, for one, writes an empty file and then removes it."""

    def __init__(self, hooks: QuietHooks) -> None:
        self.shardings: dict[str, set[Sharding]] = defaultdict(set)  # of the trained models' tensors, by name
        self._saves: dict[str, Save] = {}  # by path
        hear_saves(hooks, self._on_save)

    def take(self) -> list[Save]:
        """Those since the last call that are still there, with their paths as they are now."""
        saves, self._saves = self._saves.values(), {}
        found = [(save, _current_path(save)) for save in saves]
        return [save._replace(file=save.file._replace(path=path)) for save, path in found if path is not None]

    def _on_save(self, file: SavedFile) -> None:
        self._saves.pop(file.path, None)
        identity = _identity(file.path)
        if identity is not None and (file.tensors or file.is_empty):
            self._saves[file.path] = Save(file, user_line(), this_rank(), identity)
            if len(self._saves) > _MOST_FILES:
                del self._saves[next(iter(self._saves))]


def _identity(path: str) -> _Identity | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return _Identity(status.st_ino, status.st_size)


def _current_path(save: Save) -> str | None:
    """It may have been renamed within its folder. Another rank may have written over it."""
    if _identity(save.file.path) == save.identity:
        return save.file.path
    try:
        with os.scandir(os.path.dirname(save.file.path)) as entries:
            same_inode = [entry.path for entry in entries if entry.inode() == save.identity.inode]
    except OSError:
        return None
    return next((path for path in same_inode if _identity(path) == save.identity), None)
