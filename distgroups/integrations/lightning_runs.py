"""The Lightning callback that also saves and resumes, through `Checkpoints`.

Lightning's `CheckpointIO` will not do: its sharded strategies do not use it, and the others call it on one rank.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from distgroups.backends.libraries.lightning_internals import (
    has_ended_epoch,
    restore_progress,
    split_progress,
    start_epoch_as_usual,
)
from distgroups.base.errors import CheckpointError, ConfigError
from distgroups.base.random_state import RandomState
from distgroups.checkpoint import Checkpoints
from distgroups.checkpoint.state.objects import Kept
from distgroups.checkpoint.storage.locations import Location
from distgroups.integrations.lightning import PlanCallback
from distgroups.integrations.monitor import Monitor

_PROGRESS = "lightning"  # its key in a save's `extra`


class SaveSettings(NamedTuple):
    root: Location
    every: int
    keep: int | None
    strict: bool


class _Resumed(NamedTuple):
    """What is left to do after a resume, once training starts."""

    random_state: dict[str, Any]
    has_ended_epoch: bool


class _LoaderStates:
    """Lightning hands them to the loaders itself, once it has made those."""

    def __init__(self) -> None:
        self.states: list[Any] = []

    def state_dict(self) -> dict[str, Any]:
        return {"states": self.states}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.states = saved["states"]


class _IfStateful:
    """A part of Lightning's. It gives an empty state to none of them, and some could not take one."""

    def __init__(self, part: Any) -> None:
        self._part = part

    def state_dict(self) -> Any:
        return self._part.state_dict()

    def load_state_dict(self, state: Any) -> None:
        if state:
            self._part.load_state_dict(state)


class _CheckpointHooks:
    """What `on_save_checkpoint` adds to a checkpoint, for `on_load_checkpoint` to take back."""

    def __init__(self, trainer: Any, module: Any) -> None:
        self._trainer = trainer
        self._module = module

    @property
    def are_used(self) -> bool:
        parents = [(self._module, LightningModule), *((callback, Callback) for callback in self._trainer.callbacks)]
        return any(is_overridden("on_save_checkpoint", owner, parent) for owner, parent in parents)

    def state_dict(self) -> dict[str, Any]:
        checkpoint = {"epoch": self._trainer.current_epoch, "global_step": self._trainer.global_step}
        try:
            for callback in self._trainer.callbacks:
                callback.on_save_checkpoint(self._trainer, self._module, checkpoint)
            self._module.on_save_checkpoint(checkpoint)
        except KeyError as error:
            raise ConfigError(
                f"An on_save_checkpoint hook reads {error} from Lightning's own checkpoint, which checkpoints= does "
                "not make. Have it only add keys, or leave checkpoints= out."
            ) from error
        return checkpoint

    def load_state_dict(self, checkpoint: dict[str, Any]) -> None:
        self._module.on_load_checkpoint(checkpoint)
        for callback in self._trainer.callbacks:
            callback.on_load_checkpoint(self._trainer, self._module, checkpoint)


class SavingCallback(PlanCallback):
    def __init__(self, monitor: Monitor, settings: SaveSettings) -> None:
        super().__init__(monitor)
        self._settings = settings
        self._checkpoints: Checkpoints | None = None
        self._open_checkpoints = contextlib.ExitStack()
        self._loaders = _LoaderStates()
        self._saved_step = 0
        self._resumed: _Resumed | None = None

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """The model is wrapped and has its optimizers, and no loader is made yet."""
        self._loaders = _LoaderStates()
        parts = {callback.state_key: callback for callback in trainer.callbacks}
        parts |= {"precision": trainer.precision_plugin, "datamodule": trainer.datamodule}
        state = {name: Kept(_IfStateful(part)) for name, part in parts.items() if part is not None}
        hooks = _CheckpointHooks(trainer, pl_module)
        if hooks.are_used:
            state["on_save_checkpoint"] = Kept(hooks)
        checkpoints = Checkpoints(
            self._settings.root,
            self.plan,
            trainer.model,
            trainer.optimizers or None,
            scheduler=[config.scheduler for config in trainer.lr_scheduler_configs] or None,
            state=state | {"loaders": Kept(self._loaders, is_bound_to_ranks=True)},
            keep=self._settings.keep,
            layout=self._monitor.layout,
            timeout=self._monitor.timeout,
        )
        self._checkpoints = self._open_checkpoints.enter_context(checkpoints)
        self._saved_step = checkpoints.resume(strict=self._settings.strict)
        self._resumed = None
        if checkpoints.extra:
            if _PROGRESS not in checkpoints.extra:
                raise CheckpointError(
                    f"Lightning did not save step {self._saved_step} in {self._settings.root}, so it cannot go on from "
                    "there. Take the weights with distgroups.load, and give checkpoints= a new folder."
                )
            progress = checkpoints.extra[_PROGRESS]
            restore_progress(trainer, progress, self._loaders.states)
            self._resumed = _Resumed(RandomState(trainer.strategy.root_device).state_dict(), has_ended_epoch(progress))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # Not sooner, since some strategies read `ckpt_path` only after `on_fit_start`.
        if self._resumed is not None and trainer.ckpt_path is not None:
            raise ConfigError(
                f"The run has both ckpt_path= and step {self._saved_step} in {self._settings.root} to resume from. "
                "Leave out ckpt_path=, or give checkpoints= a new folder."
            )
        _CheckpointHooks(trainer, pl_module).state_dict()  # a hook that cannot work is refused before the first step
        self._saved_step = trainer.global_step
        super().on_train_start(trainer, pl_module)
        if self._resumed is not None:  # making the loaders has drawn random numbers
            RandomState(trainer.strategy.root_device).load_state_dict(self._resumed.random_state)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        resumed, self._resumed = self._resumed, None
        if resumed is not None and resumed.has_ended_epoch:
            start_epoch_as_usual(trainer)
        self._save_if_due(trainer)

    def on_train_batch_end(self, trainer: Any, *args: Any) -> None:
        super().on_train_batch_end(trainer, *args)
        if not trainer.is_last_batch:  # otherwise validation and the end of the epoch come first
            self._save_if_due(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_end(trainer, pl_module)
        if trainer.global_step > self._saved_step:
            self._save(trainer)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._checkpoints = None
        self._open_checkpoints.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._checkpoints = None
        self._open_checkpoints.__exit__(type(exception), exception, exception.__traceback__)

    def _save_if_due(self, trainer: Any) -> None:
        every = self._settings.every
        if trainer.global_step // every > self._saved_step // every:  # several optimizers take several steps a batch
            self._save(trainer)

    def _save(self, trainer: Any) -> None:
        if self._checkpoints is not None:
            progress, self._loaders.states = split_progress(trainer)
            self._checkpoints.save(trainer.global_step, {_PROGRESS: progress})
            self._saved_step = trainer.global_step
