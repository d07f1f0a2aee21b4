"""Optimizer state by parameter name, as a save describes and stores it."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from distgroups.backends import OptimizerAdapter, OptimizerParam
from distgroups.backends.dtensor import is_dtensor
from distgroups.backends.optimizers.kinds import OptimizerKind
from distgroups.backends.suitability import steps_whole_tensor
from distgroups.base.errors import CheckpointError
from distgroups.base.text import Problem, bullets, by_reason
from distgroups.catalog import Catalog
from distgroups.checkpoint.format import state_fields
from distgroups.checkpoint.manifest import (
    ElementwiseField,
    NestedField,
    ParamState,
    SavedAdditions,
    SavedGroup,
    ScalarField,
    StateField,
    WholeField,
)
from distgroups.checkpoint.model_state import ShardedItem
from distgroups.checkpoint.saved_options import describe_options
from distgroups.checkpoint.tensor_files import TensorSpec
from distgroups.sharding.pieces import Piece, dtype_name
from distgroups.sharding.ranks import Ranks

MASTER = "master"
ADDED_PREFIX = "state_dict()/"  # of the fields that hold a tensor which the optimizer's own state dict adds
# For a 0-dimensional parameter, shape alone cannot tell these from moments.
SCALAR_FIELDS = frozenset({"step", "mu_product", "eta", "mu"})


class NamedParam(NamedTuple):
    """A parameter in an optimizer, with its canonical name."""

    name: str
    optimizer: OptimizerAdapter
    held: OptimizerParam
    own_name: str  # in this rank's catalog, which for an expert or a stage may not be the checkpoint's `name`
    # What its state is laid out like: `held`, or else the whole tensor, where that is stepped on an owner.
    for_state: OptimizerParam
    # Only in a save, from `optimizer_additions`.
    additions: SavedAdditions | None = None
    added_fields: Mapping[str, torch.Tensor] = MappingProxyType({})

    @property
    def param_group(self) -> dict[str, Any]:
        return self.optimizer.param_groups[self.held.group_index]

    @property
    def state(self) -> dict[str, Any]:
        """As flat fields."""
        return {**state_fields.flatten(self.optimizer.state_of(self.held)), **self.added_fields}

    @property
    def delegate(self) -> torch.optim.Optimizer:
        return self.optimizer.delegate(self.held.group_index)

    @property
    def is_made_whole(self) -> bool:
        return self.optimizer.makes_whole(self.held.group_index)


def state_key(name: str, field: str) -> str:
    return f"{name}/{field}"


def name_params(tensors: Mapping[str, torch.Tensor], optimizers: Sequence[OptimizerAdapter]) -> list[NamedParam]:
    """`tensors` are the model's, by canonical name."""
    unclaimed = {id(tensor): name for name, tensor in tensors.items()}
    named = []
    for optimizer in optimizers:
        why_unreadable = optimizer.why_state_unreadable()
        if why_unreadable is not None:
            raise CheckpointError(f"The optimizer's state and master weights cannot be reached: {why_unreadable}.")
        for held in optimizer.params:
            if id(held.param) not in unclaimed:
                raise CheckpointError(
                    "The optimizer holds tensors twice, or ones that are not this model's, so its state has no names. "
                    "distgroups.verify(catalog, model, optimizer) says which. "
                    "If a loss has parameters of its own, catalog and save an nn.ModuleDict of the model and the loss."
                )
            name = unclaimed.pop(id(held.param))
            named.append(NamedParam(name, optimizer, held, name, optimizer.for_state(held)))
    return named


def require_readable_moments(params: Sequence[NamedParam]) -> None:
    for optimizer in dict.fromkeys(param.optimizer for param in params):
        why_unreadable = optimizer.why_moments_unreadable()
        if why_unreadable is not None:
            raise CheckpointError(
                f"The optimizer's state cannot be reached: {why_unreadable}. "
                "Leave out optimizer=, and use the backend's own checkpoint for it."
            )


def describe_groups(optimizers: Sequence[OptimizerAdapter], params: Sequence[NamedParam]) -> list[SavedGroup]:
    members = defaultdict(list)
    for param in params:
        members[id(param.param_group)].append(param.name)
    additions = {id(param.param_group): param.additions for param in params}
    return [
        SavedGroup(
            optimizer_class=type(optimizer.delegate(index)).__name__,
            library=OptimizerKind.of(optimizer.delegate(index)).library,
            additions=additions.get(id(param_group)),
            names=members[id(param_group)],
            **describe_options(_saved_options(optimizer, index)),
        )
        for optimizer in optimizers
        for index, param_group in enumerate(optimizer.param_groups)
    ]


def _saved_options(optimizer: OptimizerAdapter, group_index: int) -> dict[str, Any]:
    options = dict(optimizer.param_groups[group_index])
    if optimizer.makes_whole(group_index):  # each tensor has its own count, and the group's is only where they began
        options.pop("step", None)
    return options


def gather_state(catalog: Catalog, params: Sequence[NamedParam], ranks: Ranks) -> dict[str, ParamState]:
    """What state each parameter has. Collective: FSDP1 creates none where a shard is empty, so no rank knows it all.

    The rank that has a parameter's first element describes it. Most descriptions are alike, so each
    travels once, with the numbers that its parameters have in the whole model's `catalog`.
    """
    with ranks.fail_at_next_collective():
        require_readable_moments(params)
        numbers_by_state = _describe_own_state(catalog, params, ranks)
    states = {}
    for text, numbers in ranks.reduce(numbers_by_state, _merge_descriptions).items():
        states.update(dict.fromkeys(numbers, ParamState.model_validate(json.loads(text))))
    return {catalog.entries[number].name: states[number] for number in sorted(states)}


