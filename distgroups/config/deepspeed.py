"""Write a DeepSpeed config that keeps a plan's groups."""

from __future__ import annotations

import statistics
from typing import Any, Literal

from distgroups.base.arguments import require_choice, require_counts
from distgroups.base.errors import ConfigError
from distgroups.catalog import Catalog
from distgroups.config.checks.values import UNSCALED_AT_STAGE_0
from distgroups.config.plans import planned_rates, require_plan
from distgroups.config.targets import PRECISIONS, ZERO_STAGES, Precision
from distgroups.planning import Plan
from distgroups.planning.muon_choice import plans_muon
from distgroups.planning.options import is_rate

_MAX_BUCKET = 500_000_000  # elements; DeepSpeed's own default
_OPTIMIZERS = {"adamw": "AdamW", "adam": "Adam"}
_SCHEDULERS = {"constant": "WarmupLR", "linear": "WarmupDecayLR", "cosine": "WarmupCosineLR"}


def deepspeed_config(
    plan: Plan,
    *,
    stage: int,
    micro_batch_size: int,
    gradient_accumulation_steps: int = 1,
    precision: Precision = "fp32",
    gradient_clipping: float = 0.0,
    offload_optimizer: bool = False,
    offload_parameters: bool = False,
    optimizer: Literal["adamw", "adam"] | None = None,
    scheduler: Literal["constant", "linear", "cosine"] | None = None,
    warmup_steps: int = 2,
    total_steps: int | None = None,
    fp32_gradients: bool = False,
) -> dict[str, Any]:
    """A complete config with no "auto" in it. Clipping is off unless asked for; DeepSpeed's default is 1.0.

    It has no optimizer or scheduler block unless asked, so that the script's serve on every backend.
    With an `optimizer` block and no `prepare`, pass ``model_parameters=plan.groups(model)`` to DeepSpeed.
    Each `scheduler` starts with a linear warm-up from 0, of at least two steps.
    `fp32_gradients` reduces and accumulates in fp32 under half precision, for twice the traffic.

    Example:
        >>> config = dg.deepspeed_config(plan, stage=3, micro_batch_size=4, precision="bf16")
        >>> config["zero_optimization"]["stage"], config["bf16"]
        (3, {'enabled': True})
    """
    require_choice("stage", stage, ZERO_STAGES)
    require_choice("precision", precision, PRECISIONS)
    require_plan(plan)
    require_counts(micro_batch_size=micro_batch_size, gradient_accumulation_steps=gradient_accumulation_steps)
    if not is_rate(gradient_clipping):
        raise ConfigError(f"gradient_clipping is a norm, or 0 for none, not {gradient_clipping!r}.")
    _require_stage_allows(stage, precision, offload_optimizer, offload_parameters)
    zero = {"stage": stage, **buffer_sizes(plan.catalog, stage)}
    if stage > 0:
        zero["overlap_comm"] = True
    if offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    if offload_parameters:
        zero["offload_param"] = {"device": "cpu", "pin_memory": True}
    config = {
        # Not train_batch_size: it would tie the file to one world size, and fails under zero.Init.
        "train_micro_batch_size_per_gpu": micro_batch_size,
        "gradient_accumulation_steps": gradient_accumulation_steps,
        "gradient_clipping": float(gradient_clipping),
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16"},
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
    }
    if fp32_gradients and precision != "fp32":
        config.update(_fp32_gradients(stage))
    if offload_optimizer:
        config["zero_force_ds_cpu_optimizer"] = False  # or accelerate swaps any optimizer for DeepSpeedCPUAdam
    if optimizer is not None:
        config["optimizer"] = _optimizer_block(plan, optimizer)
    if scheduler is not None:
        config["scheduler"] = _scheduler_block(plan, scheduler, warmup_steps, total_steps)
    return config


def _require_stage_allows(stage: int, precision: Precision, offload_optimizer: bool, offload_parameters: bool) -> None:
    if (offload_optimizer and stage == 0) or (offload_parameters and stage < 3):
        raise ConfigError("offload_optimizer needs stage 1 or more, and offload_parameters stage 3.")
    if stage == 0 and precision == "fp16":
        raise ConfigError(f"fp16 {UNSCALED_AT_STAGE_0}")


def _fp32_gradients(stage: int) -> dict[str, Any]:
    if stage == 0:
        raise ConfigError("DeepSpeed accumulates half-precision gradients in fp32 only from stage 1.")
    return {"communication_data_type": "fp32", "data_types": {"grad_accum_dtype": "fp32"}}


def buffer_sizes(catalog: Catalog, stage: int) -> dict[str, Any]:
    """The sizes that transformers derives from the hidden size, which here is the usual matrix's short side."""
    if stage == 0:
        return {}
    short_sides = [min(entry.fan_in, entry.fan_out) for entry in catalog if entry.fan_in and entry.fan_out]
    norm_sizes = [entry.numel for entry in catalog if entry.role == "normalization"]
    width = max(16, statistics.median_high(short_sides or [1]), statistics.median_high(norm_sizes or [1]))
    bucket = min(width * width + width % 2, _MAX_BUCKET)  # even, as the all-gather requires
    if stage < 3:
        return {"reduce_bucket_size": bucket, "allgather_bucket_size": _MAX_BUCKET, "contiguous_gradients": True}
    return {
        "reduce_bucket_size": bucket,
        "stage3_prefetch_bucket_size": int(0.9 * bucket),
        "stage3_param_persistence_threshold": 10 * width,
        "stage3_gather_16bit_weights_on_model_save": True,
    }


def _optimizer_block(plan: Plan, kind: str) -> dict[str, Any]:
    """The block's values are only defaults: each group's own options outrank them."""
    require_choice("optimizer", kind, _OPTIMIZERS)
    if plans_muon(plan):
        raise ConfigError(f"An optimizer block would give {kind} the tensors that are planned for Muon. Leave it out.")
    given = {key: plan.defaults[key] for key in ("lr", "betas", "eps", "weight_decay") if key in plan.defaults}
    params = {key: list(value) if isinstance(value, tuple) else value for key, value in given.items()}
    # torch's Adam reads every option from the group and needs no compiler.
    return {
        "type": _OPTIMIZERS[kind],
        "params": {**params, "torch_adam": True, "adam_w_mode": kind == "adamw"},
    }


def _scheduler_block(plan: Plan, kind: str, warmup_steps: int, total_steps: int | None) -> dict[str, Any]:
    require_choice("scheduler", kind, _SCHEDULERS)
    if type(warmup_steps) is not int or warmup_steps < 2:
        raise ConfigError(f"DeepSpeed's schedulers warm up for at least 2 steps, not {warmup_steps!r}.")
    params: dict[str, Any] = {"warmup_num_steps": warmup_steps, "warmup_type": "linear"}
    if kind != "constant":
        if type(total_steps) is not int or total_steps <= warmup_steps:
            raise ConfigError(f"A {kind} schedule needs total_steps, and more of them than warmup_steps.")
        params["total_num_steps"] = total_steps
    if kind == "cosine":
        params.update(warmup_min_ratio=0.0, cos_min_ratio=0.0)
    else:  # one number here would give every group the same lr
        params.update(warmup_min_lr=0.0, warmup_max_lr=planned_rates(plan))
    return {"type": _SCHEDULERS[kind], "params": params}
