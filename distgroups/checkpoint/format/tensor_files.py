"""The safetensors format, as far as is needed to write and read regions of tensors at their offsets.

The library wants whole tensors in one process, and a local file. Here a file is written a block at a time,
and each rank reads only its own pieces.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import pydantic
import torch

from distgroups.base.errors import CheckpointError
from distgroups.checkpoint.format import names
from distgroups.checkpoint.format.dtypes import DTYPE_CODES
from distgroups.checkpoint.format.saved_folder import HEADER_LENGTH_BYTES, read_header_text
from distgroups.checkpoint.storage.interface import StoredFile
from distgroups.sharding.pieces import Shape, dtype_name

_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}


class TensorSpec(NamedTuple):
    """A whole tensor's shape and dtype."""

    shape: Shape
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorSpec:
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def empty(self, device: torch.device | str | None = "cpu") -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)


Specs = dict[str, TensorSpec]  # by key


def specs_to_json(specs: Mapping[str, TensorSpec]) -> list[Any]:
    """For a message to other ranks."""
    return [(key, spec.shape, dtype_name(spec.dtype)) for key, spec in specs.items()]


def specs_from_json(listed: Iterable[Any]) -> Specs:
    return {key: TensorSpec(tuple(shape), getattr(torch, dtype)) for key, shape, dtype in listed}


class Header(NamedTuple):
    """What a file holds, and where."""

    specs: dict[str, TensorSpec]
    starts: dict[str, int]  # the offset in the file of each tensor's first byte, in ascending order
    save_id: str | None


class FileLayout(NamedTuple):
    """A file that is yet to be written. Every rank works out the same one."""

    header: Header
    header_bytes: bytes
    size: int


class UnsupportedDtypeError(ValueError):
    """A file is sound, but holds a dtype that is not in `DTYPE_CODES`."""


class _HeaderEntry(pydantic.BaseModel):
    dtype: str
    shape: tuple[pydantic.NonNegativeInt, ...]
    data_offsets: tuple[int, int]


_HEADER_ENTRIES = pydantic.TypeAdapter(dict[str, _HeaderEntry])


def require_known_dtypes(specs: Mapping[str, TensorSpec]) -> None:
    for key, spec in specs.items():
        if spec.dtype not in DTYPE_CODES:
            raise CheckpointError(f"{key} is {spec.dtype}, which safetensors cannot store. Cast it first.")


def pack(specs: Specs, limit: int) -> list[Specs]:
    """Fill files or buckets in order. A tensor of more than `limit` bytes gets one to itself."""
    packs: list[Specs] = []
    room = 0
    for key, spec in specs.items():
        if not packs or spec.nbytes > room:
            packs.append({})
            room = limit
        packs[-1][key] = spec
        room -= spec.nbytes
    return packs


def lay_out(specs: Mapping[str, TensorSpec], save_id: str) -> FileLayout:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt", names.SAVE_ID_KEY: save_id}}
    offsets = {}
    end = 0
    for key in sorted(specs, key=lambda key: -specs[key].dtype.itemsize):  # so that each starts aligned
        spec = specs[key]
        offsets[key] = end
        entries[key] = {"dtype": DTYPE_CODES[spec.dtype], "shape": spec.shape, "data_offsets": [end, end + spec.nbytes]}
        end += spec.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    padding = b" " * (-len(text) % 8)
    header_bytes = len(text + padding).to_bytes(HEADER_LENGTH_BYTES, "little") + text + padding
    starts = {key: len(header_bytes) + offset for key, offset in offsets.items()}
    return FileLayout(Header(dict(specs), starts, save_id), header_bytes, len(header_bytes) + end)


def read_header(file: StoredFile) -> Header:
    """Raises `ValueError` or `OSError` unless the header accounts for every byte of the file."""
    text = read_header_text(file)
    fields = json.loads(text)
    metadata = fields.pop("__metadata__", None) if isinstance(fields, dict) else None
    try:
        entries = _HEADER_ENTRIES.validate_python(fields)
    except pydantic.ValidationError as error:
        raise ValueError("its header is not a list of tensors") from error

    data_start = HEADER_LENGTH_BYTES + len(text)
    specs, starts = {}, {}
    end = 0
    for key in sorted(entries, key=lambda key: entries[key].data_offsets):
        entry = entries[key]
        if entry.dtype not in _DTYPES:
            raise UnsupportedDtypeError(f"{key} is {entry.dtype}")
        specs[key] = TensorSpec(entry.shape, _DTYPES[entry.dtype])
        if entry.data_offsets != (end, end + specs[key].nbytes):
            raise ValueError(f"the offsets of {key} are wrong")
        starts[key] = data_start + end
        end += specs[key].nbytes
    if data_start + end != file.size:
        raise ValueError(f"it has {file.size} bytes, and its header says {data_start + end}")
    return Header(dict(sorted(specs.items())), starts, names.save_id_in(metadata))
