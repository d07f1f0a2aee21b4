"""Python values as JSON. A value comes back equal and of the same type, or it is refused.

None, bools, numbers, text and lists stand for themselves. Anything else is an object whose `type` says what it is.
Reading imports nothing and calls nothing that the data names.
"""

from __future__ import annotations

import base64
import enum
import io
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import PosixPath, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from distgroups.backends.libraries.torch_internals import indices_and_values, is_dtensor
from distgroups.base.errors import CheckpointError
from distgroups.checkpoint.format.dtypes import DTYPE_CODES
from distgroups.sharding.pieces import dtype_name, has_own_memory

PLAIN_TYPES = (type(None), bool, int, float, str)  # but not their subclasses
MAX_INLINE_ELEMENTS = 4096

_COLLECTIONS: dict[str, type] = {
    cls.__name__: cls for cls in (list, tuple, set, frozenset, torch.Size, dict, OrderedDict, Counter)
}
_FACTORIES: dict[str | None, Any] = {cls.__name__: cls for cls in (int, float, list, dict, set)} | {None: None}
_SPARSE_LAYOUTS = {str(layout): layout for layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)}
_DTYPES = {dtype_name(one): one for one in vars(torch).values() if isinstance(one, torch.dtype)}

Tensors = dict[str, torch.Tensor]


class UnstorableError(TypeError):
    """A value could not be brought back without running code from a file."""


class Reference(NamedTuple):
    """Stands in a value for something that the caller stores itself. `decode` asks for it as for a tensor."""

    key: str


class _Atom(NamedTuple):
    """A type whose values are one piece of text each."""

    cls: type
    write: Callable[[Any], str]
    read: Callable[[str], Any]


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


_ATOMS = {
    "dtype": _Atom(torch.dtype, dtype_name, _DTYPES.__getitem__),
    "device": _Atom(torch.device, str, torch.device),
    "complex": _Atom(complex, repr, complex),
    "Path": _Atom(PosixPath, str, PosixPath),
    "PurePath": _Atom(PurePosixPath, str, PurePosixPath),
    "bytes": _Atom(bytes, _base64, base64.b64decode),
    "BytesIO": _Atom(io.BytesIO, lambda file: _base64(file.getvalue()), lambda one: io.BytesIO(base64.b64decode(one))),
}
_ATOM_NAMES = {atom.cls: name for name, atom in _ATOMS.items()}


def encode(
    value: Any, key: str = "", tensors: Tensors | None = None, stored_apart: Mapping[int, str] | None = None
) -> Any:
    """Each tensor goes into `tensors`: under `key` if it is the value itself, and otherwise under a longer key.

    Without `tensors`, small ones go into the JSON. `stored_apart` has the keys of tensors that the caller stores
    itself, by their ids.
    """
    try:
        return _encode(value, key, tensors, stored_apart or {})
    except RecursionError:
        raise UnstorableError("it holds itself, or is nested too deeply") from None


def _encode(value: Any, key: str, tensors: Tensors | None, stored_apart: Mapping[int, str]) -> Any:
    if type(value) in PLAIN_TYPES:
        return value
    if isinstance(value, torch.Tensor):
        data = reference(stored_apart[id(value)]) if id(value) in stored_apart else _encode_tensor(value, key, tensors)
        return _with_autograd(value, data)
    if id(value) in stored_apart:
        value = Reference(stored_apart[id(value)])
    if isinstance(value, Reference):
        return reference(value.key)
    if type(value) in _ATOM_NAMES or isinstance(value, enum.Enum):
        return _encode_as_text(value)
    if isinstance(value, np.ndarray | np.generic):
        return _encode_array(value, key, tensors)
    kind = _kind_of_collection(value)
    members = [list(pair) for pair in value.items()] if isinstance(value, Mapping) else value
    items = [_encode(item, f"{key}/{number}", tensors, stored_apart) for number, item in enumerate(members)]
    return items if type(value) is list else kind | {"items": items}


