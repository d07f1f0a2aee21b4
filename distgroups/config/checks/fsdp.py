"""The FSDP section of an accelerate config, by itself and against a model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from distgroups.base.report import Finding
from distgroups.base.text import listing, suggest
from distgroups.catalog import Catalog, Entry
from distgroups.config.checks.codes import ConfigCode
from distgroups.config.launch_file import LaunchFile

CLASSES = "fsdp_transformer_layer_cls_to_wrap"
_RESHARD = "fsdp_reshard_after_forward"
_TRUE = ("true", "yes", "y", "t", "on", "1")
_FALSE = ("false", "no", "n", "f", "off", "0")


def check_settings(launch: LaunchFile) -> Iterator[Finding]:
    fsdp = launch.fsdp
    if launch.fsdp_version == "1":
        yield from _check_strategy(fsdp, launch.options("fsdp_config"))
    elif launch.fsdp_version != "2":
        yield ConfigCode.VALUE.finding("error", ["fsdp_config.fsdp_version"], "must be 1 or 2.")
    elif str(fsdp[_RESHARD]).lower() not in (*_TRUE, *_FALSE):
        yield ConfigCode.VALUE.finding("error", [f"fsdp_config.{_RESHARD}"], "must be true or false under FSDP2.")
    if fsdp["fsdp_cpu_ram_efficient_loading"] and not fsdp["fsdp_sync_module_states"]:
        text = "is false, which fsdp_cpu_ram_efficient_loading (on by default) does not allow. Give both one value."
        yield ConfigCode.CONFLICT.finding("error", ["fsdp_config.fsdp_sync_module_states"], text)
    if not isinstance(fsdp[CLASSES], str | None):
        text = "must be one line of class names, with commas and no spaces between them."
        yield ConfigCode.VALUE.finding("error", [f"fsdp_config.{CLASSES}"], text)


def check_groups_are_possible(launch: LaunchFile) -> Iterator[Finding]:
    if launch.fsdp_version == "1" and str(launch.fsdp["fsdp_use_orig_params"]).lower() not in _TRUE:
        text = "is false, so each unit is one flat parameter and there can be no groups. Set it to true."
        yield ConfigCode.FLAT_PARAMS.finding("error", ["fsdp_config.fsdp_use_orig_params"], text)


def _check_strategy(fsdp: dict[str, Any], written: dict[str, Any]) -> Iterator[Finding]:
    strategy = str(fsdp["fsdp_sharding_strategy"]).upper()
    if str(written.get(_RESHARD, strategy)).upper() not in (strategy, "TRUE"):
        text = f"is not read under FSDP1, which will use {strategy}. Set fsdp_sharding_strategy."
        yield ConfigCode.NO_EFFECT.finding("warning", [f"fsdp_config.{_RESHARD}"], text)


def classes_to_wrap(launch: LaunchFile) -> list[str]:
    fsdp = launch.fsdp
    wraps_by_class = str(fsdp["fsdp_auto_wrap_policy"]).upper() == "TRANSFORMER_BASED_WRAP"
    return fsdp[CLASSES].split(",") if wraps_by_class and isinstance(fsdp[CLASSES], str) else []


def check_classes(launch: LaunchFile, catalog: Catalog) -> Iterator[Finding]:
    keys = [f"fsdp_config.{CLASSES}"]
    known = {class_name for entry in catalog for use in entry.registrations for class_name in use.modules}
    block_classes = list(dict.fromkeys(class_name for _, class_name in catalog.blocks))
    tied = list(catalog.select(lambda entry: entry.tied))
    for class_name in dict.fromkeys(classes_to_wrap(launch)):
        is_slip = bool(suggest(class_name, known, cutoff=0.8)) or known.isdisjoint(classes_to_wrap(launch))
        if class_name not in known and not is_slip:  # the catalog does not know modules without parameters
            text = f"names {class_name!r}, which holds no parameters. If the model lacks it, accelerate will raise."
            yield ConfigCode.WRAP_CLASS.finding("warning", keys, text)
            continue
        if class_name not in known:
            text = f"names {class_name!r}, which the model lacks.{_remedy(class_name, known, block_classes)}"
            yield ConfigCode.WRAP_CLASS.finding("error", keys, text)
            continue
        split = [entry for entry in tied if _splits(class_name, entry, block_classes)]
        if split:
            names = listing([use.name for use in split[0].registrations], separator=" = ")
            text = (
                f"names {class_name}, which would split the tie {names}. "
                "prepare and prepare_trainer wrap around it; accelerate alone does not. Leave the class out."
            )
            yield ConfigCode.SPLITS_TIE.finding("warning", keys, text)


def _remedy(class_name: str, known: set[str], block_classes: list[str]) -> str:
    if class_name.strip() in known:
        return " accelerate keeps spaces, so remove them."
    if block_classes:
        return f" Its blocks are {listing(block_classes)}."
    return suggest(class_name, known)


def _splits(class_name: str, entry: Entry, block_classes: list[str]) -> bool:
    inside = [use for use in entry.registrations if class_name in use.modules]
    if len(inside) < len(entry.registrations):
        return bool(inside)
    if class_name in block_classes:
        return len({use.layer for use in inside}) > 1
    owners = {use.name.rpartition(".")[0] for use in inside}
    return len(owners) > 1 and all(use.modules[-1] == class_name for use in inside)
