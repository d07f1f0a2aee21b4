"""Put saved optimizer state into a live optimizer, whatever its groups and sharding are now."""

from __future__ import annotations

from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from distgroups.backends.libraries.torch_internals import is_dtensor, is_sharded_unlike, local_tensor
from distgroups.backends.optimizers.kinds import OptimizerKind
from distgroups.backends.optimizers.suitability import steps_whole_tensor
from distgroups.backends.optimizers.whole import EXTRA_FIELD, GROUP_FIELD, SHARED_FIELD
from distgroups.base.errors import CheckpointError
from distgroups.base.text import Problem, bullets, by_reason
from distgroups.catalog.entry import freeze
from distgroups.checkpoint.format import state_fields, values
from distgroups.checkpoint.format.manifest import (
    ElementwiseField,
    NestedField,
    ParamState,
    SavedGroup,
    SavedOptimizer,
    ScalarField,
    StateField,
    WholeField,
)
from distgroups.checkpoint.loading.group_options import GroupUpdate
from distgroups.checkpoint.state.optimizer_additions import AdditionsUpdate, plan_additions
from distgroups.checkpoint.state.optimizer_kinds import saved_kind, why_incompatible, with_step, with_step_of_kind
from distgroups.checkpoint.state.optimizer_state import (
    ADDED_PREFIX,
    NamedParam,
    piece_of,
    require_readable_moments,
    state_key,
)
from distgroups.checkpoint.state.saved_options import set_options
from distgroups.planning.options import MATRIX_OPTIONS
from distgroups.sharding.pieces import Piece


class StateTensor(NamedTuple):
    """A saved state tensor, and the live parameter that gets it."""

    param: NamedParam
    field: str
    described: ElementwiseField | WholeField
    key: str  # in the optimizer files
    dtype: torch.dtype  # that it will have


class GroupStep(NamedTuple):
    """The step count for a group of an optimizer that keeps it there."""

    param_group: dict[str, Any]
    step: int


@dataclass(frozen=True)
class StatePlan:
    """Where saved state will go. `plan_state` makes it, and changes nothing."""

    # The parameters that share each stepped tensor, and so one state. ZeRO steps a whole group as one.
    sharers: list[list[NamedParam]]
    states: dict[str, ParamState]  # by live name
    tensors: list[StateTensor]
    group_steps: list[GroupStep]
    fresh: list[str]  # in the optimizer, with no saved state
    dropped: list[str]  # with saved state, and in the optimizer no longer
    additions: list[AdditionsUpdate]


def plan_state(
    saved: SavedOptimizer,
    params: Sequence[NamedParam],
    saved_names: Mapping[str, str],
    group_updates: Sequence[GroupUpdate],
) -> StatePlan:
    """`saved_names` maps each live name to the name that it had in the checkpoint."""
    require_readable_moments(params)
    kinds = {delegate: OptimizerKind.of(delegate) for delegate in {param.delegate for param in params}}
    saved_groups = {name: param_group for param_group in saved.groups for name in param_group.names}
    restored_options = {id(update.param_group): update.restored for update in group_updates}
    states = {}
    refusals = []
    for param in params:
        saved_name = saved_names.get(param.name)
        if saved_name not in saved.state:
            continue
        state = with_step(saved.state[saved_name], saved_groups[saved_name].options)
        kind = saved_kind(saved_groups[saved_name], state)
        states[param.name] = with_step_of_kind(state, kind, kinds[param.delegate])
        values.require_classes([one.tree for one in state.fields.values() if isinstance(one, NestedField)])
        options = ChainMap(restored_options.get(id(param.param_group), {}), param.param_group)
        reason = _why_unfit(param, state, saved_groups[saved_name], kinds[param.delegate], options)
        if reason is not None:
            refusals.append(Problem(param.name, reason))

    with_fields = [param for param in params if param.name in states and states[param.name].fields]
    scalars = {param.name: _scalar_values(states[param.name]) for param in with_fields}
    sharers = _grouped(params, lambda param: param.for_state.stepped)
    counted_in_group = [param for param in params if kinds[param.delegate].counts_steps_in_group]
    counted_apart = [param for param in params if not kinds[param.delegate].counts_steps_in_group]
    group_counters = _grouped(counted_in_group, lambda param: param.param_group)
    counters = group_counters + _grouped(counted_apart, lambda param: param.for_state.stepped)
    for sharing in counters:
        # Where the optimizer itself counts by group, a tensor that has had no gradient yet had that count before too.
        counted_before = states if kinds[sharing[0].delegate].counts_steps_in_group else ()
        refusals += _step_conflicts(sharing, scalars) + _newcomers(sharing, scalars, counted_before)
    if refusals:
        raise CheckpointError(
            f"This optimizer state cannot be moved:{bullets(by_reason(refusals))}Or load without optimizer=."
        )

    restored = {saved_names[name] for name in states}
    return StatePlan(
        sharers=sharers,
        states=states,
        tensors=[one for param in with_fields for one in _tensors(param, states[param.name], saved_names[param.name])],
        group_steps=[one for sharing in group_counters for one in _group_step(sharing, scalars)],
        fresh=[param.name for param in params if param.name not in states],
        dropped=[name for name in saved.state if name not in restored],
        additions=plan_additions(saved, params, saved_names),
    )


