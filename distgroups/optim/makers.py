"""Find out what a user's function makes, before there is any whole tensor to give it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from distgroups.backends.optimizers import suitability
from distgroups.backends.optimizers.whole import making_delegate, serves_another
from distgroups.base.errors import ConfigError
from distgroups.base.patches import Patches
from distgroups.base.text import name_list
from distgroups.catalog import Catalog
from distgroups.optim.trial import why_tensors_are_not_independent
from distgroups.planning import Plan
from distgroups.planning.matrices import matrices_of
from distgroups.planning.muon_choice import why_scaled_otherwise
from distgroups.planning.options import LABEL

Factory = Callable[[Any], Any]
ParamGroup = dict[str, Any]
Elementwise = bool | Mapping[str, bool] | None  # for all optimizers, by label, or left to what is known of them

MEMBER_KEYS = ("params", "param_names")


class Maker(NamedTuple):
    """How the groups that have one optimizer label are stepped."""

    make: Factory
    # An elementwise optimizer steps the groups themselves. Any other is only a sample, made for small stand-ins.
    optimizer: torch.optim.Optimizer
    is_elementwise: bool


def options_of(param_group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in param_group.items() if key not in MEMBER_KEYS}


def factory_for(makers: Factory | Mapping[Any, Factory], param_group: ParamGroup) -> Factory:
    label = param_group.get(LABEL)
    make = makers.get(label, makers.get(None)) if isinstance(makers, Mapping) else makers
    if make is None and isinstance(makers, Mapping):
        raise ConfigError(
            f"The plan gives {name_list(param_group['param_names'])} optimizer={label!r}, "
            f"and there are makers only for {', '.join(map(repr, makers))}. Add one, or change the label with a rule."
        )
    if not callable(make):
        raise ConfigError(
            f"A maker is an optimizer's class or a function of the groups, such as torch.optim.Muon, not {make!r:.60}."
        )
    return make


def declared(elementwise: Elementwise, label: str | None) -> bool | None:
    """What the user has said of the optimizer that has this label."""
    said = elementwise.get(label or "") if isinstance(elementwise, Mapping) else elementwise
    if not isinstance(said, bool | None):
        raise ConfigError(f'elementwise is True, False or a dict such as {{"lion": True}}, not {elementwise!r}.')
    return said


def sample_optimizer(make: Factory, param_groups: Sequence[ParamGroup], catalog: Catalog) -> torch.optim.Optimizer:
    """The optimizer for tiny tensors with as many dimensions as the real ones.

    So every rank learns its class and its defaults, and meets whatever its constructor refuses.
    """
    samples = []
    for param_group in param_groups:
        name_by_ndim = {}
        for name in param_group["param_names"]:
            for matrix in matrices_of(name, torch.empty(catalog[name].shape, device="meta"), param_group)[:1]:
                name_by_ndim[matrix.ndim] = name
        real = param_group["params"][0]
        params = [nn.Parameter(torch.zeros((2,) * ndim, dtype=real.dtype, device=real.device)) for ndim in name_by_ndim]
        samples.append({**param_group, "params": params, "param_names": list(name_by_ndim.values())})
    return _made(make, samples)


def checked_optimizer(make: Factory, param_groups: list[ParamGroup]) -> torch.optim.Optimizer:
    return _checked(_made(make, param_groups), param_groups)


def _made(make: Factory, param_groups: list[ParamGroup]) -> Any:
    with making_delegate(), Patches() as patches:
        patches.wrap(torch.optim.Optimizer, "add_param_group", _add_beside_first)
        return make(param_groups)


def _add_beside_first(add: Callable[..., None], optimizer: torch.optim.Optimizer, param_group: ParamGroup) -> None:
    """torch searches all earlier groups for each new one's tensors, in quadratic time. A plan's groups share none."""
    earlier = optimizer.param_groups
    if not earlier or not serves_another(optimizer):  # which another thread may be building
        add(optimizer, param_group)
        return
    optimizer.param_groups = earlier[:1]
    try:
        add(optimizer, param_group)
        earlier += optimizer.param_groups[1:]
    finally:
        optimizer.param_groups = earlier


def _checked(optimizer: Any, param_groups: Sequence[ParamGroup]) -> torch.optim.Optimizer:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(f"A maker must return a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
    if len(optimizer.param_groups) != len(param_groups):
        raise ConfigError(
            f"{type(optimizer).__name__} has made groups of its own, which would discard the plan's. "
            "Give each kind of tensor a label with a rule, and each label a maker."
        )
    return optimizer


def require_planned_scaling(plan: Plan, param_groups: Sequence[ParamGroup], optimizer: Any) -> None:
    for param_group in param_groups:
        for name in param_group["param_names"]:
            reason = why_scaled_otherwise(plan, name, optimizer)
            if reason is not None:
                raise ConfigError(f"{name}: {reason}.")


def open_maker(make: Factory, param_groups: list[ParamGroup], plan: Plan, elementwise: Elementwise) -> Maker:
    """It fills in the optimizer's defaults in `param_groups`, which all have one label, as its constructor would."""
    optimizer = _checked(sample_optimizer(make, param_groups, plan.catalog), param_groups)
    require_planned_scaling(plan, param_groups, optimizer)
    reason = suitability.why_not_per_tensor(optimizer)
    is_elementwise = declared(elementwise, param_groups[0].get(LABEL))
    if is_elementwise is None:
        is_elementwise = suitability.is_elementwise(type(optimizer))
    if reason is None and not is_elementwise and not type(optimizer).__module__.startswith("torch."):
        reason = why_tensors_are_not_independent(make, optimizer)
    if reason is not None:
        raise ConfigError(
            f"{type(optimizer).__name__} cannot be given one whole tensor at a time: {reason}. Use it by itself, under "
            "DDP. If it is written for this backend's shards, pass elementwise=True to prepare or prepare_trainer."
        )
    if is_elementwise:
        optimizer = checked_optimizer(make, [dict(param_group) for param_group in param_groups])
    for param_group, filled in zip(param_groups, optimizer.param_groups, strict=True):
        param_group.update(options_of(filled))
    return Maker(make, optimizer, is_elementwise)


def common_defaults(makers: Sequence[Maker]) -> dict[str, Any]:
    """A scheduler takes an option that is among the defaults to be in every group."""
    first, *others = (maker.optimizer.defaults for maker in makers)
    return {option: value for option, value in first.items() if all(option in defaults for defaults in others)}
