"""Put a plan into transformers' Trainer, and take it out again."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from transformers import TrainerCallback

from distgroups.backends import LiveModel, open_optimizers
from distgroups.backends.libraries import trainer_internals
from distgroups.base.patches import Patches
from distgroups.checkpoint.storage.locations import Location
from distgroups.config.plans import require_plan
from distgroups.integrations import deepspeed_blocks, trainer_export, trainer_runs, trainer_settings
from distgroups.integrations.accelerator import refuse_srun_without_launcher
from distgroups.integrations.fsdp_units import ties_in_one_unit
from distgroups.integrations.monitor import Monitor, MonitoredRun
from distgroups.integrations.optimizers import Elementwise, Makers
from distgroups.integrations.trainer_announcement import announcement
from distgroups.integrations.trainer_log import TrainerLog
from distgroups.integrations.trainer_on_cpu import engage_cpu_ranks
from distgroups.integrations.trainer_optimizer import OptimizerBuilder
from distgroups.integrations.trainer_saving import Saver, can_save_by_name
from distgroups.optim import WholeTensorOptimizer
from distgroups.planning import Plan


class Options(NamedTuple):
    """As `prepare_trainer` takes them."""

    optimizer: Makers | None
    elementwise: Elementwise
    save_by_name: bool
    checkpoints: Location | None
    strict: bool


def install(trainer: Any, monitor: Monitor, options: Options) -> Callable[[], None]:
    """Returns the function that undoes it. A call that is refused leaves nothing to undo."""
    plan = monitor.plan
    refuse_srun_without_launcher()
    engage_cpu_ranks(trainer)
    require_plan(plan)
    trainer_settings.check_settings(trainer, plan)
    if options.checkpoints is not None:
        trainer_runs.require_fit(trainer, options.checkpoints, monitor, options.save_by_name)
    builder = OptimizerBuilder(trainer, plan, options.optimizer, options.elementwise)
    # Trainer has yet to see to the gradients of adapters on a sharded model. All is checked when training begins.
    monitor.verify(trainer.model, values=False, ignore=["gradient-unreduced"])

    for earlier in list(trainer.callback_handler.callbacks):
        if isinstance(earlier, PlanCallback):
            earlier.uninstall()
    patches = Patches()
    # The public `optimizer_cls_and_kwargs` will not do: older releases pass it Trainer's groups, and never the model.
    patches.wrap(trainer, "create_optimizer", builder.create_optimizer)
    trainer_internals.resume_with_given_batch_size(patches, trainer)
    if trainer.is_fsdp_enabled:  # no callback runs before wrapping
        patches.wrap(trainer.accelerator, "prepare", functools.partial(_wrap_around_ties, trainer, plan))
        trainer_export.save_whole_model(patches, trainer)
    if trainer.is_deepspeed_enabled:
        patches.wrap(trainer, "create_scheduler", builder.create_scheduler)
        deepspeed_blocks.honour_in_trainer(patches, trainer, plan)
        trainer_export.save_adapter(patches, trainer)
    resumer = _take_over_checkpoints(patches, trainer, monitor, options)
    log = TrainerLog(trainer, plan)
    patches.wrap(trainer, "log", log.write_row)
    trainer_internals.take_over_logged_rate(patches, trainer, log.learning_rate)
    callback = PlanCallback(trainer, monitor, log, resumer, patches)
    trainer.add_callback(callback)
    return callback.uninstall


def _wrap_around_ties(trainer: Any, plan: Plan, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not args or args[0] is not trainer.model:
        return prepare(*args, **kwargs)
    with ties_in_one_unit(trainer.accelerator.state.fsdp_plugin, trainer.model, plan.catalog):
        return prepare(*args, **kwargs)


def _take_over_checkpoints(
    patches: Patches, trainer: Any, monitor: Monitor, options: Options
) -> trainer_runs.StepResumer:
    if options.checkpoints is None:
        resumer = trainer_runs.StepResumer(trainer, monitor, options.strict)
        if options.save_by_name and can_save_by_name(trainer, monitor):
            trainer_internals.take_over_saving(patches, trainer, Saver(trainer, monitor).save)
    else:
        resumer = trainer_runs.RunKeeper(trainer, monitor, options.strict, options.checkpoints)
    trainer_internals.take_over_checkpoints(patches, trainer, resumer.save, resumer.load_random_state)
    trainer_internals.take_over_resuming(patches, trainer, resumer)
    patches.wrap(trainer, "train", resumer.train)
    patches.wrap(trainer.callback_handler, "on_train_end", resumer.end_training)
    trainer_internals.before_saving_optimizer(patches, trainer, functools.partial(_consolidate_state, trainer))
    return resumer


def _consolidate_state(trainer: Any) -> None:
    """Where the weights are not sharded, Trainer stores the first rank's optimizer alone."""
    optimizer = trainer.optimizer
    while hasattr(optimizer, "optimizer"):  # accelerate's wrapper, and DeepSpeed's
        optimizer = optimizer.optimizer
    if isinstance(optimizer, WholeTensorOptimizer):
        optimizer.consolidate_state_dict()


class PlanCallback(TrainerCallback):
    """It also keeps the patches that came with it, so that a later `install` can find and undo them."""

    def __init__(
        self, trainer: Any, monitor: Monitor, log: TrainerLog, resumer: trainer_runs.StepResumer, patches: Patches
    ) -> None:
        self._trainer = trainer
        self._monitor = monitor
        self._log = log
        self._resumer = resumer
        self._patches = patches
        self._announced: str | None = None
        self._step_hook = Patches()
        self._run: MonitoredRun | None = None

    def uninstall(self) -> None:
        self._stop_run()
        self._trainer.pop_callback(self)
        self._patches.undo()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop_run()  # a run that raised never reached on_train_end
        model = self._trainer.model_wrapped
        optimizer = self._trainer.optimizer
        self._log.pending = {}
        self._run = MonitoredRun(self._monitor, model, [optimizer])
        report = self._run.verify()
        adapters = open_optimizers(LiveModel(model), optimizer)
        self._announce(announcement(self._monitor, adapters, report, self._resumer.resumed_from, state.global_step))
        # Not on_pre_optimizer_step: by then DeepSpeed has stepped and freed the gradients.
        measure = functools.partial(_measure_if_due, self._run, optimizer, state)
        for adapter in adapters:
            adapter.add_step_pre_hook(self._step_hook, measure)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        stats = {} if self._run is None else self._run.end_batch(state.global_step)
        if stats:
            self._log.pending = stats

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        run = self._run
        self._stop_run()
        if run is not None:
            run.end()

    def _announce(self, text: str) -> None:
        """Trainer begins again if it tries a smaller batch."""
        if self._monitor.is_first_rank and text != self._announced:
            print(text, file=sys.stderr, flush=True)
        self._announced = text

    def _stop_run(self) -> None:
        self._step_hook.undo()
        if self._run is not None:
            self._run.close()
        self._run = None


def _measure_if_due(run: MonitoredRun, optimizer: Any, state: Any) -> None:
    if run.is_due(optimizer, state.global_step):
        run.measure(optimizer)
