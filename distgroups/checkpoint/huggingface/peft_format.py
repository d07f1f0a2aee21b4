"""PEFT's adapter folders: the files that a save adds for PEFT, and reading those that PEFT wrote."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from distgroups.backends import LiveModel
from distgroups.backends.libraries import peft_internals
from distgroups.base.errors import CheckpointError, warn
from distgroups.base.text import name_list
from distgroups.catalog import Catalog
from distgroups.checkpoint.format import names
from distgroups.checkpoint.huggingface.keys import saved_items
from distgroups.checkpoint.split.agreement import WholeState
from distgroups.checkpoint.state.inventory import require_storable
from distgroups.checkpoint.state.job import State, Weight
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.tiles import Tile, Tiling

# How PEFT drops the adapter's name from a tensor's. The first that matches applies.
_ADAPTER_SEGMENTS = (
    re.compile(r"(?<=\.lora_magnitude_vector)\.[^.]+\.weight$"),
    re.compile(r"\.modules_to_save\.[^.]+"),
    re.compile(r"\.(?!base_layer\.|original_module\.)[^.]+(?=\.(weight|bias)$)"),
    re.compile(r"\.(?!weight$|bias$)[^.]+$"),
)


class PeftFiles(NamedTuple):
    """What a save writes for `PeftModel.from_pretrained`."""

    weights: dict[str, Weight]  # under PEFT's keys
    names: dict[str, str]  # the model's name for each key
    config: str


def plan_peft_files(whole: WholeState, ranks: Ranks) -> PeftFiles | None:
    """Collective. The first rank decides, since what PEFT stores depends on the files that it finds."""
    keys: dict[str, str] = {}
    config = ""
    with ranks.fail_at_next_collective():
        if ranks.is_first:
            try:
                keys, config = _adapter_of(whole)
            except (peft_internals.ComputedAdapterError, CheckpointError, TypeError) as error:
                warn(f"{names.ADAPTER_WEIGHTS} is not written: {error}. distgroups.load reads the checkpoint.")
    keys, config = ranks.broadcast([keys, config])
    return PeftFiles(_weights_of(keys, whole.state), keys, config) if keys else None


def _adapter_of(whole: WholeState) -> tuple[dict[str, str], str]:
    """The model's name for each of PEFT's keys, and the text of the config."""
    live = whole.state.live
    if not whole.agreement.view.has_whole_model:
        raise CheckpointError("no rank has the whole model. Load this checkpoint into a whole one, and save that")
    keys = peft_internals.adapter_keys(live, with_embeddings=True)
    config = json.dumps(peft_internals.adapter_config(live), indent=2, sort_keys=True)
    _weights_of(keys, whole.state)
    in_adapter = set(keys.values())
    beyond = [entry.name for entry in whole.state.catalog if entry.trainable and in_adapter.isdisjoint(entry.aliases)]
    if keys and beyond:
        warn(
            f"{name_list(beyond)} are trained, but are no part of the active adapter, so PEFT will not load them. "
            "distgroups.load does. To make a layer part of the adapter, list it in modules_to_save."
        )
    return keys, config


def _weights_of(keys: Mapping[str, str], state: State) -> dict[str, Weight]:
    by_alias = {ref.name: weight for weight in state.weights.values() for ref in weight.refs}
    unknown = [alias for alias in keys.values() if alias not in by_alias]
    if unknown:
        raise CheckpointError(f"{name_list(unknown)} are no dense tensors")
    weights = {key: by_alias[alias] for key, alias in keys.items()}
    require_storable(weights)
    return weights


def as_active_adapter(checkpoint: Checkpoint, catalog: Catalog, live: LiveModel) -> Checkpoint:
    """Tensors under PEFT's keys, as those of the model's active adapter. Any others are returned as they are."""
    try:
        keys = peft_internals.adapter_keys(live, with_embeddings=False)
    except peft_internals.ComputedAdapterError as error:
        if checkpoint.is_adapter:
            raise CheckpointError(f"{checkpoint.title} cannot be loaded: {error}. Load it with PEFT.") from error
        return checkpoint
    if not any(key in checkpoint.weights.specs and key != name for key, name in keys.items()):
        return checkpoint
    if checkpoint.adapter_config is not None and peft_internals.rescales_on_load(keys, checkpoint.adapter_config):
        raise CheckpointError(
            f"{checkpoint.title} adapts a MultiheadAttention and is from before PEFT 0.22, so its values need scaling. "
            "Load it with PEFT before wrapping."
        )
    trainable = [name for name, ref in live.parameters.items() if ref.tensor.requires_grad]
    return _renamed(checkpoint, catalog, keys, trainable)


def as_cataloged_adapter(checkpoint: Checkpoint, catalog: Catalog) -> Checkpoint:
    """As `as_active_adapter`, with no model to ask. Of several adapters, the trainable one is meant."""
    aliases = {alias for item in saved_items(catalog) for alias in item.aliases}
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
    return _renamed(checkpoint, catalog, keys, trainable) if keys else checkpoint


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


def _renamed(checkpoint: Checkpoint, catalog: Catalog, keys: Mapping[str, str], trainable: Iterable[str]) -> Checkpoint:
    wanted = {*keys.values(), *trainable}
    return Checkpoint(
        weights=checkpoint.weights.retiled(renaming_tilings(checkpoint, keys)),
        is_adapter=True,
        adapter_config=checkpoint.adapter_config,
        left_out=frozenset(item.name for item in saved_items(catalog) if wanted.isdisjoint(item.aliases)),
    )


def require_same_scaling(checkpoint: Checkpoint, live: LiveModel) -> None:
    """The same tensors give other outputs under another scale."""
    saved = {} if checkpoint.manifest is None else checkpoint.manifest.adapter_scaling
    if checkpoint.adapter_config is not None and peft_internals.is_peft_model(live):
        saved = {peft_internals.active_adapter(live): peft_internals.scaling_of(checkpoint.adapter_config)}
    current = peft_internals.scaling_by_adapter(live) if saved else {}
    differences = [
        f"{setting} is {saved[adapter][setting]} there and {value} in the model"
        for adapter, settings in current.items()
        for setting, value in settings.items()
        if saved.get(adapter, {}).get(setting, value) != value
    ]
    if differences:
        raise CheckpointError(
            f"The adapter in {checkpoint.title} is scaled otherwise than the model's: {'; '.join(differences)}. "
            "Build the model with the saved settings. To change the scale on purpose, call set_scale on its layers "
            "after the load. Nothing was loaded."
        )