def _kind_of_collection(value: Any) -> dict[str, Any]:
    cls = type(value)
    if cls is deque:
        return {"type": "deque", "maxlen": value.maxlen}
    if cls is defaultdict and value.default_factory in _FACTORIES.values():
        return {"type": "defaultdict", "factory": getattr(value.default_factory, "__name__", None)}
    if cls in _COLLECTIONS.values():
        return {"type": cls.__name__}
    if _is_named_tuple(cls) and not getattr(value, "__dict__", None):
        return {"type": "namedtuple", "class": _name_class(cls), "fields": list(value._fields)}
    raise UnstorableError(f"it holds a {cls.__name__}")


def _is_named_tuple(cls: Any) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _encode_as_text(value: Any) -> dict[str, Any]:
    cls = type(value)
    if cls in _ATOM_NAMES:
        return {"type": _ATOM_NAMES[cls], "text": _ATOMS[_ATOM_NAMES[cls]].write(value)}
    if value.name not in cls.__members__:
        raise UnstorableError(f"it holds a combination of {cls.__name__} flags")
    return {"type": "enum", "class": _name_class(cls), "text": value.name}


def _name_class(cls: type) -> str:
    name = f"{cls.__module__}:{cls.__qualname__}"
    if _find_class(name) is not cls:
        raise UnstorableError(f"it holds a {cls.__name__}, which is not defined under that name at the top of a module")
    return name


