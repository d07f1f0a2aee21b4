"""The state-dict entries that are not plain tensors in a catalog: quantization scales, extra state, sparse buffers."""

from __future__ import annotations

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from distgroups.backends import LiveModel, module_state
from distgroups.backends.module_state import EXTRA_STATE, ModuleEntry
from distgroups.base.errors import CheckpointError
from distgroups.base.text import Problem, bullets, by_reason, name_list
from distgroups.checkpoint.format import values
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.sharding.pieces import as_bytes


class EncodedEntries(NamedTuple):
    values: dict[str, Any]  # for the manifest, by key in the state dict
    tensors: dict[str, torch.Tensor]  # those inside the values, for the weight files
    left_out: list[Problem]  # extra state that cannot be stored


def live_entries(live: LiveModel) -> dict[str, ModuleEntry]:
    return module_state.module_entries(live) | sparse_buffers(live)


def sparse_buffers(live: LiveModel) -> dict[str, ModuleEntry]:
    return {
        name: ModuleEntry(ref.module, name.removesuffix(ref.attribute), ref.attribute, _coalesced(ref.tensor))
        for name, ref in live.buffers.items()
        if ref.persistent and ref.tensor.layout != torch.strided
    }


def _coalesced(tensor: torch.Tensor) -> torch.Tensor:
    """So that equal buffers have equal digests."""
    return tensor.coalesce() if tensor.is_sparse else tensor


def of_frozen_weights(entries: Mapping[str, ModuleEntry], frozen: Collection[str]) -> set[str]:
    """The entries that only say how to read a frozen weight, or hold one that is no parameter at all."""
    keys = set()
    for key, entry in entries.items():
        is_packed = module_state.has_packed_weight(entry.module)
        if not entry.local_key.endswith(EXTRA_STATE) and (is_packed or f"{entry.prefix}weight" in frozen):
            keys.add(key)
    return keys


def encode_entries(entries: Mapping[str, ModuleEntry]) -> EncodedEntries:
    """`get_extra_state()` may return anything, which only a save must refuse. Any other entry is part of a weight."""
    encoded = EncodedEntries({}, {}, [])
    refusals: list[Problem] = []
    for key, entry in entries.items():
        tensors: dict[str, torch.Tensor] = {}
        try:
            encoded.values[key] = values.encode(entry.value, key, tensors)
        except values.UnstorableError as error:
            problems = encoded.left_out if entry.local_key.endswith(EXTRA_STATE) else refusals
            problems.append(Problem(key, str(error)))
        else:
            encoded.tensors.update(tensors)
    if refusals:
        raise CheckpointError(
            f"The model's state dict has entries that safetensors cannot store:{bullets(by_reason(refusals))}"
            "Its weights would be wrong without them. Save before quantizing, or pass trainable_only=True."
        )
    return encoded


def require_all_encoded(encoded: EncodedEntries) -> None:
    if encoded.left_out:
        raise CheckpointError(
            f"What get_extra_state() returns cannot be stored without pickle:{bullets(by_reason(encoded.left_out))}"
            "Return tensors, arrays, numbers, text and bytes, in lists, tuples and dicts."
        )


@dataclass(frozen=True)
class EntriesPlan:
    """Which of a checkpoint's entries a load gives back to their modules."""

    live: dict[str, ModuleEntry]
    saved: dict[str, Any]  # encoded, for the keys that both sides have
    missing: list[str]
    unexpected: list[str]

    @property
    def tensor_keys(self) -> list[str]:
        return [key for data in self.saved.values() for key in values.tensor_keys(data)]


