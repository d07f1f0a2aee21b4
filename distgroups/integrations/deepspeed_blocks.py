"""Have DeepSpeed build the optimizer and the schedule that its config names, on the plan's groups."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from distgroups.base.errors import ConfigError, warn
from distgroups.base.patches import Patches
from distgroups.config.checks.sections import section
from distgroups.config.schedules import with_rate_for_each_group
from distgroups.integrations.deepspeed_settings import keep_optimizer
from distgroups.integrations.optimizers import Factory, Makers, build_optimizer
from distgroups.planning import Plan
from distgroups.planning.plan import base_lr

_TORCH_ADAM_KEYS = {*inspect.signature(torch.optim.AdamW).parameters, "adam_w_mode"}
_AUTO_IN_ACCELERATE = {"weight_decay": 0.0}
_ADAMS = {"adam", "adamw", "fusedadam", "deepspeedcpuadam"}


class Steps(NamedTuple):
    """What "auto" stands for in a scheduler block, in optimizer steps."""

    warmup: int | None = None
    total: int | None = None


def has_blocks(config: Mapping[str, Any]) -> bool:
    return "optimizer" in config or "scheduler" in config


def prepare_with_blocks(
    accelerator: Any, model: nn.Module, plan: Plan, optimizer: Any, scheduler: Factory | None, steps: Steps
) -> tuple[Any, ...]:
    """As `accelerator.prepare`: the engine, the optimizer, and a scheduler if the script or the config has one."""
    from accelerate.utils import DummyOptim, DummyScheduler

    config = accelerator.state.deepspeed_plugin.deepspeed_config
    with Patches() as patches:
        if "optimizer" in config:
            _require_same_kind(config["optimizer"], optimizer)
            options = {**_AUTO_IN_ACCELERATE, **getattr(optimizer, "defaults", {}), **plan.defaults}
            _set_params(patches, config, "optimizer", _filled(section(config["optimizer"], "params"), options))
            optimizer = DummyOptim(plan.groups(model))
        schedulers = []
        if "scheduler" in config:
            if scheduler is not None:
                warn("The DeepSpeed config has a scheduler block, which is used in place of the scheduler given.")
            _set_params(patches, config, "scheduler", _with_steps(section(config["scheduler"], "params"), steps))
            schedulers.append(DummyScheduler(optimizer))
        elif scheduler is not None:
            schedulers.append(DummyScheduler(optimizer, lr_scheduler_callable=scheduler))
        _fit_to_plan(patches, accelerator, plan, optimizer)
        return accelerator.prepare(model, optimizer, *schedulers)


def require_same_kind_in_trainer(config: Mapping[str, Any], plan: Plan, model: nn.Module, make: Makers) -> None:
    if "optimizer" in config:
        _require_same_kind(config["optimizer"], build_optimizer(make, plan, model, elementwise=True))
        warn("The DeepSpeed config has an optimizer block, whose options are used in place of the optimizer's.")


def honour_in_trainer(patches: Patches, trainer: Any, plan: Plan) -> None:
    """Trainer fills in "auto" itself, and then hands accelerate stand-ins for what the blocks name."""
    from accelerate.utils import DummyOptim

    config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config

    def prepare(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        optimizer = trainer.optimizer
        if optimizer is None or not any(argument is optimizer for argument in args):
            return original(*args, **kwargs)
        if isinstance(optimizer, DummyOptim):
            optimizer.params = plan.groups(trainer.model)
            trainer.lr_scheduler = None  # DeepSpeed is about to call create_scheduler, which keeps one that exists
        with Patches() as meanwhile:
            keep_optimizer(meanwhile, config)
            _fit_to_plan(meanwhile, trainer.accelerator, plan, optimizer)
            return original(*args, **kwargs)

    patches.wrap(trainer.accelerator, "prepare", prepare)


def _fit_to_plan(patches: Patches, accelerator: Any, plan: Plan, optimizer: Any) -> None:
    """DeepSpeed reads the blocks only while it makes the engine, so the patches need last no longer."""
    config = accelerator.state.deepspeed_plugin.deepspeed_config
    if "optimizer" in config:
        params = {**section(config["optimizer"], "params"), "lr": base_lr(plan)}
        if accelerator.device.type == "cpu":
            params = _without_compiling(config["optimizer"]["type"], params)
        _set_params(patches, config, "optimizer", params)
        patches.set_item(config, "zero_allow_untested_optimizer", True)  # as accelerate does for a script's optimizer
    if "scheduler" in config:
        param_groups = optimizer.params if "optimizer" in config else optimizer.param_groups
        rates = [param_group["lr"] for param_group in param_groups]
        block = config["scheduler"]
        params = with_rate_for_each_group(block["type"], section(block, "params"), rates, base_lr(plan))
        _set_params(patches, config, "scheduler", params)


def _without_compiling(optimizer_type: str, params: dict[str, Any]) -> dict[str, Any]:
    """torch's Adam takes the same steps as DeepSpeed's, which needs minutes to compile. Its default decay differs."""
    if optimizer_type.lower() in ("adam", "adamw") and params.keys() <= _TORCH_ADAM_KEYS:
        return {"weight_decay": 0.0, **params, "torch_adam": True}
    return params


def _set_params(patches: Patches, config: dict[str, Any], block: str, params: dict[str, Any]) -> None:
    patches.set_item(config, block, {**config[block], "params": params})


def _filled(params: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """An "auto" that has no value is left to the constructor's default."""
    filled = {}
    for key, given in params.items():
        if given != "auto":
            filled[key] = given
        elif key in values:
            filled[key] = values[key]
    return filled


def _with_steps(params: Mapping[str, Any], steps: Steps) -> dict[str, Any]:
    for argument, count in {"warmup_steps": steps.warmup, "total_steps": steps.total}.items():
        if count is not None and (type(count) is not int or count < 0):
            raise ConfigError(f"{argument} is a whole number of optimizer steps, not {count!r}.")
    if params.get("total_num_steps") == "auto" and steps.total is None:
        raise ConfigError(
            'The DeepSpeed config has "total_num_steps": "auto". '
            "Pass total_steps= to prepare, or write the number of optimizer steps there."
        )
    if params.get("warmup_num_steps") == "auto" and steps.warmup is None:
        warn(
            'The DeepSpeed config has "warmup_num_steps": "auto", so the warm-up is the shortest that it allows. '
            "Pass warmup_steps= to prepare."
        )
    shortest_warmup = 1  # DeepSpeed refuses 0
    return _filled(params, {"warmup_num_steps": steps.warmup or shortest_warmup, "total_num_steps": steps.total})


def _require_same_kind(block: Mapping[str, Any], optimizer: Any) -> None:
    """A plan's rates are chosen for one kind of optimizer. `optimizer` is the script's, or None."""
    class_name = type(optimizer).__name__
    kinds = {class_name.lower(), block["type"].lower()}
    if optimizer is None or len(kinds) == 1:
        return
    if not kinds <= _ADAMS:
        raise ConfigError(
            f"The DeepSpeed config's optimizer block names {block['type']}, and the script's optimizer is "
            f"{class_name}. Remove the block, or pass None for the optimizer."
        )
    warn(f"The DeepSpeed config's optimizer block names {block['type']}, which is used in place of {class_name}.")
