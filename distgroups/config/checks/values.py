"""Values that are left open, contradict each other or have no effect."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from distgroups.base.report import Finding, Severity
from distgroups.config.checks.codes import ConfigCode
from distgroups.config.checks.sections import (
    ACCUMULATION,
    BATCH_KEYS,
    MICRO_BATCH,
    TOTAL_BATCH,
    ZERO,
    Config,
    Reader,
    section,
    walk,
)
from distgroups.config.targets import ZERO_STAGES
from distgroups.planning.options import is_rate

UNSCALED_AT_STAGE_0 = (
    "trains wrongly at stage 0: DeepSpeed 0.20 divides the gradients by a loss scale that it never applied. "
    "Use bf16, or stage 1."
)
_KEYS_WHERE_DEEPSPEED_READS_AUTO = ("keep_in_fp32_modules", "replace_method")
_SECTIONS_THAT_DROP_AUTO = (f"{ZERO}.", "fp16.", "bf16.")  # DeepSpeed takes its default in its place
_FILLED_IN = {
    *BATCH_KEYS,
    "gradient_clipping",
    "fp16.enabled",
    "bf16.enabled",
    *(f"optimizer.params.{key}" for key in ("lr", "betas", "eps", "weight_decay")),
    *(f"scheduler.params.{key}" for key in ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")),
    *(f"{ZERO}.{key}" for key in ("stage", "reduce_bucket_size", "stage3_gather_16bit_weights_on_model_save")),
    *(f"{ZERO}.stage3_{key}" for key in ("prefetch_bucket_size", "param_persistence_threshold")),
    *(f"{ZERO}.offload_{what}.{key}" for what in ("optimizer", "param") for key in ("device", "nvme_path")),
}
# The stages at which a key of zero_optimization has an effect. Keys that start with stage3_ go without saying.
_EFFECTIVE_STAGES = {
    **dict.fromkeys(("offload_param", "sub_group_size", "zero_hpz_partition_size", "zero_quantized_weights"), (3,)),
    **dict.fromkeys(("offload_optimizer", "overlap_comm", "reduce_scatter", "contiguous_gradients"), (1, 2, 3)),
    "round_robin_gradients": (1, 2),
}


def check_auto(config: Config, reader: Reader, if_dropped: Severity) -> Iterator[Finding]:
    left_open = [
        setting
        for setting in walk(config)
        if setting.value == "auto" and not setting.name.endswith(_KEYS_WHERE_DEEPSPEED_READS_AUTO)
    ]
    severity: Severity = "error"
    if reader is Reader.BARE:
        text = 'cannot be "auto", which DeepSpeed itself does not fill in. Write values.'
        if all(setting.name.startswith(_SECTIONS_THAT_DROP_AUTO) for setting in left_open):
            severity = if_dropped
    else:
        left_open = [setting for setting in left_open if setting.name not in _FILLED_IN]
        text = 'cannot be "auto", since neither accelerate nor Trainer fills that in. Write a value, or leave it out.'
    if left_open:
        yield ConfigCode.AUTO.finding(severity, [setting.name for setting in left_open], text)


def check_batch_sizes(config: Config, ranks: int | None) -> Iterator[Finding]:
    sizes = {key: config[key] for key in BATCH_KEYS if config.get(key, "auto") != "auto"}
    not_counts = [key for key, size in sizes.items() if type(size) is not int or size < 1]
    if not_counts:
        yield ConfigCode.BATCH.finding("error", not_counts, "must be a whole number from 1.")
    elif TOTAL_BATCH not in config and MICRO_BATCH not in config:
        text = "is not set. DeepSpeed will not start unless your code adds it."
        yield ConfigCode.BATCH.finding("warning", [MICRO_BATCH], text)
    elif TOTAL_BATCH in sizes:
        yield from _check_total_batch(sizes[TOTAL_BATCH], sizes.get(MICRO_BATCH), sizes.get(ACCUMULATION), ranks)


def _check_total_batch(total: int, micro: int | None, accumulation: int | None, ranks: int | None) -> Iterator[Finding]:
    known_product = (micro or 1) * (accumulation or 1) * (ranks or 1)
    has_free_factor = None in (micro, accumulation, ranks)
    if total == known_product or (has_free_factor and total % known_product == 0):
        return
    factors = f"micro batch {micro or 'n'} x accumulation {accumulation or 'n'} x ranks {ranks or 'n'}"
    text = f"is {total}, which is not {factors}. Leave it out, and DeepSpeed works it out."
    yield ConfigCode.BATCH.finding("error", [TOTAL_BATCH], text)


def check_stage(config: Config) -> Iterator[Finding]:
    zero = section(config, ZERO)
    stage = zero.get("stage", 0)
    if stage not in list(ZERO_STAGES):  # the parser reports that
        return
    idle = [f"{ZERO}.{key}" for key, value in zero.items() if _is_on(value) and stage not in _effective_stages(key)]
    if idle:
        text = f"can do nothing at stage {stage}. Remove, or change the stage."
        yield ConfigCode.NO_EFFECT.finding("warning", idle, text)


def check_loss_scale(config: Config, severity: Severity) -> Iterator[Finding]:
    fp16 = section(config, "fp16")
    is_scaled = fp16.get("enabled") is True and fp16.get("loss_scale") != 1
    if is_scaled and section(config, ZERO).get("stage", 0) == 0:
        yield ConfigCode.CONFLICT.finding(severity, ["fp16.enabled"], UNSCALED_AT_STAGE_0)


def _effective_stages(key: str) -> Collection[int]:
    if key.startswith("stage3_"):
        return (3,)
    return _EFFECTIVE_STAGES.get(key, ZERO_STAGES)


def _is_on(value: Any) -> bool:
    if isinstance(value, Mapping):
        return value.get("device", "none") != "none"
    return bool(value)


def check_clipping(config: Config) -> Iterator[Finding]:
    keys = ["gradient_clipping"]
    norm = config.get("gradient_clipping")
    if "gradient_clipping" not in config:
        text = "is not set, so DeepSpeed clips at 1.0. Write 0 or the norm you want."
        yield ConfigCode.IMPLICIT_CLIPPING.finding("warning", keys, text)
    elif isinstance(norm, int | float) and norm < 0:
        yield ConfigCode.VALUE.finding("warning", keys, f"is {norm!r:.40}, which DeepSpeed reads as none. Write 0.")
    elif norm != "auto" and not is_rate(norm):
        yield ConfigCode.VALUE.finding("error", keys, f"is {norm!r:.40}. Write a norm without quotes, or 0 for none.")
