"""Find what accelerate would refuse, ignore or get wrong in a user's launch config."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from distgroups.backends.libraries.deepspeed_internals import warn_once_if_too_old
from distgroups.base.arguments import require_counts
from distgroups.base.errors import ConfigError, missing_extra
from distgroups.base.report import Report
from distgroups.config.check import check_accelerate_can_read, check_for_reader
from distgroups.config.checks import fsdp, launcher
from distgroups.config.checks.codes import error_if_planned
from distgroups.config.checks.sections import Reader
from distgroups.config.launch_file import LaunchFile
from distgroups.config.plans import require_plan
from distgroups.planning import Plan


def check_accelerate_config(
    config: Mapping[str, Any] | str | os.PathLike[str],
    plan: Plan | None = None,
    *,
    ranks: int | None = None,
    trainer: bool = False,
) -> Report:
    """Check a config for `accelerate launch`, or the file that holds one, and the DeepSpeed file that it names.

    `ranks` and `trainer` are as for `check_deepspeed_config`; `ranks` defaults to the config's own count.

    Example:
        >>> config = {"distributed_type": "MULTI_GPU", "num_processes": 8, "mixed_precison": "bf16"}
        >>> dg.check_accelerate_config(config).findings[0].code
        'config-unknown-key'
    """
    launch = LaunchFile.read(config)
    if plan is not None:
        require_plan(plan)
    if ranks is not None:
        require_counts(ranks=ranks)
    if launch.settings.get("compute_environment") == "AMAZON_SAGEMAKER":
        raise ConfigError("This config is for SageMaker. Only those for LOCAL_MACHINE can be checked.")
    findings = (
        *launcher.check_keys(launch),
        *launcher.check_choices(launch),
        *launcher.check_processes(launch, error_if_planned(plan)),
        *launcher.check_idle_sections(launch),
    )
    backend = Report()
    if launch.distributed_type == "FSDP":
        backend = _check_fsdp(launch, plan)
    elif launch.distributed_type == "DEEPSPEED":
        backend = _check_deepspeed(launch, plan, ranks, trainer)
    return Report(findings + backend.findings, backend.skipped)


def _check_fsdp(launch: LaunchFile, plan: Plan | None) -> Report:
    findings = list(fsdp.check_settings(launch))
    if plan is not None:
        findings += fsdp.check_groups_are_possible(launch)
        findings += fsdp.check_classes(launch, plan.catalog)
    elif fsdp.classes_to_wrap(launch):
        return Report(tuple(findings), ("the classes to wrap against the model (none was given)",))
    return Report(tuple(findings))


def _check_deepspeed(launch: LaunchFile, plan: Plan | None, ranks: int | None, trainer: bool) -> Report:
    findings = list(launcher.check_deepspeed_file(launch))
    path = launch.find_deepspeed_file()
    missing = missing_extra("deepspeed")
    if path is None and launch.named_deepspeed_file is not None:
        missing = "it was not found"
    if missing:
        return Report(tuple(findings), (f"the DeepSpeed config ({missing})",))
    deepspeed = launch.deepspeed_config()
    findings += launcher.check_against_deepspeed(launch, deepspeed)
    ranks = ranks or _data_parallel_size(launch, deepspeed)
    warn_once_if_too_old()
    report = check_for_reader(deepspeed, plan, Reader.TRAINER if trainer else Reader.PREPARE, ranks)
    in_file = (*check_accelerate_can_read(path, "error"), *report.findings)
    source = path or "the config that accelerate makes of deepspeed_config"
    findings += [replace(finding, message=f"In {source}, {finding.message}") for finding in in_file]
    return Report(tuple(findings), report.skipped)


def _data_parallel_size(launch: LaunchFile, deepspeed: Mapping[str, Any]) -> int | None:
    """None unless the config says how many ranks there are, and each has a batch of its own."""
    processes = launch.settings.get("num_processes")
    shares_batches = "tensor_parallel" in deepspeed or "sequence_parallel_size" in deepspeed
    if type(processes) is not int or processes < 1 or shares_batches or launch.settings.get("parallelism_config"):
        return None
    return processes
