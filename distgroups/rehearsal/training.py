"""The few steps that both the ranks and the single process take."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from distgroups import recipes
from distgroups.backends.libraries import deepspeed_internals
from distgroups.backends.optimizers.suitability import MUON_LABEL
from distgroups.catalog import Catalog
from distgroups.comparing.record import Record
from distgroups.config.schedules import with_rate_for_each_group
from distgroups.integrations.optimizers import build_optimizer
from distgroups.planning import Plan, where
from distgroups.planning.options import LABEL
from distgroups.planning.plan import base_lr
from distgroups.ranks.collectives import Ranks
from distgroups.rehearsal.exact_muon import ExactMuon
from distgroups.rehearsal.merging import merge
from distgroups.rehearsal.models import Task, load_task
from distgroups.rehearsal.recording import Recorder

STEPS = 5
# Where a gradient is only rounding noise, as a key's bias's is, AdamW's usual 1e-8 would magnify it.
EPS = 1e-6
_ADAMW = functools.partial(torch.optim.AdamW, eps=EPS)


class Job(NamedTuple):
    """What is rehearsed. It travels to the ranks as JSON."""

    model: str
    recipe: str | None = None
    ranks: int = 2
    full: bool = False
    precision: str = "fp32"
    # What a DeepSpeed file adds, and the single process must do too.
    accumulation: int = 1
    clipping: float = 0.0
    adam: dict[str, Any] | None = None  # the optimizer block, as arguments of torch's Adam
    scheduler: dict[str, Any] | None = None  # the block

    def task(self) -> Task:
        task = load_task(self.model, self.full)
        if self.precision == "bf16":  # DeepSpeed would round them before it makes its master copies
            for param in task.model.parameters():
                if param.is_floating_point():
                    param.data.copy_(param.data.bfloat16())
        return task


def make_plan(model: nn.Module, recipe: str | None) -> Plan:
    """The recipe file's plan, or else one whose groups differ in both lr and decay."""
    catalog = Catalog.of(model)
    if recipe is not None:
        return Plan.from_file(catalog, recipe)
    embeddings = where(role="embedding")
    rules = []
    if any(entry.trainable for entry in catalog.select(embeddings)):
        rules.append(embeddings.scale(lr=0.5))
    return Plan(catalog, recipes.no_decay(), *rules, lr=1e-3, weight_decay=0.1)


def optimizer_makers(plan: Plan) -> dict[Any, Any]:
    """By the plan's optimizer label, or one under None for all groups."""
    labels = dict.fromkeys(param_group.options.get(LABEL) for param_group in plan.planned_groups)
    if MUON_LABEL not in labels:
        return {None: _ADAMW}
    return {label: ExactMuon if label == MUON_LABEL else _ADAMW for label in labels}


def loss_of(
    task: Task, model: nn.Module, indices: Sequence[int], device: torch.device, precision: str = "fp32"
) -> torch.Tensor:
    """On the batches with these indices, as one."""
    from accelerate.utils import recursively_apply, send_to_device

    batch = send_to_device(merge([_batch(task, index) for index in indices]), device)
    if precision == "bf16":  # DeepSpeed casts the model and not its input
        batch = recursively_apply(_in_bf16, batch)
    return task.loss(model, batch)


def _batch(task: Task, index: int) -> Any:
    torch.manual_seed(index)
    numpy.random.seed(index)  # speech models mask their input with it
    return task.make_batch(index)


def _in_bf16(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.bfloat16() if tensor.is_floating_point() else tensor


def train_alone(task: Task, plan: Plan, job: Job, device: torch.device, merges: bool = True) -> Record:
    """One process takes each step's batches as one, or else in turn, as the ranks do.

    In bf16 a copy of the model computes, and the model itself holds the master weights.
    """
    model = task.model.to(device)
    params = plan.catalog.bind(model)
    computing = copy.deepcopy(model).bfloat16() if job.precision == "bf16" else model
    makers = optimizer_makers(plan)
    if job.adam is not None:
        makers = {None: functools.partial(torch.optim.Adam, **job.adam)}
    optimizers = [build_optimizer(make, plan, model, label) for label, make in makers.items()]
    schedulers = [] if job.scheduler is None else [_scheduler(job.scheduler, plan, optimizers[0])]
    planned = {name: params[name] for param_group in plan.planned_groups for name in param_group.names}
    batches = job.ranks * job.accumulation
    recorder = Recorder(plan, model, optimizers, Ranks.alone("rehearse"), job.precision)
    for step in range(STEPS):
        indices = range(step * batches, (step + 1) * batches)
        passes = [indices] if merges else [[index] for index in indices]
        with recorder.step():
            for number, its_indices in enumerate(passes):
                (loss_of(task, computing, its_indices, device, job.precision) / len(passes)).backward()
                if not merges:
                    micro_step, rank = divmod(number, job.ranks)
                    recorder.note_pass(computing, rank, micro_step)
            if computing is not model:
                _move_gradients(computing, model)
            recorder.note_gradients()
            if job.clipping:
                nn.utils.clip_grad_norm_(planned.values(), job.clipping)
            for stepped in (*optimizers, *schedulers):
                stepped.step()
        model.zero_grad()
        if computing is not model:
            _copy_weights(model, computing)
    return recorder.record_of_one_process()


def _scheduler(block: dict[str, Any], plan: Plan, optimizer: torch.optim.Optimizer) -> Any:
    name = block["type"]
    scheduler_class = deepspeed_internals.scheduler_types().get(name) or getattr(torch.optim.lr_scheduler, name)
    rates = [param_group["lr"] for param_group in optimizer.param_groups]
    return scheduler_class(optimizer, **with_rate_for_each_group(name, block["params"], rates, base_lr(plan)))


def _move_gradients(source: nn.Module, target: nn.Module) -> None:
    for half, master in zip(source.parameters(), target.parameters(), strict=True):
        master.grad = None if half.grad is None else half.grad.to(master.dtype)
        half.grad = None


def _copy_weights(source: nn.Module, target: nn.Module) -> None:
    for master, half in zip(source.parameters(), target.parameters(), strict=True):
        half.data.copy_(master.data)
