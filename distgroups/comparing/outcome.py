"""What a report shows of a comparison: the job's groups and curves, and the distance by layer and role."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

from distgroups.base.text import fold
from distgroups.comparing.judging import Verdict, codes
from distgroups.comparing.judging.pairs import share
from distgroups.comparing.record import Record, Step, TensorStep
from distgroups.reporting.outcome import (
    Curve,
    Distance,
    Ending,
    GroupStatus,
    OptimizerStatus,
    Outcome,
    Point,
    finite_or_none,
    now,
    ratio,
)
from distgroups.sharding.sketch import Sketch, length
from distgroups.watching.ending import Exit

Groups = dict[str, list[str]]  # the names in each, by its title


def completed(begun: Outcome, verdict: Verdict, job: Record | None, job_status: int | None, steps: int) -> Outcome:
    """`steps` is how many were asked for."""
    ending = _ending(job, job_status, steps)
    outcome = replace(
        begun,
        ending=ending,
        report=verdict.report,
        exit_status=Exit(job_status or 0).status if ending in (Ending.FINISHED, Ending.FAILED) else None,
        checked=verdict.checked,
        remarks=verdict.summary,
        time=now(),
    )
    if job is None:
        return outcome
    by_optimizer = _groups_by_optimizer(job)
    return replace(
        outcome,
        versions=job.versions,
        ranks=job.ranks,
        optimizers=tuple(_describe_optimizer(job, name, groups) for name, groups in by_optimizer.items()),
        curves=tuple(
            Curve(class_name, title, tuple(_point(step, names) for step in job.steps))
            for class_name, groups in by_optimizer.items()
            for title, names in groups.items()
        ),
        distances=(*_furthest("gradient", verdict, job), *_furthest("update", verdict, job)),
    )


def _ending(job: Record | None, job_status: int | None, steps: int) -> Ending:
    if job_status:
        return Ending.FAILED
    if job is None:
        return Ending.ABORTED
    return Ending.FINISHED if len(job.steps) < steps else Ending.STOPPED


def _groups_by_optimizer(job: Record) -> dict[str, Groups]:
    """A record knows an optimizer only by its class."""
    found: dict[str, Groups] = defaultdict(lambda: defaultdict(list))
    for name, tensor in job.tensors.items():
        if job.steps and tensor.optimizer is not None and tensor.group is not None:
            found[tensor.optimizer][tensor.group].append(name)
    return found


def _describe_optimizer(job: Record, class_name: str, groups: Groups) -> OptimizerStatus:
    described = []
    for title, names in groups.items():
        last = _of_names(job.steps[-1], names)
        group = GroupStatus(
            title=title,
            tensors=len(names),
            elements=sum(math.prod(job.tensors[name].shape) for name in names),
            lr=_option(last, "lr"),
            initial_lr=_option(last, "initial_lr"),
            weight_decay=_option(last, "weight_decay"),
            example=fold(names)[0],
        )
        described.append(group)
    steps = len(job.steps)
    return OptimizerStatus(class_name, class_name, job.model, job.backends, job.ranks, steps, steps, tuple(described))


def _point(step: Step, names: Sequence[str]) -> Point:
    """Where the run was made to step at another rate than its script's, the update is scaled back to the script's."""
    tensors = _of_names(step, names)
    lr = _option(tensors, "lr")
    applied_lr = next((tensor.applied_lr for tensor in tensors if tensor.applied_lr), None)
    to_scripts_rate = 1.0 if lr is None or applied_lr is None else lr / applied_lr
    update = _norm(tensor.update for tensor in tensors) * to_scripts_rate
    weight = _norm(tensor.weight for tensor in tensors)
    return Point(step.number, lr, finite_or_none(_norm(tensor.gradient for tensor in tensors)), ratio(update, weight))


def _of_names(step: Step, names: Sequence[str]) -> list[TensorStep]:
    return [step.tensors[name] for name in names if name in step.tensors]


def _option(tensors: Sequence[TensorStep], option: str) -> float | None:
    values = (tensor.options.get(option) for tensor in tensors)
    return next((float(value) for value in values if isinstance(value, int | float)), None)


def _norm(sketches: Iterable[Sketch | None]) -> float:
    """NaN if there are none."""
    lengths = [length(sketch) for sketch in sketches if sketch is not None]
    return math.hypot(*lengths) if lengths else math.nan


def _furthest(quantity: Literal["gradient", "update"], verdict: Verdict, job: Record) -> Iterator[Distance]:
    gaps_by_step = verdict.gradients if quantity == "gradient" else verdict.updates
    # An update can be wrong in its length alone, although it is no further off than rounding may turn it.
    wrong_updates = [finding for finding in verdict.report.findings if finding.code == codes.UPDATE_DIFFERS]
    blamed = {("update", finding.step, name) for finding in wrong_updates for name in finding.names}
    by_place = defaultdict(list)
    for step, gaps in gaps_by_step.items():
        for gap in gaps:
            tensor = job.tensors.get(gap.name)
            if tensor is not None:
                distance = finite_or_none(share(gap.distance, gap.size))
                allowed = ratio(gap.allowed, gap.size)
                is_outside = gap.is_outside or (quantity, step, gap.name) in blamed
                found = Distance(quantity, tensor.layer, tensor.role, gap.name, step, distance, allowed, is_outside)
                by_place[tensor.layer, tensor.role].append(found)
    for distances in by_place.values():
        yield max(distances, key=lambda distance: distance.badness)
