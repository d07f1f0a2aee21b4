"""Run the DeepSpeed config that accelerate holds with the meaning that it has for accelerate alone."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from distgroups.base.errors import ConfigError, warn
from distgroups.base.patches import PROCESS_WIDE, Patches
from distgroups.base.report import Report
from distgroups.catalog import Catalog
from distgroups.config.check import check_for_reader
from distgroups.config.checks.codes import ConfigCode
from distgroups.config.checks.sections import FORCE_CPU_OPTIMIZER, MICRO_BATCH, TOTAL_BATCH, ZERO, Reader, is_offloaded
from distgroups.config.deepspeed import buffer_sizes
from distgroups.planning import Plan


def require_sound(config: dict[str, Any], plan: Plan, reader: Reader) -> None:
    """Refuse what `distgroups check` calls an error. Of its warnings, repeat those about what is not followed."""
    findings = check_for_reader(config, plan, reader).findings
    errors = tuple(finding for finding in findings if finding.severity == "error")
    if errors:
        raise ConfigError(f"The DeepSpeed config cannot be run as it is written.\n{Report(errors)}")
    for finding in findings:
        if finding.code == ConfigCode.OUTRANKED.value:
            warn(f"In the DeepSpeed config, {finding.message}")


def keep_clipping_off(config: dict[str, Any], accelerator: Any) -> None:
    """accelerate 1.11 leaves a clipping of 0 out of the config that it makes, and DeepSpeed then clips at 1."""
    if accelerator.state.deepspeed_plugin.gradient_clipping == 0 and "gradient_clipping" not in config:
        PROCESS_WIDE.set_item(config, "gradient_clipping", 0.0)


def fill_in_micro_batch(config: dict[str, Any], accelerator: Any) -> None:
    """accelerate takes it from a loader, and `prepare` has none. It lasts, since the accelerator goes on reading it."""
    if config.get(MICRO_BATCH) == "auto":
        PROCESS_WIDE.set_item(config, MICRO_BATCH, _micro_batch_size(config, accelerator))


def _micro_batch_size(config: dict[str, Any], accelerator: Any) -> int:
    """With the loader outside DeepSpeed it affects only its logs, but it must fit a total that is given."""
    total = config.get(TOTAL_BATCH, "auto")
    if total == "auto":
        return 1
    accumulation = config.get("gradient_accumulation_steps", "auto")
    if accumulation == "auto":
        accumulation = accelerator.gradient_accumulation_steps
    micro_batches = accelerator.num_processes * accumulation
    if total % micro_batches:
        raise ConfigError(
            f"The DeepSpeed config's {TOTAL_BATCH} of {total} cannot be shared among {accelerator.num_processes} ranks "
            f'with {accumulation} accumulation steps. Write "auto" there.'
        )
    return total // micro_batches


def fill_in_buffer_sizes(config: dict[str, Any], model: nn.Module, catalog: Catalog) -> None:
    """accelerate works them out from `model.config.hidden_size`, and refuses a model that has none."""
    model_config = getattr(model, "config", None)
    if hasattr(model_config, "hidden_size") or hasattr(model_config, "hidden_sizes"):
        return
    for key, size in buffer_sizes(catalog, stage=3).items():
        if config[ZERO].get(key) == "auto":
            PROCESS_WIDE.set_item(config[ZERO], key, size)


def for_offload(optimizer: Any, config: dict[str, Any], device: torch.device) -> Any:
    """The optimizer to run. Under offload, accelerate alone turns any into DeepSpeedCPUAdam, even SGD.

    Here only torch's Adam is, and before it has a scheduler. On CPU ranks it stays, to save minutes of compiling.
    """
    from accelerate.utils.deepspeed import map_pytorch_optim_to_deepspeed

    is_deepspeeds = type(optimizer).__module__.startswith("deepspeed.")
    if is_deepspeeds or not is_offloaded(config) or not config.get(FORCE_CPU_OPTIMIZER, True):
        return optimizer
    if _steps_as_cpu_adam(optimizer):
        return optimizer if device.type == "cpu" else map_pytorch_optim_to_deepspeed(optimizer)
    problem = f"DeepSpeed's optimizer for offload would take other steps than this {type(optimizer).__name__}."
    remedy = f'Write "{FORCE_CPU_OPTIMIZER}": false to keep it, or use AdamW.'
    if FORCE_CPU_OPTIMIZER in config:
        raise ConfigError(f"The DeepSpeed config asks for a swap of the optimizer, but {problem} {remedy}")
    warn(f"{problem} So it is kept, where accelerate alone would swap it. {remedy}")
    return optimizer


def _steps_as_cpu_adam(optimizer: Any) -> bool:
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return False
    is_adamw = type(optimizer) is torch.optim.AdamW  # all that accelerate looks at
    return all(
        group["decoupled_weight_decay"] == is_adamw and not group["amsgrad"] and not group["maximize"]
        for group in optimizer.param_groups
    )


def keep_optimizer(patches: Patches, config: dict[str, Any]) -> None:
    """Have accelerate and DeepSpeed take the optimizer that `for_offload` chose."""
    patches.set_item(config, FORCE_CPU_OPTIMIZER, False)