def plan_entries(live: dict[str, ModuleEntry], checkpoint: Checkpoint) -> EntriesPlan:
    # Another writer's files can hold only those entries that are a tensor.
    stored = {key: {"type": "tensor", "key": key} for key in live if key in checkpoint.weights.specs}
    stored |= checkpoint.entries
    left_out = set() if checkpoint.manifest is None else set(checkpoint.manifest.entries_left_out)
    if checkpoint.is_adapter or checkpoint.left_out:
        left_out |= of_frozen_weights(live, checkpoint.left_out)
    plan = EntriesPlan(
        live=live,
        saved={key: data for key, data in stored.items() if key in live},
        missing=[key for key in live if key not in stored and key not in left_out],
        unexpected=[key for key in stored if key not in live],
    )
    values.require_classes(list(plan.saved.values()))
    lost = [key for key in plan.tensor_keys if key not in checkpoint.weights.specs]
    if lost:
        raise CheckpointError(f"{checkpoint.title} lacks {name_list(lost)}. Pass the whole checkpoint.")
    return plan


def missing_beside(plan: EntriesPlan, loaded_names: Iterable[str]) -> list[str]:
    """The missing entries of the modules that have a tensor loaded."""
    owners = {name.rpartition(".")[0] for name in loaded_names}
    return [key for key in plan.missing if plan.live[key].prefix.removesuffix(".") in owners]


def restore_entries(plan: EntriesPlan, checkpoint: Checkpoint) -> None:
    _give_to_modules(plan, plan.saved, checkpoint.weights.read)


@contextlib.contextmanager
def undone_on_error(plan: EntriesPlan) -> Iterator[None]:
    """If the block raises, the modules get back the entries that they had, as far as they will take them."""
    before = encode_entries({key: plan.live[key] for key in plan.saved})
    tensors = {key: tensor.to("cpu", copy=True) for key, tensor in before.tensors.items()}
    try:
        yield
    except Exception:
        with contextlib.suppress(CheckpointError):
            _give_to_modules(plan, before.values, tensors.__getitem__)
        raise


@torch.no_grad()
def _give_to_modules(plan: EntriesPlan, encoded: Mapping[str, Any], read_tensor: Callable[[str], torch.Tensor]) -> None:
    by_module: dict[torch.nn.Module, list[str]] = defaultdict(list)
    for key in encoded:
        by_module[plan.live[key].module].append(key)
    for module, keys in by_module.items():
        current = {}
        saved = {}
        for key in keys:
            entry = plan.live[key]
            value = _decode_beside(entry, key, encoded[key], read_tensor)
            if isinstance(entry.value, torch.Tensor) and entry.value.layout != torch.strided:
                setattr(module, entry.local_key, value.to(entry.value.device, entry.value.dtype))
            else:
                current[entry.local_key] = entry.value
                saved[entry.local_key] = value
        try:
            if saved:
                module_state.restore_entries(module, current, saved)
        except Exception as error:
            raise CheckpointError(
                f"A {type(module).__name__} refuses the saved {name_list(keys)}: {error!r}. "
                "Build it as it was when it was saved."
            ) from error


def _decode_beside(entry: ModuleEntry, key: str, data: Any, read_tensor: Callable[[str], torch.Tensor]) -> Any:
    """A module may keep its extra state as it is given. So each tensor goes to the device of the one it replaces."""
    present: dict[str, torch.Tensor] = {}
    if entry.local_key.endswith(EXTRA_STATE):
        present = encode_entries({key: entry}).tensors
    devices = {its_key: tensor.device for its_key, tensor in present.items()}
    return values.decode(data, lambda its_key: read_tensor(its_key).to(devices.get(its_key, "cpu")))


def ignored_entries(plan: EntriesPlan, checkpoint: Checkpoint, live: LiveModel) -> list[str]:
    """After a load: the entries that the modules do not report as they were saved. Every rank must ask them."""
    if not plan.saved:
        return []
    entries = {key: entry for key, entry in module_state.module_entries(live).items() if key in plan.saved}
    now = encode_entries(entries)
    ignored = []
    for key in entries:
        data = plan.saved[key]
        keys = values.tensor_keys(data)
        is_alike = json.dumps(data) == json.dumps(now.values.get(key))
        if not is_alike or not all(_holds(now.tensors[one], checkpoint.weights.read(one)) for one in keys):
            ignored.append(key)
    return ignored


def _holds(live: torch.Tensor, saved: torch.Tensor) -> bool:
    return live.shape == saved.shape and torch.equal(as_bytes(live), as_bytes(saved.to(live)))
