"""A `PipelineModule` stores each layer in a file of its own, and a tied layer under its number and not its name."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from distgroups.base.errors import CheckpointError
from distgroups.checkpoint.foreign.contents import Contents, Member
from distgroups.checkpoint.foreign.pickles import read_archive
from distgroups.checkpoint.storage.interface import Storage
from distgroups.checkpoint.storage.locations import FileLocation
from distgroups.checkpoint.stored.digests import stored_digests
from distgroups.checkpoint.stored.source import Source
from distgroups.checkpoint.stored.tensors import StoredTensor
from distgroups.sharding.checksum import LATEST

_LAYER_FILE = re.compile(r"layer_(?P<layer>\d+)(-model_(?P<slice>\d+))?-model_states\.pt")
_TIED = re.compile(r"(?P<module>tied_modules\.[^.]+)\.(?P<rest>.+)")


def has_slices(file_names: Iterable[str]) -> bool:
    """Whether tensor parallelism has cut the layers. With no layers at all, nothing can be told."""
    layers = list(filter(None, map(_LAYER_FILE.fullmatch, file_names)))
    return not layers or any(int(found["slice"] or 0) for found in layers)


def read_layers(folder: Storage) -> dict[str, Any]:
    files = {int(found["layer"]): found.string for found in map(_LAYER_FILE.fullmatch, folder.list_files()) if found}
    weights = {}
    for layer in sorted(files):
        state = read_archive(FileLocation(folder, files[layer]))
        weights.update({f"{layer}.{key}": value for key, value in state.items()})
    return weights


def name_tied_layers(contents: Contents, title: str) -> None:
    """The optimizer has a tied layer's name. Its files are those that no optimizer has by number, and that fit it."""
    members = {name: member for group in contents.groups for name, member in group.members.items()}
    tied: dict[str, dict[str, Member]] = defaultdict(dict)
    for found in filter(None, map(_TIED.fullmatch, members)):
        tied[found["module"]][found["rest"]] = members[found.string]
    trained_layers = {name.partition(".")[0] for name in members}
    unclaimed: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in contents.weights.items():
        layer, _, rest = key.partition(".")
        if layer not in trained_layers:
            unclaimed[layer][rest] = value

    for module, its_members in tied.items():
        copies = [layer for layer, state in unclaimed.items() if _fits(state, its_members)]
        first_key = next(iter(its_members))
        if _differ({layer: unclaimed[layer][first_key] for layer in copies}):
            raise CheckpointError(
                f"In {title}, any of the layers {', '.join(copies)} could be {module}, and they differ. "
                "Resume it once with DeepSpeed and call distgroups.save."
            )
        # Where it is only used through a forward_fn it has no file, and the master copies are all there is.
        state = {rest: member.master for rest, member in its_members.items() if member.master is not None}
        for layer in reversed(copies):
            state = {rest: contents.weights.pop(f"{layer}.{rest}") for rest in unclaimed.pop(layer)}
        contents.weights.update({f"{module}.{rest}": value for rest, value in state.items()})


def _fits(state: Mapping[str, Any], members: Mapping[str, Member]) -> bool:
    for rest, member in members.items():
        weight = state.get(rest)
        if not isinstance(weight, StoredTensor):
            return False
        moments = [value for value in member.state.values() if isinstance(value, StoredTensor) and value.spec.shape]
        if any(moment.spec.shape != weight.spec.shape for moment in moments[:1]):
            return False
        if member.master is not None and _differ({"master": member.master.to(weight.spec.dtype), "weight": weight}):
            return False
    return True


def _differ(tensors: Mapping[str, StoredTensor]) -> bool:
    digests = stored_digests(Source("the tied layers", tensors), tensors, LATEST)
    return len(set(digests.values())) > 1
