"""An Accelerator that runs what the launcher asked for."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from distgroups.backends.libraries.deepspeed_internals import run_on_cpu, warn_once_if_too_old
from distgroups.base.errors import BackendError
from distgroups.base.patches import PROCESS_WIDE

if TYPE_CHECKING:
    from accelerate import Accelerator

_WORLD_SIZE_VARIABLES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


def launcher_flag(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "yes")


def create_accelerator(**kwargs: Any) -> Accelerator:
    """``Accelerator(**kwargs)``, but with the backend and the rank count that were launched, or an error.

    Left to itself on a machine without GPUs, accelerate silently runs DDP, or unsynchronized processes,
    in place of FSDP and DeepSpeed. Call this before anything else that touches accelerate.

    Example:
        >>> dg.create_accelerator(gradient_accumulation_steps=4).num_processes
        1
    """
    from accelerate import Accelerator, DistributedType

    requested_type = _requested_type(kwargs)
    world_size = _launched_world_size()
    if world_size is None:
        _refuse_missing_launcher(requested_type)
    if world_size is not None and _runs_on_cpu(kwargs):
        kwargs = _set_up_cpu_ranks(requested_type, kwargs)
    elif requested_type == DistributedType.DEEPSPEED:
        warn_once_if_too_old()
    accelerator = Accelerator(**kwargs)
    if accelerator.num_processes != (world_size or 1) or requested_type not in (None, accelerator.distributed_type):
        requested = f"{requested_type.value if requested_type else 'DDP'} on {world_size} ranks"
        actual = f"{accelerator.distributed_type.value} on {accelerator.num_processes}"
        raise BackendError(
            f"The launcher asked for {requested}, but accelerate set up {actual}. "
            "Call create_accelerator before any other Accelerator, PartialState or TrainingArguments is made."
        )
    return accelerator


def _requested_type(kwargs: dict[str, Any]) -> Any:
    """accelerate's `DistributedType`, or None for plain data parallelism."""
    from accelerate import DistributedType

    if launcher_flag("ACCELERATE_USE_DEEPSPEED") or kwargs.get("deepspeed_plugin") or kwargs.get("deepspeed_plugins"):
        return DistributedType.DEEPSPEED
    if launcher_flag("ACCELERATE_USE_FSDP") or kwargs.get("fsdp_plugin"):
        return DistributedType.FSDP
    return None


def _launched_world_size() -> int | None:
    for name in _WORLD_SIZE_VARIABLES:
        if name in os.environ:
            return int(os.environ[name])
    return None


def refuse_srun_without_launcher() -> None:
    task_count = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))  # SLURM_NTASKS is set in a batch script too
    if task_count > 1 and _launched_world_size() is None:
        raise BackendError(
            f"srun started {task_count} tasks, and accelerate would train a separate model in each. "
            "Have srun start `accelerate launch` or torchrun once on each node, as launch/slurm.sbatch does. "
            "Or set RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT in each task. "
            "If the tasks are meant to be separate jobs, unset SLURM_STEP_NUM_TASKS in them."
        )


def _refuse_missing_launcher(requested_type: Any) -> None:
    refuse_srun_without_launcher()
    if "ACCELERATE_USE_CPU" in os.environ and "MASTER_ADDR" in os.environ:
        raise BackendError(
            "accelerate launch was asked for several processes and started one, "
            "as it does with --cpu, use_cpu: true or distributed_type: NO. "
            "Use --multi_gpu or a config from `distgroups config`; they run on CPU too."
        )
    if requested_type is not None:
        raise BackendError(
            f"{requested_type.value} needs a launcher. Start the script with `accelerate launch` or torchrun."
        )


def _runs_on_cpu(kwargs: dict[str, Any]) -> bool:
    if kwargs.get("cpu") or launcher_flag("ACCELERATE_USE_CPU") or not torch.accelerator.is_available():
        return True
    device = torch.accelerator.current_accelerator()
    return device is None or device.type == "mps"


def _set_up_cpu_ranks(requested_type: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments to make the Accelerator with."""
    from accelerate import DistributedType, InitProcessGroupKwargs, PartialState

    handlers = kwargs.get("kwargs_handlers") or []
    given = next((one for one in handlers if isinstance(one, InitProcessGroupKwargs)), InitProcessGroupKwargs())
    other_handlers = [handler for handler in handlers if handler is not given]
    over_gloo = replace(given, backend="gloo")
    cpu_flag = requested_type != DistributedType.DEEPSPEED  # accelerate takes cpu=True to mean "no DeepSpeed"
    PROCESS_WIDE.set_item(os.environ, "ACCELERATE_TORCH_DEVICE", "cpu")
    PROCESS_WIDE.set_item(os.environ, "ACCELERATE_USE_CPU", str(cpu_flag).lower())
    if requested_type == DistributedType.DEEPSPEED:
        run_on_cpu()
    elif requested_type == DistributedType.FSDP:
        _load_on_every_rank_under_fsdp1()
        state = PartialState(cpu=True, **over_gloo.to_kwargs())
        if state.distributed_type == DistributedType.MULTI_CPU:
            # The only kind that accelerate promotes to FSDP.
            PROCESS_WIDE.set_attribute(state, "distributed_type", DistributedType.MULTI_GPU)
    return {**kwargs, "cpu": cpu_flag, "kwargs_handlers": [*other_handlers, over_gloo]}


def _load_on_every_rank_under_fsdp1() -> None:
    """On CPU it cannot broadcast rank 0's weights, and a config for GPUs usually asks for that."""
    if os.environ.get("FSDP_VERSION", "1") == "1" and launcher_flag("FSDP_SYNC_MODULE_STATES"):
        for name in ("FSDP_SYNC_MODULE_STATES", "FSDP_CPU_RAM_EFFICIENT_LOADING"):
            PROCESS_WIDE.set_item(os.environ, name, "false")
