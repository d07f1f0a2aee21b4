"""Which job may write to a folder: the last that began to. So a dead job never keeps its restart out.

A claim is an empty file with a number in its name. A job writes one above all that it finds, and removes the
others before it does anything else. So a job whose file still exists has had no successor. That needs no lock
and no room on the disk.

A successor may come just after a check. So a job first lists what it means to delete, and then checks.
"""

from __future__ import annotations

import os
import re
import secrets
import socket
from typing import Literal, NamedTuple

from distgroups.base.errors import CheckpointError
from distgroups.checkpoint.storage.interface import Storage

_FINISHED = 0  # the number of a file that claims nothing, and only tells an earlier job who came after it


class TakenOverError(CheckpointError):
    """A later job has begun to save to the folder."""


class _ClaimFile(NamedTuple):
    """Of two with the same number, the greater token wins."""

    number: int
    token: str
    process: int
    host: str


class Claim:
    """One process's claim to one folder. A run and a `save` may share a folder, so each kind has its own."""

    def __init__(self, folder: Storage, kind: Literal["run", "save"]) -> None:
        self._folder = folder
        self._prefix = f".distgroups-{kind}-"
        self._own: _ClaimFile | None = None
        self._has_predecessor = False

    def take(self) -> None:
        """Take the folder over the first time. Later, raise if another job has."""
        if self._own is not None and (self.is_held() or self._files()):  # with none left, the user has emptied it
            self.require_held()
            return
        self._folder.make_folder()
        number = 1 + max((file.number for file in self._files()), default=0)
        host = re.sub(r"[^\w.-]", "_", socket.gethostname(), flags=re.ASCII)
        own = _ClaimFile(number, secrets.token_hex(6), os.getpid(), host)
        self._folder.require_writable(self._name(own._replace(number=_FINISHED)))
        self._folder.write_bytes(self._name(own), b"")
        others = [file for file in self._files() if file != own]
        outranked = [own] if any(file > own for file in others) else others
        self._folder.remove([self._name(file) for file in outranked])
        self._own = own
        self._has_predecessor = any(file.number != _FINISHED for file in others)
        self.require_held()

    def is_held(self) -> bool:
        return self._own is not None and self._folder.exists(self._name(self._own))

    def require_held(self) -> None:
        error = self.takeover()
        if error is not None:
            raise error

    def takeover(self) -> TakenOverError | None:
        """The error to raise, if this job had the folder and has lost it."""
        if self._own is None or self.is_held():
            return None
        holder = max(self._files(), default=None)
        job = "Another job" if holder is None else f"Another job (process {holder.process} on {holder.host})"
        return TakenOverError(
            f"{job} has taken over {self._folder.path()}, so this one saves and deletes nothing more there. "
            "Stop this one, or give each job a folder of its own."
        )

    def release(self) -> None:
        """Leave no file behind, unless a job that this one took over from may yet ask who did that."""
        if self._own is None or not self.is_held():
            return
        if self._has_predecessor:
            self._folder.write_bytes(self._name(self._own._replace(number=_FINISHED)), b"")
        self._folder.remove([self._name(self._own)])

    def _name(self, file: _ClaimFile) -> str:
        return f"{self._prefix}{file.number}-{file.token}-{file.process}-{file.host}"

    def _files(self) -> list[_ClaimFile]:
        pattern = re.compile(re.escape(self._prefix) + r"([1-9]\d*|0)-([0-9a-f]{12})-([1-9]\d*)-(.*)")
        matches = filter(None, map(pattern.fullmatch, self._folder.list_files()))
        return [_ClaimFile(int(match[1]), match[2], int(match[3]), match[4]) for match in matches]
