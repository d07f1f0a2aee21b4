"""How the size of Muon's update follows a matrix's shape, which the muP recipes must make up for.

The update is orthogonalized, so its spectral norm is the rate times what torch's `adjust_lr_fn` makes of the shape.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from distgroups.backends.optimizers.suitability import MUON_LABEL
from distgroups.base.errors import PlanError
from distgroups.catalog import Entry
from distgroups.planning.options import LABEL, SPLIT_COLUMNS, SPLIT_ROWS, STACKED
from distgroups.planning.rules import Rule
from distgroups.planning.selectors import Selector

Settings = Mapping[str, Any]  # the options that a plan's defaults and `set` rules give one tensor

ADJUST_LR = "adjust_lr_fn"
ORIGINAL, MATCH_RMS = "original", "match_rms_adamw"


def is_for_muon(settings: Settings) -> bool:
    return bool(settings.get(LABEL) == MUON_LABEL)


def assume_adjustment(selector: Selector, adjustment: str) -> Rule:
    """Write `adjust_lr_fn` into Muon's groups where the plan has none, so that the factors hold however it is built."""

    def derive(entry: Entry, settings: Settings) -> Settings:
        return {ADJUST_LR: adjustment} if is_for_muon(settings) and ADJUST_LR not in settings else {}

    return Rule(selector, "assume", {}, derive=derive)


def _update_norm(entry: Entry, settings: Settings, rows: float, columns: float) -> float:
    """The spectral norm of a step at a rate of 1, were the entry a matrix of this shape."""
    adjustment = settings[ADJUST_LR]
    if adjustment in (None, ORIGINAL):
        return math.sqrt(max(1, rows / columns))
    if adjustment == MATCH_RMS:
        return 0.2 * math.sqrt(max(rows, columns))
    raise _no_rule(entry, f"has {ADJUST_LR}={adjustment!r}", f'Use "{ORIGINAL}" or "{MATCH_RMS}".')


def mup_factor(entry: Entry, base: Entry, settings: Settings) -> float:
    """muP wants a spectral norm in proportion to sqrt(fan_out / fan_in)."""
    _require_matrices(entry, settings)
    rows, columns = entry.shape[-2:]
    base_rows, base_columns = base.shape[-2:]
    growth = _update_norm(entry, settings, rows, columns) / _update_norm(entry, settings, base_rows, base_columns)
    keeps_proportions = rows * base_columns == columns * base_rows
    if keeps_proportions:
        return 1 / growth
    if settings.get(SPLIT_ROWS) or settings.get(SPLIT_COLUMNS):
        remedy = "Its parts may need different rates. Grow both its sides alike, or do not split it."
        raise _no_rule(entry, "is split, and has other proportions than in the base model", remedy)
    if not (entry.fan_in and entry.fan_out and base.fan_in and base.fan_out):
        raise _no_rule(entry, "has an unknown fan_in or fan_out", "Give them through overrides, in both catalogs.")
    return math.sqrt((entry.fan_out / entry.fan_in) / (base.fan_out / base.fan_in)) / growth


def factor_for_growth(entry: Entry, settings: Settings, width_ratio: float) -> float:
    """As `mup_factor`, for a matrix both of whose sides have grown by this ratio."""
    _require_matrices(entry, settings)
    return _update_norm(entry, settings, 1, 1) / _update_norm(entry, settings, width_ratio, width_ratio)


def umup_factor(entry: Entry, settings: Settings) -> float:
    """A unit-scaled layer divides by the root of its width, so it wants the steps that "match_rms_adamw" takes."""
    _require_matrices(entry, settings)
    if entry.tags["mup_type"] != "weight":
        raise _no_rule(entry, f"has the mup_type {entry.tags['mup_type']}", "Give it another optimizer label.")
    factors = [
        0.2 * math.sqrt(max(rows, columns)) / _update_norm(entry, settings, rows, columns)
        for rows in settings.get(SPLIT_ROWS) or [entry.shape[-2]]
        for columns in settings.get(SPLIT_COLUMNS) or [entry.shape[-1]]
    ]
    if not math.isclose(min(factors), max(factors)):
        raise _no_rule(entry, "is split into parts that need different rates", f'Use {ADJUST_LR}="{MATCH_RMS}".')
    return factors[0]


def _require_matrices(entry: Entry, settings: Settings) -> None:
    is_stack = entry.ndim > 2 and settings.get(STACKED)
    if entry.numel == 0 or not (entry.ndim == 2 or is_stack):
        raise _no_rule(entry, f"has the shape {entry.shape}", "Give it another optimizer label.")


def _no_rule(entry: Entry, problem: str, remedy: str) -> PlanError:
    return PlanError(f"{entry.name} is planned for Muon and {problem}, for which no rule is known. {remedy}")
