"""Which line of the user's own code has led to this call."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import NamedTuple

# These may be installed anywhere, as checkouts are.
_FRAMEWORKS = ("distgroups", "torch", "deepspeed", "accelerate", "transformers", "lightning", "pytorch_lightning")


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.number).strip()


def shown(place: Line | str) -> str:
    """A file:number, without the current folder in front."""
    return str(place).removeprefix(os.path.join(os.getcwd(), ""))


def frames() -> Iterator[FrameType]:
    """The current stack, innermost first."""
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001 (documented, despite its name)
    while frame is not None:
        yield frame
        frame = frame.f_back


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def user_lines() -> tuple[Line, ...]:
    """The user's part of the stack, innermost first. A program that is itself an installed package counts as theirs."""
    return _users_part((frame, frame.f_lineno) for frame in frames())


def line_of_exception(exception: BaseException) -> Line | None:
    """The innermost of the user's lines that it passed through."""
    outermost_first = list(traceback.walk_tb(exception.__traceback__))
    return next(iter(_users_part(reversed(outermost_first))), None)


def _users_part(stack: Iterable[tuple[FrameType, int]]) -> tuple[Line, ...]:
    lines = [
        Line(frame.f_code.co_filename, number)
        for frame, number in stack
        if package_of(frame) not in (*_FRAMEWORKS, *sys.stdlib_module_names)
    ]
    own_lines = [line for line in lines if not _is_installed(line.file)]
    return tuple(own_lines or lines)


def user_line() -> Line | None:
    return next(iter(user_lines()), None)


def is_users_file(file: str) -> bool:
    """For a stack that has only the names of its files."""
    packages = (sys.modules[name] for name in _FRAMEWORKS if name in sys.modules)
    folders = (sysconfig.get_path("stdlib"), *(folder for package in packages for folder in package.__path__))
    return not _is_installed(file) and not file.startswith(("<", *(os.path.join(folder, "") for folder in folders)))


@functools.lru_cache(maxsize=1024)
def _is_installed(file: str) -> bool:
    is_command = file.startswith(sysconfig.get_path("scripts")) and not file.endswith(".py")
    return is_command or "site-packages" in file or "dist-packages" in file
