"""A run that resumes must bring back its optimizer's state and its schedule together."""

from __future__ import annotations

from collections.abc import Iterator

from distgroups.backends.hooks.training_events import Action
from distgroups.backends.optimizers.schedulers import Schedule
from distgroups.verification.check import Code, Fault, local_check
from distgroups.verification.coverage import Checked, NotChecked
from distgroups.verification.job import Job, Needs
from distgroups.verification.training.history import current_rates

STATE_PASSED_OVER = Code(
    "resume-incomplete",
    "the checkpoint holds the optimizer's state, and none of it was loaded",
    "torch.distributed.checkpoint loads only the keys that it is given, and a new optimizer has none. "
    "Use get_optimizer_state_dict and set_optimizer_state_dict, or distgroups.load.",
)
STATE_LOST = Code(
    "resume-incomplete",
    "the schedule has resumed, and the optimizer starts afresh",
    "Unless that is meant, load the optimizer's state too.",
    severity="warning",
    case="state",
)
SCHEDULE_RESTARTED = Code(
    "resume-incomplete",
    "the optimizer has resumed, and its schedule starts again",
    "Unless a new schedule is meant, load the scheduler's state too.",
    severity="warning",
    case="schedule",
)
_RESUMING = "resuming"


def _incomplete(job: Job) -> Iterator[Fault | Checked | NotChecked]:
    look = job.training
    history, recorder = look.history, look.recorder
    if history.step != 1:
        return
    is_fresh = look.optimizer.has_stepped is False and history.load is None
    schedule = Schedule(look.optimizer)
    position = schedule.position()
    # A scheduler moves on while a loss scaler skips steps, and under accelerate once for each rank.
    has_schedule_resumed = position is not None and position > (recorder.passes + 1) * job.ranks.size
    if history.load is None and not recorder.passed_over_state_at and not has_schedule_resumed:
        yield NotChecked(_RESUMING, "no state was seen to be loaded")
        return
    yield Checked(_RESUMING)
    if is_fresh and recorder.passed_over_state_at:
        yield from (STATE_PASSED_OVER.fault(name, line=recorder.passed_over_state_at[-1]) for name in look.trained)
        return
    if is_fresh and has_schedule_resumed:
        line = recorder.lines.get(Action.BUILD_SCHEDULER)
        detail = f"the schedule is at step {position}"
        yield from (STATE_LOST.fault(name, detail=detail, line=line) for name in look.trained)
    if history.load is not None and position == 0:
        first_rates = schedule.latest_rates() or current_rates(look.optimizer.inner)
        was_under_way = history.load.rates != [group.get("initial_lr") for group in look.optimizer.param_groups]
        if first_rates != history.load.rates or was_under_way:
            yield from (SCHEDULE_RESTARTED.fault(name, line=history.load.line) for name in look.trained)


CHECKS = (local_check([STATE_PASSED_OVER, STATE_LOST, SCHEDULE_RESTARTED], Needs.TRAINING, _incomplete),)