def _grouped(params: Iterable[NamedParam], shared_object: Callable[[NamedParam], Any]) -> list[list[NamedParam]]:
    by_identity = defaultdict(list)
    for param in params:
        by_identity[id(shared_object(param))].append(param)
    return list(by_identity.values())


def _why_unfit(
    param: NamedParam, state: ParamState, saved_group: SavedGroup, live: OptimizerKind, options: Mapping[str, Any]
) -> str | None:
    if not state.fields:
        return None
    saved = saved_kind(saved_group, state)
    for option in MATRIX_OPTIONS:
        then = freeze(saved_group.options.get(option)) or None
        if then != (options.get(option) or None):
            return f"saved with {option}={then}, so its state is that of other matrices; plan it the same way"
    if not param.is_made_whole and state.fields.keys() & {EXTRA_FIELD, SHARED_FIELD}:
        return f"saved from a WholeTensorOptimizer, in which each tensor had a {saved.name} of its own; use one again"
    reason = why_incompatible(saved, live, state, options)
    needs_whole_tensor = any(isinstance(described, WholeField) for described in state.fields.values())
    is_whole = param.for_state.is_stepped_elsewhere or steps_whole_tensor(param.optimizer, param.for_state)
    if reason is None and needs_whole_tensor and not is_whole:
        return f"{saved.name}'s state describes the whole tensor, which is now sharded; use WholeTensorOptimizer"
    return reason


def _group_step(sharing: Sequence[NamedParam], scalars: Mapping[str, dict[str, Any]]) -> list[GroupStep]:
    steps = [scalars[param.name]["step"] for param in sharing if "step" in scalars.get(param.name, {})]
    return [GroupStep(sharing[0].param_group, int(steps[0]))] if steps else []


def _scalar_values(state: ParamState) -> dict[str, Any]:
    return {field: one.value for field, one in state.fields.items() if isinstance(one, ScalarField)}


def _step_conflicts(sharing: Sequence[NamedParam], scalars: Mapping[str, dict[str, Any]]) -> list[Problem]:
    names = [param.name for param in sharing if param.name in scalars]
    if all(scalars[name] == scalars[names[0]] for name in names):
        return []
    remedy = "but the optimizer keeps one count for the whole group; give them a group of their own with a rule"
    return [Problem(name, f"at step {scalars[name].get('step')}, {remedy}") for name in names]


def _newcomers(
    sharing: Sequence[NamedParam], scalars: Mapping[str, dict[str, Any]], counted_before: Collection[str]
) -> list[Problem]:
    """With zero moments and a late step count, Adam's first updates are several times too large."""
    step = next((scalars[param.name]["step"] for param in sharing if scalars.get(param.name, {}).get("step")), None)
    if step is None:
        return []
    reason = (
        f"never stepped, but would start at step {step:g}, as the optimizer keeps one count for the whole group; "
        'give them a group of their own with a rule that sets any option, such as where("...").set(amsgrad=False)'
    )
    return [Problem(one.name, reason) for one in sharing if one.name not in scalars and one.name not in counted_before]


def _tensors(param: NamedParam, state: ParamState, saved_name: str) -> Iterator[StateTensor]:
    for field, described in state.fields.items():
        if isinstance(described, ElementwiseField | WholeField):
            yield StateTensor(
                param, field, described, state_key(saved_name, field), _live_dtype(param, state, described)
            )


def restore_state(plan: StatePlan, fill: Callable[[list[tuple[str, Piece]]], None]) -> dict[str, dict[str, Any]]:
    """`fill` is given pieces of stored tensors, each with its key. Returns each parameter's fields, by its name."""
    for param_group, step in plan.group_steps:
        set_options(param_group, {"step": step})
    tensors_by_name = defaultdict(list)
    for tensor in plan.tensors:
        tensors_by_name[tensor.param.name].append(tensor)
    restored = []
    targets = []
    for sharing in plan.sharers:
        param = sharing[0]
        saved_states = (plan.states.get(one.name) for one in sharing)
        saved = next((state for state in saved_states if state is not None and state.fields), None)
        fields = {}
        if saved is not None and param.for_state.keeps_state:
            fields = _allocate(param, saved)
            targets += _targets([tensor for one in sharing for tensor in tensors_by_name[one.name]], fields)
        restored.append((param, saved, fields))
    fill(targets)
    for param, saved, fields in restored:
        if saved is not None and fields:
            fields |= {field: _laid_out_as_saved(param, fields[field], one) for field, one in saved.fields.items()}
        _install(param, saved, fields)
    return {param.name: fields for param, _, fields in restored}


