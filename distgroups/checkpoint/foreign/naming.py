"""Give what a reader has found one name for each tensor, and the manifest that a save would have written."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch

from distgroups.backends import LiveModel
from distgroups.backends.libraries import transformers_internals
from distgroups.backends.models.module_state import EXTRA_STATE
from distgroups.backends.optimizers.adapter import MEMBER_KEYS
from distgroups.base.errors import CheckpointError
from distgroups.base.text import name_list
from distgroups.catalog import Buffer, Catalog, Entry
from distgroups.catalog.entry import FrozenDict, Registration
from distgroups.checkpoint.foreign.contents import Contents, Request, storable, with_tensors_read, without_wrappers
from distgroups.checkpoint.foreign.pickles import StandIn
from distgroups.checkpoint.foreign.torch_optimizers import class_of, describe_state
from distgroups.checkpoint.format import values
from distgroups.checkpoint.format.manifest import (
    FORMAT_VERSION,
    Manifest,
    ParamState,
    SavedGroup,
    SavedOptimizer,
    SavedScheduler,
)
from distgroups.checkpoint.huggingface.keys import alias_finder
from distgroups.checkpoint.huggingface.peft_format import peft_key
from distgroups.checkpoint.state.optimizer_state import state_key
from distgroups.checkpoint.state.saved_options import describe_options
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.checkpoint.stored.source import Source
from distgroups.checkpoint.stored.tensors import StoredTensor

UNKNOWN_CLASS = "an optimizer of unknown class"
_NO_SAVE = "0" * 12  # in place of an id, which every rank would draw anew
_PEFT_PREFIX = "base_model."


def name_contents(contents: Contents, request: Request, title: str) -> Checkpoint:
    state_dict = {without_wrappers(str(key)): value for key, value in contents.weights.items()}
    state_dict = _with_adapter_names(state_dict, contents)
    tensors = {key: value for key, value in state_dict.items() if isinstance(value, StoredTensor)}
    keys = _keys_of_members(contents, tensors, request, title)
    aliases = _find_ties(tensors, set(keys.values()))
    weights = {key: tensors[key] for key in aliases}
    canonical = {alias: key for key, names in aliases.items() for alias in names}

    state_tensors: dict[str, StoredTensor] = {}
    states: dict[str, ParamState] = {}
    groups = []
    unread_options: set[str] = set()
    for group in contents.groups:
        members = {canonical[keys[name]]: member for name, member in group.members.items()}
        members = {key: member for key, member in members.items() if key not in states}  # as a tie between stages is
        for key, member in members.items():
            states[key], by_field = describe_state(key, weights[key], member, title)
            state_tensors.update({state_key(key, field): tensor for field, tensor in by_field.items()})
        if members:
            fields = {field for member in members.values() for field in member.state}
            options = {option: value for option, value in group.options.items() if option not in MEMBER_KEYS}
            name = request.optimizer_class or class_of(fields, options) or UNKNOWN_CLASS
            stored = storable(options)
            groups.append(SavedGroup(optimizer_class=name, names=list(members), **describe_options(stored)))
            unread_options.update(options.keys() - stored.keys())

    catalog = _make_catalog(weights, aliases, states)
    entries, unreadable = _encode_entries(state_dict, weights, title)
    manifest = Manifest(
        version=FORMAT_VERSION,
        id=_NO_SAVE,
        files=[],
        configs={},
        catalog=json.loads(catalog.to_json()),
        plan=None,
        digests={},
        trainable_only=contents.lacks_frozen or _may_lack_frozen(canonical, request.catalog),
        optimizer=SavedOptimizer(groups=groups, state=states) if groups else None,
        optimizer_files=[],
        optimizer_digests={},
        schedulers=[SavedScheduler(steps=steps) for steps in _scheduler_steps(contents, request)],
        extra=contents.extra,
        converted_from=contents.kind,
        entries=entries,
    )
    return Checkpoint(
        weights=Source(title, weights),
        manifest=manifest,
        optimizer_state=Source(title, state_tensors),
        written_by=contents.kind,
        unread=[*contents.left_out, *sorted(f"the option {one}" for one in unread_options), *unreadable],
    )


def _with_adapter_names(state_dict: Mapping[str, Any], contents: Contents) -> dict[str, Any]:
    """PEFT drops the adapter's name from its keys, and the optimizer has kept it."""
    stepped = (without_wrappers(name).removeprefix("module.") for group in contents.groups for name in group.members)
    full_names = {peft_key(name): name for name in stepped if name.startswith(_PEFT_PREFIX) and name not in state_dict}
    return {full_names.get(key, key): value for key, value in state_dict.items()}


