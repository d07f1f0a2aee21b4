"""What each launched rank runs: ``accelerate launch -m distgroups.rehearsal.worker FOLDER``."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import DistributedDataParallelKwargs, DistributedType

from distgroups.backends import LiveModel, open_optimizers
from distgroups.base.patches import Patches
from distgroups.integrations import create_accelerator, prepare
from distgroups.ranks.collectives import Ranks
from distgroups.rehearsal.folder import LaunchFolder, RankResult
from distgroups.rehearsal.recording import Recorder
from distgroups.rehearsal.training import STEPS, loss_of, make_plan, optimizer_makers
from distgroups.sharding.pieces import Piece
from distgroups.verification import verify

_TIMEOUT = 3600  # seconds; the rehearsal ends the launch at its own limit


def run(folder: LaunchFolder) -> None:
    job = folder.read_job()
    # Built first: under zero.Init the same seed would give other weights than the single process has.
    task = job.task()
    plan = make_plan(task.model, job.recipe)
    ddp_options = DistributedDataParallelKwargs(find_unused_parameters=True)
    accelerator = create_accelerator(gradient_accumulation_steps=job.accumulation, kwargs_handlers=[ddp_options])
    model, optimizers = prepare(accelerator, task.model, plan, optimizer_makers(plan))
    ranks = Ranks("rehearse", None, _TIMEOUT)
    recorder = Recorder(plan, model, optimizers, ranks, job.precision)

    def note_whole_gradients() -> None:
        if accelerator.sync_gradients:
            recorder.note_gradients()

    def step_engine(engine_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        note_whole_gradients()
        return engine_step(*args, **kwargs)

    steps_in_backward = accelerator.distributed_type == DistributedType.DEEPSPEED
    if steps_in_backward:  # a hook on its optimizer would come after stage 0 has clipped
        Patches().wrap(model, "step", step_engine)
    for step in range(STEPS):
        with recorder.step():
            for micro_step in range(step * job.accumulation, (step + 1) * job.accumulation):
                index = micro_step * job.ranks + accelerator.process_index
                with accelerator.accumulate(model):
                    accelerator.backward(loss_of(task, model, [index], accelerator.device, job.precision))
                    if not steps_in_backward:
                        note_whole_gradients()
                    for optimizer in optimizers.values():
                        optimizer.step()
                        optimizer.zero_grad()
    report = verify(plan, model, optimizers, raise_on_error=False)
    recorder.leave_part(folder.parts, accelerator.device)

    live = LiveModel(model)
    names: dict[torch.Tensor, str] = {param: name for name, param in plan.catalog.bind(model).items()}
    held_params = [held for adapter in open_optimizers(live, optimizers) for held in adapter.params]
    stepped = {names[held.param]: held.stepped_piece() for held in held_params}
    result = RankResult(
        backends=sorted({live.adapter(param).name(param) for param in names}),
        world_size=accelerator.num_processes,
        weight_share=_share(map(live.piece, names)),
        optimizer_share=_share(stepped.values()),
        verified=report.ok,
        report=str(report),
    )
    folder.write_result(accelerator.process_index, result)
    dist.destroy_process_group()


def _share(pieces: Iterable[Piece]) -> float:
    regions = [piece.region for piece in pieces]
    return sum(region.numel for region in regions) / sum(math.prod(region.frame) for region in regions)


if __name__ == "__main__":
    launch_folder = LaunchFolder(Path(sys.argv[1]))
    try:
        run(launch_folder)
    except Exception as error:
        launch_folder.add_error(error)
        raise