def _merge_descriptions(received: dict[int, dict[str, list[int]]]) -> dict[str, list[int]]:
    merged: dict[str, list[int]] = defaultdict(list)
    for numbers_by_state in received.values():
        for text, numbers in numbers_by_state.items():
            merged[text] += numbers
    return merged


def _describe_own_state(catalog: Catalog, params: Sequence[NamedParam], ranks: Ranks) -> dict[str, list[int]]:
    immovable = []
    numbers_by_state = defaultdict(list)
    numbers = {entry.name: number for number, entry in enumerate(catalog)}
    for param in params:
        piece = param.for_state.stepped_piece()
        has_first_element = piece.region.numel > 0 and piece.region.start == 0
        if not (has_first_element and ranks.is_first_replica(piece.replicas)):
            continue
        fields = {}
        for field, value in param.state.items():
            described = _describe_field(param, field, value)
            if described is None:
                immovable.append(Problem(param.name, f"{field} of {type(param.delegate).__name__}"))
            else:
                fields[field] = described
        dtype = param.held.stepped.dtype
        state = ParamState(dtype=dtype_name(dtype), master=dtype != param.held.param.dtype, fields=fields)
        numbers_by_state[json.dumps(state.model_dump())].append(numbers[param.name])
    if immovable:
        raise CheckpointError(
            "This optimizer state is neither one value for each element nor one for the tensor, "
            f"so it cannot move between layouts:{bullets(by_reason(immovable))}"
            "Save without optimizer=, and use the backend's own checkpoint for it. "
            "With a WholeTensorOptimizer, tensors of any shape do move, also in lists and dicts. Other objects do not."
        )
    return numbers_by_state


def _describe_field(param: NamedParam, field: Any, value: Any) -> StateField | None:
    """None if it could not be put back under another sharding."""
    if not isinstance(field, str):
        return None
    if type(value) in state_fields.NUMBER_TYPES:
        return ScalarField(dtype=None, value=value)
    if isinstance(value, state_fields.Structure):
        return NestedField(tree=value.tree)
    is_dense_tensor = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return _describe_tensor(param, field, value) if is_dense_tensor else None


def _describe_tensor(param: NamedParam, field: str, value: torch.Tensor) -> StateField | None:
    dtype = dtype_name(value.dtype)
    if value.shape == param.for_state.stepped.shape and (value.ndim > 0 or field not in SCALAR_FIELDS):
        is_like_parameter = dim_order(value) == dim_order(param.held.stepped)  # and will be like the next run's
        return ElementwiseField(dtype=dtype, dim_order=None if is_like_parameter else dim_order(value))
    if value.ndim == 0 and not value.is_complex():
        return ScalarField(dtype=dtype, value=value.item())
    if steps_whole_tensor(param.optimizer, param.for_state):
        return WholeField(dtype=dtype, shape=list(value.shape), dim_order=dim_order(value))
    return None


def dim_order(tensor: torch.Tensor) -> list[int] | None:
    """None for a contiguous tensor, and for one that is sharded."""
    return None if is_dtensor(tensor) or tensor.is_contiguous() else list(tensor.dim_order())


def state_items(
    catalog: Catalog, params: Sequence[NamedParam], states: Mapping[str, ParamState], ranks: Ranks
) -> Iterator[ShardedItem]:
    """The tensors of the optimizer files. Only the rank that will write a piece has one here."""
    own = {param.name: param for param in params}
    for name, state in states.items():
        shape = catalog[name].shape
        param = own.get(name)
        if state.master:
            spec = TensorSpec(shape, getattr(torch, state.dtype))
            yield ShardedItem(state_key(name, MASTER), spec, None if param is None else _to_write(param.held, ranks))
        is_writer = param is not None and _to_write(param.for_state, ranks) is not None
        for field, described in state.fields.items():
            if isinstance(described, ScalarField | NestedField):
                continue
            its_shape = tuple(described.shape) if isinstance(described, WholeField) else shape
            spec = TensorSpec(its_shape, getattr(torch, described.dtype))
            piece = None
            # Every rank of a mesh must ask, since state that was made from a Partial gradient has yet to be summed.
            if param is not None and (is_writer or is_dtensor(param.state.get(field))):
                piece = state_piece(param, field, described)
            yield ShardedItem(state_key(name, field), spec, piece if is_writer else None)


def _to_write(held: OptimizerParam, ranks: Ranks) -> Piece | None:
    piece = held.stepped_piece()
    return piece if piece.region.numel > 0 and ranks.is_first_replica(piece.replicas) else None


def state_piece(param: NamedParam, field: str, described: ElementwiseField | WholeField) -> Piece:
    """This rank's piece of one of a parameter's live state tensors."""
    state = param.state
    if field not in state:
        raise CheckpointError(f"{param.name} has {field} on some ranks only. Step the optimizer on every rank.")
    return piece_of(param, state[field], described)


def piece_of(param: NamedParam, tensor: torch.Tensor, described: ElementwiseField | WholeField) -> Piece:
    if isinstance(described, WholeField):
        return Piece.whole(tensor, param.for_state.stepped_piece().replicas)
    return param.for_state.piece_in(tensor)
