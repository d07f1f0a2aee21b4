"""How two catalogs differ, and how a live model differs from its catalog."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from distgroups.backends import LiveModel
from distgroups.base.errors import CatalogError
from distgroups.base.text import bullets, by_reason
from distgroups.catalog.entry import Buffer, Entry
from distgroups.sharding.pieces import dtype_name

Metadata = dict[str, dict[str, Any]]

RETIE = (
    "They would train apart. "
    'Call distgroups.retie(catalog, model, keep="first") after to_empty() or load_state_dict(assign=True), '
    "before wrapping; and keep tied modules in one FSDP unit."
)
RECATALOG = "Take the catalog after the last change to the model: after resizing, applying PEFT, freezing or untying."


class Change(NamedTuple):
    name: str
    what: str
    untied: bool = False
    comes_with_training: bool = False  # as when a layer is unfrozen, or a buffer is set in the first forward pass


def refuse(changes: Sequence[Change]) -> None:
    if changes:
        listed = bullets(by_reason((change.name, change.what) for change in changes))
        raise CatalogError(f"The model has changed since it was cataloged:{listed}{remedy(changes)}")


def remedy(changes: Sequence[Change]) -> str:
    return RETIE if all(change.untied for change in changes) else RECATALOG


def metadata_by_name(entries: Sequence[Entry], buffers: Sequence[Buffer]) -> Metadata:
    """What the fingerprint covers, as plain data."""
    metadata = {}
    for entry in entries:
        metadata[entry.name] = {**_tensor_metadata(entry), "trainable": entry.trainable, "roles": list(entry.roles)}
    for buffer in buffers:
        metadata[buffer.name] = {**_tensor_metadata(buffer), "persistent": buffer.persistent}
    return metadata


def _tensor_metadata(tensor: Entry | Buffer) -> dict[str, Any]:
    _, *other_names = tensor.aliases
    return {"shape": list(tensor.shape), "dtype": dtype_name(tensor.dtype), "tied to": other_names}


def between(old: Metadata, new: Metadata, before: str = "before", after: str = "after") -> Iterator[tuple[str, str]]:
    """Pairs of a name and how it differs. `before` and `after` are the words for the two sides."""
    for name, old_fields in old.items():
        if name not in new:
            yield name, f"present {before}, absent {after}"
            continue
        new_fields = new[name]
        for field in old_fields | new_fields:
            if old_fields.get(field) != new_fields.get(field):
                yield name, f"{field} {old_fields.get(field)} {before}, {new_fields.get(field)} {after}"
    for name in new:
        if name not in old:
            yield name, f"absent {before}, present {after}"
    old_order = [name for name in old if name in new]
    new_order = [name for name in new if name in old]
    for name, name_in_its_place in zip(old_order, new_order, strict=True):
        if name != name_in_its_place:
            yield name, f"in another order {after} than {before}"


def since(entries: Sequence[Entry], buffers: Sequence[Buffer], live: LiveModel) -> list[Change]:
    """These are no change: a cast between float types, a buffer's new shape, anything about a non-persistent one."""
    return [*_parameter_changes(entries, live), *of_buffers(buffers, live)]


def _parameter_changes(entries: Sequence[Entry], live: LiveModel) -> Iterator[Change]:
    unseen = dict(live.parameters)
    is_stage = live.pipeline_stage() is not None
    absence = (
        "not in this pipeline stage. Each rank takes the catalog of its own" if is_stage else "gone from the model"
    )
    first_names: dict[int, str] = {}  # by the tensor's id
    for entry in entries:
        is_present = True
        for registration in entry.registrations:
            ref = unseen.pop(registration.name, None)
            if ref is None:
                is_present = False
                yield Change(registration.name, absence)
        if not is_present:
            continue
        name = entry.name
        tensor = live.parameters[name].tensor
        if entry.tied:
            apart = [alias for alias in entry.aliases if live.parameters[alias].tensor is not tensor]
            if apart:
                yield Change(name, f"no longer one parameter with {', '.join(apart)}", untied=True)
        first_name = first_names.setdefault(id(tensor), name)
        if first_name != name:
            yield Change(name, f"now tied to {first_name}")
        yield from _tensor_changes(entry, tensor, live)
    for name in unseen:
        yield Change(name, "new in the model")


def _tensor_changes(entry: Entry, tensor: torch.Tensor, live: LiveModel) -> Iterator[Change]:
    shape = live.shape(tensor)
    if shape != entry.shape:
        yield Change(entry.name, f"shape was {entry.shape}, is {shape}")
    if tensor.requires_grad != entry.trainable:
        yield Change(entry.name, "now frozen" if entry.trainable else "now trainable", comes_with_training=True)
    if tensor.dtype != entry.dtype and not (tensor.dtype.is_floating_point and entry.dtype.is_floating_point):
        yield Change(entry.name, f"dtype was {entry.dtype}, is {tensor.dtype}")


def of_buffers(buffers: Sequence[Buffer], live: LiveModel) -> Iterator[Change]:
    old_shapes = {alias: buffer.shape for buffer in buffers if buffer.persistent for alias in buffer.aliases}
    new_shapes = {name: tuple(ref.tensor.shape) for name, ref in live.buffers.items() if ref.persistent}
    for name in old_shapes | new_shapes:
        if name not in old_shapes or name not in new_shapes:
            old, new = old_shapes.get(name, "absent"), new_shapes.get(name, "absent")
            yield Change(name, f"buffer was {old}, is {new}", comes_with_training=name in new_shapes)
