"""The files that a report goes to: which may be replaced, and when they are written."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from distgroups.base.errors import ConfigError
from distgroups.reporting import as_json
from distgroups.reporting.outcome import Ending, Outcome

Name = str | os.PathLike[str]

_BEGINNING_BYTES = 256


def write_whole(path: Path, content: bytes) -> None:
    """A reader, or a kill, finds the old content or the new."""
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def checked_paths(names: Name | Iterable[Name] | None) -> list[Path]:
    """Raises unless a report may be written to each. They stay right if the job changes its folder."""
    if names is None:
        return []
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str | os.PathLike) for name in listed):
        raise ConfigError(f"report takes a file's name, or several, and not {names!r}.")
    paths = [Path(os.path.realpath(os.path.expanduser(name))) for name in listed]
    for path in paths:
        _require_replaceable(path)
    return paths


class ReportFiles:
    def __init__(self) -> None:
        self.paths: list[Path] = []

    def folder_beside(self, prefix: str) -> tempfile.TemporaryDirectory[str]:
        """For what the job's processes hand to the command. Beside a report, other machines may be able to reach it."""
        parent = self.paths[0].parent if self.paths else None
        return tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True)

    def add(self, paths: Iterable[Path], outcome: Outcome) -> None:
        """Write each for the first time, or raise."""
        for path in paths:
            _write(path, outcome)
            if path not in self.paths:
                self.paths.append(path)

    def update(self, outcome: Outcome) -> bool:
        """Whether all were written. A full or failing disk must not end the job, so it is only said, at the end."""
        are_written = True
        for path in self.paths:
            try:
                _write(path, outcome)
            except ConfigError as error:
                are_written = False
                if outcome.ending is not Ending.RUNNING:
                    print(f"error: {error}", file=sys.stderr, flush=True)
        return are_written


def _write(path: Path, outcome: Outcome) -> None:
    content = as_json.render(outcome).encode()
    _require_replaceable(path)  # the job may since have written a file of its own there
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, content)
    except OSError as error:
        raise _cannot_write(path, error) from error


def _require_replaceable(path: Path) -> None:
    try:
        if not path.exists():
            return
        if not path.is_file():
            raise ConfigError(f"The report needs the name of an ordinary file, and {path} is not one.")
        with path.open("rb") as file:
            beginning = file.read(_BEGINNING_BYTES).decode(errors="replace")
    except OSError as error:
        raise _cannot_write(path, error) from error
    if beginning and not as_json.BEGINNING.match(beginning):
        raise ConfigError(f"A report replaces only a report, and {path} is none. Give another name.")


def _cannot_write(path: Path, error: OSError) -> ConfigError:
    return ConfigError(f"Cannot write the report to {path}: {error.strerror}. Choose another place.")
