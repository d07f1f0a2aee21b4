"""The `params` of the optimizer and scheduler blocks, which DeepSpeed hands to a constructor unchecked."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from distgroups.backends.libraries import deepspeed_internals
from distgroups.base.report import Finding
from distgroups.base.text import suggest
from distgroups.config.checks.codes import ConfigCode
from distgroups.config.checks.sections import Config, is_offloaded, section
from distgroups.config.schedules import RATE_KEYS
from distgroups.planning.options import is_rate

_NUMBERS = ("lr", "eps", "weight_decay", "momentum", "total_num_steps", "warmup_min_ratio", "cos_min_ratio")
_RATES = {key for keys in RATE_KEYS.values() for key in (keys.main, *keys.others)}


def check_params(config: Config) -> Iterator[Finding]:
    for block in ("optimizer", "scheduler"):
        params = section(config, block).get("params", {})
        if not isinstance(params, Mapping):
            yield ConfigCode.REJECTED.finding("error", [f"{block}.params"], "must be an object.")
            return
        for key, value in params.items():
            expected = _expected_instead(key, value)
            if expected and value != "auto":
                yield ConfigCode.VALUE.finding("error", [f"{block}.params.{key}"], f"is {value!r:.40}, not {expected}.")
    yield from _check_optimizer_keys(config)
    yield from _check_scheduler_keys(section(config, "scheduler"))


def _expected_instead(key: str, value: Any) -> str | None:
    """What the value should be, or None if it will do."""
    if key in _NUMBERS and not is_rate(value):
        return "a number from 0, without quotes"
    if key in _RATES and not (value is None or isinstance(value, list) or is_rate(value)):
        return "a number from 0, without quotes, or a list of them"
    if key == "warmup_num_steps" and (type(value) is not int or value < 1):
        return "a whole number from 1"
    if key == "betas" and not _are_betas(value):
        return "a list of numbers from 0 to below 1"
    return None


def _are_betas(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) >= 2 and all(is_rate(beta) and beta < 1 for beta in value)


def _check_optimizer_keys(config: Config) -> Iterator[Finding]:
    optimizer_type = str(section(config, "optimizer").get("type"))
    params = section(section(config, "optimizer"), "params")
    known = deepspeed_internals.optimizer_keys(optimizer_type, params, is_offloaded(config))
    for key in params:
        if known is not None and key not in known:
            hint = " Use gradient_clipping." if key == "max_grad_norm" else suggest(key, known, cutoff=0.8)
            text = f"is not an argument of this {optimizer_type}.{hint}"
            yield ConfigCode.UNKNOWN_KEY.finding("error", [f"optimizer.params.{key}"], text)


def _check_scheduler_keys(scheduler: Config) -> Iterator[Finding]:
    scheduler_type = str(scheduler.get("type"))
    scheduler_class = deepspeed_internals.scheduler_types().get(scheduler_type)
    if scheduler_class is None:
        return
    params = section(scheduler, "params")
    known = dict(inspect.signature(scheduler_class).parameters)
    known.pop("optimizer", None)
    unknown = [key for key in params if key not in known]
    for key in unknown:
        text = f"is not an argument of {scheduler_type}.{suggest(key, known, cutoff=0.8)}"
        yield ConfigCode.UNKNOWN_KEY.finding("error", [f"scheduler.params.{key}"], text)
    required = [key for key, parameter in known.items() if parameter.default is parameter.empty]
    missing = [f"scheduler.params.{key}" for key in required if key not in params]
    if missing and not unknown:  # a misspelled key is missing too
        yield ConfigCode.VALUE.finding("error", missing, f"must be set for {scheduler_type}.")
