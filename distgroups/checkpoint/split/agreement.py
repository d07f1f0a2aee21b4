"""`agree`: from each rank's `State` to that of all ranks together."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from distgroups.base.errors import CheckpointError
from distgroups.base.text import name_list
from distgroups.checkpoint.format.manifest import SavedPlan
from distgroups.checkpoint.format.tensor_files import TensorSpec
from distgroups.checkpoint.split.global_view import GlobalView, in_rank_order
from distgroups.checkpoint.split.holders import local_layout
from distgroups.checkpoint.split.records import join_planned_groups
from distgroups.checkpoint.split.viewing import make_view
from distgroups.checkpoint.state.inventory import Inventory, take_inventory
from distgroups.checkpoint.state.items import ShardedItem, held_pieces
from distgroups.checkpoint.state.job import State, stepped_but_frozen, with_trained
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.hashes import short_hash
from distgroups.sharding.layout import Layout
from distgroups.sharding.pieces import Piece, dtype_name


class Agreement(NamedTuple):
    """What the ranks have told each other. It holds no tensor, and serves for as long as their outlines stay."""

    view: GlobalView
    plan: SavedPlan | None
    weights: dict[str, TensorSpec]  # of all ranks, with the tensors inside module values
    optimizer_tensors: dict[str, TensorSpec]
    trainable_only: bool
    has_optimizer: bool
    subgroup: list[int] | None  # the ranks that take part, unless all of the job do
    model_hash: str  # of what the view was made for, on this rank
    inventory_hash: str

    def apply(self, state: State, ranks: Ranks) -> WholeState | None:
        """What `agree` would give, with no exchange. None if this rank's state has changed in more than its values."""
        if _hash_model(state) != self.model_hash or (self.trainable_only and stepped_but_frozen(state)):
            return None
        state = self.view.rename(state)
        inventory = take_inventory(state, self.trainable_only, ranks)
        return WholeState(self, state, inventory) if short_hash(inventory.outline()) == self.inventory_hash else None


class WholeState(NamedTuple):
    """The state of all ranks: every tensor that any of them has, with this rank's pieces. All names are global."""

    agreement: Agreement
    state: State
    inventory: Inventory

    @property
    def weights(self) -> list[ShardedItem]:
        """The tensors of a module value are those of the lowest rank that has it."""
        view = self.agreement.view
        pieces = held_pieces(self.inventory.weights.values())
        for name, value in self.inventory.module_values.items():
            if view.describes(name):
                pieces |= {key: Piece.whole(tensor, view.replicas(name)) for key, tensor in value.tensors.items()}
        return [ShardedItem(key, spec, pieces.get(key)) for key, spec in self.agreement.weights.items()]

    @property
    def optimizer_items(self) -> list[ShardedItem]:
        pieces = held_pieces(item for items in self.inventory.optimizer_items.values() for item in items)
        return [ShardedItem(key, spec, pieces.get(key)) for key, spec in self.agreement.optimizer_tensors.items()]


def agree(
    state: State, layout: Layout, ranks: Ranks, trainable_only: bool = False, arguments: Any = None
) -> WholeState:
    """Collective, and another collective must follow. `arguments` is JSON data that must be the same on all ranks."""
    stepped = stepped_but_frozen(state) if trainable_only else []
    state = with_trained(state, ranks.reduce(stepped, lambda lists: sorted({*itertools.chain(*lists.values())})))
    model_hash = _hash_model(state)
    view = make_view(state, layout, ranks)
    with ranks.fail_at_next_collective():
        state = view.rename(state)
        inventory = take_inventory(state, trainable_only, ranks)
    has_optimizer = bool(state.optimizers)
    own_share = [_listed(inventory.weights.values()), [group.names for group in inventory.records.groups]]
    view.require_same([arguments, bool(trainable_only), has_optimizer], own_share, ranks)
    weights, optimizer_tensors = _join_specs(inventory, view, ranks)
    agreement = Agreement(
        view=view,
        plan=join_planned_groups(state.plan, view, ranks),
        weights=weights,
        optimizer_tensors=optimizer_tensors,
        trainable_only=bool(trainable_only),
        has_optimizer=has_optimizer,
        subgroup=ranks.members if dist.is_initialized() and ranks.size < dist.get_world_size() else None,
        model_hash=model_hash,
        inventory_hash=short_hash(inventory.outline()),
    )
    with ranks.fail_at_next_collective():
        _require_announced(inventory, agreement)
    return WholeState(agreement, state, inventory)


def _hash_model(state: State) -> str:
    weights = [(name, weight.shape, str(weight.piece.data.dtype)) for name, weight in state.weights.items()]
    return short_hash([weights, [entry.trainable for entry in state.catalog], list(state.module_values)])


def _join_specs(
    inventory: Inventory, view: GlobalView, ranks: Ranks
) -> tuple[dict[str, TensorSpec], dict[str, TensorSpec]]:
    """One rank announces each tensor. FSDP1 makes no state where a shard is empty, so no rank knows them all."""
    described = [item for name, item in inventory.weights.items() if view.describes(name)]
    for name, value in inventory.module_values.items():
        if view.describes(name):
            described += [ShardedItem(key, TensorSpec.of(tensor), None) for key, tensor in value.tensors.items()]
    states = {}
    for name, items in inventory.optimizer_items.items():
        states[name] = _listed(item for item in items if _announces(item, ranks))
    messages = ranks.reduce([_listed(described), {name: some for name, some in states.items() if some}], in_rank_order)

    weights = [listed for of_rank, _ in messages for listed in of_rank]
    by_parameter: dict[str, list[Any]] = {entry.name: [] for entry in view.whole}
    for _, of_rank in messages:
        for name, some in of_rank.items():
            by_parameter[name] += some
    return _as_specs(weights), _as_specs(listed for some in by_parameter.values() for listed in some)


def _announces(item: ShardedItem, ranks: Ranks) -> bool:
    """It is the lowest rank that has the first element."""
    return item.piece is not None and item.piece.region.start == 0 and ranks.is_first_replica(item.piece.replicas)


def _listed(items: Iterable[ShardedItem]) -> list[Any]:
    return [(item.key, item.spec.shape, dtype_name(item.spec.dtype)) for item in items]


def _as_specs(listed: Iterable[Any]) -> dict[str, TensorSpec]:
    return {key: TensorSpec(tuple(shape), getattr(torch, dtype)) for key, shape, dtype in listed}


def _require_announced(inventory: Inventory, agreement: Agreement) -> None:
    """State that the lowest rank does not have would be left out."""
    specs = agreement.optimizer_tensors
    by_parameter = inventory.optimizer_items
    unknown = [name for name, items in by_parameter.items() if any(specs.get(one.key) != one.spec for one in items)]
    if unknown:
        layout = local_layout(unknown, (entry.name for entry in agreement.view.whole))
        raise CheckpointError(
            f"{name_list(unknown)} have optimizer state here that the lowest rank with those parameters lacks, so it "
            f"would be lost. If each rank rightly has its own, keep them all with layout={layout}. "
            "Otherwise step the optimizer on every rank."
        )
