"""Keep Trainer's checkpoints in a `Checkpoints` run: on any storage, and written in the background."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers.trainer_utils import get_last_checkpoint

from distgroups import checkpoint
from distgroups.backends import LiveModel
from distgroups.backends.libraries import peft_internals, trainer_internals
from distgroups.backends.libraries.trainer_internals import Original
from distgroups.base.errors import CheckpointError, ConfigError
from distgroups.base.text import listing
from distgroups.checkpoint import Checkpoints
from distgroups.checkpoint.running.resuming import newest_extra
from distgroups.checkpoint.state.random_state import RandomState
from distgroups.checkpoint.storage.locations import Location, absolute, storage_at
from distgroups.integrations.monitor import Monitor
from distgroups.integrations.trainer_resuming import Resumer

_STATE_FILE = "trainer_state.json"  # its text is stored under this key of a save's `extra`
_BEST_STEP = "best_step"  # in `extra` too


def require_fit(trainer: Any, root: Location, monitor: Monitor, save_by_name: bool) -> None:
    storage_at(root)
    needs_folders = {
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
        self._root = absolute(root)
        self._run: Checkpoints | None = None
        self._optimizer_of_run: Any = None
        self._open_run = contextlib.ExitStack()
        self._stand_in: str | None = None  # that folder
        self._newest_step = 0  # that was saved, or is to be resumed
        self._best_step: int | None = None  # by Trainer's metric, if that step is in the run
        self._random = RandomState(trainer.args.device)
        self._resumed_random_state: dict[str, Any] = {}

    def train(self, original: Original, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._newest_step = 0
        self._best_step = None
        try:
            with tempfile.TemporaryDirectory() as scratch, self._open_run:
                if resume_from_checkpoint is True:
                    self._stand_in = self._stand_in_for_newest(scratch)
                    resume_from_checkpoint = self._stand_in or self._newest_in_output_dir()
                return original(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._run = self._optimizer_of_run = self._stand_in = None

    def save(self, original: Original, model: Any, trial: Any = None, **kwargs: Any) -> None:
        if trial is not None:
            raise ConfigError("The trials of a hyperparameter search cannot share checkpoints=. Leave it out.")
        state = self._trainer.state
        saved_steps = (state.global_step, self._newest_step)  # a step may be evaluated after its save
        if state.best_global_step and state.best_global_step in saved_steps:
            self._best_step = state.best_global_step
        progress, other_files = self._write_progress(lambda: original(model, trial, **kwargs))
        run = self._current_run()
        run.spare([] if self._best_step is None else [self._best_step])
        run.save(state.global_step, {_STATE_FILE: progress, _BEST_STEP: self._best_step})
        self._newest_step = state.global_step
        with self._ranks().fail_together():
            if other_files:
                raise ConfigError(
                    f"{type(self._trainer).__name__} adds {listing(other_files, 3)} to Trainer's checkpoint folder, "
                    "and checkpoints= would not keep that. Leave checkpoints= out."
                )

    def _write_progress(self, save_checkpoint: Callable[[], None]) -> tuple[str | None, list[str]]:
        """The text of Trainer's state file, on the ranks that write one, and the names of any other files."""
        state = self._trainer.state
        best_elsewhere = state.best_model_checkpoint if self._best_step is None else None
        with tempfile.TemporaryDirectory() as scratch:
            with trainer_internals.saving_only_progress(self._trainer, scratch):
                save_checkpoint()
            files = {path.name: path for path in Path(scratch).rglob("*") if path.is_file()}
            progress = files.pop(_STATE_FILE).read_text(encoding="utf-8") if _STATE_FILE in files else None
        state.best_model_checkpoint = best_elsewhere  # Trainer may have named the temporary folder
        return progress, sorted(files)

    def end_training(self, on_train_end: Original, *args: Any, **kwargs: Any) -> Any:
        """Trainer loads the best just before this. It is not told of ours sooner, since it takes that for its own."""
        if self._best_step is not None:
            trainer = self._trainer
            run = self._current_run()
            run.wait()
            with self._ranks().fail_together():
                best = trainer.state.best_model_checkpoint = run.path(self._best_step)
            if trainer.args.load_best_model_at_end:
                monitor = self._monitor
                checkpoint.load(self._plan, trainer.model_wrapped, best, layout=monitor.layout, timeout=monitor.timeout)
        return on_train_end(*args, **kwargs)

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
        self._current_run().resume(self._newest_step, strict=self._strict)
        self._resumed_random_state = self._random.state_dict()

    def load_random_state(self, original: Original, folder: str | None) -> None:
        """Trainer does this once it has skipped the data that it had seen, which draws random numbers."""
        if folder is None or folder != self._stand_in:
            original(folder)
        else:
            self._random.load_state_dict(self._resumed_random_state)

    def _stand_in_for_newest(self, scratch: str) -> str | None:
        """Collective. None if the run has no checkpoint yet."""
        extra = newest_extra(storage_at(self._root), self._ranks())
        if extra is None:
            return None
        if _STATE_FILE not in extra:
            raise CheckpointError(
                f"Trainer did not save step {extra['step']} in {self._root}, so it cannot go on from there. "
                "Take the weights with distgroups.load, and give checkpoints= a new folder."
            )
        self._newest_step = extra["step"]
        self._best_step = extra.get(_BEST_STEP)
        progress = json.loads(extra[_STATE_FILE])
        if self._best_step is not None or not os.path.isdir(progress["best_model_checkpoint"] or ""):
            progress["best_model_checkpoint"] = None
        Path(scratch, _STATE_FILE).write_text(json.dumps(progress), encoding="utf-8")
        return scratch

    def _newest_in_output_dir(self) -> str | None:
        """Collective. What Trainer would resume without checkpoints=, which is how a run moves over."""
        ranks = self._ranks()
        output_dir = self._trainer.args.output_dir
        with ranks.fail_at_next_collective():
            newest = get_last_checkpoint(output_dir) if ranks.is_first and os.path.isdir(output_dir) else None
        return ranks.broadcast(newest)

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
                trainable_only=peft_internals.is_peft_model(LiveModel(trainer.model)),
                timeout=self._monitor.timeout,
            )
            self._run = self._open_run.enter_context(run)
            self._optimizer_of_run = trainer.optimizer
        return self._run
