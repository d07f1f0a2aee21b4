"""How closely each optimizer's steps are attended to: looked at, followed, heard, or only counted."""

from __future__ import annotations

from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.backends.hooks.routine import Leave, Routine
from distgroups.verification.training.gradient_use import STEPS_REMEMBERED, GradientUse
from distgroups.verification.training.history import FIRST_STEPS, History
from distgroups.verification.training.roster import MOST_OPTIMIZERS

_FOLLOWED_PASSES = 1024
_FOLLOWED_ROUNDS = 16


class Pace:
    """Gradients are followed only in the steps that lead up to a look. While none is, the hooks rest."""

    def __init__(self, hooks: QuietHooks, gradient_use: GradientUse, every: int, last_step: int | None) -> None:
        """`last_step` is that after which the job will be ended."""
        self.routine = Routine()
        self.followed: dict[str, History] = {}  # by key
        self._hooks = hooks
        self._gradient_use = gradient_use
        self._every = every
        self._last_step = last_step
        self._on_leave: dict[int, History] = {}  # as in `Routine.leaves`

    def is_due(self, step: int) -> bool:
        return step <= FIRST_STEPS or step % self._every == 0 or step == self._last_step

    def is_look_near(self, history: History) -> bool:
        return history.is_watched and self._steps_until_look(history.step) <= STEPS_REMEMBERED

    def is_in_first_steps(self) -> bool:
        return any(history.step < FIRST_STEPS for history in self.followed.values())

    def add(self, history: History) -> None:
        """Of a new optimizer."""
        self.end_leaves()
        self.stop_following_idle()
        self.follow(history, len(self.followed) < 2 * MOST_OPTIMIZERS)

    def follow(self, history: History, is_followed: bool) -> None:
        if is_followed:
            self.followed[history.key] = history
        else:
            self.followed.pop(history.key, None)
            self._gradient_use.forget(history.key)
        self._hooks.is_resting = not self.followed
        if self._hooks.is_resting:
            self._gradient_use.excuse_open_passes()  # it will not be known which step uses them

    def stop_following_idle(self) -> None:
        for history in list(self.followed.values()):
            if is_idle(history):
                self.follow(history, False)

    def give_leave(self, history: History) -> None:
        """Just after a step. The one after which it is followed again must be heard."""
        steps = self._steps_until_look(history.step) - STEPS_REMEMBERED - 1
        if steps > 0 and history.is_uneventful:
            self._on_leave[id(history.optimizer())] = history
            leave = Leave(steps, self.routine.tally.passes, history.fused_skips, is_engines=history.engine is not None)
            self.routine.leaves[id(history.optimizer())] = leave

    def end_leave(self, history: History) -> None:
        self.count_unheard_steps()
        self._on_leave.pop(id(history.optimizer()), None)
        leave = self.routine.leaves.pop(id(history.optimizer()), None)
        if leave is not None and leave.is_left_to_scaler:
            history.skips_in_a_row += 1

    def wake(self, optimizer: object) -> None:
        """Its next step is heard."""
        if id(optimizer) in self._on_leave:
            self.end_leave(self._on_leave[id(optimizer)])

    def end_leaves(self) -> None:
        for history in list(self._on_leave.values()):
            self.end_leave(history)
        self._on_leave.clear()  # of optimizers that have been freed
        self.routine.leaves.clear()

    def count_unheard_steps(self) -> None:
        """Bring the histories and the tally up to date. Optimizers on leave are taken to have stepped side by side."""
        tally = self.routine.tally
        tally.rounds += max((leave.steps_taken for leave in self.routine.leaves.values()), default=0)
        for optimizer_id, leave in self.routine.leaves.items():
            if leave.steps_taken:
                self._on_leave[optimizer_id].add_unheard_steps(leave.steps_taken, leave.passes)
                leave.steps_taken = 0

    def _steps_until_look(self, step: int) -> int:
        if step < FIRST_STEPS:
            return 1
        until_due = self._every - step % self._every
        if self._last_step is not None and step < self._last_step:
            return min(until_due, self._last_step - step)
        return until_due


def is_idle(history: History) -> bool:
    is_left_behind = history.passes_since_step > _FOLLOWED_PASSES or history.rounds_since_step > _FOLLOWED_ROUNDS
    return is_left_behind or history.optimizer() is None
