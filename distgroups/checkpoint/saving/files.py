"""Which file of a `save` each whole tensor goes into. Nothing here touches the storage."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from distgroups.backends.libraries import peft_internals
from distgroups.checkpoint.format import names
from distgroups.checkpoint.format.tensor_files import TensorSpec, require_known_dtypes
from distgroups.checkpoint.huggingface.original_format import StoredWeights, plan_writing
from distgroups.checkpoint.huggingface.peft_format import PeftFiles, plan_peft_files
from distgroups.checkpoint.saving.description import config_files
from distgroups.checkpoint.split.agreement import WholeState
from distgroups.checkpoint.state.items import ShardedItem
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.tiles import Tiling

FileSpecs = dict[str, TensorSpec]  # by key


class FilePlan(NamedTuple):
    """The same on every rank, but for the pieces in the items."""

    weights: list[ShardedItem]  # as the model has them
    weight_files: list[FileSpecs]
    optimizer_items: list[ShardedItem]
    optimizer_files: list[FileSpecs]
    configs: Mapping[str, str]  # their texts, by name
    tilings: Mapping[str, Tiling] = {}  # by name, the weights that are stored in another form
    adapter: PeftFiles | None = None

    @property
    def items(self) -> list[ShardedItem]:
        """Each tensor that gets a digest. A key that the adapter shares with the weights is the same tensor."""
        adapter_items = [] if self.adapter is None else self.adapter.items
        return list({item.key: item for item in self.weights + self.optimizer_items + adapter_items}.values())


def place_in_files(whole: WholeState, original_format: bool, max_file_bytes: int, ranks: Ranks) -> FilePlan:
    """Collective."""
    live = whole.state.live
    has_adapter = whole.agreement.trainable_only and peft_internals.is_peft_model(live)
    adapter = plan_peft_files(whole, ranks) if has_adapter else None
    with ranks.fail_together():
        weights, optimizer_items = whole.weights, whole.optimizer_items
        stored = (
            plan_writing(whole.agreement.view.whole, live, weights) if original_format else StoredWeights(weights, {})
        )
        plan = FilePlan(
            weights=weights,
            weight_files=pack_files(stored.items, max_file_bytes) or [{}],
            optimizer_items=optimizer_items,
            optimizer_files=pack_files(optimizer_items, max_file_bytes),
            configs=config_files(whole) if ranks.is_first else {},
            tilings=stored.tilings,
            adapter=adapter,
        )
    return plan


def pack_files(items: Iterable[ShardedItem], max_file_bytes: int) -> list[FileSpecs]:
    """Fill files in order. A tensor that is larger than the limit gets a file to itself."""
    files: list[FileSpecs] = []
    room = 0
    for key, spec, _ in items:
        if not files or spec.nbytes > room:
            files.append({})
            room = max_file_bytes
        files[-1][key] = spec
        room -= spec.nbytes
    for file in files:
        require_known_dtypes(file)
    return files


def index_text(weight_files: Sequence[FileSpecs], save_id: str, file_names: list[str]) -> str | None:
    """The text of the index that lists the weight files. None if `from_pretrained` finds the one by its name."""
    if file_names == [names.WEIGHTS]:
        return None
    weight_map = {key: name for name, file in zip(file_names, weight_files, strict=True) for key in file}
    metadata = {
        "total_size": sum(spec.nbytes for file in weight_files for spec in file.values()),
        names.SAVE_ID_KEY: save_id,
    }
    return json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2)
