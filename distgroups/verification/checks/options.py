"""Each tensor must sit in its planned group, with the planned options. `rates` has the learning rate."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from distgroups.backends import OptimizerAdapter
from distgroups.backends.optimizers import suitability
from distgroups.base.text import format_value
from distgroups.planning import Group
from distgroups.planning.muon_choice import why_scaled_otherwise
from distgroups.planning.options import LABEL, MATRIX_OPTIONS
from distgroups.verification.check import Code, Fault, local_check
from distgroups.verification.checks.members import REBUILD
from distgroups.verification.coverage import Checked
from distgroups.verification.job import Job, Needs
from distgroups.verification.schedules import Setting, is_close, may_be_scheduled

WRONG_GROUP = Code("wrong-group", "tensors sit in another group than planned", REBUILD)
OPTION_DIFFERS = Code(
    "option-differs",
    "options differ from the plan",
    f"{REBUILD} Check that no config block, scheduler or loaded state overwrites them.",
)
OPTION_SCHEDULED = Code(
    "option-scheduled",
    "options have moved from the plan's values, as a schedule would move them",
    "If you have no such schedule, look for a loaded state or a scheduler's cycle_momentum that overwrites them.",
    severity="warning",
)
OPTION_UNUSED = Code(
    "option-unused",
    "the optimizer does not know some planned options",
    "Check their spelling, or drop them.",
    severity="warning",
)


class Member(NamedTuple):
    """A planned tensor in a live optimizer."""

    name: str
    planned: Group
    group_index: int
    live_options: Mapping[str, Any]
    misplaced_in: str | None  # the id of the planned group that it sits in, if that is not its own


def planned_members(job: Job, optimizer: OptimizerAdapter) -> Iterator[Member]:
    planned_ids = {param_group.id for param_group in job.plan.planned_groups}
    by_group = [optimizer.options(index) for index in range(len(optimizer.param_groups))]
    for name, held in job.named_params(optimizer):
        planned = job.plan.group_of(name) if name in job.params else None
        if planned is None:
            continue
        live_options = by_group[held.group_index]
        live_id = str(live_options.get("group_id")).partition("@")[0]  # without the suffix of a backend's split
        is_misplaced = live_id in planned_ids and live_id != planned.id and WRONG_GROUP.name not in job.ignored
        yield Member(name, planned, held.group_index, live_options, live_id if is_misplaced else None)


def _groups_and_options(job: Job) -> Iterator[Fault | Checked]:
    plans_options = any(option != "lr" for param_group in job.plan.planned_groups for option in param_group.options)
    if plans_options or WRONG_GROUP.name not in job.ignored:
        yield Checked("group options")
    known_options = {option for optimizer in job.optimizers for option in _known_options(optimizer)}
    for optimizer in job.optimizers:
        placed = []
        for member in planned_members(job, optimizer):
            if member.misplaced_in is not None:
                yield WRONG_GROUP.fault(
                    member.name, detail=f"in {member.misplaced_in}, planned for {member.planned.id}"
                )
                continue
            delegate = optimizer.delegate(member.group_index)
            cls = type(delegate)
            if member.planned.options.get(LABEL) == suitability.MUON_LABEL and suitability.cannot_be_muon(cls):
                yield WRONG_GROUP.fault(member.name, detail=f"in {cls.__name__}, planned for Muon")
            elif (reason := why_scaled_otherwise(job.plan, member.name, delegate)) is not None:
                yield OPTION_DIFFERS.fault(member.name, detail=reason)
            placed.append(member)
        yield from _compare_options(optimizer, placed, known_options)


def _known_options(optimizer: OptimizerAdapter) -> Iterator[str]:
    for index in range(len(optimizer.param_groups)):
        yield from optimizer.delegate(index).defaults
        if optimizer.makes_whole(index):
            yield from MATRIX_OPTIONS


def _compare_options(optimizer: OptimizerAdapter, members: list[Member], known_options: set[str]) -> Iterator[Fault]:
    by_option = defaultdict(list)
    for member in members:
        for option in member.planned.options:
            by_option[option].append(member)
    by_option.pop(LABEL, None)
    for option, its_members in by_option.items():
        if option not in known_options:
            yield from (OPTION_UNUSED.fault(member.name, detail=option) for member in its_members)
        elif option != "lr":
            yield from _compare_option(optimizer, option, its_members)


def _compare_option(optimizer: OptimizerAdapter, option: str, members: list[Member]) -> Iterator[Fault]:
    settings = [
        Setting(member.name, member.group_index, member.planned.options[option], member.live_options.get(option))
        for member in members
    ]
    changed = [setting for setting in settings if not is_close(setting.live, setting.planned)]
    if not changed:
        return
    code = OPTION_SCHEDULED if may_be_scheduled(optimizer, option, settings) else OPTION_DIFFERS
    for setting in changed:
        detail = f"{option} is {format_value(setting.live)}, planned {format_value(setting.planned)}"
        yield code.fault(setting.name, detail=detail)


CHECKS = (
    local_check(
        [WRONG_GROUP, OPTION_DIFFERS, OPTION_SCHEDULED, OPTION_UNUSED],
        Needs.PLAN | Needs.OPTIMIZER,
        _groups_and_options,
    ),
)
