"""A parameter's optimizer state as flat fields, so that a save and a load deal with tensors and numbers alone.

Any other value becomes a `Structure`. The tensors and numbers inside it are fields too, named by their paths.
"""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from distgroups.checkpoint.format import values

NUMBER_TYPES = (type(None), bool, int, float)


class Structure(NamedTuple):
    """`tree` is an encoded value, which refers to other fields as to tensors."""

    tree: Any


def flatten(state: Mapping[str, Any]) -> dict[str, Any]:
    """Dense tensors are the live ones. What cannot be stored, such as an object, stays as it is."""
    fields = dict(state)
    for field, value in state.items():
        if not _is_field(value):
            inside = _with_references(value, field, fields)
            fields[field] = Structure(values.encode(inside, f"{field}/parts", fields))
    return fields


def _is_field(value: Any) -> bool:
    if (isinstance(value, torch.Tensor) and value.layout is torch.strided) or type(value) in NUMBER_TYPES:
        return True
    try:
        values.encode(list(value) if _is_dict(value) else [] if _is_sequence(value) else value, tensors={})
    except values.UnstorableError:
        return True
    return False


def _is_dict(value: Any) -> bool:
    return type(value) in (dict, OrderedDict) or (type(value) is defaultdict and value.default_factory is dict)


def _is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple, deque)


def _with_references(value: Any, path: str, fields: dict[str, Any]) -> Any:
    if _is_field(value):
        while path in fields:  # the keys 0 and "0" are spelt alike
            path += "'"
        fields[path] = value
        return values.Reference(path)
    if _is_dict(value):
        replaced = copy.copy(value)
        replaced.update({key: _with_references(item, f"{path}/{key}", fields) for key, item in value.items()})
        return replaced
    if _is_sequence(value):
        items = [_with_references(item, f"{path}/{number}", fields) for number, item in enumerate(value)]
        return deque(items, value.maxlen) if isinstance(value, deque) else type(value)(items)
    return value


def unflatten(fields: Mapping[str, Any]) -> dict[str, Any]:
    trees = {field: value.tree for field, value in fields.items() if isinstance(value, Structure)}
    inside = set(values.tensor_keys(list(trees.values())))
    return {
        field: values.decode(trees[field], fields.__getitem__) if field in trees else value
        for field, value in fields.items()
        if field not in inside
    }


def upgrade_tree(tree: Any) -> Any:
    """Version 2 has trees of its own: the name of a field, or an object with "text", "list", "tuple" or "dict"."""
    is_version_2 = isinstance(tree, dict) and "type" not in tree
    return values.encode(_read_version_2(tree)) if is_version_2 else tree


def _read_version_2(tree: Any) -> Any:
    match tree:
        case str():
            return values.Reference(tree)
        case {"text": str(text)}:
            return text
        case {"list": list(items)}:
            return list(map(_read_version_2, items))
        case {"tuple": list(items)}:
            return tuple(map(_read_version_2, items))
        case {"dict": list(pairs)}:
            return {key: _read_version_2(item) for key, item in pairs}
    raise ValueError("it is not the structure of a list or a dict")
