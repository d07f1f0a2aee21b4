"""What a torch optimizer's `state_dict()` gave, by name."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from distgroups.base.errors import CheckpointError
from distgroups.base.text import listing, name_list
from distgroups.checkpoint.foreign.contents import Group, Member
from distgroups.checkpoint.foreign.pickles import StandIn
from distgroups.checkpoint.foreign.positions import NameGroups, Positions, StoredGroup
from distgroups.checkpoint.format import state_fields
from distgroups.checkpoint.format.manifest import (
    ElementwiseField,
    NestedField,
    ParamState,
    ScalarField,
    StateField,
    WholeField,
)
from distgroups.checkpoint.state.optimizer_state import MASTER, SCALAR_FIELDS
from distgroups.checkpoint.stored.tensors import StoredTensor
from distgroups.sharding.pieces import Shape, dtype_name

_ELEMENTWISE_FIELDS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "ax", "prev", "state1")
_LBFGS_FIELD = "old_dirs"
# A state dict does not name its optimizer. The first class whose fields and options it has wrote it.
_CLASSES: tuple[tuple[str, set[str]], ...] = (
    ("NAdam", {"exp_avg_sq", "mu_product"}),
    ("FusedLamb", {"exp_avg_sq", "max_coeff"}),
    ("AdamW", {"exp_avg", "exp_avg_sq", "amsgrad"}),
    ("RAdam", {"exp_avg", "exp_avg_sq", "decoupled_weight_decay"}),
    ("Adamax", {"exp_inf"}),
    ("Adadelta", {"acc_delta"}),
    ("RMSprop", {"square_avg", "centered"}),
    ("Adagrad", {"sum", "lr_decay"}),
    ("ASGD", {"ax", "lambd"}),
    ("Rprop", {"prev", "etas"}),
    ("Adafactor", {"beta2_decay"}),
    ("Adafactor", {"relative_step", "decay_rate"}),
    ("Muon", {"ns_coefficients"}),
    ("SGD", {"dampening", "nesterov"}),
)
# The Adams of DeepSpeed, apex and transformers have nothing else. LAMB and AdaBelief have options of their own.
_ADAM_OPTIONS = {"lr", "betas", "eps", "weight_decay"}
_FOREIGN_TO_ADAM = {"max_grad_norm", "trust_clip", "grad_averaging", "rectify"}


def is_optimizer_state(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("param_groups"), list)


def own_names(param_groups: Sequence[Mapping[str, Any]]) -> NameGroups | None:
    """The names in each group, if the state dict has them."""
    members = [list(param_group["params"]) for param_group in param_groups]
    if all(isinstance(key, str) for keys in members for key in keys):  # as FSDP and DCP write it
        return members
    if all("param_names" in param_group or not param_group["params"] for param_group in param_groups):
        return [list(param_group.get("param_names", ())) for param_group in param_groups]
    return None


def read_groups(
    state_dicts: Sequence[Mapping[str, Any]],
    positions: Positions,
    title: str,
    shapes: Sequence[Sequence[Shape]] | None = None,
) -> list[Group]:
    """The groups of one model's optimizers. `shapes` are the members', if they are known apart from the state."""
    for saved in state_dicts:
        _refuse_additions(saved, title)
    param_groups = [param_group for saved in state_dicts for param_group in saved["param_groups"]]
    states = [members_states(saved, param_group) for saved in state_dicts for param_group in saved["param_groups"]]
    names = own_names(param_groups)
    if names is None:
        in_state = [[_shape_in(state) for state in some] for some in states]
        stored_groups = [
            StoredGroup(its_shapes, None, param_group.get("weight_decay"), bool(shapes) or any(its_states))
            for param_group, its_shapes, its_states in zip(param_groups, shapes or in_state, states, strict=True)
        ]
        names = positions.names(stored_groups, title)
    _refuse_shared_members(state_dicts, names, title)
    groups = []
    for param_group, its_names, its_states in zip(param_groups, names, states, strict=True):
        members = {name: Member(state) for name, state in zip(its_names, its_states, strict=True)}
        groups.append(Group(param_group, members))
    return groups + [group for saved in state_dicts for group in _ungrouped(saved, title)]


def _refuse_additions(saved: Mapping[str, Any], title: str) -> None:
    added = [str(key) for key in saved if key not in ("state", "param_groups")]
    if added:
        raise CheckpointError(
            f"The optimizer in {title} keeps {listing(added)} beside its parameters' state, and would not go on as it "
            "was without that. Resume it once as it was saved and call distgroups.save, or pass --no-optimizer."
        )


def _refuse_shared_members(state_dicts: Sequence[Mapping[str, Any]], names: NameGroups, title: str) -> None:
    owners = (number for number, saved in enumerate(state_dicts) for _ in saved["param_groups"])
    owner_of: dict[str, int] = {}
    for owner, its_names in zip(owners, names, strict=True):
        shared = [name for name in its_names if name in owner_of and owner_of[name] != owner]
        owner_of.update(dict.fromkeys(its_names, owner))
        if shared:
            raise CheckpointError(
                f"Several optimizers in {title} have {name_list(shared)}. Choose one with --optimizer-key."
            )


def members_states(saved: Mapping[str, Any], param_group: Mapping[str, Any]) -> list[dict[str, Any]]:
    """DCP turns every key into text, and drops what is empty."""
    state = saved.get("state", {})
    return [dict(state.get(key) or state.get(str(key)) or {}) for key in param_group["params"]]


def _ungrouped(saved: Mapping[str, Any], title: str) -> list[Group]:
    """DCP keeps only one rank's groups, although pipeline stages have other members in theirs."""
    grouped = {str(key) for param_group in saved["param_groups"] for key in param_group["params"]}
    members = {key: Member(dict(state)) for key, state in saved.get("state", {}).items() if str(key) not in grouped}
    if any(str(key).isdecimal() for key in members):
        raise CheckpointError(f"The optimizer in {title} has state at positions that none of its groups lists.")
    return [Group({}, members)] if members else []


