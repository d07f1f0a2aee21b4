"""Write what the script does into each optimizer's history, and say when it is time for a look."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from distgroups.backends.hooks import training_events
from distgroups.backends.hooks.gradient_marks import marks_of
from distgroups.backends.hooks.process_groups import hear_pipelining
from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.backends.hooks.trainer_loss import hear_oversized_loss
from distgroups.backends.hooks.training_events import Action, Batch
from distgroups.base.call_sites import Line, user_line
from distgroups.ranks import board
from distgroups.verification.training import history as histories
from distgroups.verification.training.data_log import DataLog, find_repeat
from distgroups.verification.training.gradient_use import GradientUse
from distgroups.verification.training.history import FIRST_STEPS, LONG_WAIT, Clip, History, Load
from distgroups.verification.training.logs import Logs
from distgroups.verification.training.pace import Pace, is_idle
from distgroups.verification.training.roster import MOST_OPTIMIZERS, Roster

_PASSES_OF_AN_EPOCH = 8  # that are heard while the hooks rest, to learn whether a shuffled loader is trained on


class Observer(Protocol):
    def look(self, history: History) -> None: ...
    def glance(self, history: History) -> None: ...
    def stepped(self, history: History) -> None: ...
    def passed_over(self, history: History) -> None: ...
    def cannot_check(self, what: str) -> None: ...


class Recorder:
    """A `training_events.Listener`. Its `Pace` says how much it hears of each step."""

    def __init__(self, hooks: QuietHooks, observer: Observer, every: int, last_step: int | None = None) -> None:
        self.lines: dict[Action, Line] = {}  # the latest of each
        self.passed_over_state_at: list[Line | None] = []
        self.first_module: weakref.ref[nn.Module] | None = None  # that was called since the last step
        self.loss_factor = 1  # by which Trainer has been seen to make this step's loss too large
        self.is_pipeline_stage = False  # by what it did before its first step
        self.gradient_use = GradientUse()
        self._hooks = hooks
        self._observer = observer
        self._pace = Pace(hooks, self.gradient_use, every, last_step)
        self._tally = self._pace.routine.tally
        self._roster = Roster(self._tally)
        self._followed = self._pace.followed
        self.logs = Logs(hooks, self.gradient_use, self._followed_params, self._tally, self._pace.wake)
        self._waiting: list[History] = []  # that have yet to step
        self._data = DataLog()
        self._clips: dict[Line | None, Clip] = {}  # since the last step
        self._stop_hearing_input: Callable[[], None] = lambda: None
        self._discarded_at_look = 0
        hooks.patches.on_undo(lambda: self._stop_hearing_input())
        training_events.listen(hooks, self, self._pace.routine)
        hear_oversized_loss(hooks, self._on_oversized_loss)
        self._stop_hearing_pipelining = hear_pipelining(hooks, self._on_pipelining)

    @property
    def histories(self) -> list[History]:
        self._pace.count_unheard_steps()
        return self._roster.histories

    @property
    def passes(self) -> int:
        return self._tally.passes

    @property
    def steps(self) -> int:
        """Of all optimizers."""
        self._pace.count_unheard_steps()
        return self._tally.steps

    @property
    def has_lost_sight_of_steps(self) -> bool:
        """Whether more backward passes have followed the latest step than a step has had on average."""
        self._pace.count_unheard_steps()
        at_latest = max((one.at_step.passes for one in self._roster.watched), default=0)
        return self.passes - at_latest > at_latest / max(1, self._tally.rounds)

    def is_due(self, step: int) -> bool:
        return self._pace.is_due(step)

    def count_unheard_steps(self) -> None:
        self._pace.count_unheard_steps()

    def did(self, action: Action) -> None:
        board.join()
        line = user_line()
        if line is not None:
            self.lines[action] = line

    def added_group(self, optimizer: Optimizer) -> None:
        history = self._history_of(optimizer)
        self._pace.end_leave(history)
        history.built += map(histories.describe_group, optimizer.param_groups[len(history.built) :])
        history.grew_late |= history.step > 0

    def made_engine(self, optimizer: Optimizer, engine: nn.Module) -> None:
        history = self._history_of(optimizer)
        if history.live_engine() is not engine:
            self._pace.end_leave(history)
            history.engine = weakref.ref(engine)

    def loaded_state(self, optimizer: Optimizer) -> None:
        self.did(Action.LOAD_STATE)
        if any(optimizer.state.values()):
            self._history_of(optimizer).load = Load(histories.current_rates(optimizer), user_line())

    def passed_over_state(self) -> None:
        self.passed_over_state_at.append(user_line())

    def fetched(self, batch: Batch) -> None:
        if torch.utils.data.get_worker_info() is None:
            is_in_first_steps = self._pace.is_in_first_steps()
            if is_in_first_steps and torch.is_grad_enabled():
                self.did(Action.FETCH)
            self._data.fetched(batch, is_in_first_steps)
            if batch.sampler is not None:
                self._pace.routine.passes_to_hear = _PASSES_OF_AN_EPOCH

    def before_backward(self, loss: Any) -> None:
        if self._followed:
            self._pace.stop_following_idle()
            self.did(Action.BACKWARD)
            self.gradient_use.before_backward(self._followed_params())
        epoch = self._data.before_backward(loss, self._pace.is_in_first_steps())
        if self._hooks.is_resting:
            self._data.has_new_batch = False
        if epoch is not None:
            self._pace.end_leaves()
            for history in itertools.filterfalse(is_idle, self.histories):
                repeat = history.repeat or find_repeat(history.epochs, epoch)
                history.wants_look |= repeat is not history.repeat
                history.repeat = repeat
                history.epochs.append(epoch)

    def given_loss(self, loss: torch.Tensor | None) -> None:
        if self._followed:
            self.logs.given_loss(loss)

    def after_backward(self) -> None:
        self.gradient_use.after_backward(self._followed_params(), self._data.has_new_batch)
        self._data.has_new_batch = False

    def before_zero_grad(self) -> None:
        self.gradient_use.before_zero_grad(self._followed_params())

    def after_zero_grad(self) -> None:
        cleared = [self._followed[key] for key in self.gradient_use.after_zero_grad(self._followed_params())]
        for history in cleared:
            history.was_cleared = True
            if history.passes_since_step == 0:
                self._void_clips_of(history)
        if cleared and self._tally.steps == 0:
            self._look_for_missing_step(min(cleared, key=lambda history: history.key))

    def clipped(self, params: list[torch.Tensor], max_norm: Any) -> None:
        if self._followed:
            clip = self._clips.setdefault(user_line(), Clip(histories.host_number(max_norm)))
            self.logs.before_clipping(params, max_norm)
            clip.param_ids.update(map(id, params))
            clip.reached_gradient |= any(param.grad is not None for param in params)

    def after_clipping(self) -> None:
        self.logs.after_rescaling()

    def left_clipping_to_engine(self, max_norm: Any) -> None:
        if self._followed:
            self._clips[user_line()] = Clip(histories.host_number(max_norm), is_left_to_engine=True)

    def before_scaled_step(self, optimizer: Optimizer) -> None:
        if self._followed:
            self.gradient_use.excuse_open_passes()
        history = self._roster.get(optimizer)
        if history is not None:
            self._pace.end_leave(history)
            history.skips_in_a_row += 1
            if history.skips_in_a_row == histories.SKIPS_SCALED:
                self._observer.look(history)

    def stepped_inside_backward(self) -> None:
        self.gradient_use.excuse_open_passes()
        self._observer.cannot_check("optimizers that step inside the backward pass")

    def before_step(self, optimizer: Optimizer) -> None:
        history = self._history_of(optimizer)
        self._pace.end_leave(history)
        if history.step == 0:
            self._admit(history)
        begins_round = history.count_step()
        if self._followed:
            self._stop_hearing_input()
            self._keep_evidence(history)
        elif history.uses:
            history.uses.clear()
            history.clips.clear()
        if history.is_watched:
            history.note_rates(optimizer)
            history.wants_look |= self.logs.schedules.before_step(optimizer, history.step)
            if history.wants_look or self._pace.is_due(history.step):
                self.did(Action.STEP)
                self._observer.look(history)
                history.wants_look = history.movement.needs_another_look
            elif history.movement.needs_glance:
                self._observer.glance(history)
                history.wants_look = history.movement.needs_another_look
        if self._waiting and begins_round:
            self._look_at_those_left_behind()

    def after_step(self, optimizer: Optimizer, was_skipped: bool | torch.Tensor) -> None:
        history = self._history_of(optimizer)
        self._pace.end_leave(history)  # it began unheard, if another step has run inside it
        history.end_step(was_skipped)
        self.loss_factor = 1
        is_followed = self._pace.is_look_near(history)
        if is_followed or self._followed:
            self.gradient_use.after_step(history.key, history.params() if is_followed else [])
            self.logs.noise.after_step(history.step)
            self._pace.follow(history, is_followed)
        if history.is_watched:
            if 0 < history.step < FIRST_STEPS:
                self.first_module = None
                self._stop_hearing_input = training_events.hear_next_input(self._hooks, self._on_forward)
            if not self._waiting:
                self._pace.give_leave(history)
            self._observer.stepped(history)

    def _void_clips_of(self, history: History) -> None:
        """Since its step, they have only reached the gradients that it had already used."""
        own_ids = set(map(id, history.params()))
        for clip in self._clips.values():
            clip.reached_gradient &= not clip.param_ids <= own_ids

    def _keep_evidence(self, history: History) -> None:
        use = self.gradient_use.before_step(history.key, history.params() if history.key in self._followed else [])
        data = self._data.end_step()
        clips, self._clips = self._clips, {}
        if history.key in self._followed:
            history.uses.append(use)
            history.clips.append(clips)
        else:
            self.gradient_use.excuse_open_passes()  # it is not known which of them this step uses
            history.uses.clear()
            history.clips.clear()
        if history.step <= FIRST_STEPS:
            history.data.append(data)

    def _admit(self, history: History) -> None:
        self._stop_hearing_pipelining()
        self._roster.admit(history)
        if not history.is_watched:
            self._observer.passed_over(history)

    def _look_for_missing_step(self, history: History) -> None:
        """No optimizer has stepped yet."""
        discarded = len(self.gradient_use.discarded)
        if any(self._discarded_at_look < due <= discarded for due in (histories.PASSES_WITHOUT_STEP, LONG_WAIT)):
            self._discarded_at_look = discarded
            self._observer.look(history)

    def _look_at_those_left_behind(self) -> None:
        self._waiting = [one for one in self._waiting if one.step == 0 and one.rounds_since_step <= LONG_WAIT]
        for history in self._waiting[:MOST_OPTIMIZERS]:
            is_early_look = history.rounds_since_step == histories.ROUNDS_LEFT_BEHIND and not history.was_cleared
            is_due = is_early_look or history.rounds_since_step == LONG_WAIT
            if is_due and (history.was_cleared or history.engine is not None or any(marks_of(history.params()))):
                self._observer.look(history)

    def _on_oversized_loss(self, factor: int) -> None:
        self.loss_factor = factor

    def _on_pipelining(self) -> None:
        self.is_pipeline_stage = True

    def _on_forward(self, module: nn.Module, tensors: list[torch.Tensor]) -> None:
        if self.first_module is None:
            self.first_module = weakref.ref(module)
            self.did(Action.FORWARD)
        if tensors:
            self._data.given_to_model(tensors)

    def _history_of(self, optimizer: Optimizer) -> History:
        history = self._roster.get(optimizer)
        if history is None:
            history = self._roster.add(optimizer)
            self._waiting.append(history)
            self._pace.add(history)
        return history

    def _followed_params(self) -> dict[str, list[torch.Tensor]]:
        return {key: history.params() for key, history in self._followed.items()}
