"""Build an optimizer from a plan: the user's own where it can run, and otherwise a `WholeTensorOptimizer` around it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from distgroups.backends import LiveModel
from distgroups.backends.optimizers import suitability
from distgroups.backends.optimizers.whole import making_delegate
from distgroups.base.errors import ConfigError
from distgroups.optim import WholeTensorOptimizer
from distgroups.optim.makers import (
    Elementwise,
    Factory,
    ParamGroup,
    declared,
    require_planned_scaling,
    sample_optimizer,
)
from distgroups.optim.trial import proves_elementwise
from distgroups.planning import Plan
from distgroups.planning.matrices import is_fused
from distgroups.planning.plan import base_lr, param_groups_of

__all__ = ["Elementwise", "Factory", "Makers", "build_optimizer"]

Makers = Factory | Mapping[Any, Factory]  # a dict is by the plan's optimizer label


def build_optimizer(
    make: Makers,
    plan: Plan,
    model: nn.Module,
    label: str | None = None,
    *,
    elementwise: Elementwise = None,
    will_be_sharded: bool = False,
) -> Any:
    """One optimizer, of the groups that have this optimizer label or of all.

    `will_be_sharded` says that a backend has yet to take the model over.
    """
    whole = functools.partial(WholeTensorOptimizer, plan, model, make, optimizer=label, elementwise=elementwise)
    if isinstance(make, Mapping):
        return whole()
    param_groups = param_groups_of(plan, model, label=label, takes_flat_shards=True)
    is_elementwise = declared(elementwise, label)
    if is_elementwise is False or (any(map(is_fused, param_groups)) and not is_elementwise):
        return whole()

    gets_shards = will_be_sharded or suitability.has_shards(LiveModel(model))
    if is_elementwise is None and gets_shards and not _is_right_on_shards(make, param_groups, plan, label):
        return whole()
    optimizer = make(param_groups)
    require_planned_scaling(plan, param_groups, optimizer)
    # Schedulers with a min_lr or an lr_end measure it against this, which would otherwise be the class's default.
    if "lr" in getattr(optimizer, "defaults", {}):
        optimizer.defaults["lr"] = base_lr(plan)
    return optimizer


def _is_right_on_shards(make: Factory, param_groups: list[ParamGroup], plan: Plan, label: str | None) -> bool:
    cls = make.func if isinstance(make, functools.partial) else make
    if isinstance(cls, type) and suitability.is_elementwise(cls):
        return True
    try:
        sample = sample_optimizer(make, param_groups, plan.catalog)
    except Exception as error:  # the maker may look up the model's own parameters
        with making_delegate():
            made = make([dict(param_group) for param_group in param_groups])
        if suitability.is_elementwise(type(made)):
            return True
        raise ConfigError(
            f"{type(made).__name__} cannot be made for other tensors than the model's ({error!r:.80}), so it can be "
            "neither tried on shards nor given whole tensors. If it is right on shards, pass elementwise=True."
        ) from error
    if suitability.is_elementwise(type(sample)):
        return True
    is_known_to_need_more = suitability.needs_whole_tensors(type(sample)) or suitability.spans_tensors(type(sample))
    if is_known_to_need_more or not isinstance(sample, torch.optim.Optimizer):
        return False
    # One of several is treated as a `WholeTensorOptimizer` treats it, which is what DeepSpeed gets for all of them.
    if label is not None and suitability.why_not_per_tensor(sample) is None:
        return False
    return proves_elementwise(make, sample)
