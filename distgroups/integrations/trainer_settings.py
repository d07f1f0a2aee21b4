"""What a Trainer's own settings mean for a plan."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch

from distgroups import recipes
from distgroups.backends.libraries import trainer_internals
from distgroups.backends.libraries.deepspeed_internals import warn_once_if_too_old
from distgroups.base.errors import BackendError, ConfigError, warn
from distgroups.catalog import Catalog
from distgroups.checkpoint.foreign.positions import trainers_groups
from distgroups.config.checks.sections import Reader, section
from distgroups.config.schedules import peak_rate
from distgroups.integrations.accelerator import launcher_flag
from distgroups.integrations.deepspeed_settings import require_sound
from distgroups.integrations.optimizers import Factory, Makers
from distgroups.planning import Plan, where
from distgroups.planning.options import is_rate

_OPTION_OF_ARGUMENT = {"learning_rate": "lr", "weight_decay": "weight_decay"}
_ARGUMENTS_THAT_CARRY_GROUPS = {"params", "model", "optimizer_dict"}
_BLOCKS_DEFAULT_LR = 1e-3  # that of each optimizer that DeepSpeed builds


def plan_from_arguments(trainer: Any) -> Plan:
    """The rate and the decay that Trainer would use alone. A subclass that says what to decay is followed."""
    catalog = Catalog.of(trainer.model)
    exemptions: Any = recipes.no_decay()
    if trainer_internals.chooses_what_to_decay(trainer):
        _, exempt = trainers_groups(trainer.model, catalog, trainer.get_decay_parameter_names)
        exemptions = [where(*exempt).set(weight_decay=0.0)] if exempt else []
    options = arguments_of(trainer)
    if trainer.optimizer_cls_and_kwargs is not None:
        options["lr"] = trainer.optimizer_cls_and_kwargs[1].get("lr", options["lr"])
    if trainer.is_deepspeed_enabled:
        options = _as_blocks_say(deepspeed_config_of(trainer), options)
    return Plan(catalog, exemptions, **options)


def arguments_of(trainer: Any) -> dict[str, Any]:
    """The rate and the decay, by the names that a plan has for them."""
    return {option: getattr(trainer.args, argument) for argument, option in _OPTION_OF_ARGUMENT.items()}


def _as_blocks_say(config: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """An optimizer block takes from the arguments only what it leaves "auto". A schedule's peak outranks both."""
    options = dict(arguments)
    if "optimizer" in config:
        written = {"lr": _BLOCKS_DEFAULT_LR, **section(section(config, "optimizer"), "params")}
        options = {key: value for key, value in arguments.items() if key in written}
        options |= {key: written[key] for key in options if is_rate(written[key])}
    scheduler = section(config, "scheduler")
    peak = peak_rate(str(scheduler.get("type")), section(scheduler, "params"))
    if is_rate(peak):
        options["lr"] = peak
    return options


def check_settings(trainer: Any, plan: Plan) -> None:
    """Refuse the settings that would discard the plan, and warn about those that the plan outranks."""
    if trainer.optimizer is not None or trainer.lr_scheduler is not None:
        raise ConfigError(
            "The Trainer already has an optimizer or a scheduler (optimizers=), "
            "which would take the place of the plan's groups. "
            "Remove it, and pass the optimizer's class to prepare_trainer."
        )
    _require_engaged(trainer, "fsdp", trainer.is_fsdp_enabled)
    _require_engaged(trainer, "deepspeed", trainer.is_deepspeed_enabled)
    if trainer.is_deepspeed_enabled:
        warn_once_if_too_old()
        require_sound(deepspeed_config_of(trainer), plan, Reader.TRAINER)
    _warn_about_unused_arguments(trainer.args, plan)


def deepspeed_config_of(trainer: Any) -> dict[str, Any]:
    return trainer.accelerator.state.deepspeed_plugin.deepspeed_config


def optimizer_from_arguments(trainer: Any, plan: Plan) -> Factory:
    cls, kwargs = trainer.optimizer_cls_and_kwargs or trainer.get_optimizer_cls_and_kwargs(trainer.args, trainer.model)
    is_factory = isinstance(cls, type) and not issubclass(cls, torch.optim.Optimizer)
    if is_factory or kwargs.keys() & _ARGUMENTS_THAT_CARRY_GROUPS:
        name = getattr(cls, "__name__", cls)
        raise ConfigError(
            f"The optimizer that Trainer is set to use ({name}) chooses its own groups and would discard the plan's. "
            "Pick another optim, or pass an optimizer to prepare_trainer."
        )
    options = {"weight_decay": trainer.args.weight_decay, **kwargs}
    options["lr"] = plan.defaults.get("lr", trainer.args.learning_rate)
    return functools.partial(cls, **options)


def keep_embeddings_in_32_bits(make_optimizer: Makers, model: torch.nn.Module) -> None:
    """As Trainer does for an optimizer that is bitsandbytes' with `optim_bits=8`, which would train them unstably."""
    if not isinstance(make_optimizer, functools.partial) or make_optimizer.keywords.get("optim_bits") != 8:
        return
    if getattr(make_optimizer.func, "__module__", "").startswith("bitsandbytes."):
        manager = importlib.import_module("bitsandbytes.optim").GlobalOptimManager.get_instance()
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding):
                manager.register_module_override(module, "weight", {"optim_bits": 32})


def _require_engaged(trainer: Any, argument: str, is_engaged: bool) -> None:
    is_requested = getattr(trainer.args, argument) or launcher_flag(f"ACCELERATE_USE_{argument.upper()}")
    if is_requested and not is_engaged:
        raise BackendError(
            f"The arguments or the launcher ask for {argument}, but Trainer has set up something else. "
            "Start the script with `accelerate launch` or torchrun."
        )


def _warn_about_unused_arguments(args: Any, plan: Plan) -> None:
    for argument, option in _OPTION_OF_ARGUMENT.items():
        given = getattr(args, argument)
        planned = plan.defaults.get(option, given)
        is_default = given == getattr(type(args), argument)  # a subclass may have a default of its own
        if given != planned and not is_default:
            warn(f"{argument}={given} in the training arguments is not used: the plan's {option}={planned} is.")


def require_same_arguments(trainer: Any, plan: Plan, at_first: dict[str, Any]) -> None:
    """`at_first` is what `arguments_of` gave when the plan was put in."""
    for option, value in arguments_of(trainer).items():
        if value not in (at_first[option], plan.defaults.get(option, value)):
            raise ConfigError(
                f"The training arguments' {option} has changed to {value} since prepare_trainer, which fixed it at "
                f"{plan.defaults[option]}. Call prepare_trainer after the change. For a search, make a Trainer for "
                "each trial."
            )
