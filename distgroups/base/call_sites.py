"""Which line of the user's own code has led to this call."""

from __future__ import annotations

import functools
import inspect
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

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


def route() -> tuple[Line, ...]:
    """As `user_lines`, with those of installed packages that are no framework, to tell calls in them apart."""
    return tuple(_outside_frameworks((frame, frame.f_lineno) for frame in frames()))


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A copy of its local variables. Empty if it uses `locals()`, whose result would change by this."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    if "locals" in frame.f_code.co_names:
        return {}
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if type(snapshot) is dict:  # before Python 3.13 the frame keeps it, and with it a whole step's tensors
        snapshot.clear()
    return variables


def line_of_exception(exception: BaseException) -> Line | None:
    """The innermost of the user's lines that it passed through."""
    outermost_first = list(traceback.walk_tb(exception.__traceback__))
    return next(iter(_users_part(reversed(outermost_first))), None)


def _outside_frameworks(stack: Iterable[tuple[FrameType, int]]) -> list[Line]:
    return [
        Line(frame.f_code.co_filename, number)
        for frame, number in stack
        if package_of(frame) not in (*_FRAMEWORKS, *sys.stdlib_module_names)
    ]


def _users_part(stack: Iterable[tuple[FrameType, int]]) -> tuple[Line, ...]:
    lines = _outside_frameworks(stack)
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
