"""Compare the tensors to which someone else gives Muon with those that the plan or the roles would."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from distgroups.backends.suitability import MUON_LABEL
from distgroups.base.text import Problem
from distgroups.catalog import Catalog
from distgroups.planning.muon_recipes import hidden_matrices
from distgroups.planning.options import LABEL
from distgroups.planning.plan import Plan
from distgroups.planning.selectors import where


def plans_muon(plan: Plan | None) -> bool:
    return plan is not None and any(planned.options.get(LABEL) == MUON_LABEL for planned in plan.planned_groups)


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
