"""What we read and set of accelerate's internals."""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from distgroups.backends.upstream import imported_class, reads
from distgroups.base.patches import Patches

# The few things that accelerate gives no public way to do.


def uses_transformer_engine(accelerator: Any) -> bool:
    return accelerator.fp8_backend == "TE"


def drives_an_engine(accelerator: Any) -> bool:
    """Whether `accelerator.backward` is bound to a DeepSpeed engine. Preparing another does not rebind it."""
    return getattr(accelerator, "deepspeed_engine_wrapped", None) is not None


@reads("accelerate")
def forget_state() -> None:
    """Let the next `PartialState` set the process up afresh, as each `TrainingArguments` does."""
    imported_class("accelerate.state", "AcceleratorState")._reset_state(reset_partial_state=True)


class Wrapped(NamedTuple):
    model: nn.Module
    step_hooks: list[Callable[..., Any]]  # what accelerate wants to run after each optimizer step


@reads("accelerate")
def wrap_alone(accelerator: Any, model: nn.Module) -> Wrapped:
    """Prepare a model whose optimizer does not exist yet."""
    # TransformerEngine, and in some releases FSDP2, is applied only if an optimizer comes along.
    placeholder = torch.optim.SGD([{"params": []}])
    if accelerator.is_fsdp2 or uses_transformer_engine(accelerator):
        model, prepared_placeholder = accelerator.prepare(model, placeholder)
        accelerator._optimizers.remove(prepared_placeholder)
    else:
        model = accelerator.prepare(model)
    _refresh_views(model)
    return Wrapped(model, list(placeholder._optimizer_step_post_hooks.values()))


@reads("torch")
def _refresh_views(model: nn.Module) -> None:
    """For mixed precision accelerate upcasts FSDP1's flat parameters, and leaves the originals on the old memory."""
    fsdp_class = imported_class("torch.distributed.fsdp", "FullyShardedDataParallel")
    for module in model.modules():
        if isinstance(module, fsdp_class) and module._handle:
            module._handle._use_sharded_views()


@reads("accelerate")
def lend_defaults(patches: Patches, prepared: Any, defaults: dict[str, Any]) -> None:
    """accelerate looks for a prepared optimizer's `defaults` on DeepSpeed's wrapper, which has none."""
    is_prepared = isinstance(prepared, imported_class("accelerate.optimizer", "AcceleratedOptimizer"))
    if is_prepared and not hasattr(prepared.optimizer, "defaults"):
        patches.set_attribute(prepared.optimizer, "defaults", defaults)


def unsplittable_classes(model: nn.Module) -> list[str]:
    """The classes that accelerate wraps when the config names none."""
    return list(getattr(model, "_no_split_modules", None) or ())


def without_modules(policy: Any, barred: set[nn.Module]) -> Any:
    """An FSDP1 auto-wrap policy that never makes a unit of the barred modules."""
    from torch.distributed.fsdp.wrap import CustomPolicy

    if callable(policy):
        return functools.partial(_ask_policy_function, policy, barred)
    return CustomPolicy(functools.partial(_ask_policy_object, policy, barred))


def _ask_policy_function(
    policy: Any, barred: set[nn.Module], module: nn.Module, recurse: bool, nonwrapped_numel: int
) -> bool:
    if module in barred and not recurse:
        return False
    return policy(module=module, recurse=recurse, nonwrapped_numel=nonwrapped_numel)


@reads("torch")
def _ask_policy_object(policy: Any, barred: set[nn.Module], module: nn.Module) -> Any:
    """Whether to wrap the module, or the arguments to wrap it with."""
    arguments_by_unit = policy._run_policy(module, set(), {})
    if module in barred or module not in arguments_by_unit:
        return False
    return arguments_by_unit[module] or True


# Ask the installed accelerate which keys and values its launcher reads from a config file.


# The launcher still converts these two.
_OLD_KEYS = ("fp16", "dynamo_backend")


@reads("accelerate")
def top_level_keys() -> set[str]:
    config_class = importlib.import_module("accelerate.commands.config.config_args").ClusterConfig
    return {field.name for field in dataclasses.fields(config_class)}.union(_OLD_KEYS)


@reads("accelerate")
def launcher_defaults() -> dict[str, Any]:
    """By option. The keys of a section are set as options, and any that is none is dropped in silence."""
    parser = importlib.import_module("accelerate.commands.launch").launch_command_parser()
    return {action.dest: action.default for action in parser._actions}


@reads("accelerate")
def choices() -> dict[str, list[str]]:
    """For the keys that take one of a few words."""
    utils = importlib.import_module("accelerate.utils")
    constants = importlib.import_module("accelerate.utils.constants")
    return {
        "distributed_type": [kind.value for kind in utils.DistributedType],
        "mixed_precision": utils.PrecisionType.list(),
        "fsdp_auto_wrap_policy": constants.FSDP_AUTO_WRAP_POLICY,
        "fsdp_backward_prefetch": constants.FSDP_BACKWARD_PREFETCH,
        "fsdp_sharding_strategy": constants.FSDP_SHARDING_STRATEGY,
        "fsdp_state_dict_type": constants.FSDP_STATE_DICT_TYPE,
    }
