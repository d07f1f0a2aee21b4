"""PEFT's adapter folders: the files that a save adds for PEFT, and reading those that PEFT wrote."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from distgroups.backends import LiveModel, peft_models
from distgroups.base.errors import CheckpointError, warn
from distgroups.base.text import name_list
from distgroups.catalog import Buffer, Catalog, Entry
from distgroups.checkpoint import model_state, names
from distgroups.checkpoint.model_state import ShardedItem
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.sharding.ranks import Ranks
from distgroups.sharding.tiles import Tile, Tiling

# They change what an adapter computes, and no tensor's name or shape shows them.
_SCALING_SETTINGS = ("lora_alpha", "alpha_pattern", "use_rslora")
# How PEFT drops the adapter's name from a tensor's. The first that matches applies.
_ADAPTER_SEGMENTS = (
    re.compile(r"(?<=\.lora_magnitude_vector)\.[^.]+\.weight$"),
    re.compile(r"\.modules_to_save\.[^.]+"),
    re.compile(r"\.(?!base_layer\.|original_module\.)[^.]+(?=\.(weight|bias)$)"),
    re.compile(r"\.(?!weight$|bias$)[^.]+$"),
)


class AdapterFiles(NamedTuple):
    """What a save writes for `PeftModel.from_pretrained`."""

    items: list[ShardedItem]  # under PEFT's keys
    names: dict[str, str]  # the model's name for each key
    config: str


def plan_adapter(catalog: Catalog, live: LiveModel, ranks: Ranks) -> AdapterFiles | None:
    """Collective. The first rank decides, since what PEFT stores depends on the files that it finds."""
    keys, config = {}, ""
    with ranks.fail_at_next_collective():
        if ranks.is_first:
            try:
                keys = peft_models.adapter_keys(live, with_embeddings=True)
                config = json.dumps(peft_models.adapter_config(live), indent=2, sort_keys=True)
                _items_of(keys, catalog, live)
            except (peft_models.ComputedAdapterError, CheckpointError, TypeError) as error:
                warn(f"{names.ADAPTER_WEIGHTS} is not written: {error}. distgroups.load reads the checkpoint.")
                keys = {}
    keys, config = ranks.broadcast([keys, config])
    if not keys:
        return None
    in_adapter = set(keys.values())
    beyond = [entry.name for entry in catalog if entry.trainable and in_adapter.isdisjoint(entry.aliases)]
    if beyond and ranks.is_first:
        warn(
            f"{name_list(beyond)} are trained, but are no part of the active adapter, so PEFT will not load them. "
            "distgroups.load does. To make a layer part of the adapter, list it in modules_to_save."
        )
    return AdapterFiles(_items_of(keys, catalog, live), keys, config)


def _items_of(keys: Mapping[str, str], catalog: Catalog, live: LiveModel) -> list[ShardedItem]:
    canonical = {alias: item.name for item in _saved_items(catalog) for alias in item.aliases}
    unknown = [alias for alias in keys.values() if alias not in canonical]
    if unknown:
        raise CheckpointError(f"{name_list(unknown)} are no dense tensors")
    left_out = set(canonical.values()) - {canonical[alias] for alias in keys.values()}
    items = {item.key: item for item in model_state.model_items(catalog, live, left_out)}
    return [items[canonical[alias]]._replace(key=key) for key, alias in keys.items()]


def as_active_adapter(checkpoint: Checkpoint, catalog: Catalog, live: LiveModel) -> Checkpoint:
    """Tensors under PEFT's keys, as those of the model's active adapter. Any others are returned as they are."""
    try:
        keys = peft_models.adapter_keys(live, with_embeddings=False)
    except peft_models.ComputedAdapterError as error:
        if checkpoint.is_adapter:
            raise CheckpointError(f"{checkpoint.title} cannot be loaded: {error}. Load it with PEFT.") from error
        return checkpoint
    if not any(key in checkpoint.weights.specs and key != name for key, name in keys.items()):
        return checkpoint
    if checkpoint.adapter_config is not None and peft_models.rescales_on_load(keys, checkpoint.adapter_config):
        raise CheckpointError(
            f"{checkpoint.title} adapts a MultiheadAttention and is from before PEFT 0.22, so its values need scaling. "
            "Load it with PEFT before wrapping."
        )
    return _renamed(checkpoint, catalog, keys)


def as_cataloged_adapter(checkpoint: Checkpoint, catalog: Catalog) -> Checkpoint:
    """As `as_active_adapter`, with no model to ask. Of several adapters, the trainable one is meant."""
    aliases = {alias for item in _saved_items(catalog) for alias in item.aliases}
    trainable = {alias for entry in catalog if entry.trainable for alias in entry.aliases}
    candidates = defaultdict(list)
    for alias in sorted(aliases):
        candidates[peft_key(alias)].append(alias)
    keys = {}
    for key in checkpoint.weights.specs:
        if key in candidates and key not in aliases:
            meant = [alias for alias in candidates[key] if alias in trainable] or candidates[key]
            if len(meant) > 1:
                raise CheckpointError(f"The key {key} could mean {' or '.join(meant)}. Catalog one adapter.")
            keys[key] = meant[0]
    return _renamed(checkpoint, catalog, keys) if keys else checkpoint


def peft_key(name: str) -> str:
    """The key under which PEFT would store this tensor, if it is an adapter's."""
    pattern = next((pattern for pattern in _ADAPTER_SEGMENTS if pattern.search(name)), None)
    return name if pattern is None else pattern.sub("", name, count=1)


def renaming_tilings(checkpoint: Checkpoint, keys: Mapping[str, str]) -> dict[str, Tiling]:
    """`keys` has a name for each key. PEFT stores some biases under two keys, and a tiling then reads both."""
    specs = checkpoint.weights.specs
    tiles = defaultdict(list)
    for key, name in keys.items():
        if key in specs:
            tiles[name].append(Tile.whole(key, specs[key].shape))
    return {name: Tiling(its_tiles[0].target.frame, its_tiles) for name, its_tiles in tiles.items()}


def _renamed(checkpoint: Checkpoint, catalog: Catalog, keys: Mapping[str, str]) -> Checkpoint:
    renamed = Checkpoint.of(checkpoint.weights.retiled(renaming_tilings(checkpoint, keys)))
    renamed.is_adapter = True
    renamed.adapter_config = checkpoint.adapter_config
    wanted = {*keys.values(), *(entry.name for entry in catalog if entry.trainable)}
    renamed.left_out = frozenset(item.name for item in _saved_items(catalog) if wanted.isdisjoint(item.aliases))
    return renamed


def warn_of_other_scaling(checkpoint: Checkpoint, live: LiveModel) -> None:
    if checkpoint.adapter_config is None or not peft_models.is_peft_model(live):
        return
    saved, current = checkpoint.adapter_config, peft_models.adapter_config(live)
    differences = [
        f"{setting} is {saved[setting]} there and {current[setting]} in the model"
        for setting in _SCALING_SETTINGS
        if setting in saved and setting in current and (saved[setting] or None) != (current[setting] or None)
    ]
    if differences:
        warn(
            f"The adapter in {checkpoint.title} is scaled otherwise than the model's: {'; '.join(differences)}. "
            "The outputs will differ. Build the model with the folder's PeftConfig."
        )


def _saved_items(catalog: Catalog) -> list[Entry | Buffer]:
    return [*catalog.entries, *(buffer for buffer in catalog.buffers if buffer.persistent)]
