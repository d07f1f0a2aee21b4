"""What an optimizer's own `state_dict()` adds to its parameters' state, such as Lookahead's inner optimizer.

Named numbers, such as a step count, go to any job. Anything else may refer to parameters by their positions, so it
needs the same groups again. Each of its tensors is stored as a field of a parameter that is laid out like it.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from distgroups.backends.libraries.torch_internals import is_dtensor
from distgroups.backends.optimizers import own_state_dict
from distgroups.backends.optimizers.suitability import steps_whole_tensor, why_not_per_tensor
from distgroups.base.errors import CheckpointError
from distgroups.checkpoint.format import values
from distgroups.checkpoint.format.manifest import SavedAdditions, SavedOptimizer
from distgroups.checkpoint.format.state_fields import Structure
from distgroups.checkpoint.state.optimizer_state import ADDED_PREFIX, NamedParam, require_readable_moments
from distgroups.ranks.hashes import short_hash


def with_additions(params: Sequence[NamedParam]) -> list[NamedParam]:
    """For a save: the same parameters, with what their optimizers add. It calls the user's `state_dict`."""
    require_readable_moments(params)
    described = {}
    for members in _by_optimizer(params):
        try:
            described.update({param.name: param for param in _describe(members)})
        except Exception as error:
            cause = error if isinstance(error, values.UnstorableError) else repr(error)
            raise CheckpointError(
                f"What the state_dict() of {_title(members)} has besides each parameter's state cannot be saved: "
                f"{cause}. Run it in a WholeTensorOptimizer, or leave out optimizer= and store its state_dict() "
                "on each rank yourself."
            ) from error
    return [described.get(param.name, param) for param in params]


def _by_optimizer(params: Iterable[NamedParam]) -> list[list[NamedParam]]:
    """A tensor that is made whole has an optimizer to itself, and what that adds is part of the tensor's state."""
    members = defaultdict(list)
    for param in params:
        if not param.is_made_whole:
            members[id(param.delegate)].append(param)
    return list(members.values())


def _title(members: Sequence[NamedParam]) -> str:
    return type(members[0].delegate).__name__


def _describe(members: Sequence[NamedParam]) -> list[NamedParam]:
    """Empty if the optimizer adds nothing."""
    added = own_state_dict.additions(members[0].delegate)
    if not _has_lists_about_all(members):
        if not added:
            return []
        if _is_named_number(added):
            saved = SavedAdditions(order=None, value=values.encode(added))
            return [param._replace(additions=saved) for param in members]
    why_unplaced = _why_positions_differ(members)
    if why_unplaced is not None:
        raise values.UnstorableError(f"it goes by the parameters' positions, and {why_unplaced}")
    keys, added_fields = _place_tensors(added, members)
    in_first_group = SavedAdditions(order=_order(members, {}), value=values.encode(added, stored_apart=keys))
    in_later_groups = SavedAdditions(order=in_first_group.order, value=None)
    return [
        param._replace(
            additions=in_first_group if param.param_group is members[0].param_group else in_later_groups,
            added_fields=fields,
        )
        for param, fields in zip(members, added_fields, strict=True)
    ]


def _has_lists_about_all(members: Sequence[NamedParam]) -> bool:
    """L-BFGS files its history of all parameters, in their order, under the first."""
    if why_not_per_tensor(members[0].delegate) is None:
        return False
    return any(isinstance(value, Structure) for value in members[0].state.values())


def _is_named_number(value: Any) -> bool:
    """Or text, or a dict of such."""
    if isinstance(value, Mapping):
        return bool(value) and all(isinstance(key, str) and _is_named_number(one) for key, one in value.items())
    if isinstance(value, torch.Tensor):
        return _is_number(value)
    return not hasattr(value, "__len__") or isinstance(value, str)


def _is_number(tensor: torch.Tensor) -> bool:
    """Such a tensor is stored in the JSON."""
    return tensor.numel() <= 1 and not is_dtensor(tensor)


def _why_positions_differ(members: Sequence[NamedParam]) -> str | None:
    """Why what is at one position is not the same tensor on every rank."""
    if any(param.name != param.own_name for param in members):
        return "ranks hold different experts or stages"
    if not all(is_dtensor(one.held.stepped) or steps_whole_tensor(one.optimizer, one.held) for one in members):
        return "each rank steps other parts of them"
    return None


def _order(members: Sequence[NamedParam], saved_names: Mapping[str, str]) -> str:
    return short_hash([(param.held.group_index, saved_names.get(param.name, param.name)) for param in members])


