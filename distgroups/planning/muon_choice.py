"""Compare someone else's Muon with the plan's: which tensors get it, and how it scales their rate."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from distgroups.backends.optimizers.suitability import MUON_LABEL
from distgroups.base.text import Problem
from distgroups.catalog import Catalog
from distgroups.planning.muon_recipes import hidden_matrices
from distgroups.planning.muon_scaling import ADJUST_LR
from distgroups.planning.options import LABEL
from distgroups.planning.plan import Plan
from distgroups.planning.selectors import where


def plans_muon(plan: Plan | None) -> bool:
    return plan is not None and any(planned.options.get(LABEL) == MUON_LABEL for planned in plan.planned_groups)


def why_scaled_otherwise(plan: Plan, name: str, optimizer: Any) -> str | None:
    """Why the rate that a muP recipe has given this parameter is not meant for this optimizer, and the way out."""
    recipe = plan.who_assumes(name, ADJUST_LR)
    if recipe is None:
        return None
    assumed = plan.options(name)[ADJUST_LR]
    premise = f"{recipe} has scaled the rate for torch's Muon with {ADJUST_LR}={assumed!r}"
    if ADJUST_LR not in optimizer.defaults:
        return (
            f"{premise}, and knows no rule for {type(optimizer).__name__}. Use torch.optim.Muon. If yours sizes its "
            f'update as that does, say how in the plan: {ADJUST_LR}="original" or "match_rms_adamw"'
        )
    given = optimizer.defaults[ADJUST_LR]
    if given not in (None, assumed):
        return f"{premise}, and the optimizer was given {given!r}. Say it in the plan: Plan(..., {ADJUST_LR}={given!r})"
    return None


def differences(catalog: Catalog, plan: Plan | None, gets_muon: Mapping[str, bool]) -> Iterator[Problem]:
    """The plan decides if it has labels for Muon. Otherwise the roles do, where they are clear."""
    goes_by_plan = plans_muon(plan)
    hidden = hidden_matrices()
    unfit = where(role=("embedding", "head", "normalization", "router")) | where(kind="bias")
    for name, is_chosen in gets_muon.items():
        entry = catalog[name]
        if not entry.trainable or (plan is not None and plan.group_of(name) is None):
            continue
        gets = "gets Muon" if is_chosen else "gets Adam"
        if plan is not None and goes_by_plan:
            label = plan.options(name).get(LABEL)
            if is_chosen != (label == MUON_LABEL):
                yield Problem(name, f"{gets}, and is planned for {label or 'another optimizer'}")
        elif is_chosen and unfit(entry):
            yield Problem(name, f"{gets}, and is {'a bias' if entry.kind == 'bias' else entry.role}")
        elif not is_chosen and hidden(entry):
            yield Problem(name, f"{gets}, and is a hidden matrix")
