"""Find a Python that would run without our `sitecustomize`. Nothing would guard the user's files, or end it."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Sequence

import psutil

from distgroups.comparing.settings import CannotCompareError
from distgroups.reporting.redaction import command_without_secrets
from distgroups.watching import handover

_PYTHON = re.compile(r"python[\d.]*t?")
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_IGNORING_PATH = "IES"  # Python's options under which it runs no `sitecustomize` from PYTHONPATH
_WITH_VALUE = "WX"
_ENDING_OPTIONS = "cm"


def require_hooks(command: Sequence[str]) -> None:
    """Before it starts, as far as its words show: a quick script could save before it is seen running."""
    words = _with_shells_words(command)
    for position, word in enumerate(words):
        option = _option_ignoring_path(words[position + 1 :]) if _PYTHON.fullmatch(os.path.basename(word)) else None
        if option is not None:
            raise CannotCompareError(f"Python cannot be recorded under {option}, so nothing was run. Leave that out.")


def why_without_hooks(family: Sequence[psutil.Process]) -> str | None:
    """Of the running processes, parents first. What a Python starts, such as a compiler's workers, is passed over."""
    under_python = set()
    for process in family:
        with contextlib.suppress(psutil.Error):
            if process.ppid() in under_python:
                under_python.add(process.pid)
            elif os.path.basename(process.exe()).lower().startswith("python"):
                under_python.add(process.pid)
                why = _why_unhooked(process)
                if why is not None:
                    return why
    return None


def _why_unhooked(python: psutil.Process) -> str | None:
    command = python.cmdline()
    stopped = f"`{shlex.join(command_without_secrets(command))}` cannot be recorded, and was stopped."
    option = _option_ignoring_path(command[1:])
    if option is not None:
        return f"Under {option}, {stopped} Leave that out."
    if handover.has_lost_startup_folder(python.environ()):
        advice = "Add to the path instead, as in PYTHONPATH=src:$PYTHONPATH."
        return f"The command replaces PYTHONPATH, so {stopped} {advice}"
    return None


def _with_shells_words(command: Sequence[str]) -> list[str]:
    """What follows a shell, as in ``bash -c "python train.py"``, is split as that would."""
    words: list[str] = []
    follows_shell = False
    for word in command:
        words += re.split(r"[\s;&|()]+", word) if follows_shell else [word]
        follows_shell |= os.path.basename(word) in _SHELLS
    return words


def _option_ignoring_path(arguments: Sequence[str]) -> str | None:
    """Among Python's own options, which end at the script. Several may be joined, as in ``-uI``."""
    words = iter(arguments)
    for word in words:
        if not word.startswith("-") or word.startswith("--"):
            return None
        for position, letter in enumerate(word[1:], start=2):
            if letter in _IGNORING_PATH:
                return f"-{letter}"
            if letter in _ENDING_OPTIONS:
                return None
            if letter in _WITH_VALUE:
                if position == len(word):
                    next(words, None)
                break
    return None
