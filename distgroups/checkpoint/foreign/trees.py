"""Find the model, the optimizers and the schedulers in a nested state dict of the user's own making."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from distgroups.backends.models.module_state import EXTRA_STATE
from distgroups.base.errors import CheckpointError
from distgroups.checkpoint.foreign.contents import (
    Contents,
    Request,
    choose_parts,
    expecting,
    quoted,
    scheduler_steps,
    storable,
    without_wrappers,
)
from distgroups.checkpoint.foreign.positions import Positions
from distgroups.checkpoint.foreign.torch_optimizers import is_optimizer_state, read_groups
from distgroups.checkpoint.stored.tensors import StoredTensor
from distgroups.sharding.pieces import Shape

_Path = tuple[str, ...]


def read_contents(tree: Any, kind: str, title: str, request: Request) -> Contents:
    contents = Contents(kind)
    with expecting("a state dict", title):
        candidates = _candidates(tree)
        model_path = _find_model(candidates, title, request.key)
        optimizers, schedulers = {}, {}
        for path, value in _parts(tree, model_path, ()):
            name = ".".join(path)
            if path == model_path:
                contents.weights.update(value)
            elif not model_path and _is_weight(name, value):
                contents.weights[name] = value
            elif _is_optimizer(value):
                optimizers[name] = value if is_optimizer_state(value) else _unflattened(value)
            elif scheduler_steps(value) is not None:
                schedulers[name] = value
            else:
                contents.add_extra({name: value})
        parts = optimizers | schedulers
        if request.with_optimizer:
            rivals = _rivals(candidates, model_path, contents.weights)
            chosen = choose_parts(list(optimizers), list(schedulers), rivals, request.optimizer_keys, title)
            contents.left_out += [name for name in parts if name not in chosen]
            parts = {name: part for name, part in parts.items() if name in chosen}
            state_dicts = [part for name, part in parts.items() if name in optimizers]
            if state_dicts:
                contents.groups = read_groups(state_dicts, Positions(request), title)
        for name in filter(parts.__contains__, schedulers):
            contents.add_scheduler(name, schedulers[name])
    return contents


def _rivals(candidates: Mapping[_Path, Any], model_path: _Path, weights: Mapping[str, Any]) -> list[str]:
    """The other models that an optimizer's names or shapes would fit as well."""
    own = _shapes(weights)
    rivals = []
    for path, node in candidates.items():
        shapes = _shapes(node)
        is_alike = sorted(shapes.values()) == sorted(own.values()) or not own.items().isdisjoint(shapes.items())
        if path != model_path and is_alike:
            rivals.append(".".join(path))
    return rivals


def _shapes(node: Mapping[Any, Any]) -> dict[str, Shape]:
    tensors = {without_wrappers(str(key)): value for key, value in node.items() if isinstance(value, StoredTensor)}
    return {key.removeprefix("module."): tensor.spec.shape for key, tensor in tensors.items()}


def _is_weight(name: str, value: Any) -> bool:
    """Of the values at the top of a state dict that has the model's keys there."""
    return isinstance(value, StoredTensor) or name.endswith(EXTRA_STATE)


def _is_optimizer(value: Any) -> bool:
    is_flattened = isinstance(value, Mapping) and any(str(key).startswith("param_groups.") for key in value)
    return is_flattened or is_optimizer_state(value)


def _children(node: Any) -> list[tuple[str, Any]]:
    if _is_optimizer(node) or scheduler_steps(node) is not None:
        return []
    if isinstance(node, Mapping):
        return [(str(key), child) for key, child in node.items()]
    return [(str(place), child) for place, child in enumerate(node)] if isinstance(node, list) else []


def _walk(node: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    yield path, node
    for key, child in _children(node):
        if isinstance(child, Mapping | list) and not key.endswith(EXTRA_STATE):
            yield from _walk(child, (*path, key))


def _parts(node: Any, model_path: _Path, path: _Path) -> Iterator[tuple[_Path, Any]]:
    """The children of a node, each taken apart further if the model, an optimizer or a scheduler is inside it."""
    for key, child in _children(node):
        its_path = (*path, key)
        is_on_the_way = its_path == model_path[: len(its_path)] and its_path != model_path
        inside = (inner for inner_path, inner in _walk(child, ()) if inner_path)
        holds_state = its_path != model_path and any(
            _is_optimizer(one) or scheduler_steps(one) is not None for one in inside
        )
        if is_on_the_way or holds_state:
            yield from _parts(child, model_path, its_path)
        else:
            yield its_path, child


def _candidates(tree: Any) -> dict[_Path, Mapping[Any, Any]]:
    """All that may be a model's state dict."""
    return {
        path: node
        for path, node in _walk(tree, ())
        if isinstance(node, Mapping) and any(isinstance(child, StoredTensor) for _, child in _children(node))
    }


def _find_model(candidates: Mapping[_Path, Any], title: str, key: str | None) -> _Path:
    """What a key is called decides nothing: a teacher may be under `model`."""
    if not candidates:
        raise CheckpointError(f"{title} holds no model's tensors. Pass the folder or the file that has the weights.")
    models = [path for path, node in candidates.items() if any(map(_may_be_trained, node.values()))] or list(candidates)
    chosen = models if key is None else [path for path in candidates if ".".join(path) == key]
    if len(chosen) != 1:
        keys = quoted(".".join(path) for path in models)
        raise CheckpointError(f"{title} has tensors under {keys}. Say which is the model with --key.")
    return chosen[0]


def _may_be_trained(value: Any) -> bool:
    """Unlike a counter, a best score or a generator's state."""
    if not isinstance(value, StoredTensor):
        return False
    shape, dtype = value.spec
    return shape != () and (dtype.is_floating_point or dtype.is_complex)


def _unflattened(flat: Mapping[str, Any]) -> dict[str, Any]:
    """With `flatten_optimizer_state_dict`, the keys are state.<name>.<field> and param_groups.<name>.<option>."""
    sections: dict[str, dict[str, dict[str, Any]]] = {"state": defaultdict(dict), "param_groups": defaultdict(dict)}
    for key, value in flat.items():
        section, _, rest = key.partition(".")
        name, _, field = rest.rpartition(".")
        sections[section][name][field] = value
    groups: dict[str, dict[str, Any]] = {}
    for name, options in sections["param_groups"].items():
        options.pop("param_names", None)
        groups.setdefault(repr(sorted(storable(options).items())), {**options, "params": []})["params"].append(name)
    return {"state": sections["state"], "param_groups": list(groups.values())}
