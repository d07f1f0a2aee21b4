"""Keys and types that the installed DeepSpeed does not know, and configs that its parser rejects."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from distgroups.backends.libraries import deepspeed_internals
from distgroups.backends.libraries.deepspeed_internals import KnownKeys, ParseResult
from distgroups.base.report import Finding, Severity
from distgroups.base.text import suggest
from distgroups.config.checks.codes import ConfigCode
from distgroups.config.checks.sections import BATCH_KEYS, ZERO, Config, Setting, section, walk


def check_sections_are_objects(config: Config) -> Iterator[Finding]:
    keys = [key for key in (ZERO, "optimizer", "scheduler") if not isinstance(config.get(key, {}), Mapping | bool)]
    if keys:
        yield ConfigCode.REJECTED.finding("error", keys, "must be an object.")


def check_keys(config: Config) -> Iterator[Finding]:
    parsable = {key: value for key, value in _without_auto(config).items() if key not in BATCH_KEYS}
    parsed = deepspeed_internals.parse(parsable)
    known = _known_keys(parsed)
    unexplained_rejection = parsed.rejection
    for setting in walk(config):
        if setting.path not in known or setting.key in known[setting.path]:
            continue
        is_refused = setting.path in parsed.strict_sections
        yield from _unknown_key(config, setting, known, is_refused)
        if is_refused and setting.key in (parsed.rejection or ""):
            unexplained_rejection = None
    if unexplained_rejection:
        yield _rejected(unexplained_rejection)


def check_types(config: Config, if_ignored: Severity) -> Iterator[Finding]:
    for block in ("optimizer", "scheduler"):
        if block in config and "type" not in section(config, block):
            yield ConfigCode.UNKNOWN_TYPE.finding(if_ignored, [block], "has no type, so DeepSpeed ignores it.")

    optimizer = section(config, "optimizer")
    optimizer_type = str(optimizer.get("type"))
    own_types = (
        deepspeed_internals.optimizer_types()
    )  # DeepSpeed takes these in any case, and torch's as they are spelled
    optimizer_types = [*own_types, *torch.optim.__all__]
    if "type" in optimizer and optimizer_type.lower() not in own_types and optimizer_type not in optimizer_types:
        yield _unknown_type("optimizer.type", optimizer_type, optimizer_types)

    scheduler = section(config, "scheduler")
    scheduler_type = str(scheduler.get("type"))
    scheduler_types = [*deepspeed_internals.scheduler_types(), *dir(torch.optim.lr_scheduler)]
    if "type" in scheduler and scheduler_type not in scheduler_types:
        yield _unknown_type("scheduler.type", scheduler_type, scheduler_types)
    elif "type" in scheduler and scheduler_type not in deepspeed_internals.scheduler_types() and _is_sharded(config):
        text = f"is torch's {scheduler_type}, which refuses ZeRO's optimizer. Build it in the script instead."
        yield ConfigCode.CONFLICT.finding("error", ["scheduler.type"], text)


def _is_sharded(config: Config) -> bool:
    return section(config, ZERO).get("stage") in (1, 2, 3)


def _without_auto(config: Config) -> dict[str, Any]:
    kept = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            kept[key] = _without_auto(value)
        elif value != "auto":
            kept[key] = value
    return kept


def _known_keys(parsed: ParseResult) -> KnownKeys:
    # A block's params go to a constructor, which the parser does not call.
    known = {path: keys for path, keys in parsed.known_keys.items() if path[1:] != ("params",)}
    known[("optimizer",)] = {"type", "params", "legacy_fusion"}
    known[("scheduler",)] = {"type", "params"}
    return known


def _unknown_key(config: Config, setting: Setting, known: KnownKeys, is_refused: bool) -> Iterator[Finding]:
    """An ignored key is an error only if it seems meant for one that the file lacks."""
    is_top_level = not setting.path
    if is_top_level and setting.key in known[(ZERO,)]:
        hint = f" It belongs inside {ZERO}."
        is_meant_for_another = setting.key not in section(config, ZERO)
    else:
        hint = suggest(setting.key, known[setting.path], cutoff=0.8)
        neighbours = functools.reduce(section, setting.path, config)
        is_meant_for_another = bool(suggest(setting.key, known[setting.path] - neighbours.keys(), cutoff=0.8))
    if is_refused:
        text = f"is not a key that the installed DeepSpeed accepts.{hint}"
        yield ConfigCode.UNKNOWN_KEY.finding("error", [setting.name], text)
    elif hint or is_top_level:  # DeepSpeed hands some sections on whole, so any other key may be read later
        text = f"is not a key that the installed DeepSpeed reads, so it is ignored.{hint}"
        yield ConfigCode.UNKNOWN_KEY.finding("error" if is_meant_for_another else "warning", [setting.name], text)


def _rejected(reason: str) -> Finding:
    code = ConfigCode.REJECTED.value
    if "accelerator" in reason:  # a config for GPUs is often checked on a machine without any
        return Finding(code, "warning", f"DeepSpeed refuses this config on this machine: {reason}")
    return Finding(code, "error", f"DeepSpeed refuses this config: {reason}")


def _unknown_type(key: str, given: str, known: list[str]) -> Finding:
    text = f"is {given!r}, which neither DeepSpeed nor torch has.{suggest(given, known, cutoff=0.7)}"
    return ConfigCode.UNKNOWN_TYPE.finding("error", [key], text)
