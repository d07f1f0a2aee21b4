"""Who accumulates gradients in a job, and how to make its frameworks run on one rank without doing so."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.backends.hooks.unsharded import leave_unsharded

_LIGHTNING_TRAINERS = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_FABRICS = ("lightning.fabric.fabric", "lightning_fabric.fabric")


def hear_accumulation(hooks: QuietHooks, callback: Callable[[int], None]) -> None:
    """Call back with the number of micro-batches in a step, for each framework that trains."""

    def hear(module: str, cls: str, method: str, read: Callable[[Any], int]) -> None:
        def before(owner: Any, *args: Any, **kwargs: Any) -> None:
            callback(read(owner))

        hooks.once_imported(module, lambda imported: hooks.surround(getattr(imported, cls), method, before))

    hear("transformers.trainer", "Trainer", "train", lambda trainer: trainer.args.gradient_accumulation_steps)
    hear("accelerate.accelerator", "Accelerator", "backward", lambda one: one.gradient_accumulation_steps)
    hear("deepspeed.runtime.engine", "DeepSpeedEngine", "step", lambda engine: engine.gradient_accumulation_steps())
    for module in _LIGHTNING_TRAINERS:
        hear(module, "Trainer", "fit", lambda trainer: trainer.accumulate_grad_batches)


def run_on_one_rank(hooks: QuietHooks, job_ranks: int, job_accumulation: int, keeps_accumulation: bool) -> None:
    """The job had that many ranks, and its framework that many micro-batches in a step."""
    frameworks = _Frameworks(hooks, job_ranks, job_accumulation, keeps_accumulation)
    hooks.once_imported("transformers.training_args", frameworks.hook_training_arguments)
    hooks.once_imported("accelerate.accelerator", frameworks.hook_accelerator)
    hooks.once_imported("accelerate.utils.deepspeed", frameworks.hook_accelerates_deepspeed_config)
    hooks.once_imported("deepspeed.runtime.config", frameworks.hook_deepspeed_config)
    leave_unsharded(hooks)
    for module in _LIGHTNING_TRAINERS:
        hooks.once_imported(module, functools.partial(frameworks.hook_lightning, "Trainer"))
    for module in _FABRICS:
        hooks.once_imported(module, functools.partial(frameworks.hook_lightning, "Fabric"))


def hear_wait_for_ranks(hooks: QuietHooks, callback: Callable[[int], None]) -> None:
    """Call back with the number of ranks, before the script waits for more than one."""

    def before(backend: Any = None, init_method: Any = None, timeout: Any = None, *args: Any, **kwargs: Any) -> None:
        world_size = args[0] if args else kwargs.get("world_size", -1)
        if world_size == -1:
            world_size = int(os.environ.get("WORLD_SIZE", 1))
        if world_size > 1:
            callback(world_size)

    hooks.surround(dist, "init_process_group", before)


class _Frameworks:
    def __init__(self, hooks: QuietHooks, job_ranks: int, job_accumulation: int, keeps_accumulation: bool) -> None:
        self._hooks = hooks
        self._job_ranks = job_ranks
        self._job_accumulation = job_accumulation
        self._keeps_accumulation = keeps_accumulation

    def hook_training_arguments(self, module: Any) -> None:
        self._hooks.surround(module.TrainingArguments, "__post_init__", before=self._stop_accumulating)

    def hook_accelerator(self, module: Any) -> None:
        def after(accelerator: Any, *args: Any, **kwargs: Any) -> None:
            self._stop_accumulating(accelerator)
            # For one process on a CPU, accelerate starts no process group, and the script may count on one.
            if self._job_ranks > 1 and accelerator.device.type == "cpu" and not dist.is_initialized():
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

        self._hooks.surround(module.Accelerator, "__init__", after=after)

    def hook_accelerates_deepspeed_config(self, module: Any) -> None:
        """Trainer refuses a config whose numbers are not its own."""

        def after(wrapper: Any, *args: Any, **kwargs: Any) -> None:
            if "train_batch_size" in wrapper.config:
                wrapper.config["train_batch_size"] = "auto"
            if not self._keeps_accumulation and isinstance(wrapper.config.get("gradient_accumulation_steps"), int):
                wrapper.config["gradient_accumulation_steps"] = 1

        self._hooks.surround(module.HfDeepSpeedConfig, "__init__", after=after)

    def hook_deepspeed_config(self, module: Any) -> None:
        def before(config: Any) -> None:
            if config.train_micro_batch_size_per_gpu is None and config.train_batch_size is not None:
                micro_batches = self._job_ranks * self._job_accumulation
                config.train_micro_batch_size_per_gpu = max(1, config.train_batch_size // micro_batches)
            config.train_batch_size = None  # it is then worked out
            config.gradient_accumulation_steps = config.gradient_accumulation_steps or self._job_accumulation
            self._stop_accumulating(config)

        self._hooks.surround(module.DeepSpeedConfig, "_configure_train_batch_size", before)

    def hook_lightning(self, class_name: str, module: Any) -> None:
        def make(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            devices = kwargs.get("devices")
            kwargs.update(devices=devices[:1] if isinstance(devices, list) else 1, num_nodes=1)
            if "accumulate_grad_batches" in kwargs and not self._keeps_accumulation:
                kwargs["accumulate_grad_batches"] = 1
            original(*args, **kwargs)

        self._hooks.patches.wrap(getattr(module, class_name), "__init__", make)

    def _stop_accumulating(self, owner: Any) -> None:
        if not self._keeps_accumulation:
            owner.gradient_accumulation_steps = 1
