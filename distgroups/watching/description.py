"""Describe a job as it really runs, for the summary."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from distgroups.base.text import fold
from distgroups.integrations.accelerator import launcher_flag
from distgroups.reporting.outcome import GroupStatus, OptimizerStatus, name_backends
from distgroups.verification.job import Job
from distgroups.verification.training.history import host_number


class _Launched(NamedTuple):
    """Something that accelerate's launcher can ask for."""

    title: str
    flag: str
    backends: frozenset[str]  # any of which is that


_LAUNCHED = (
    _Launched("FSDP", "ACCELERATE_USE_FSDP", frozenset({"fsdp1", "fsdp2", "hsdp"})),
    _Launched("DeepSpeed", "ACCELERATE_USE_DEEPSPEED", frozenset({"zero0", "zero1", "zero2", "zero3"})),
)


def backends_not_run(optimizers: Collection[OptimizerStatus]) -> list[str]:
    """Without GPUs, accelerate silently runs something else than its launcher asked for."""
    if not optimizers:
        return []
    ran = list(dict.fromkeys(backend for one in optimizers for backend in one.backends))
    instead = f"{name_backends(ran)} ran instead"
    return [
        f"{asked.title} (the launcher asked for it, and {instead}; see distgroups.create_accelerator)"
        for asked in _LAUNCHED
        if launcher_flag(asked.flag) and asked.backends.isdisjoint(ran)
    ]


def steps_after_last_look(optimizers: Collection[OptimizerStatus]) -> list[str]:
    spans = dict.fromkeys((one.latest_look + 1, one.steps) for one in optimizers if one.latest_look < one.steps)
    titles = [f"step {first}" if first == last else f"steps {first} to {last}" for first, last in spans]
    return [f"{title} (no look followed)" for title in titles]


def describe_optimizer(job: Job) -> OptimizerStatus:
    look = job.training
    optimizer = look.optimizer
    names_by_group = defaultdict(list)
    backends = Counter[str]()
    for name, held in job.named_params(optimizer):
        if held.param.requires_grad:
            names_by_group[held.group_index].append(name)
            backends[job.live.adapter(held.param).name(held.param)] += 1
    groups = []
    for index, names in names_by_group.items():
        options = optimizer.options(index)
        group = GroupStatus(
            title=optimizer.group_title(index),
            tensors=len(names),
            elements=sum(job.catalog[name].numel for name in names),
            lr=host_number(options.get("lr")),
            initial_lr=host_number(options.get("initial_lr")),
            weight_decay=host_number(options.get("weight_decay")),
            example=fold(names)[0],
        )
        groups.append(group)
    return OptimizerStatus(
        key=look.history.key,
        class_name=optimizer.class_name,
        model=job.live.root.cls.__name__,
        backends=tuple(backend for backend in backends if backend != "plain"),
        ranks=job.ranks.size,
        steps=look.history.step,
        latest_look=look.history.step,
        groups=tuple(groups),
        stage=job.stage,
    )