def _keys_of_members(
    contents: Contents, keys: Mapping[str, StoredTensor], request: Request, title: str
) -> dict[str, str]:
    """An optimizer's names may have DDP's prefix where the weights do not, or be another name of a tie."""
    catalog = request.catalog
    by_bare_name = {key.removeprefix("module."): key for key in keys} | {key: key for key in keys}
    if request.model is not None and catalog is not None:
        find_alias = alias_finder(catalog, transformers_internals.base_prefix(LiveModel(request.model)))
        for key in keys:
            alias = find_alias(key)
            if alias is not None and alias in catalog:
                for name in catalog[alias].aliases:
                    by_bare_name.setdefault(name, key)
    found = {}
    unknown: list[str] = []
    for name in (name for group in contents.groups for name in group.members):
        bare_name = without_wrappers(name)
        stored = by_bare_name.get(bare_name) or by_bare_name.get(bare_name.removeprefix("module."))
        if stored is None:
            unknown.append(name)
        else:
            found[name] = stored
    if unknown:
        remedy = "Pass the model that was trained."
        if catalog is None:
            remedy = "If they are tied or stored in another form, pass --model."
        raise CheckpointError(
            f"The optimizer in {title} has {name_list(unknown)}, and the weights do not. {remedy} "
            "If it is another model's, choose with --optimizer-key. --no-optimizer converts the weights alone."
        )
    return found


def _find_ties(tensors: Mapping[str, StoredTensor], stepped: set[str]) -> dict[str, list[str]]:
    """All the names of each tensor, by the first. Those that are empty or were stepped apart are no tie."""
    names_by_tensor = defaultdict(list)
    for key, tensor in tensors.items():
        names_by_tensor[tensor].append(key)
    aliases = {}
    for tensor, names in names_by_tensor.items():
        if len(stepped.intersection(names)) > 1 or tensor.spec.numel == 0:
            aliases.update({name: [name] for name in names})
        else:
            aliases[names[0]] = names
    return aliases


def _scheduler_steps(contents: Contents, request: Request) -> list[int]:
    if not request.with_optimizer:
        return []
    if request.scheduler_steps is not None:
        return [request.scheduler_steps] * max(1, len(contents.scheduler_steps))
    return contents.scheduler_steps


def _may_lack_frozen(stored: Collection[str], catalog: Catalog | None) -> bool:
    """Without the model, only a PEFT model's keys hint at it."""
    if catalog is None:
        return all(key.startswith(_PEFT_PREFIX) for key in stored)
    return any(not entry.trainable and not any(alias in stored for alias in entry.aliases) for entry in catalog)


def _make_catalog(
    weights: Mapping[str, StoredTensor], aliases: Mapping[str, list[str]], states: Collection[str]
) -> Catalog:
    """A load takes only the ties from it. Without the model, a float buffer cannot be told from a frozen parameter."""
    entries = []
    buffers = []
    for key, tensor in weights.items():
        shape, dtype = tensor.spec
        if key in states or dtype.is_floating_point:
            uses = tuple(Registration(alias, "other", None, None, ()) for alias in aliases[key])
            trainable = key in states or not states
            entries.append(Entry(uses, shape, dtype, trainable, "other", None, None, FrozenDict(), "converted"))
        else:
            buffers.append(Buffer(tuple(aliases[key]), shape, dtype, persistent=True))
    return Catalog(tuple(entries), tuple(buffers))


def _encode_entries(
    state_dict: Mapping[str, Any], weights: dict[str, StoredTensor], title: str
) -> tuple[dict[str, Any], list[str]]:
    """What is no tensor, and the keys of the extra state that cannot be stored. The tensors inside join `weights`."""
    entries = {}
    left_out = []
    for key, value in state_dict.items():
        if isinstance(value, StoredTensor):
            continue
        inside: dict[str, torch.Tensor] = {}
        try:
            entries[key] = values.encode(with_tensors_read(value), key, inside)
        except values.UnstorableError as error:
            if not key.endswith(EXTRA_STATE):
                what = value.title if isinstance(value, StandIn) else type(value).__name__
                raise CheckpointError(
                    f"In {title}, {key} holds more than tensors and plain data: it is made by {what}. "
                    "Load it with the tool that wrote it, and call distgroups.save."
                ) from error
            left_out.append(key)
        else:
            weights.update({its_key: StoredTensor.in_memory(tensor) for its_key, tensor in inside.items()})
    return entries, left_out