def _shape_in(state: Mapping[str, Any]) -> Shape | None:
    tensors = (state.get(field) for field in _ELEMENTWISE_FIELDS)
    return next((tensor.spec.shape for tensor in tensors if isinstance(tensor, StoredTensor)), None)


def describe_state(
    name: str, weight: StoredTensor, member: Member, title: str
) -> tuple[ParamState, dict[str, StoredTensor]]:
    """As a save would, and the tensors that it would store, by field."""
    if _LBFGS_FIELD in member.state:
        raise CheckpointError(f"In {title}, L-BFGS has one state for all parameters. Pass --no-optimizer.")
    shape, stepped = weight.spec.shape, member.master or weight
    if _shape_in(member.state) not in (None, shape):
        raise CheckpointError(
            f"In {title}, the state of {name} has the shape {_shape_in(member.state)}, and not the parameter's "
            f"{shape}. It is another parameter's, or one rank's shard, so it cannot be moved by name."
        )
    if stepped.spec.shape != shape:
        raise CheckpointError(f"In {title}, {name} and its master copy have different shapes. The files are mixed up.")
    state = state_fields.flatten(member.state)
    fields = {field: _describe_field(name, shape, field, value, title) for field, value in state.items()}
    tensors = {field: state[field] for field, one in fields.items() if isinstance(one, ElementwiseField | WholeField)}
    has_master = stepped.spec.dtype != weight.spec.dtype
    if has_master:
        tensors[MASTER] = stepped
    return ParamState(dtype=dtype_name(stepped.spec.dtype), master=has_master, fields=fields), tensors


def _describe_field(name: str, shape: Shape, field: Any, value: Any, title: str) -> StateField:
    if not isinstance(field, str):
        raise CheckpointError(f"In {title}, the key {field!r} in the state of {name} is no text. Pass --no-optimizer.")
    if isinstance(value, bool | int | float | None):
        return ScalarField(dtype=None, value=value)
    if isinstance(value, state_fields.Structure):
        return NestedField(tree=value.tree)
    if not isinstance(value, StoredTensor):
        what = value.title if isinstance(value, StandIn) else type(value).__name__
        raise CheckpointError(f"In {title}, the {field} of {name} is a {what}, which cannot be moved by name.")
    spec, dtype = value.spec, dtype_name(value.spec.dtype)
    counts = SCALAR_FIELDS if spec.shape == () else {"step"}  # some optimizers keep that as a vector of one
    if spec.shape == shape and field not in counts:
        return ElementwiseField(dtype=dtype)
    if (spec.shape == () or (field in SCALAR_FIELDS and spec.numel == 1)) and not spec.dtype.is_complex:
        return ScalarField(dtype=dtype, value=value.read().item())
    return WholeField(dtype=dtype, shape=list(spec.shape))


def class_of(fields: Collection[str], options: Collection[str]) -> str | None:
    """The optimizer that has such state and options, if they tell. All Adams are one kind to `load`."""
    words = {*fields, *options}
    name = next((name for name, signs in _CLASSES if signs <= words), None)
    is_adam = set(fields) - {"step"} == {"exp_avg", "exp_avg_sq"} and words.isdisjoint(_FOREIGN_TO_ADAM)
    if name is None and is_adam and (not options or words >= _ADAM_OPTIONS):
        return "AdamW"
    return name
