"""What configs and integrations need to know of a plan."""

from __future__ import annotations

from distgroups.base.errors import ConfigError
from distgroups.catalog import Catalog
from distgroups.planning import Plan

# A launcher wraps by class name, and these are also used for much that is no block.
_GENERIC_CLASSES = ("Sequential", "ModuleList", "Linear")


def require_plan(plan: Plan) -> None:
    if not isinstance(plan, Plan):
        raise ConfigError(f"plan must be a Plan, not {plan!r:.60}. Check the order of the arguments.")


def planned_rates(plan: Plan) -> list[float]:
    """The lr of each group that `plan.groups` gives for an unwrapped model without DeepSpeed's experts."""
    rates = []
    for param_group in plan.planned_groups:
        dtypes = {plan.catalog[name].dtype for name in param_group.names}
        rates += [param_group.options["lr"]] * len(dtypes)
    return rates


def unit_classes(catalog: Catalog) -> list[str]:
    """The block classes that can be FSDP units without splitting a tie."""
    unfit = set(_GENERIC_CLASSES)
    for entry in catalog.select(lambda entry: entry.tied):
        is_within_one_block = entry.layer is not None and len({use.layer for use in entry.registrations}) == 1
        if not is_within_one_block:
            unfit.update(class_name for use in entry.registrations for class_name in use.modules)
    block_classes = dict.fromkeys(class_name for _, class_name in catalog.blocks)
    return [class_name for class_name in block_classes if class_name not in unfit]
