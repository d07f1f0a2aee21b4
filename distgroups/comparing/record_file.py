"""A record's file: a zip of ``record.json`` and ``numbers``, which is little-endian float64.

The JSON has the format's name, its version and the record. In place of an array it has ``{"$numbers": [start, end]}``.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from distgroups.base.errors import ConfigError
from distgroups.base.text import byte_size
from distgroups.comparing.record import Record
from distgroups.sharding.sketch import MAGNITUDES, SIZE

FORMAT = "distgroups-record"
VERSION = 1
_DESCRIPTION = "record.json"
_NUMBERS = "numbers"
MAX_BYTES = {_DESCRIPTION: 256_000_000, _NUMBERS: 4_000_000_000}  # unpacked
_ARRAY = "$numbers"
_REMEDY = "Make it again with `distgroups compare --record`."


def write(record: Record, path: str | os.PathLike[str]) -> None:
    """An earlier file is replaced only once this one is whole."""
    numbers = _Numbers()
    document = {"format": FORMAT, "version": VERSION, "record": record}
    description = json.dumps(document, default=numbers.as_json).encode()
    for member, size in ((_DESCRIPTION, len(description)), (_NUMBERS, 8 * numbers.count)):
        if size > MAX_BYTES[member]:
            raise ConfigError(f"Cannot write {path}: {_too_large(member)}. Record fewer steps.")
    unfinished = Path(path).parent / f".{uuid.uuid4().hex}.unfinished"
    try:
        with zipfile.ZipFile(unfinished, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr(_DESCRIPTION, description)
            with archive.open(_NUMBERS, "w", force_zip64=True) as file:
                for array in numbers.arrays:
                    file.write(array.astype("<f8").tobytes())
        os.replace(unfinished, path)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        if unfinished.exists():
            unfinished.unlink()


def read(path: str | os.PathLike[str]) -> Record:
    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    with file:
        if file.read(2) != b"PK":
            raise _not_a_record(path)
        try:
            with zipfile.ZipFile(file) as archive:
                return _read_archive(archive, path)
        except ConfigError:
            raise
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"][1:]))
            raise ConfigError(f"{path} is damaged: {place}: {first['msg']}. {_REMEDY}") from error
        # zipfile raises a RuntimeError for a bit that says "encrypted", and an OSError for an offset before the start.
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, ValueError) as error:
            raise ConfigError(f"{path} is damaged or cut short: {error}. {_REMEDY}") from error


def _read_archive(archive: zipfile.ZipFile, path: str | os.PathLike[str]) -> Record:
    if _DESCRIPTION not in archive.namelist():
        raise _not_a_record(path)
    document = json.loads(_member(archive, _DESCRIPTION))
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise _not_a_record(path)
    if document.get("version") != VERSION:
        raise ConfigError(
            f"{path} is a record of version {document.get('version')!r}, and this distgroups reads version {VERSION}. "
            "Upgrade distgroups, or make the record again."
        )
    numbers = np.frombuffer(_member(archive, _NUMBERS), dtype="<f8")
    (record,) = _validator().validate_python([_with_arrays(document["record"], numbers)])
    for problem in _problems(record):
        raise ValueError(problem)
    return record


@functools.cache
def _validator() -> pydantic.TypeAdapter[list[Record]]:
    """Only a type around a dataclass can be given a config."""
    return pydantic.TypeAdapter(list[Record], config={"arbitrary_types_allowed": True, "extra": "forbid"})


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    size = archive.getinfo(name).file_size
    if size > MAX_BYTES[name]:
        raise ValueError(_too_large(name))
    with archive.open(name) as member:
        return member.read(size + 1)  # never more than it declares


class _Numbers:
    """The arrays of a record, in the order in which its JSON meets them."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self.count = 0

    def as_json(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            self.arrays.append(value)
            self.count += value.size
            return {_ARRAY: [self.count - value.size, self.count]}
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _with_arrays(value: Any, numbers: np.ndarray) -> Any:
    match value:
        case {"$numbers": [int(start), int(end)]} if 0 <= start <= end <= len(numbers):
            return numbers[start:end]
        case dict():
            return {key: _with_arrays(item, numbers) for key, item in value.items()}
        case list():
            return [_with_arrays(item, numbers) for item in value]
    return value


def _problems(record: Record) -> Iterator[str]:
    """What the types do not rule out."""
    if record.ranks < 1 or record.accumulation < 1:
        yield "it has no ranks or no micro-batches"
    for step in record.steps:
        sketches = [*step.buffers.values(), *(batch.gradient for batch in step.batches)]
        for name, tensor in step.tensors.items():
            sketches += [tensor.weight, tensor.gradient, tensor.clipped, tensor.update]
            if tensor.magnitudes is not None and len(tensor.magnitudes) != len(MAGNITUDES):
                yield f"the magnitudes of {name} are not {len(MAGNITUDES)} numbers"
        if any(len(values) != SIZE for values in sketches if values is not None):
            yield f"a sketch of step {step.number} is not {SIZE} numbers"


def _too_large(member: str) -> str:
    return f"its {member} is over the limit of {byte_size(MAX_BYTES[member])}"


def _not_a_record(path: str | os.PathLike[str]) -> ConfigError:
    return ConfigError(f"{path} is not a record. `distgroups compare --record FILE -- COMMAND` writes one.")
