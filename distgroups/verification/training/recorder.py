"""Write what the script does into each optimizer's history, and say when it is time for a look."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from distgroups.backends.hooks import training_events
from distgroups.backends.hooks.gradient_marks import marks_of
from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.backends.hooks.trainer_loss import hear_oversized_loss
from distgroups.backends.hooks.training_events import Action, Batch
from distgroups.base.call_sites import Line, user_line
from distgroups.ranks import board
from distgroups.verification.training import history as histories
from distgroups.verification.training.data_log import DataLog, find_repeat
from distgroups.verification.training.gradient_use import STEPS_REMEMBERED, GradientUse
from distgroups.verification.training.history import FIRST_STEPS, Clip, History, Load

MOST_OPTIMIZERS = 8  # that step. Each look reads the model, and some scripts have an optimizer for each tensor.
_FOLLOWED_PASSES = 1024


class Observer(Protocol):
    def look(self, history: History) -> None: ...
    def stepped(self, history: History) -> None: ...
    def cannot_check(self, what: str) -> None: ...


class Recorder:
    """A `training_events.Listener`. On most steps it only counts, and reads the learning rates."""

    def __init__(self, hooks: QuietHooks, observer: Observer, every: int) -> None:
        self.lines: dict[Action, Line] = {}  # the latest of each
        self.passes = 0
        self.passed_over_state_at: list[Line | None] = []
        self.first_module: weakref.ref[nn.Module] | None = None  # that was called since the last step
        self.loss_factor = 1  # by which Trainer has been seen to make this step's loss too large
        self.gradient_use = GradientUse()
        self._hooks = hooks
        self._observer = observer
        self._every = every
        self._histories: dict[int, History] = {}  # by the optimizer's id
        self._built_at_line = Counter[str]()
        self._data = DataLog()
        self._clips: dict[Line | None, Clip] = {}  # since the last step
        self._stop_hearing_input: Callable[[], None] = lambda: None
        self._has_looked_for_step = False
        hooks.patches.on_undo(lambda: self._stop_hearing_input())
        training_events.listen(hooks, self)
        hear_oversized_loss(hooks, self._on_oversized_loss)

    @property
    def histories(self) -> list[History]:
        return [history for history in self._histories.values() if history.optimizer() is not None]

    def is_due(self, step: int) -> bool:
        return step <= FIRST_STEPS or step % self._every == 0

    def did(self, action: Action) -> None:
        board.join()
        line = user_line()
        if line is not None:
            self.lines[action] = line

    def added_group(self, optimizer: Optimizer) -> None:
        history = self._history_of(optimizer)
        history.built += map(histories.describe_group, optimizer.param_groups[len(history.built) :])
        history.grew_late |= history.step > 0

    def made_engine(self, optimizer: Optimizer, engine: nn.Module) -> None:
        self._history_of(optimizer).engine = weakref.ref(engine)

    def loaded_state(self, optimizer: Optimizer) -> None:
        self.did(Action.LOAD_STATE)
        if any(optimizer.state.values()):
            self._history_of(optimizer).load = Load(histories.current_rates(optimizer), user_line())

    def passed_over_state(self) -> None:
        self.passed_over_state_at.append(user_line())

    def fetched(self, batch: Batch) -> None:
        if torch.utils.data.get_worker_info() is None:
            is_in_first_steps = self._is_in_first_steps()
            if is_in_first_steps and torch.is_grad_enabled():
                self.did(Action.FETCH)
            self._data.fetched(batch, is_in_first_steps)

    def before_backward(self, loss: Any) -> None:
        self.passes += 1
        for history in self.histories:
            history.passes_since_step += 1
        followed = self._followed_params()
        if followed:
            self.did(Action.BACKWARD)
        self.gradient_use.before_backward(followed)
        epoch = self._data.before_backward(loss, self._is_in_first_steps())
        if epoch is not None:
            for history in self._active():
                repeat = history.repeat or find_repeat(history.epochs, epoch)
                history.wants_look |= repeat is not history.repeat
                history.repeat = repeat
                history.epochs.append(epoch)

    def after_backward(self) -> None:
        self.gradient_use.after_backward(self._followed_params(), self._data.has_new_batch)
        self._data.has_new_batch = False

    def before_zero_grad(self) -> None:
        self.gradient_use.before_zero_grad(self._followed_params())

    def after_zero_grad(self) -> None:
        cleared = self.gradient_use.after_zero_grad(self._followed_params())
        for history in self.histories:
            history.was_cleared |= history.key in cleared
            if history.key in cleared and history.passes_since_step == 0:
                self._void_clips_of(history)
        has_stepped = any(history.step for history in self.histories)
        if len(self.gradient_use.discarded) >= histories.PASSES_WITHOUT_STEP and not has_stepped:
            for history in self.histories[:MOST_OPTIMIZERS]:
                if history.key in cleared and not self._has_looked_for_step:
                    self._has_looked_for_step = True
                    self._observer.look(history)

    def clipped(self, params: list[torch.Tensor], max_norm: Any) -> None:
        if any(map(self._is_followed, self.histories)):
            clip = self._clips.setdefault(user_line(), Clip(histories.host_number(max_norm)))
            clip.param_ids.update(map(id, params))
            clip.reached_gradient |= any(param.grad is not None for param in params)

    def left_clipping_to_engine(self, max_norm: Any) -> None:
        if any(map(self._is_followed, self.histories)):
            self._clips[user_line()] = Clip(histories.host_number(max_norm), is_left_to_engine=True)

    def before_scaled_step(self, optimizer: Optimizer) -> None:
        self.gradient_use.excuse_open_passes()
        history = self._histories.get(id(optimizer))
        if history is not None:
            history.skips_in_a_row += 1
            if history.skips_in_a_row == histories.SKIPS_SCALED:
                self._observer.look(history)

    def stepped_inside_backward(self) -> None:
        self.gradient_use.excuse_open_passes()
        self._observer.cannot_check("optimizers that step inside the backward pass")

    def before_step(self, optimizer: Optimizer) -> None:
        history = self._history_of(optimizer)
        if history.step == 0 and sum(other.step > 0 for other in self.histories) >= MOST_OPTIMIZERS:
            self._observer.cannot_check(f"more than {MOST_OPTIMIZERS} optimizers at a time")
            return
        self._stop_hearing_input()
        was_followed = self._is_followed(history)
        history.is_alone = history.others_steps == 0
        for other in self.histories:
            other.others_steps += 1
        history.others_steps = 0
        history.step += 1
        history.note_rates(optimizer)
        self._keep_evidence(history, was_followed)
        history.wants_look |= history.steps_at_zero_rate == histories.STEPS_AT_ZERO
        history.wants_look |= history.steps_before_rate == histories.STEPS_BEFORE_RATE and not history.has_had_rate
        if self.is_due(history.step) or history.wants_look:
            self.did(Action.STEP)
            self._observer.look(history)
            history.wants_look = history.movement.needs_another_look
        self._look_at_those_left_behind()

    def after_step(self, optimizer: Optimizer, was_skipped: bool | torch.Tensor) -> None:
        history = self._history_of(optimizer)
        history.passes_since_step = 0
        self.loss_factor = 1
        history.skipped_last_step = was_skipped
        history.skips_in_a_row = history.skips_in_a_row + 1 if was_skipped is True else 0
        if isinstance(was_skipped, torch.Tensor):
            history.fused_skips_in_a_row = (history.fused_skips_in_a_row + 1) * was_skipped.ne(0)
        else:
            history.fused_skips_in_a_row = 0
        history.wants_look |= history.skips_in_a_row in (histories.SKIPS_UNSCALED, histories.SKIPS_SCALED)
        self.gradient_use.after_step(history.key, history.params() if self._is_followed(history) else [])
        if 0 < history.step < FIRST_STEPS:
            self.first_module = None
            self._stop_hearing_input = training_events.hear_next_input(self._hooks, self._on_forward)
        self._observer.stepped(history)

    def _void_clips_of(self, history: History) -> None:
        """Since its step, they have only reached the gradients that it had already used."""
        own_ids = set(map(id, history.params()))
        for clip in self._clips.values():
            clip.reached_gradient &= not clip.param_ids <= own_ids

    def _keep_evidence(self, history: History, was_followed: bool) -> None:
        use = self.gradient_use.before_step(history.key)
        data = self._data.end_step()
        clips, self._clips = self._clips, {}
        if was_followed:
            history.uses.append(use)
            history.clips.append(clips)
        else:
            self.gradient_use.excuse_open_passes()  # it is not known which of them this step uses
            history.uses.clear()
            history.clips.clear()
        if history.step <= FIRST_STEPS:
            history.data.append(data)

    def _look_at_those_left_behind(self) -> None:
        waiting = [history for history in self.histories if history.step == 0]
        for history in waiting[:MOST_OPTIMIZERS]:
            patience = histories.STEPS_LEFT_BEHIND_AND_CLEARED if history.was_cleared else histories.STEPS_LEFT_BEHIND
            if history.others_steps != patience:
                continue
            if history.was_cleared or history.engine is not None or any(marks_of(history.params())):
                self._observer.look(history)

    def _on_oversized_loss(self, factor: int) -> None:
        self.loss_factor = factor

    def _on_forward(self, module: nn.Module, tensors: list[torch.Tensor]) -> None:
        if self.first_module is None:
            self.first_module = weakref.ref(module)
            self.did(Action.FORWARD)
        if tensors:
            self._data.given_to_model(tensors)

    def _history_of(self, optimizer: Optimizer) -> History:
        history = self._histories.get(id(optimizer))
        if history is None or history.optimizer() is not optimizer:
            board.join()
            line = user_line()
            # Not a plain count: one rank alone may build an optimizer, and the paths of files may differ by node.
            origin = f"{type(optimizer).__name__}@{line and line.number}"
            self._built_at_line[origin] += 1
            history = History(f"{origin}#{self._built_at_line[origin]}", weakref.ref(optimizer), line)
            history.built += map(histories.describe_group, optimizer.param_groups)
            self._histories[id(optimizer)] = history
            weakref.finalize(optimizer, self._forget, id(optimizer), history.key)
        return history

    def _forget(self, optimizer_id: int, key: str) -> None:
        """A new dict, since the garbage collector may call this in the middle of a loop over the old one."""
        self._histories = {other_id: one for other_id, one in self._histories.items() if other_id != optimizer_id}
        self.gradient_use.forget(key)

    def _active(self) -> list[History]:
        return [history for history in self.histories if not _is_idle(history)]

    def _is_in_first_steps(self) -> bool:
        return any(history.step < FIRST_STEPS for history in self._active())

    def _is_followed(self, history: History) -> bool:
        """Whether one of the next few steps is looked at. Its backward passes are then followed."""
        is_look_near = any(self.is_due(history.step + ahead) for ahead in range(1, STEPS_REMEMBERED + 1))
        return is_look_near and not _is_idle(history)

    def _followed_params(self) -> dict[str, list[torch.Tensor]]:
        return {history.key: history.params() for history in self.histories if self._is_followed(history)}


def _is_idle(history: History) -> bool:
    return history.passes_since_step > _FOLLOWED_PASSES or history.others_steps > 2 * MOST_OPTIMIZERS
