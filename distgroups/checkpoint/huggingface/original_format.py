"""The format that `save_pretrained` writes, in which some models' tensors have other names and shapes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from distgroups.backends import LiveModel
from distgroups.backends.libraries.transformers_internals import Conversions, KeyTarget
from distgroups.base.errors import CheckpointError
from distgroups.base.text import bullets, by_reason
from distgroups.catalog import Catalog
from distgroups.checkpoint.format.tensor_files import Specs, TensorSpec
from distgroups.checkpoint.huggingface.keys import alias_finder, all_items
from distgroups.checkpoint.stored.source import Source
from distgroups.sharding.pieces import Shape
from distgroups.sharding.tiles import Tiling, invert
from distgroups.sharding.tracing import UntraceableError


class StoredWeights(NamedTuple):
    """What the weight files of a save hold."""

    specs: Specs
    tilings: dict[str, Tiling]  # by name, for each tensor that is not stored as it is


def plan_reading(catalog: Catalog, live: LiveModel, stored: Source, base_prefix: str) -> dict[str, Tiling]:
    """How `from_pretrained` would make the model's tensors of the stored ones, for each that it converts."""
    conversions = Conversions.of(live)
    if conversions is None:
        return {}
    shapes = {key: spec.shape for key, spec in stored.specs.items()}
    find_alias = alias_finder(catalog, base_prefix)
    targets_by_name: dict[str, dict[str, KeyTarget]] = defaultdict(dict)
    for key, target in conversions.targets(shapes).items():
        alias = find_alias(target.name)
        if alias is not None and (target.converter is not None or alias != find_alias(key)):
            targets_by_name[alias][key] = target._replace(name=alias)
    if not targets_by_name:
        return {}
    own_shapes = shapes_by_alias(catalog)
    own_names = {key: find_alias(key) for targets in targets_by_name.values() for key in targets}
    fit_as_they_are = all(name is not None and own_shapes[name] == shapes[key] for key, name in own_names.items())
    # They may fit both ways, as a square matrix that is stored transposed does. Then the other keys decide.
    if fit_as_they_are and (stored.is_in_memory or set(conversions.original_keys(shapes).values()) != set(shapes)):
        return {}

    tilings = {}
    refused = []
    for name, its_targets in targets_by_name.items():
        try:
            tilings.update(conversions.convert(name, its_targets, shapes))
        except UntraceableError as error:
            refused.append((name, str(error)))
    if refused:
        raise CheckpointError(
            f"{stored.title} is in transformers' original format, and these cannot be made of its tensors:"
            f"{bullets(by_reason(refused))}Nothing was loaded. "
            "If from_pretrained opens it, do that once and write the model with distgroups.save."
        )
    return tilings


def has_converted(names: Sequence[str], live: LiveModel) -> bool:
    """Whether the original format has any of these names under another key."""
    conversions = Conversions.of(live)
    return conversions is not None and any(key != name for name, key in conversions.original_keys(names).items())


def plan_writing(catalog: Catalog, live: LiveModel, weights: Specs) -> StoredWeights:
    """The tensors that `save_pretrained` would make of the weights."""
    conversions = Conversions.of(live)
    if conversions is None:
        raise CheckpointError(
            f"original_format=True is for models of transformers 5 or later, and this is a {live.root.cls.__name__}. "
            "Leave it out."
        )
    kept_aliases = {item.name: conversions.kept_alias(item.aliases) for item in all_items(catalog)}
    names = {kept_aliases.get(name, name): name for name in weights}  # by the alias that is stored
    shapes: dict[str, Shape] = {alias: weights[name].shape for alias, name in names.items()}
    try:
        stored = conversions.revert(shapes)
    except UntraceableError as error:
        raise _cannot_write(error.key, str(error)) from error

    inverses = invert(stored)
    for alias, name in names.items():
        if alias not in inverses or sum(tile.target.numel for tile in inverses[alias].tiles) != weights[name].numel:
            raise _cannot_write(alias, "its conversion does not keep each element once")
    specs = {}
    for key, tiling in stored.items():
        parts = [names[alias] for alias in tiling.source_shapes]
        if len({weights[name].dtype for name in parts}) > 1:
            raise _cannot_write(parts[0], "it would be joined with a tensor of another dtype")
        specs[key] = TensorSpec(tiling.shape, weights[parts[0]].dtype)
    tilings = {name: inverses[alias] for alias, name in names.items()}
    return StoredWeights(specs, {name: tiling for name, tiling in tilings.items() if not tiling.is_just(name)})


def shapes_by_alias(catalog: Catalog) -> dict[str, Shape]:
    return {alias: item.shape for item in all_items(catalog) for alias in item.aliases}


def _cannot_write(name: str, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{name} cannot be written in transformers' original format: {reason}. Save without original_format=True."
    )
