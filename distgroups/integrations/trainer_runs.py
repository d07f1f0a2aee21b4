"""Keep Trainer's checkpoints in a `Checkpoints` run: on any storage, and written in the background."""

from __future__ import annotations

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

from distgroups.backends import LiveModel, peft_models, trainer_internals
from distgroups.backends.process_groups import open_ranks
from distgroups.backends.trainer_internals import Original
from distgroups.base.errors import CheckpointError, ConfigError
from distgroups.base.text import listing
from distgroups.checkpoint import Checkpoints
from distgroups.checkpoint.locations import Location, storage_at
from distgroups.checkpoint.running.random_state import RandomState
from distgroups.checkpoint.running.resuming import newest_extra
from distgroups.integrations.monitor import Monitor
from distgroups.integrations.trainer_resuming import Resumer

_STATE_FILE = "trainer_state.json"  # its text is stored under this key of a save's `extra`


def require_fit(trainer: Any, root: Location, monitor: Monitor, save_by_name: bool) -> None:
    storage_at(root)
    needs_folders = {
        "load_best_model_at_end": trainer.args.load_best_model_at_end,
        "push_to_hub": trainer.args.push_to_hub,
        "save_only_model": trainer.args.save_only_model,
        "save_by_name=False": not save_by_name,
        "a layout with a group": monitor.layout.group is not None,
        "a subclass that saves the optimizer itself": trainer_internals.saves_optimizer_its_own_way(trainer),
    }
    obstacles = [name for name, is_used in needs_folders.items() if is_used]
    if obstacles:
        raise ConfigError(
            f"With checkpoints=, Trainer writes no checkpoint folders of its own, which {listing(obstacles)} needs. "
            "Leave out one or the other."
        )


class RunKeeper(Resumer):
    """Trainer resumes only from a local folder. It is shown a temporary one, which holds nothing but its progress."""

    def __init__(self, trainer: Any, monitor: Monitor, strict: bool, root: Location) -> None:
        super().__init__(trainer, monitor, strict)
        self._root = root
        self._run: Checkpoints | None = None
        self._optimizer_of_run: Any = None
        self._open_run = contextlib.ExitStack()
        self._stand_in: str | None = None  # that folder
        self._step_to_resume = 0
        self._random = RandomState(trainer.args.device)
        self._resumed_random_state: dict[str, Any] = {}

    def train(self, original: Original, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        try:
            with tempfile.TemporaryDirectory() as scratch, self._open_run:
                if resume_from_checkpoint is True:
                    resume_from_checkpoint = self._stand_in = self._stand_in_for_newest(scratch)
                return original(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._run = self._optimizer_of_run = self._stand_in = None

    def save(self, original: Original, model: Any, trial: Any = None, **kwargs: Any) -> None:
        if trial is not None:
            raise ConfigError("The trials of a hyperparameter search cannot share checkpoints=. Leave it out.")
        trainer = self._trainer
        with tempfile.TemporaryDirectory() as scratch:
            with trainer_internals.saving_only_progress(trainer, scratch):
                original(model, trial, **kwargs)
            extra = {path.name: path.read_text(encoding="utf-8") for path in Path(scratch).glob(f"*/{_STATE_FILE}")}
        trainer.state.best_model_checkpoint = None  # it may name the temporary folder
        self._current_run().save(trainer.state.global_step, extra)

    def load_weights(self, original: Original, folder: str, *args: Any, **kwargs: Any) -> None:
        if folder != self._stand_in:
            super().load_weights(original, folder, *args, **kwargs)

    def load_engine(self, original: Original, engine: Any, folder: str, *args: Any, **kwargs: Any) -> None:
        if folder != self._stand_in:
            super().load_engine(original, engine, folder, *args, **kwargs)

    def load_optimizer(self, original: Original, folder: str | None) -> None:
        if folder is None or folder != self._stand_in:
            super().load_optimizer(original, folder)
            return
        self._current_run().resume(self._step_to_resume)
        self._resumed_random_state = self._random.state_dict()

    def load_random_state(self, original: Original, folder: str | None) -> None:
        """Trainer does this once it has skipped the data that it had seen, which draws random numbers."""
        if folder is None or folder != self._stand_in:
            original(folder)
        else:
            self._random.load_state_dict(self._resumed_random_state)

    def _stand_in_for_newest(self, scratch: str) -> str | None:
        """Collective. None if the run has no checkpoint yet."""
        ranks = open_ranks("resume", None, self._monitor.timeout)
        extra = newest_extra(storage_at(self._root), ranks)
        if extra is None:
            return None
        if _STATE_FILE not in extra:
            raise CheckpointError(
                f"Trainer did not save step {extra['step']} in {self._root}, so it cannot go on from there. "
                "Take the weights with distgroups.load, and give checkpoints= a new folder."
            )
        self._step_to_resume = extra["step"]
        progress = json.loads(extra[_STATE_FILE]) | {"best_model_checkpoint": None}
        Path(scratch, _STATE_FILE).write_text(json.dumps(progress), encoding="utf-8")
        return scratch

    def _current_run(self) -> Checkpoints:
        """Trainer builds its optimizer anew if it tries again with a smaller batch."""
        trainer = self._trainer
        if self._run is None or self._optimizer_of_run is not trainer.optimizer:
            self._open_run.close()
            run = Checkpoints(
                self._root,
                self._plan,
                trainer.model_wrapped,
                trainer.optimizer,
                scheduler=trainer.lr_scheduler,
                keep=max(trainer.args.save_total_limit or 0, 0) or None,
                layout=self._monitor.layout,
                trainable_only=peft_models.is_peft_model(LiveModel(trainer.model)),
                timeout=self._monitor.timeout,
            )
            self._run = self._open_run.enter_context(run)
            self._optimizer_of_run = trainer.optimizer
        return self._run
