"""Optimizer state by parameter name, as a save describes and stores it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from distgroups.backends import OptimizerAdapter, OptimizerParam
from distgroups.backends.libraries.torch_internals import is_dtensor, is_sharded_unlike
from distgroups.backends.optimizers.kinds import OptimizerKind
from distgroups.backends.optimizers.suitability import steps_whole_tensor
from distgroups.base.errors import CheckpointError
from distgroups.base.text import Problem, bullets, by_reason
from distgroups.checkpoint.format import state_fields
from distgroups.checkpoint.format.manifest import (
    ElementwiseField,
    NestedField,
    ParamState,
    SavedAdditions,
    SavedGroup,
    ScalarField,
    StateField,
    WholeField,
)
from distgroups.checkpoint.format.tensor_files import TensorSpec
from distgroups.checkpoint.state.saved_options import describe_options
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.pieces import Piece, Shape, dtype_name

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
    # Only in a save, from `with_summed_state` and `optimizer_additions`.
    summed_fields: Mapping[str, torch.Tensor] = MappingProxyType({})
    additions: SavedAdditions | None = None
    added_fields: Mapping[str, torch.Tensor] = MappingProxyType({})

    @property
    def param_group(self) -> dict[str, Any]:
        return self.optimizer.param_groups[self.held.group_index]

    @property
    def state(self) -> dict[str, Any]:
        """As flat fields."""
        fields = state_fields.flatten(self.optimizer.state_of(self.held))
        return (
            {**fields, **self.summed_fields, **self.added_fields} if self.summed_fields or self.added_fields else fields
        )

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


def has_partial_state(optimizer: OptimizerAdapter) -> bool:
    """State that was made from a Partial gradient has no value until the ranks have summed it."""
    sharded = ((stepped, state) for stepped, state in optimizer.inner.state.items() if is_dtensor(stepped))
    return any(is_sharded_unlike(value, stepped) for stepped, state in sharded for value in state.values())


def with_summed_state(param: NamedParam) -> NamedParam:
    """Collective on the parameter's mesh, if it has partial state. The optimizer keeps that as it is."""
    stepped: Any = param.for_state.stepped
    if not is_dtensor(stepped):
        return param
    partial = {field: value for field, value in param.state.items() if is_sharded_unlike(value, stepped)}
    summed = {
        field: one.redistribute(placements=stepped.placements)
        for field, one in partial.items()
        if one.shape == stepped.shape
    }
    return param._replace(summed_fields=summed)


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
    additions = {}
    for param in params:
        its_group = id(param.param_group)
        members[its_group].append(param.name)
        additions[its_group] = param.additions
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


class DescribedState(NamedTuple):
    """One parameter's state, as far as this rank has it."""

    record: ParamState
    pieces: dict[str, Piece]  # by key, but for empty ones
    numbers: list[Any]  # such as its step count
    is_first: bool  # whether this is the lowest rank that has the parameter's first element, so that its record counts

    def specs(self, name: str, shape: Shape) -> dict[str, TensorSpec]:
        """Of the whole tensors, given the parameter's name and shape."""
        fields = self.record.fields.items()
        shapes = {state_key(name, field): tuple(one.shape) for field, one in fields if one.kind == "whole"}
        return {key: TensorSpec(shapes.get(key, shape), piece.data.dtype) for key, piece in self.pieces.items()}


def describe_states(params: Sequence[NamedParam], ranks: Ranks) -> dict[str, DescribedState]:
    """By name. Partial state must have been summed."""
    described = {}
    immovable = []
    known: dict[Hashable, _Fields] = {}  # most parameters' states are alike, and training waits for this
    for param in params:
        stepped = param.for_state.stepped_piece()
        is_empty = 0 in stepped.region.sizes
        # A shard that is empty has no state under FSDP1, and under ZeRO only that of its neighbours.
        state = param.state if not is_empty or is_dtensor(param.for_state.stepped) else {}
        likeness = _likeness(param, state)
        if likeness not in known:
            known[likeness] = _describe_fields(param, state)
        record, numbers, unfit = known[likeness]
        if unfit:
            immovable += [Problem(param.name, f"{field} of {type(param.delegate).__name__}") for field in unfit]
        pieces = _master_piece(param) if record.master else {}
        for field, its_field in record.fields.items():
            if its_field.kind == "elementwise" or its_field.kind == "whole":
                piece = piece_of(param, state[field], its_field)
                if not is_empty:
                    pieces[state_key(param.name, field)] = piece
        is_first = not is_empty and stepped.region.start == 0 and ranks.is_first_replica(stepped.replicas)
        described[param.name] = DescribedState(record, pieces, numbers, is_first)
    if immovable:
        raise CheckpointError(
            "This optimizer state is neither one value for each element nor one for the tensor, "
            f"so it cannot move between layouts:{bullets(by_reason(immovable))}"
            "Save without optimizer=, and use the backend's own checkpoint for it. "
            "With a WholeTensorOptimizer, tensors of any shape do move, also in lists and dicts. Other objects do not."
        )
    return described


class _Fields(NamedTuple):
    record: ParamState
    numbers: list[Any]
    unfit: list[Any]  # the fields that could not be put back under another sharding


def _likeness(param: NamedParam, state: Mapping[str, Any]) -> Hashable:
    """Equal for parameters whose fields are described alike. Only states like Adam's are known to be."""
    stepped = param.held.stepped
    if not stepped.is_contiguous():
        return param.name
    shape = param.for_state.stepped.shape
    likeness: list[Hashable] = [stepped.dtype, param.held.param.dtype]
    for field, value in state.items():
        is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
        if field == "step" and is_dense and value.ndim == 0:
            likeness.append((field, value.dtype, value.item()))
        elif field == "step" and type(value) is int:
            likeness.append((field, int, value))
        elif is_dense and shape != () and value.shape == shape and value.is_contiguous():
            likeness.append((field, value.dtype))
        else:
            return param.name
    return tuple(likeness)


def _describe_fields(param: NamedParam, state: Mapping[str, Any]) -> _Fields:
    described = {field: _describe_field(param, field, value) for field, value in state.items()}
    fields = {field: one for field, one in described.items() if one is not None}
    unfit = [field for field in described if field not in fields]
    dtype = dtype_name(param.held.stepped.dtype)
    record = ParamState(dtype=dtype, master=_stores_master(param), fields={} if unfit else fields)
    return _Fields(record, [one.value for one in fields.values() if isinstance(one, ScalarField)], unfit)


def _stores_master(param: NamedParam) -> bool:
    """One of the parameter's own dtype has the weight's values."""
    return param.held.stepped.dtype != param.held.param.dtype


def _master_piece(param: NamedParam) -> dict[str, Piece]:
    piece = param.held.stepped_piece()
    return {state_key(param.name, MASTER): piece} if piece.region.numel else {}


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


def piece_of(param: NamedParam, tensor: torch.Tensor, described: ElementwiseField | WholeField) -> Piece:
    if described.kind == "whole":
        return Piece.whole(tensor, param.for_state.stepped_piece().replicas)
    return param.for_state.piece_in(tensor)
