"""Follow a script's steps through `watch`'s hooks, and say when each begins and ends.

A step begins at its first batch or forward pass, which is when its weights are set. It ends once every optimizer has
stepped, or else when the next one begins.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from distgroups.backends.hooks import gradients, loss_line, training_events
from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.backends.hooks.training_events import Action
from distgroups.base.call_sites import user_line
from distgroups.base.patches import Patches
from distgroups.comparing import following, noise
from distgroups.comparing.describing import describe_model
from distgroups.comparing.draws import Draws
from distgroups.comparing.measuring import Measurement, note_precision
from distgroups.comparing.record import Place, Record
from distgroups.comparing.samples import SampleLog
from distgroups.comparing.settings import CannotCompareError, RunFolder, RunSettings
from distgroups.comparing.tensors import Tensors
from distgroups.comparing.terms import Terms
from distgroups.comparing.trained import Trained
from distgroups.ranks.collectives import Ranks

_MOST_SKIPS = 64  # by then a loss scale has been halved to nothing
_PLACES: dict[Action, Place] = {Action.WRAP: "model", Action.BUILD_SCHEDULER: "scheduler", Action.FETCH: "data"}
_CHANGES_WEIGHTS = (Action.WRAP, Action.CAST_WRAPPED, Action.REPLACE_PARAMETERS, Action.LOAD_WEIGHTS)


class Recording(training_events.IdleListener):
    """`step_ended` is called after each step that is added to `record` and `terms`."""

    def __init__(self, settings: RunSettings, hooks: QuietHooks, step_ended: Callable[[], None]) -> None:
        self.record = Record(follows=settings.follows is not None)
        self.terms = Terms()
        self.draws = Draws()
        self.samples = SampleLog(RunFolder(settings.folder).samples)
        self.device: torch.device | None = None
        self.served = 0  # batches that the reference has been given in this step
        self._settings = settings
        self._hooks = hooks
        self._step_ended = step_ended
        self._trained = Trained()
        self._follower = None if settings.follows is None else following.Follower(RunFolder(settings.follows))
        self._measurement = self._new_measurement()
        self._has_begun = False
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # in this step
        self._first_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # that were there in the first
        self._stepping: Tensors | None = None  # from just before an optimizer's step until just after
        self._is_left_to_scaler = False
        self._skips = 0
        self._engine_loss: float | None = None
        self._gradient_hooks = Patches()
        self._until_backward = Patches()
        self._stop_hearing_input: Callable[[], None] = lambda: None
        self._ranks_of_job: Ranks | None = None

        training_events.listen(hooks, self)
        gradients.hear_other_clipping(hooks, self.clipped)
        gradients.hear_every_update(hooks, self._before_update, self._after_update)
        gradients.hear_engine_loss(hooks, lambda loss: setattr(self, "_engine_loss", float(loss.detach())))
        gradients.hear_autocast(hooks, lambda dtype: note_precision(self.record, dtype))
        hooks.patches.on_undo(lambda: self._stop_hearing_input())

    @property
    def number(self) -> int:
        """Of the step that is under way, or comes next."""
        return len(self.record.steps) + 1

    @property
    def ranks(self) -> Ranks:
        """For who they are. It makes no exchange."""
        if self._ranks_of_job is None or (self._ranks_of_job.size == 1 and torch.distributed.is_initialized()):
            self._ranks_of_job = Ranks("compare", None, timeout=1.0)
        return self._ranks_of_job

    def begin_step(self) -> None:
        """Call it before anything that may be a step's first. It does nothing once the step has begun."""
        self.end_step()
        tensors = None if self._has_begun else self._trained.tensors()
        if tensors is None:
            return
        self._has_begun = True
        if self._follower is not None:
            self._follower.take_weights(self.number, tensors, self.ranks)
        if self._settings.disturbed is not None and (self._follower is not None or self.number == 1):
            for slot in tensors.slots:
                noise.disturb(slot.name, tensors.computed_with(slot), self._settings.disturbed)
        if self._settings.leaves_weights and self.number == 1:
            following.leave_buffers(RunFolder(self._settings.folder), tensors, self.ranks)
        if self.number == 1 or not self._settings.is_altered:
            self._measurement.take_buffers(tensors, self.ranks)
        self.device = tensors.live.accelerator_device()
        self.draws.begin(self.device)

    def end_step(self) -> None:
        """Close the step if an optimizer has taken it, and drop it if a loss scaler has not let one."""
        if self._stepping is not None:
            return
        if self._stepped:
            self._close_step()
        elif self._is_left_to_scaler:
            self._drop_step()

    # What `training_events` calls.

    def did(self, action: Action) -> None:
        if action in _PLACES and self.number == 1:
            self._note_line(_PLACES[action])
        if action in _CHANGES_WEIGHTS and self.number == 1 and not self._measurement.passes:
            self._trained.forget_model()
            self._await_beginning()

    def added_group(self, optimizer: Optimizer) -> None:
        self._trained.add(optimizer)
        if not self._has_begun:
            self._await_beginning()

    def made_engine(self, optimizer: Optimizer, engine: nn.Module) -> None:
        self._trained.add(optimizer, engine)

    def before_backward(self, loss: Any) -> None:
        self._until_backward.undo()
        self.end_step()
        engine_loss, self._engine_loss = self._engine_loss, None
        tensors = self._trained.tensors()
        if tensors is None:
            return
        self._has_begun = True  # it is too late to set the weights
        self.samples.before_backward()
        measurement = self._measurement
        if self.number == 1:
            self._note_lines_of_pass(loss)
        measurement.begin_pass(self.ranks)
        measurement.engine_scale = float(loss.detach()) / engine_loss if engine_loss else None
        self._gradient_hooks.undo()
        self._gradient_hooks = gradients.hear_autograd(
            self._hooks, tensors.model, tensors.live, tensors.names, measurement.from_autograd
        )

    def after_backward(self) -> None:
        self._gradient_hooks.undo()

    def clipped(self, params: list[torch.Tensor] | None, max_norm: Any) -> None:
        tensors = None if float(max_norm) == math.inf else self._trained.tensors()
        if tensors is not None:
            self._note_line("clip")
            self._measurement.before_clipping(tensors, params, self.ranks)

    def before_scaled_step(self, optimizer: Optimizer) -> None:
        self._is_left_to_scaler = True

    def stepped_inside_backward(self) -> None:
        raise CannotCompareError("The optimizer steps inside the backward pass. Let it step after, for the comparison.")

    def before_step(self, optimizer: Optimizer) -> None:
        if optimizer in self._stepped:
            self.end_step()
        if self.number > 1 and optimizer not in self._first_optimizers:
            raise CannotCompareError(
                f"A new optimizer takes step {self.number}, and the ranks may not all have it. "
                f"Pass --steps {self.number - 1}."
            )
        self._trained.add(optimizer)
        tensors = self._trained.tensors(optimizer)
        everything = tensors if len(self._trained.optimizers()) == 1 else self._trained.tensors()
        if everything is None or tensors is None:
            raise CannotCompareError("The optimizer's tensors are in no torch.nn.Module. Put them in one.")
        if not self._measurement.passes and next(tensors.gradients(tensors.stepped_slots()), None) is None:
            return  # as frameworks step, to create the state that they load into
        self._note_line("step")
        if not self._stepped:
            self._take_weights(everything)
        self._measurement.before_step(tensors, self._trained.has_engine(optimizer), self.ranks)
        self._stepping = tensors
        rates = {} if self._follower is None else self._follower.choose_rates(self.number, tensors)
        self._measurement.take_groups(tensors, rates)
        if self._follower is not None and not self._trained.has_engine(optimizer):
            self._follower.apply_rates(optimizer)

    def after_step(self, optimizer: Optimizer, was_skipped: bool | torch.Tensor) -> None:
        if self._stepping is None:
            return
        self._stepping = None
        if self._follower is not None:
            self._follower.restore_rates()
        tensors = self._trained.tensors(optimizer)
        if was_skipped or tensors is None:
            self._drop_step()
            return
        self._measurement.after_step(tensors, self.ranks)
        self._stepped.add(optimizer)
        if all(one in self._stepped for one in self._trained.optimizers()):
            self._close_step()
        else:
            self._await_beginning()

    def _before_update(self, optimizer: Optimizer) -> None:
        if self._stepping is not None and self._trained.has_engine(optimizer):
            self._measurement.inside_engines_step(self._stepping, optimizer, self.ranks)
            if self._follower is not None:
                self._follower.apply_rates(optimizer)

    def _after_update(self, optimizer: Optimizer) -> None:
        if self._follower is not None and self._trained.has_engine(optimizer):
            self._follower.restore_rates()

    def _take_weights(self, tensors: Tensors) -> None:
        if self.number == 1:
            describe_model(self.record, tensors)
        self._measurement.take_weights(tensors, self.ranks)
        if self._settings.leaves_weights:
            folder = RunFolder(self._settings.folder)
            if self.number == 1 and self.ranks.is_first:
                following.require_room(folder, self._settings.steps, tensors)
            following.leave_parameters(folder, self.number, tensors, self.ranks)

    def _close_step(self) -> None:
        measurement, record = self._measurement, self.record
        deliveries = self.samples.end_step(len(measurement.passes))
        measurement.take_batches(deliveries, self.ranks)
        measurement.step.random = self.draws.end()
        for position, name in enumerate(measurement.order):
            if name in record.tensors and record.tensors[name].backward_order is None:
                record.tensors[name].backward_order = position
        batches = len(deliveries) or self.served or len(measurement.passes)
        record.accumulation = max(record.accumulation, batches)
        if self.number == 1:
            self._first_optimizers.update(self._trained.optimizers())
        record.steps.append(measurement.step)
        self.terms.end_step()
        self._skips = 0
        self._start_over()
        self._step_ended()

    def _drop_step(self) -> None:
        """An overflow. The step's number goes to the next one that is taken."""
        self._skips += 1
        if self._skips == _MOST_SKIPS:
            raise CannotCompareError(
                f"The loss scaler has skipped {_MOST_SKIPS} steps in a row. `distgroups watch` finds the cause."
            )
        self.samples.drop_step()
        self.terms.drop_step()
        self._start_over()

    def _start_over(self) -> None:
        self._measurement = self._new_measurement()
        self._stepped.clear()
        self._is_left_to_scaler = False
        self.served = 0
        self._await_beginning()

    def _await_beginning(self) -> None:
        self._has_begun = False
        self._stop_hearing_input()
        self._stop_hearing_input = training_events.hear_next_input(self._hooks, self._on_forward)

    def _on_forward(self, module: nn.Module, inputs: list[torch.Tensor]) -> None:
        self.begin_step()
        if self._has_begun:
            self._stop_hearing_input()
            self.draws.at_forward()
            if self.number == 1 and self._follower is None:
                loss_line.keep_stacks_after(self._hooks, module, self._until_backward)

    def _new_measurement(self) -> Measurement:
        return Measurement(self.record, self.terms, self.number, is_reference=self._settings.alone is not None)

    def _note_lines_of_pass(self, loss: Any) -> None:
        lines = self.record.lines
        self._note_line("backward")
        line = loss_line.line_of_loss(loss)
        if line is not None:
            lines["loss"] = str(line)
        if self._measurement.has_clipped and "clip" in lines:
            lines["early clip"] = lines["clip"]

    def _note_line(self, place: Place) -> None:
        line = user_line()
        if line is not None and self.number == 1:
            self.record.lines[place] = str(line)
