"""The files that a report goes to: which may be replaced, and when they are written."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from distgroups.base.errors import ConfigError, MissingExtraError
from distgroups.reporting import as_json, as_markdown
from distgroups.reporting.outcome import Ending, Outcome
from distgroups.reporting.wording import DOCTYPE, MARK

Name = str | os.PathLike[str]

_BEGINNING_BYTES = 256
_SHARE_OF_TIME = 0.02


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
    paths = [Path(os.path.expanduser(name)).absolute() for name in listed]
    for path in paths:
        _renderer(path)
        _require_replaceable(path)
    return paths


class ReportFiles:
    """New findings and the job's end are written at once. All else waits until writing takes little of the time."""

    def __init__(self) -> None:
        self.paths: list[Path] = []
        self._written: dict[Path, _Written] = {}

    def folder_beside(self, prefix: str) -> tempfile.TemporaryDirectory[str]:
        """For what the job's processes hand to the command. Beside a report, other machines may be able to reach it."""
        parent = self.paths[0].parent if self.paths else None
        return tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True)

    def add(self, paths: Iterable[Path], outcome: Outcome) -> None:
        """Write each for the first time, or raise."""
        for path in paths:
            self._write(path, outcome)
            if path not in self.paths:
                self.paths.append(path)

    def update(self, outcome: Outcome) -> bool:
        """False if one could not be written. That must not end the job, so it is only said, once the job has ended."""
        has_ended = outcome.ending is not Ending.RUNNING
        are_written = True
        for path in sorted(self.paths, key=lambda path: self._written[path].seconds):  # a kill may be on its way
            try:
                if has_ended or self._written[path].is_outdated_by(outcome):
                    self._write(path, outcome)
            except Exception as error:
                are_written = False
                if has_ended:
                    why = error if isinstance(error, ConfigError) else f"Cannot write the report {path}: {error!r}"
                    print(f"error: {why}", file=sys.stderr, flush=True)
        return are_written

    def _write(self, path: Path, outcome: Outcome) -> None:
        started = time.monotonic()
        try:
            content = _renderer(path)(outcome).encode(errors="backslashreplace")
            _require_replaceable(path)  # the job may since have written a file of its own there
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(Path(os.path.realpath(path)), content)  # a link stays a link
        except OSError as error:
            raise _cannot_write(path, error) from error
        finally:
            self._written[path] = _Written(outcome, started, time.monotonic() - started)


class _Written(NamedTuple):
    """The latest attempt at a file."""

    outcome: Outcome
    started: float
    seconds: float

    def is_outdated_by(self, outcome: Outcome) -> bool:
        if outcome.report.findings != self.outcome.report.findings:
            return True
        return outcome is not self.outcome and self.seconds < _SHARE_OF_TIME * (time.monotonic() - self.started)


def _renderer(path: Path) -> Callable[[Outcome], str]:
    suffix = path.suffix.lower()
    if suffix in (".md", ".markdown"):
        return as_markdown.render
    if suffix not in (".html", ".htm"):
        return as_json.render
    try:
        from distgroups.reporting import as_html
    except ImportError as error:
        raise MissingExtraError(
            f"{path.name} needs matplotlib and Jinja2 ({error}). "
            "Run pip install 'distgroups[report]', or ask for a .md or a .json report."
        ) from error
    return as_html.render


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
    is_report = as_json.BEGINNING.match(beginning) or beginning.removeprefix(DOCTYPE).startswith(MARK)
    if beginning and not is_report:
        raise ConfigError(f"A report replaces only a report, and {path} is none. Give another name.")


def _cannot_write(path: Path, error: OSError) -> ConfigError:
    return ConfigError(f"Cannot write the report to {path}: {error.strerror}. Choose another place.")