def _place_tensors(added: Any, members: Sequence[NamedParam]) -> tuple[dict[int, str], list[dict[str, torch.Tensor]]]:
    """Each tensor's key by its id, and the new fields of each member. A key is a position, a slash and a field."""
    keys = {
        id(value): f"{position}/{field}"
        for position, param in enumerate(members)
        for field, value in param.state.items()
        if isinstance(value, torch.Tensor) and value.ndim > 0
    }
    positions_by_layout = defaultdict(list)
    for position, param in enumerate(members):
        positions_by_layout[_layout(param.held.stepped)].append(position)
    turns = {layout: itertools.cycle(positions) for layout, positions in positions_by_layout.items()}
    ordinary = (at for at, one in enumerate(members) if one.held.keeps_state and not is_dtensor(one.held.stepped))
    first_ordinary = next(ordinary, None)
    added_fields: list[dict[str, torch.Tensor]] = [{} for _ in members]
    for _, tensor in own_state_dict.leaves(added):
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or id(tensor) in keys:
            continue
        if tensor.numel() > 0 and _layout(tensor) in turns:
            position = next(turns[_layout(tensor)])
        elif _is_number(tensor):
            continue
        elif first_ordinary is not None and not is_dtensor(tensor):
            position = first_ordinary
        else:
            raise values.UnstorableError(f"a tensor of shape {tuple(tensor.shape)} in it is sharded like no parameter")
        field = f"{ADDED_PREFIX}{len(added_fields[position])}"
        added_fields[position][field] = tensor
        keys[id(tensor)] = f"{position}/{field}"
    return keys, added_fields


def _layout(tensor: Any) -> Hashable:
    return (tensor.shape, tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else (tensor.shape,)


class AdditionsUpdate(NamedTuple):
    """A call of one optimizer's `load_state_dict`, once the parameters' state and the options are in place."""

    members: list[NamedParam]
    value: Any  # encoded
    is_missing: bool = False  # the optimizer adds something, and the checkpoint is of a kind that does not have it

    @property
    def title(self) -> str:
        return _title(self.members)

    def apply(self, fields_by_name: Mapping[str, Mapping[str, Any]]) -> None:
        def read_tensor(key: str) -> torch.Tensor:
            position, _, field = key.partition("/")
            return fields_by_name[self.members[int(position)].name][field]

        first = self.members[0]
        with _explained(self.members):
            own_state_dict.load(first.delegate, values.decode(self.value, read_tensor, first.held.stepped.device))
        first.optimizer.inner.state.update(own_state_dict.shared_state(first.delegate))


@contextlib.contextmanager
def _explained(members: Sequence[NamedParam]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CheckpointError(
            f"The load_state_dict() of {_title(members)} refuses the saved state: {error!r}. The weights are loaded. "
            "Build the optimizer as it was when it was saved, or load without optimizer=."
        ) from error


def plan_additions(
    saved: SavedOptimizer, params: Sequence[NamedParam], saved_names: Mapping[str, str]
) -> list[AdditionsUpdate]:
    """`saved_names` maps each live name to the name that it had in the checkpoint."""
    group_of = {name: param_group for param_group in saved.groups for name in param_group.names}
    for param in params:
        param_group = group_of.get(saved_names.get(param.name, ""))
        if param.is_made_whole and param_group is not None and param_group.additions is not None:
            raise _refusal(param_group.optimizer_class, "a WholeTensorOptimizer now gives each tensor its own")
    updates = []
    for members in _by_optimizer(params):
        origins = [group_of[saved_names[one.name]] for one in members if saved_names.get(one.name) in group_of]
        found = {id(one): one for one in origins if one.additions is not None}
        delegate = members[0].delegate
        if found:
            others = {one.optimizer_class for one in found.values()} - {_title(members)}
            if others:
                raise _refusal(min(others), f"they are now in {_title(members)}")
            additions = [one.additions for one in found.values() if one.additions is not None]
            updates.append(AdditionsUpdate(members, _value_for(members, additions, saved_names)))
        elif own_state_dict.has_own_loader(delegate) and delegate is members[0].optimizer.inner:
            is_missing = bool(origins) and bool(own_state_dict.additions(delegate))
            updates.append(AdditionsUpdate(members, values.encode({}), is_missing))
    return updates


def _value_for(members: Sequence[NamedParam], found: Sequence[SavedAdditions], saved_names: Mapping[str, str]) -> Any:
    orders = {one.order for one in found} - {None}
    if orders:
        why_unplaced = _why_positions_differ(members)
        if why_unplaced is not None or orders != {_order(members, saved_names)}:
            raise _refusal(_title(members), why_unplaced or "its groups or their order have changed")
    stored = [one.value for one in found if one.value is not None]
    if len({short_hash(value) for value in stored}) != 1:
        raise _refusal(_title(members), "they were in several optimizers, which differ in that")
    values.require_classes(stored[0])
    return stored[0]


def _refusal(optimizer_class: str, change: str) -> CheckpointError:
    return CheckpointError(
        f"The saved {optimizer_class} kept state for all its parameters together, and {change}. "
        "Build it as it was when it was saved, or load without optimizer=. Nothing was loaded."
    )
