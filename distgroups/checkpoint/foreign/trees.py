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
from distgroups.checkpoint.foreign.naming import name_contents
from distgroups.checkpoint.foreign.positions import Positions
from distgroups.checkpoint.foreign.torch_optimizers import is_optimizer_state, read_groups
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.checkpoint.stored.tensors import StoredTensor
from distgroups.sharding.pieces import Shape

_Path = tuple[str, ...]


def open_tree(tree: Any, kind: str, title: str, request: Request) -> Checkpoint:
    contents = Contents(kind)
    with expecting("a state dict", title):
        candidates = _candidates(tree)
        model_path = _find_model(candidates, title, request.key)
        optimizers, schedulers = {}, {}
        for path, value in _parts(tree, model_path):
            name = ".".join(path)
            if path == model_path:
                contents.weights.update(value)
            elif not model_path and (isinstance(value, StoredTensor) or name.endswith(EXTRA_STATE)):
                contents.weights[name] = value
            elif _is_optimizer(value):
                optimizers[name] = value if is_optimizer_state(value) else _unflattened(value)
            elif _is_scheduler(value):
                schedulers[name] = value
            else:
                contents.add_extra({name: value})
        chosen = set(schedulers)
        if request.with_optimizer:
            rivals = _rivals(candidates, model_path, contents.weights)
            chosen = choose_parts(list(optimizers), list(schedulers), rivals, request.optimizer_keys, title)
            contents.left_out += [name for name in optimizers | schedulers if name not in chosen]
            state_dicts = [state for name, state in optimizers.items() if name in chosen]
            contents.groups = read_groups(state_dicts, Positions(request), title)
        for name, state in schedulers.items():
            if name in chosen:
                contents.add_scheduler(name, state)
    return name_contents(contents, request, title)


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


def _is_optimizer(value: Any) -> bool:
    is_flattened = isinstance(value, Mapping) and any(str(key).startswith("param_groups.") for key in value)
    return is_flattened or is_optimizer_state(value)


def _is_scheduler(value: Any) -> bool:
    """The dict that has the model's state dict may have a `last_epoch` too."""
    if scheduler_steps(value) is None:
        return False
    return not any(isinstance(child, Mapping) and any(map(_may_be_trained, child.values())) for child in value.values())


def _walk(node: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    """Each value, and then those inside it. An optimizer, a scheduler and a module's extra state are one value each."""
    yield path, node
    if not isinstance(node, Mapping | list) or _is_optimizer(node):
        return
    if not path or not (_is_scheduler(node) or path[-1].endswith(EXTRA_STATE)):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _walk(child, (*path, str(key)))


def _parts(tree: Any, model_path: _Path) -> list[tuple[_Path, Any]]:
    """The tree, taken apart only as far as is needed to reach the model, the optimizers and the schedulers."""
    states = [path for path, node in _walk(tree) if _is_optimizer(node) or _is_scheduler(node)]
    reached = [model_path, *(path for path in states if not model_path or path[: len(model_path)] != model_path)]
    taken_apart = {(), *(path[:end] for path in reached for end in range(len(path)))}
    return [(path, node) for path, node in _walk(tree) if path not in taken_apart and path[:-1] in taken_apart]


def _candidates(tree: Any) -> dict[_Path, Mapping[Any, Any]]:
    """All that may be a model's state dict."""
    with_tensors = {path[:-1] for path, node in _walk(tree) if isinstance(node, StoredTensor)}
    return {path: node for path, node in _walk(tree) if path in with_tensors and isinstance(node, Mapping)}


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
