"""The fields and types of a catalog's JSON."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import pydantic
import torch
from pydantic import Field, StrictBool

from distgroups.catalog.entry import Buffer, Entry, Registration, freeze

_Count = Annotated[int, Field(strict=True, ge=0, lt=2**63)]


class _StoredRegistration(pydantic.BaseModel):
    name: str
    role: str
    component: Literal["input", "backbone", "output"] | None
    layer: _Count | None
    modules: _Count  # an index into the catalog's `modules`


class _StoredEntry(pydantic.BaseModel):
    uses: list[_StoredRegistration] = Field(min_length=1)
    dtype: str
    shape: tuple[_Count, ...]
    trainable: StrictBool
    kind: Literal["weight", "bias", "other"]
    fan_in: _Count | None
    fan_out: _Count | None
    tags: dict[str, Any]
    reason: str


class _StoredBuffer(pydantic.BaseModel):
    aliases: tuple[str, ...] = Field(min_length=1)
    shape: tuple[_Count, ...]
    dtype: str
    persistent: StrictBool


class StoredCatalog(pydantic.BaseModel):
    version: Literal[1]
    entries: list[_StoredEntry]
    buffers: list[_StoredBuffer]
    blocks: tuple[tuple[str, str], ...]
    stage: _Count | None
    modules: list[tuple[str, ...]]

    @classmethod
    def read(cls, document: Any) -> StoredCatalog:
        """Raises a ValueError that names the first wrong field."""
        try:
            return cls.model_validate(document)
        except pydantic.ValidationError as failure:
            error = failure.errors()[0]
        location = ".".join(map(str, error["loc"])) or "the document"
        raise ValueError(f"{location}: {error['msg']}")

    def catalog_fields(self) -> dict[str, Any]:
        entries = tuple(map(self._entry, self.entries))
        aliases = [alias for entry in entries for alias in entry.aliases]
        if len(set(aliases)) < len(aliases):
            raise ValueError("two parameters have one name")
        buffers = tuple(Buffer(one.aliases, one.shape, _dtype(one.dtype), one.persistent) for one in self.buffers)
        return {"entries": entries, "buffers": buffers, "blocks": self.blocks, "stage": self.stage}

    def _entry(self, stored: _StoredEntry) -> Entry:
        return Entry(
            registrations=tuple(map(self._registration, stored.uses)),
            shape=stored.shape,
            dtype=_dtype(stored.dtype),
            trainable=stored.trainable,
            kind=stored.kind,
            fan_in=stored.fan_in,
            fan_out=stored.fan_out,
            tags=freeze(stored.tags),
            reason=stored.reason,
        )

    def _registration(self, stored: _StoredRegistration) -> Registration:
        if stored.modules >= len(self.modules):
            raise ValueError(f"the modules of {stored.name} are missing")
        return Registration(stored.name, stored.role, stored.component, stored.layer, self.modules[stored.modules])


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype
