"""The learning rates must start at the plan's, and keep its ratios unless a schedule means to bend them."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from distgroups.backends import OptimizerAdapter
from distgroups.backends.optimizers.schedulers import Schedule
from distgroups.base.text import format_value
from distgroups.verification.check import Code, Fault, local_check
from distgroups.verification.checks.members import REBUILD
from distgroups.verification.checks.options import planned_members
from distgroups.verification.coverage import Checked, NotChecked
from distgroups.verification.job import Job, Needs
from distgroups.verification.schedules import is_close

LR_INVALID = Code(
    "lr-invalid",
    "learning rates are negative or not finite",
    "Look for a schedule that has run past its last step.",
)
LR_FLATTENED = Code(
    "lr-flattened",
    "groups that the plan gives different learning rates all have one",
    "Use a scheduler that multiplies (LambdaLR, WarmupCosineLR), or give yours a list with a value for each group.",
)
LR_DIFFERS = Code(
    "lr-differs",
    "the learning rates are not in the planned ratios",
    f"{REBUILD} Change learning rates only by a factor that is common to all groups.",
)
LR_BENT = Code(
    "lr-bent",
    "a schedule bends the planned ratios between learning rates",
    "To keep them, give the scheduler a value for each group, or make its floor a fraction of each group's lr.",
    severity="warning",
)
LR_SCALED = Code(
    "lr-scaled",
    "the schedule does not start from the plan's learning rates",
    "Look for another lr in the optimizer, the scheduler or a resumed checkpoint, or change the plan.",
    severity="warning",
)
LR_DEFAULT = Code(
    "lr-default",
    'a scheduler takes its last rate as a fraction of optimizer.defaults["lr"], which is not the plan\'s',
    'Pass lr=plan.defaults["lr"] to the optimizer as well. If you gave min_lr_rate, the schedule is right as it is.',
    severity="warning",
)
_RATES = "learning rates"
_SIZE = "the size of the learning rates"
_RATIOS = "the ratios of the learning rates"
_ROUNDING = 1e-15  # a schedule that ends at 0 may come out this far below it


class _Cohort(NamedTuple):
    """The tensors that are in one live group and have one planned rate."""

    group_index: int
    planned: float
    current: float
    names: tuple[str, ...]


class _Reading(NamedTuple):
    """One of a cohort's rates, such as the current or the initial one."""

    cohort: _Cohort
    label: str
    rate: float


def _cohorts(job: Job, optimizer: OptimizerAdapter) -> list[_Cohort]:
    names = defaultdict(list)
    for member in planned_members(job, optimizer):
        if member.misplaced_in is None:
            names[member.group_index, member.planned.options["lr"]].append(member.name)
    return [
        _Cohort(group_index, planned, float(optimizer.options(group_index).get("lr") or 0.0), tuple(its_names))
        for (group_index, planned), its_names in names.items()
    ]


def _invalid_rates(job: Job) -> Iterator[Fault | Checked]:
    yield Checked(_RATES)
    for optimizer in job.optimizers:
        rates = [optimizer.options(index).get("lr") or 0.0 for index in range(len(optimizer.param_groups))]
        for held in optimizer.params:
            rate = rates[held.group_index]
            if not -_ROUNDING < rate < math.inf:
                name = job.name_of(held.param)
                names = [] if name is None else [name]
                yield LR_INVALID.fault(*names, detail=f"lr is {format_value(rate)}")


def _rates(job: Job) -> Iterator[Fault | Checked | NotChecked]:
    """Without a plan of the user's, some codes are ignored. What they are about is then not spoken of."""
    unspoken = {what for what, code in [(_SIZE, LR_SCALED), (_RATIOS, LR_DIFFERS)] if code.name in job.ignored}
    for optimizer in job.optimizers:
        cohorts = [cohort for cohort in _cohorts(job, optimizer) if math.isfinite(cohort.current)]
        schedule = Schedule(optimizer)
        if not cohorts:
            continue
        is_right = _is_plainly_right(cohorts, schedule)
        for found in [Checked(_SIZE), Checked(_RATIOS)] if is_right else _compare_rates(optimizer, cohorts, schedule):
            if isinstance(found, Fault) or found.what not in unspoken:
                yield found


def _is_plainly_right(cohorts: Sequence[_Cohort], schedule: Schedule) -> bool:
    """Most jobs are, and are spared the search for their schedulers."""
    for cohort in cohorts:
        noted = schedule.noted_base_rate(cohort.group_index)
        base_rate = cohort.current if noted is None else float(noted.high)
        if not is_close(base_rate, cohort.planned):
            return False
    return not _out_of_ratio(_current_rates(cohorts))


def _compare_rates(
    optimizer: OptimizerAdapter, cohorts: Sequence[_Cohort], schedule: Schedule
) -> Iterator[Fault | Checked | NotChecked]:
    # No schedule can give two rates to one group.
    is_merged = len({cohort.group_index for cohort in cohorts}) < len(cohorts)
    found = {cohort.group_index: schedule.base_rate(cohort.group_index) for cohort in cohorts}
    bases = {index: base for index, base in found.items() if base is not None}
    knows_base = len(bases) == len(found)
    current = _current_rates(cohorts)

    if knows_base or any(cohort.current for cohort in cohorts):
        yield Checked(_RATIOS)
    else:
        yield NotChecked(_RATIOS, "all are 0; verify again during the warm-up")

    if knows_base:
        yield Checked(_SIZE)
        initial = [
            _Reading(cohort, bases[cohort.group_index].label, bases[cohort.group_index].nearest(cohort.planned))
            for cohort in cohorts
        ]
        if _out_of_ratio(initial):  # this shows even while a warm-up is at 0
            is_meant = not is_merged and all(base.is_dictated for base in bases.values())
            yield from _ratio_faults(initial, is_meant)
            return
        yield from _scale_faults(initial)
    else:
        yield NotChecked(_SIZE, "the rates that their schedule started from are not known")

    if _out_of_ratio(current):
        is_meant = knows_base or schedule.is_torchs or _may_be_scheduled_by_hand(optimizer, current)
        yield from _ratio_faults(current, is_meant and not is_merged)


def _may_be_scheduled_by_hand(optimizer: OptimizerAdapter, current: Sequence[_Reading]) -> bool:
    """A loop may warm each group up by itself. One that writes the same rate to all has forgotten the plan."""
    stays_below_plan = all(one.rate <= one.cohort.planned or is_close(one.rate, one.cohort.planned) for one in current)
    is_warming_up = any(one.rate == 0 for one in current)
    return stays_below_plan and not _is_flat(current) and (optimizer.has_stepped is not False or is_warming_up)


def _current_rates(cohorts: Sequence[_Cohort]) -> list[_Reading]:
    return [_Reading(cohort, "lr", cohort.current) for cohort in cohorts]


def _out_of_ratio(readings: Sequence[_Reading]) -> list[_Reading]:
    """Those that are not the planned rate times the common factor: 1 if any has it, or else the commonest."""
    votes = Counter[float]()
    for reading in readings:
        if reading.cohort.planned:
            factor = float(f"{reading.rate / reading.cohort.planned:.8g}")
            votes[factor] += len(reading.cohort.names)
    common_factor = 1.0
    if votes and 1.0 not in votes:
        [(common_factor, _)] = votes.most_common(1)
    return [one for one in readings if not is_close(float(one.rate), common_factor * one.cohort.planned)]


def _is_flat(readings: Sequence[_Reading]) -> bool:
    return all(is_close(float(one.rate), float(readings[0].rate)) for one in readings)


def _ratio_faults(readings: Sequence[_Reading], is_meant: bool) -> Iterator[Fault]:
    if _is_flat(readings):
        code, strays = LR_FLATTENED, readings
    else:
        code, strays = LR_DIFFERS, _out_of_ratio(readings)
    if is_meant:
        code = LR_BENT
    for reading in strays:
        detail = f"{reading.label} is {format_value(reading.rate)}, planned {format_value(reading.cohort.planned)}"
        yield from (code.fault(name, detail=detail) for name in reading.cohort.names)


def _scale_faults(initial: Sequence[_Reading]) -> Iterator[Fault]:
    for cohort, label, rate in initial:
        if cohort.planned and rate >= 0 and not is_close(float(rate), cohort.planned):
            factor = format_value(rate / cohort.planned)
            detail = f"{label} is {format_value(rate)}, {factor} times the planned {format_value(cohort.planned)}"
            yield from (LR_SCALED.fault(name, detail=detail) for name in cohort.names)


def _floors(job: Job) -> Iterator[Fault]:
    for optimizer in job.optimizers:
        if not any("initial_lr" in param_group for param_group in optimizer.param_groups):
            continue
        meant_rates = _meant_default_rates(job.plan.defaults, _cohorts(job, optimizer))
        if not meant_rates or _is_among(optimizer.inner.defaults.get("lr"), meant_rates):
            continue
        planned = max(meant_rates)
        for floor in Schedule(optimizer).floors():
            is_plausible = floor.is_certain or floor.rate < planned  # nobody asks for a floor above the peak
            if is_plausible and not _is_among(floor.default_rate, meant_rates):
                yield LR_DEFAULT.fault(
                    detail=f"with the default {format_value(floor.default_rate)}, "
                    f"{floor.argument}={format_value(floor.rate)} ends a planned {format_value(planned)} "
                    f"at {format_value(planned * floor.rate / floor.default_rate)}"
                )


def _meant_default_rates(defaults: Mapping[str, float], cohorts: Sequence[_Cohort]) -> set[float]:
    """The plan's default rate; and if no group of this optimizer has that, the rate of any that it has."""
    rates = {cohort.planned for cohort in cohorts}
    if "lr" not in defaults:
        return rates
    return {defaults["lr"]} if defaults["lr"] in rates else {defaults["lr"], *rates}


def _is_among(rate: float | None, rates: set[float]) -> bool:
    return rate is not None and any(is_close(float(rate), other) for other in rates)


CHECKS = (
    local_check([LR_INVALID], Needs.OPTIMIZER, _invalid_rates),
    local_check([LR_FLATTENED, LR_DIFFERS, LR_BENT, LR_SCALED], Needs.PLAN | Needs.OPTIMIZER, _rates),
    local_check([LR_DEFAULT], Needs.PLAN | Needs.OPTIMIZER, _floors),
)