def _find_class(name: str) -> Any:
    """Among those that the program has imported already. None if there is none."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in path.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    return found if isinstance(found, type) else None


def _encode_array(value: np.ndarray | np.generic, key: str, tensors: Tensors | None) -> dict[str, Any]:
    is_scalar = isinstance(value, np.generic)
    if value.dtype.hasobject or value.dtype.fields or not (is_scalar or type(value) in (np.ndarray, np.memmap)):
        raise UnstorableError(f"it holds a {type(value).__name__} of {value.dtype}")
    if is_scalar:
        content = encode(value.tobytes()[: value.dtype.itemsize])  # an empty string gives one character's bytes
    else:
        content = _encode_tensor(torch.from_numpy(np.array(value, order="C").reshape(-1).view(np.uint8)), key, tensors)
    return {"type": "numpy", "dtype": value.dtype.str, "shape": list(value.shape), "items": [content]}


def _encode_tensor(tensor: torch.Tensor, key: str, tensors: Tensors | None) -> dict[str, Any]:
    if str(tensor.layout) in _SPARSE_LAYOUTS:
        return _encode_sparse(tensor.detach(), key, tensors)
    if tensor.dtype not in DTYPE_CODES or is_dtensor(tensor) or not has_own_memory(tensor):
        raise UnstorableError(f"it holds a {type(tensor).__name__} of {tensor.dtype} and {tensor.layout}")
    if tensors is not None:
        tensors[key] = tensor.detach()
        return reference(key)
    if tensor.numel() > MAX_INLINE_ELEMENTS:
        raise UnstorableError(f"it holds a tensor or an array of more than {MAX_INLINE_ELEMENTS} elements")
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().reshape(-1))
    return {
        "type": "inline",
        "dtype": dtype_name(tensor.dtype),
        "shape": list(tensor.shape),
        "on_device": not tensor.is_cpu,
        "items": [encode(flat.view(torch.uint8).numpy().tobytes())],
    }


def _with_autograd(tensor: torch.Tensor, data: dict[str, Any]) -> dict[str, Any]:
    is_parameter = isinstance(tensor, nn.Parameter)
    if not is_parameter and not tensor.requires_grad:
        return data
    return {"type": "autograd", "is_parameter": is_parameter, "requires_grad": tensor.requires_grad, "items": [data]}


def _encode_sparse(tensor: torch.Tensor, key: str, tensors: Tensors | None) -> dict[str, Any]:
    """Entries that share an index stay apart, since adding them up now would round differently."""
    listed = tensor if tensor.is_sparse else tensor.to_sparse_coo().coalesce()
    indices, entries = indices_and_values(listed)
    parts = [_encode_tensor(indices, f"{key}/indices", tensors), _encode_tensor(entries, f"{key}/values", tensors)]
    data = {"type": "sparse", "layout": str(tensor.layout), "shape": list(tensor.shape), "items": parts}
    return data if listed.is_coalesced() else data | {"is_coalesced": False}


def _no_tensor(key: str) -> torch.Tensor:
    raise CheckpointError(f"The checkpoint refers to a tensor {key!r} where it can hold none. It was edited.")


def decode(data: Any, read_tensor: Callable[[str], Any] = _no_tensor, device: torch.device | None = None) -> Any:
    """`device` is for the tensors inside the JSON that were on an accelerator."""
    if isinstance(data, list):
        return [decode(item, read_tensor, device) for item in data]
    if not isinstance(data, dict):
        return data
    if data["type"] == "tensor":
        return read_tensor(data["key"])
    if "text" in data:
        return _decode_text(data)
    items = decode(data["items"], read_tensor, device)
    if data["type"] in ("inline", "numpy", "sparse", "autograd"):
        return _assemble_array(data, items, device)
    return _assemble_collection(data, items)


def _decode_text(data: dict[str, Any]) -> Any:
    if data["type"] == "enum":
        return _require_class(data).__members__[data["text"]]
    return _ATOMS[data["type"]].read(data["text"])


def _assemble_array(data: dict[str, Any], items: list[Any], device: torch.device | None) -> Any:
    if data["type"] == "sparse":
        indices, entries = items
        listed = torch.sparse_coo_tensor(indices, entries, data["shape"], device=entries.device, check_invariants=True)
        if not data.get("is_coalesced", True):
            return listed
        return listed.coalesce().to_sparse(layout=_SPARSE_LAYOUTS[data["layout"]])
    (content,) = items
    if data["type"] == "autograd":
        return nn.Parameter(content, data["requires_grad"]) if data["is_parameter"] else content.requires_grad_()
    if data["type"] == "inline":
        flat = torch.tensor(list(content), dtype=torch.uint8, device="cpu").view(_DTYPES[data["dtype"]])
        return flat.reshape(data["shape"]).to(device if data["on_device"] else None, copy=True)
    if isinstance(content, bytes):
        return np.frombuffer(content, data["dtype"])[0] if content else np.dtype(data["dtype"]).type()
    return content.cpu().numpy().view(data["dtype"]).reshape(data["shape"])


def _assemble_collection(data: dict[str, Any], items: list[Any]) -> Any:
    if data["type"] == "deque":
        return deque(items, data["maxlen"])
    if data["type"] == "defaultdict":
        return defaultdict(_FACTORIES[data["factory"]], items)
    if data["type"] == "namedtuple":
        return tuple.__new__(_require_class(data), items)
    collection = _COLLECTIONS[data["type"]]
    return collection(dict(items) if issubclass(collection, dict) else items)


def _require_class(data: Mapping[str, Any]) -> Any:
    cls = _find_class(data["class"])
    if data["type"] == "enum":
        wanted = f"an enum with the member {data['text']}"
        fits = cls is not None and issubclass(cls, enum.Enum) and data["text"] in cls.__members__
    else:
        wanted = f"a named tuple of {', '.join(data['fields'])}"
        fits = cls is not None and _is_named_tuple(cls) and list(cls._fields) == data["fields"]
    if not fits:
        raise CheckpointError(
            f"The checkpoint holds a {data['class'].replace(':', '.')}, {wanted}, and this program has no such class. "
            "A load imports nothing, so import or define it first. Nothing was loaded."
        )
    return cls


def is_plain_json(value: Any) -> bool:
    """Whether it comes back as it is without being encoded."""
    if type(value) is dict:
        return all(type(key) is str and is_plain_json(item) for key, item in value.items())
    return all(map(is_plain_json, value)) if type(value) is list else type(value) in PLAIN_TYPES


def require_classes(data: Any) -> None:
    """Raise now what `decode` would raise later for an enum or a named tuple that the program lacks."""
    for one in _objects_in(data):
        if "class" in one:
            _require_class(one)


def class_names(data: Any) -> list[str]:
    """Those of the enums and the named tuples in an encoded value."""
    return [one["class"] for one in _objects_in(data) if "class" in one]


def reference(key: str) -> dict[str, str]:
    """A tensor that is stored under this key, encoded."""
    return {"type": "tensor", "key": key}


def tensor_keys(data: Any) -> list[str]:
    """The keys of the tensors that an encoded value refers to."""
    return [one["key"] for one in _objects_in(data) if one["type"] == "tensor"]


def _objects_in(data: Any) -> Iterator[dict[str, Any]]:
    if isinstance(data, dict):
        yield data
        data = data.get("items")
    for item in data if isinstance(data, list) else ():
        yield from _objects_in(item)
