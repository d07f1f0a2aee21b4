"""Leave a model whole on one rank, where the script has told transformers or DeepSpeed to shard it over several."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from distgroups.backends.hooks.quiet_hooks import QuietHooks

_SIZES = ("tp_size", "fsdp_size", "dp_replicate_size", "pp_size", "ep_size")


def leave_unsharded(hooks: QuietHooks) -> None:
    hooks.once_imported("transformers.distributed.mixin", functools.partial(_hook_distributed_config, hooks))
    hooks.once_imported("accelerate.utils.deepspeed", functools.partial(_hook_accelerates_autotp, hooks))
    hooks.once_imported("deepspeed.runtime.config", functools.partial(_hook_autotp, hooks))


def _hook_distributed_config(hooks: QuietHooks, module: Any) -> None:
    def set_sizes(config: Any) -> None:
        vars(config).update(dict.fromkeys(_SIZES, 1))

    def prepare(original: Callable[..., Any], config: Any, device_map: Any = None) -> Any:
        """The script may count on what sharding does besides: it starts the process group, and places the model."""
        utils = sys.modules["transformers.distributed.utils"]
        device_type = torch._C._get_accelerator().type
        utils._ensure_torch_distributed(device_type)
        return original(config, device_map or utils._bind_local_device(device_type, 0))

    hooks.surround(module.DistributedConfig, "__post_init__", before=set_sizes)
    hooks.patches.wrap(module.DistributedMixin, "prepare_distribute_model", prepare)


def _hook_accelerates_autotp(hooks: QuietHooks, module: Any) -> None:
    """accelerate and Trainer read the size themselves, to share out the batches."""

    def after(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        wrapper.config.pop("tensor_parallel", None)

    hooks.surround(module.HfDeepSpeedConfig, "__init__", after=after)


def _hook_autotp(hooks: QuietHooks, module: Any) -> None:
    hooks.patches.wrap(module, "get_tensor_parallel_config", lambda original, config: original({}))
