"""Which file of a `save` each whole tensor goes into. Nothing here touches the storage."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from distgroups.backends.libraries import peft_internals
from distgroups.checkpoint.format import names
from distgroups.checkpoint.format.tensor_files import Specs, pack, require_known_dtypes
from distgroups.checkpoint.huggingface.original_format import StoredWeights, plan_writing
from distgroups.checkpoint.huggingface.peft_format import PeftFiles, plan_peft_files
from distgroups.checkpoint.saving.description import config_files
from distgroups.checkpoint.split.agreement import WholeState
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.pieces import Piece
from distgroups.sharding.tiles import Tiling


class FilePlan(NamedTuple):
    """The same on every rank."""

    weights: Specs  # as the model has them
    weight_files: list[Specs]
    optimizer_tensors: Specs
    optimizer_files: list[Specs]
    configs: Mapping[str, str]  # their texts, by name
    tilings: Mapping[str, Tiling] = {}  # by name, the weights that are stored in another form
    adapter: PeftFiles | None = None

    @property
    def adapter_tensors(self) -> Specs:
        return {} if self.adapter is None else {key: weight.spec for key, weight in self.adapter.weights.items()}

    @property
    def specs(self) -> Specs:
        """Each tensor that gets a digest. A key that the adapter shares with the weights is the same tensor."""
        return self.weights | self.optimizer_tensors | self.adapter_tensors

    def pieces_in(self, whole: WholeState) -> dict[str, Piece]:
        """This rank's, by the keys of `specs`."""
        in_adapter = {} if self.adapter is None else self.adapter.weights
        return whole.pieces() | {key: weight.piece for key, weight in in_adapter.items()}


def place_in_files(whole: WholeState, original_format: bool, max_file_bytes: int, ranks: Ranks) -> FilePlan:
    """Collective."""
    agreement, live = whole.agreement, whole.state.live
    has_adapter = agreement.trainable_only and peft_internals.is_peft_model(live)
    adapter = plan_peft_files(whole, ranks) if has_adapter else None
    with ranks.fail_together():
        weights = agreement.weights
        stored = plan_writing(agreement.view.whole, live, weights) if original_format else StoredWeights(weights, {})
        plan = FilePlan(
            weights=weights,
            weight_files=pack_files(stored.specs, max_file_bytes) or [{}],
            optimizer_tensors=agreement.optimizer_tensors,
            optimizer_files=pack_files(agreement.optimizer_tensors, max_file_bytes),
            configs=config_files(whole) if ranks.is_first else {},
            tilings=stored.tilings,
            adapter=adapter,
        )
    return plan


def pack_files(specs: Specs, max_file_bytes: int) -> list[Specs]:
    require_known_dtypes(specs)
    return pack(specs, max_file_bytes)


def index_text(weight_files: Sequence[Specs], save_id: str, file_names: list[str]) -> str | None:
    """The text of the index that lists the weight files. None if `from_pretrained` finds the one by its name."""
    if file_names == [names.WEIGHTS]:
        return None
    weight_map = {key: name for name, file in zip(file_names, weight_files, strict=True) for key in file}
    metadata = {
        "total_size": sum(spec.nbytes for file in weight_files for spec in file.values()),
        names.SAVE_ID_KEY: save_id,
    }
    return json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2)