def _targets(tensors: Sequence[StateTensor], fields: Mapping[str, Any]) -> list[tuple[str, Piece]]:
    """A field that they do not fill is zeroed first, since ZeRO's also has padding and other parameters' state."""
    pieces = [piece_of(tensor.param, fields[tensor.field], tensor.described) for tensor in tensors]
    filled = Counter[str]()
    for tensor, piece in zip(tensors, pieces, strict=True):
        filled[tensor.field] += piece.data.numel()
    for field, numel in filled.items():
        if numel < local_tensor(fields[field]).numel():
            fields[field].zero_()
    return [(tensor.key, piece) for tensor, piece in zip(tensors, pieces, strict=True)]


def _laid_out_as_saved(param: NamedParam, value: Any, described: StateField) -> Any:
    if not isinstance(described, ElementwiseField | WholeField) or described.dim_order is None:
        return value
    if len(described.dim_order) != value.ndim or not steps_whole_tensor(param.optimizer, param.for_state):
        return value
    return torch.empty_permuted(value.shape, described.dim_order, dtype=value.dtype, device=value.device).copy_(value)


def _install(param: NamedParam, saved: ParamState | None, fields: Mapping[str, Any]) -> None:
    state = state_fields.unflatten({field: one for field, one in fields.items() if not field.startswith(ADDED_PREFIX)})
    if param.is_made_whole:
        param.optimizer.set_whole_state(param.held, state, has_stepped=saved is not None)
        return
    if saved is not None:  # also where the shard is empty
        set_options(param.param_group, _group_values(saved))
    state.pop(GROUP_FIELD, None)
    if state:
        live_state = param.optimizer.inner.state[param.held.stepped]
        live_state.clear()
        live_state.update(state)
    elif not isinstance(param.delegate, torch.optim.Adagrad):  # which creates its state only once
        param.optimizer.inner.state.pop(param.held.stepped, None)


def _group_values(saved: ParamState) -> dict[str, Any]:
    """What an optimizer wrote into its group while it had this tensor alone, such as a step count."""
    scalars = _scalar_values(saved)
    prefix = f"{GROUP_FIELD}/"
    return {field.removeprefix(prefix): value for field, value in scalars.items() if field.startswith(prefix)}


def _allocate(param: NamedParam, saved: ParamState) -> dict[str, Any]:
    """Tensors that are yet to be filled, with the scalars in place."""
    stepped = param.for_state.stepped
    existing = param.state
    fields: dict[str, Any] = {}
    for field, described in saved.fields.items():
        if isinstance(described, ScalarField):
            fields[field] = _scalar(param, field, described)
        elif isinstance(described, NestedField):
            fields[field] = state_fields.Structure(described.tree)
        else:
            shape = described.shape if isinstance(described, WholeField) else stepped.shape
            old = existing.get(field)
            dtype = _live_dtype(param, saved, described)
            if isinstance(old, torch.Tensor) and old.shape == tuple(shape) and _is_reusable(old, stepped, dtype):
                fields[field] = old  # in place: DeepSpeed keeps views of it
            elif isinstance(described, WholeField):
                fields[field] = stepped.new_empty(shape, dtype=dtype)
            else:
                fields[field] = torch.empty_like(stepped, dtype=dtype)
    return fields


def _is_reusable(old: Any, stepped: Any, dtype: torch.dtype) -> bool:
    return not is_dtensor(old) or (old.dtype == dtype and not is_sharded_unlike(old, stepped))


def _live_dtype(param: NamedParam, saved: ParamState, described: ElementwiseField | WholeField) -> torch.dtype:
    """State that had its parameter's dtype has it again, if that has changed."""
    return param.held.stepped.dtype if described.dtype == saved.dtype else getattr(torch, described.dtype)


def _scalar(param: NamedParam, field: str, saved: ScalarField) -> Any:
    if saved.dtype is None:
        return saved.value
    # torch keeps these two on the host unless its kernels need them. Any other number lives beside its parameter.
    is_counter = field.rpartition("/")[2] in ("step", "mu_product")
    is_on_host = is_counter and not (param.param_group.get("fused") or param.param_group.get("capturable"))
    device = "cpu" if is_on_host else param.held.stepped.device
    return torch.tensor(saved.value, dtype=getattr(torch, saved.dtype), device=device)
