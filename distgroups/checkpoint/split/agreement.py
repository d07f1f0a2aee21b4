"""`agree`: from each rank's `State` to that of all ranks together."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch.distributed as dist

from distgroups.base.errors import CheckpointError
from distgroups.base.text import name_list
from distgroups.checkpoint.format.manifest import SavedPlan
from distgroups.checkpoint.format.tensor_files import Specs, TensorSpec, specs_from_json, specs_to_json
from distgroups.checkpoint.split.global_view import GlobalView, in_rank_order
from distgroups.checkpoint.split.holders import local_layout
from distgroups.checkpoint.split.records import join_planned_groups
from distgroups.checkpoint.split.viewing import make_view
from distgroups.checkpoint.state.inventory import Inventory, take_inventory
from distgroups.checkpoint.state.job import State, stepped_but_frozen, with_trained
from distgroups.checkpoint.state.optimizer_state import has_partial_state, with_summed_state
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.layout import Layout
from distgroups.sharding.pieces import Piece


class Agreement(NamedTuple):
    """What the ranks have told each other. It holds no tensor, and serves for as long as their outlines stay."""

    view: GlobalView
    plan: SavedPlan | None
    weights: Specs  # of all ranks, with the tensors inside module values
    optimizer_tensors: Specs
    trainable_only: bool
    has_optimizer: bool
    subgroup: list[int] | None  # the ranks that take part, unless all of the job do
    model_outline: list[Any]  # of what the view was made for, on this rank
    inventory_outline: list[Any]

    def apply(self, state: State, ranks: Ranks) -> WholeState | None:
        """What `agree` would give, with no exchange. None if this rank's state has changed in more than its values."""
        if any(map(has_partial_state, state.optimizers)):  # only `agree` may sum it, once all ranks have come
            return None
        if _outline(state) != self.model_outline or (self.trainable_only and stepped_but_frozen(state)):
            return None
        state = self.view.rename(state)
        inventory = take_inventory(state, self.trainable_only, ranks)
        return WholeState(self, state, inventory) if inventory.outline() == self.inventory_outline else None


class WholeState(NamedTuple):
    """The state of all ranks: every tensor that any of them has, with this rank's pieces. All names are global."""

    agreement: Agreement
    state: State
    inventory: Inventory

    def pieces(self) -> dict[str, Piece]:
        """By the keys that the agreement has. A module value's tensors are only on the lowest rank that has it."""
        view = self.agreement.view
        pieces = self.inventory.pieces()
        for name, value in self.inventory.module_values.items():
            if view.describes(name):
                pieces |= {key: Piece.whole(tensor, view.replicas(name)) for key, tensor in value.tensors.items()}
        return pieces


def owned(pieces: Mapping[str, Piece], ranks: Ranks) -> dict[str, Piece]:
    """Those of which this rank's copy is the one that counts: the lowest rank's, where several have the same."""
    return {key: one for key, one in pieces.items() if one.region.numel and ranks.is_first_replica(one.replicas)}


def agree(
    state: State, layout: Layout, ranks: Ranks, trainable_only: bool = False, arguments: Any = None
) -> WholeState:
    """Collective, and another collective must follow. `arguments` is JSON data that must be the same on all ranks."""
    stepped = stepped_but_frozen(state) if trainable_only else []
    state = with_trained(state, ranks.reduce(stepped, lambda lists: sorted({*itertools.chain(*lists.values())})))
    model_outline = _outline(state)
    view = make_view(state, layout, ranks)
    with ranks.fail_at_next_collective():
        state = view.rename(replace(state, params=list(map(with_summed_state, state.params))))
        inventory = take_inventory(state, trainable_only, ranks)
    has_optimizer = bool(state.optimizers)
    own_weights = specs_to_json({name: weight.spec for name, weight in inventory.weights.items()})
    own_share = [own_weights, [group.names for group in inventory.records.groups]]
    view.require_same([arguments, bool(trainable_only), has_optimizer], own_share, ranks)
    weights, optimizer_tensors = _join_specs(state, inventory, view, ranks)
    agreement = Agreement(
        view=view,
        plan=join_planned_groups(state.plan, view, ranks),
        weights=weights,
        optimizer_tensors=optimizer_tensors,
        trainable_only=bool(trainable_only),
        has_optimizer=has_optimizer,
        subgroup=ranks.members if dist.is_initialized() and ranks.size < dist.get_world_size() else None,
        model_outline=model_outline,
        inventory_outline=inventory.outline(),
    )
    with ranks.fail_at_next_collective():
        _require_announced(state, inventory, agreement)
    return WholeState(agreement, state, inventory)


def _outline(state: State) -> list[Any]:
    weights = [(name, weight.shape, weight.piece.data.dtype) for name, weight in state.weights.items()]
    return [weights, [entry.trainable for entry in state.catalog], list(state.module_values)]


def _join_specs(state: State, inventory: Inventory, view: GlobalView, ranks: Ranks) -> tuple[Specs, Specs]:
    """One rank announces each tensor. FSDP1 makes no state where a shard is empty, so no rank knows them all."""
    described = {name: weight.spec for name, weight in inventory.weights.items() if view.describes(name)}
    for name, value in inventory.module_values.items():
        if view.describes(name):
            described |= {key: TensorSpec.of(tensor) for key, tensor in value.tensors.items()}
    states = {}
    for name, its_state in inventory.states.items():
        specs = its_state.specs(name, state.weights[name].shape)
        announced = [key for key, piece in its_state.pieces.items() if _announces(piece, ranks)]
        if announced:
            states[name] = specs_to_json({key: specs[key] for key in announced})
    messages = ranks.reduce([specs_to_json(described), states] if described or states else None, in_rank_order)

    weights = [listed for of_rank, _ in messages for listed in of_rank]
    by_parameter: dict[str, list[Any]] = {entry.name: [] for entry in view.whole}
    for _, of_rank in messages:
        for name, some in of_rank.items():
            by_parameter[name] += some
    return specs_from_json(weights), specs_from_json(listed for some in by_parameter.values() for listed in some)


def _announces(piece: Piece, ranks: Ranks) -> bool:
    """It is the lowest rank that has the first element."""
    return piece.region.start == 0 and ranks.is_first_replica(piece.replicas)


def _require_announced(state: State, inventory: Inventory, agreement: Agreement) -> None:
    """State that the lowest rank does not have would be left out."""
    own = {name: its_state.specs(name, state.weights[name].shape) for name, its_state in inventory.states.items()}
    unknown = [name for name, specs in own.items() if not specs.items() <= agreement.optimizer_tensors.items()]
    if unknown:
        layout = local_layout(unknown, (entry.name for entry in agreement.view.whole))
        raise CheckpointError(
            f"{name_list(unknown)} have optimizer state here that the lowest rank with those parameters lacks, so it "
            f"would be lost. If each rank rightly has its own, keep them all with layout={layout}. "
            "Otherwise step the optimizer on every rank."
        )
