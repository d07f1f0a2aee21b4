"""What a save stores of one rank's `State`: pieces of tensors, and records for the manifest."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from distgroups.backends.libraries import peft_internals
from distgroups.base.errors import CheckpointError
from distgroups.base.text import name_list
from distgroups.checkpoint.format.manifest import ParamState, SavedGroup, SavedScheduler
from distgroups.checkpoint.state import module_values, optimizer_state, schedule_records
from distgroups.checkpoint.state.job import State, Weight
from distgroups.checkpoint.state.module_values import EncodedValue
from distgroups.checkpoint.state.optimizer_additions import with_additions
from distgroups.checkpoint.state.optimizer_state import DescribedState
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.pieces import Piece, as_bytes, has_own_memory


class Records(NamedTuple):
    """All that is no tensor. It is plain data, which stays as it is when training goes on."""

    module_values: dict[str, Any]  # encoded
    left_out: list[str]  # the module values that only say how to read a weight which is left out
    groups: list[SavedGroup]
    param_states: dict[str, ParamState]
    schedulers: list[SavedScheduler]
    adapter_scaling: dict[str, dict[str, Any]]


class Inventory(NamedTuple):
    """The pieces are the live memory."""

    weights: dict[str, Weight]
    module_values: dict[str, EncodedValue]
    states: dict[str, DescribedState]  # the optimizer's, by parameter
    records: Records

    def pieces(self) -> dict[str, Piece]:
        """Of the weights and their state, by key."""
        pieces = {name: weight.piece for name, weight in self.weights.items()}
        for state in self.states.values():
            pieces.update(state.pieces)
        return pieces

    def outline(self) -> list[Any]:
        """Which tensors there are, and in which groups. It is equal for as long as only their values change."""
        in_values = [tensor for value in self.module_values.values() for tensor in value.tensors.items()]
        return [
            [(key, piece.region, piece.data.dtype) for key, piece in self.pieces().items()],
            [(key, tensor.shape, tensor.dtype) for key, tensor in in_values],
            [group.names for group in self.records.groups],
        ]


def take_inventory(state: State, trainable_only: bool, ranks: Ranks) -> Inventory:
    """It sends no message. Whatever could not be stored, or would not come back as it is, is refused here."""
    frozen = {entry.name for entry in state.catalog if not entry.trainable} if trainable_only else set()
    left_out = module_values.of_frozen_weights(state.module_values, frozen) if trainable_only else set()
    encoded = module_values.encode({key: one for key, one in state.module_values.items() if key not in left_out})
    params = with_additions(state.params)
    states = optimizer_state.describe_states(params, ranks)
    weights = {name: weight for name, weight in state.weights.items() if name not in frozen}
    require_storable(weights)
    return Inventory(
        weights=weights,
        module_values=encoded,
        states=states,
        records=Records(
            module_values={key: value.data for key, value in encoded.items()},
            left_out=sorted(left_out),
            groups=optimizer_state.describe_groups(state.optimizers, params),
            param_states={name: one.record for name, one in states.items() if one.is_first},
            schedulers=[schedule_records.record(scheduler) for scheduler in state.schedulers],
            adapter_scaling=peft_internals.scaling_by_adapter(state.live),
        ),
    )


def require_storable(weights: Mapping[str, Weight]) -> None:
    refuse_opaque({name: weight.piece for name, weight in weights.items()})
    for name, weight in weights.items():
        if len(weight.refs) > 1 and not _are_equal(weight.tensor, weight.split_copies):
            raise CheckpointError(
                f"The buffer {name} was shared when it was cataloged, and its copies now differ. Take a new catalog."
            )


def refuse_opaque(pieces: Mapping[str, Piece]) -> None:
    opaque = [name for name, piece in pieces.items() if not has_own_memory(piece.data)]
    if opaque:
        raise CheckpointError(
            f"{name_list(opaque)} are sparse, quantized or made of other tensors, so their bytes are not their values. "
            "Save and load before converting them; or, if they are frozen, pass trainable_only=True."
        )


def _are_equal(first: torch.Tensor, others: Iterable[torch.Tensor]) -> bool:
    return all(torch.equal(as_bytes(first), as_bytes(other).to(first.device)) for other in others)
