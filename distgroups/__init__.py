"""Optimizer groups, tied weights and checkpoints that survive FSDP and DeepSpeed."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distgroups import recipes
    from distgroups._errors import (
        BackendError,
        CatalogError,
        CheckpointError,
        ConfigError,
        DistgroupsError,
        DistgroupsWarning,
        MissingExtraError,
        PlanError,
        RankError,
    )
    from distgroups._report import Finding, Report, VerificationError
    from distgroups.catalog import Catalog, Entry, Parameter, materialize, retie
    from distgroups.checkpoint import LoadResult, digest, load, save, update
    from distgroups.config import accelerate_config, check_deepspeed_config, deepspeed_config
    from distgroups.integrations import create_accelerator, lightning_callback, prepare, prepare_trainer
    from distgroups.planning import Plan, Recipe, Rule, Selector, where
    from distgroups.verification import before_step, group_stats, verify

__all__ = [
    "BackendError",
    "Catalog",
    "CatalogError",
    "CheckpointError",
    "ConfigError",
    "DistgroupsError",
    "DistgroupsWarning",
    "Entry",
    "Finding",
    "LoadResult",
    "MissingExtraError",
    "Parameter",
    "Plan",
    "PlanError",
    "RankError",
    "Recipe",
    "Report",
    "Rule",
    "Selector",
    "VerificationError",
    "accelerate_config",
    "before_step",
    "check_deepspeed_config",
    "create_accelerator",
    "deepspeed_config",
    "digest",
    "group_stats",
    "lightning_callback",
    "load",
    "materialize",
    "prepare",
    "prepare_trainer",
    "recipes",
    "retie",
    "save",
    "update",
    "verify",
    "where",
]

# Loaded on first use, so that the command line can answer without importing torch.
_HOMES = {
    "_errors": (
        "BackendError",
        "CatalogError",
        "CheckpointError",
        "ConfigError",
        "DistgroupsError",
        "DistgroupsWarning",
        "MissingExtraError",
        "PlanError",
        "RankError",
    ),
    "_report": ("Finding", "Report", "VerificationError"),
    "catalog": ("Catalog", "Entry", "Parameter", "materialize", "retie"),
    "checkpoint": ("LoadResult", "digest", "load", "save", "update"),
    "config": ("accelerate_config", "check_deepspeed_config", "deepspeed_config"),
    "integrations": ("create_accelerator", "lightning_callback", "prepare", "prepare_trainer"),
    "planning": ("Plan", "Recipe", "Rule", "Selector", "where"),
    "verification": ("before_step", "group_stats", "verify"),
}


def __getattr__(name: str) -> Any:
    if name == "recipes":
        return importlib.import_module("distgroups.recipes")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"distgroups.{home}"), name)
    raise AttributeError(f"module 'distgroups' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
