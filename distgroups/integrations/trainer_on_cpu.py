"""Make a Trainer on CPU ranks run the backend and the rank count that were launched."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import Any

from distgroups.backends.libraries import accelerate_internals
from distgroups.backends.libraries.deepspeed_internals import run_on_cpu
from distgroups.base.patches import PROCESS_WIDE
from distgroups.integrations.accelerator import launcher_flag


def engage_cpu_ranks(trainer: Any) -> None:
    """Without GPUs, accelerate silently gives Trainer DDP for FSDP, or each rank a job of its own.

    The Trainer then gets a new accelerator. This lasts, since the process's ranks are set up only once.
    """
    from accelerate import DistributedType, PartialState

    args = trainer.args
    if args.device.type != "cpu" or "LOCAL_RANK" not in os.environ:
        return
    if trainer.is_deepspeed_enabled:
        run_on_cpu()
    wants_fsdp = bool(args.fsdp) or launcher_flag("ACCELERATE_USE_FSDP")
    has_all_ranks = trainer.accelerator.num_processes == int(os.environ.get("WORLD_SIZE", 1))
    if has_all_ranks and (trainer.is_fsdp_enabled or not wants_fsdp):
        return

    PROCESS_WIDE.set_item(os.environ, "ACCELERATE_TORCH_DEVICE", "cpu")
    accelerate_internals.forget_state()
    args.distributed_state = PartialState(cpu=True, backend="gloo", timeout=timedelta(seconds=args.ddp_timeout))
    if wants_fsdp:
        # The only kind that accelerate promotes to FSDP.
        PROCESS_WIDE.set_attribute(args.distributed_state, "distributed_type", DistributedType.MULTI_GPU)
    trainer.create_accelerator_and_postprocess()
