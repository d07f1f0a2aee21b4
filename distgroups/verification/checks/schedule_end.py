"""A cosine schedule must not be stepped beyond its end, where the rate climbs again."""

from __future__ import annotations

from collections.abc import Iterator

from distgroups.verification.check import Code, Fault, local_check
from distgroups.verification.coverage import Checked, NotChecked
from distgroups.verification.job import Job, Needs
from distgroups.verification.training.history import FIRST_STEPS
from distgroups.verification.training.schedule_log import Followed

_PROBLEM = "a cosine schedule is stepped beyond its end, where the learning rate climbs back"
_REMEDY = (
    "Its length must count every call of its step(). A scheduler that accelerate has prepared is stepped once for each "
    "rank: multiply its length by accelerator.num_processes, or leave it out of prepare(). Under accumulation, step it "
    "only with the optimizer."
)
SCHEDULE_OVERRUN = Code("schedule-overrun", _PROBLEM, _REMEDY)
SCHEDULE_CYCLES = Code(
    "schedule-overrun",
    _PROBLEM,
    "Unless it is meant to swing or the run ends early, its length must count every call of its step().",
    severity="warning",
    case="cyclic",
)
_END = "that the cosine schedule lasts to the end"
_ROUNDING = 1.15  # a script's own count of its steps may be rounded


def _overrun(job: Job) -> Iterator[Fault | Checked | NotChecked]:
    look = job.training
    for followed in look.recorder.logs.schedules.of(look.optimizer.group_owner):
        if look.history.step <= FIRST_STEPS:
            followed.foresee(look.recorder.passes)
        if followed.final is not None or followed.has_climbed:
            yield Checked(_END)
        else:
            yield NotChecked(_END, "it had not passed its end, and the loop's length was not known")
        if followed.has_climbed or followed.will_climb:
            yield _fault(followed)


def _fault(followed: Followed) -> Fault:
    """It is certain if the schedule would have fitted the run, had it been stepped once at a time.

    Otherwise it may be meant to swing, or a callback may be yet to end the run early.
    """
    cosine, stride, final = followed.cosine, followed.stride, followed.final
    would_fit = stride > 1 and (final is None or final <= _ROUNDING * stride * cosine.end)
    is_certain = would_fit or (followed.has_climbed and not cosine.may_be_cyclic)
    code = SCHEDULE_OVERRUN if is_certain else SCHEDULE_CYCLES
    detail = f"it has {cosine.argument}, and has been stepped {followed.position} times"
    if stride > 1:
        detail += f", {stride} at a time"
    if final is not None:
        detail += f"; the loop will step it about {final:.0f} times"
    return code.fault(detail=detail, line=next(iter(followed.call_site), None))


CHECKS = (local_check([SCHEDULE_OVERRUN, SCHEDULE_CYCLES], Needs.TRAINING, _overrun),)
