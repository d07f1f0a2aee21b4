"""The parameters of a DeepSpeed scheduler block that are learning rates, and how a plan's groups share them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class RateKeys(NamedTuple):
    peak: str | None  # it replaces the groups' lr
    others: tuple[str, ...] = ()
    has_default: bool = True  # leaving the rate out replaces the groups' lr too

    @property
    def main(self) -> str:
        return self.peak or self.others[0]


RATE_KEYS = {
    "WarmupLR": RateKeys("warmup_max_lr", ("warmup_min_lr",), has_default=False),
    "WarmupDecayLR": RateKeys("warmup_max_lr", ("warmup_min_lr",)),
    "OneCycle": RateKeys("cycle_max_lr", ("cycle_min_lr",)),
    "LRRangeTest": RateKeys(None, ("lr_range_test_min_lr",)),
    "OneCycleLR": RateKeys("max_lr"),
    "CyclicLR": RateKeys("max_lr", ("base_lr",)),
}
_DEFAULT_RATES = {"lr_range_test_min_lr": 1e-3, "warmup_max_lr": 1e-3}


def with_rate_for_each_group(
    scheduler_type: str, params: Mapping[str, Any], rates: Sequence[float], base_lr: float
) -> dict[str, Any]:
    """Each group peaks at its own rate. Any other single rate is taken as that of a group at `base_lr`."""
    spread = dict(params)
    keys = RATE_KEYS.get(scheduler_type)
    if keys is None:  # the scheduler multiplies each group's lr
        return spread
    if keys.peak is not None and not isinstance(params.get(keys.peak), list):
        spread[keys.peak] = list(rates)
    for key in keys.others:
        given = params.get(key, _DEFAULT_RATES.get(key))
        if isinstance(given, int | float) and base_lr:
            spread[key] = [given * rate / base_lr for rate in rates]
    return spread


def peak_rate(scheduler_type: str, params: Mapping[str, Any]) -> Any:
    """The rate that the block puts in place of the optimizer's, as it is written. None if there is none."""
    keys = RATE_KEYS.get(scheduler_type)
    if keys is None or keys.peak is None:
        return None
    return params.get(keys.peak, _DEFAULT_RATES.get(keys.peak) if keys.has_default else None)
