"""Keep Trainer's checkpoints in a `Checkpoints` run: on any storage, and written in the background."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from distgroups import checkpoint
from distgroups.backends import LiveModel
from distgroups.backends.libraries import peft_internals, trainer_internals
from distgroups.backends.libraries.trainer_internals import Original
from distgroups.base.errors import CheckpointError, ConfigError, warn
from distgroups.base.random_state import RandomState
from distgroups.base.text import listing
from distgroups.checkpoint import Checkpoints
from distgroups.checkpoint.storage.locations import Location, storage_at
from distgroups.checkpoint.stored import steps
from distgroups.integrations import trainer_starts
from distgroups.integrations.monitor import Monitor
from distgroups.integrations.trainer_resuming import Resumer
from distgroups.integrations.trainer_starts import Start

_STATE_FILE = "trainer_state.json"  # its text is stored under this key of a save's `extra`
_BEST_STEP = "best_step"  # in `extra` too
_BEST_ROOT = "best_root"  # likewise, if the best is a step of the run that this one has branched from


class _Step(NamedTuple):
    root: str
    step: int


def require_fit(trainer: Any, root: Location, monitor: Monitor, save_by_name: bool) -> None:
    storage_at(root)
    needs_folders = {
        "push_to_hub": trainer.args.push_to_hub,
        "save_only_model": trainer.args.save_only_model and not trainer_internals.demands_only_model(trainer),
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


class StepResumer(Resumer):
    """It also resumes a run's step. Trainer needs a local folder, and is shown one that holds only its progress."""

    def __init__(self, trainer: Any, monitor: Monitor, strict: bool, root: Location | None = None) -> None:
        super().__init__(trainer, monitor, strict)
        self._root = None if root is None else trainer_starts.resolved(root)
        self.resumed_from: str | None = None  # a path or a URL, while `train` goes on from one
        self._open_runs = contextlib.ExitStack()
        self._runs: dict[str, Checkpoints] = {}  # by their folders
        self._optimizer_of_runs: Any = None
        self._start: Start | None = None  # the step that is resumed
        self._stand_in: str | None = None  # the folder that Trainer is shown
        self._best: _Step | None = None  # by Trainer's metric, if that is a run's step
        self._last: _Step | None = None  # that was saved or resumed
        self._random = RandomState(trainer.args.device)
        self._resumed_random_state: dict[str, Any] = {}

    def train(self, original: Original, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._best = self._last = self.resumed_from = None
        try:
            with tempfile.TemporaryDirectory() as scratch, self._open_runs:
                if resume_from_checkpoint:
                    resume_from_checkpoint = self._folder_to_show(resume_from_checkpoint, scratch)
                    self.resumed_from = resume_from_checkpoint if self._start is None else self._start.path
                return original(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._runs = {}
            self._optimizer_of_runs = self._stand_in = self._start = None

    def save(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    def end_training(self, on_train_end: Original, *args: Any, **kwargs: Any) -> Any:
        """Trainer loads the best just before this. It is not told of ours sooner, since it takes that for its own."""
        trainer = self._trainer
        if self._best is not None and trainer.state.best_model_checkpoint is None:
            run = self._run_in(self._best.root)
            run.wait()
            with self._ranks().fail_together():
                best = trainer.state.best_model_checkpoint = run.path(self._best.step)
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
        if self._start is None or folder != self._stand_in:
            super().load_optimizer(original, folder)
            return
        self._run_in(self._start.parent).resume(self._start.step, strict=self._strict)
        self._resumed_random_state = self._random.state_dict()

    def load_random_state(self, original: Original, folder: str | None) -> None:
        """Trainer does this once it has skipped the data that it had seen, which draws random numbers."""
        if folder is None or folder != self._stand_in:
            original(folder)
        else:
            self._random.load_state_dict(self._resumed_random_state)

    def _folder_to_show(self, wanted: Any, scratch: str) -> Any:
        """Collective. What Trainer gets as `resume_from_checkpoint`."""
        if wanted is True:
            start = trainer_starts.newest(self._trainer.args.output_dir, self._root, self._ranks())
            if start is None and self._root is not None:
                return None
        else:
            start = trainer_starts.named(wanted, self._ranks())
        if start is None:
            return wanted
        if not start.is_of_run:
            return start.path
        with self._ranks().fail_together():
            Path(scratch, _STATE_FILE).write_text(self._read_progress(start), encoding="utf-8")
        self._start, self._stand_in = start, scratch
        self._best, self._last = self._best_at(start), _Step(start.parent, start.step)
        return scratch

    def _read_progress(self, start: Start) -> str:
        extra = start.step_folder().manifest.model.extra
        if _STATE_FILE not in extra:
            raise CheckpointError(
                f"Trainer did not save step {start.step} in {start.parent}, so it cannot go on from there. "
                "Take the weights with distgroups.load, and give checkpoints= a new folder."
            )
        progress = json.loads(extra[_STATE_FILE])
        if extra.get(_BEST_STEP) is not None or not os.path.isdir(progress["best_model_checkpoint"] or ""):
            progress["best_model_checkpoint"] = None
        return json.dumps(progress)

    def _best_at(self, start: Start) -> _Step | None:
        """Collective. A later save may have found a better one and deleted it."""
        ranks = self._ranks()
        with ranks.fail_at_next_collective(long_running=True):
            extra = start.step_folder().manifest.model.extra
            best = None
            if extra.get(_BEST_STEP) is not None:
                best = _Step(extra.get(_BEST_ROOT) or start.parent, extra[_BEST_STEP])
            if best is not None and ranks.is_first:
                copies = steps.candidates(steps.step_folders(storage_at(best.root)), best.step)
                if steps.first_to_take(copies, []) is None:
                    warn(f"Step {best.step} was the best at step {start.step}, and {best.root} has lost it.")
                    best = None
        return best if ranks.broadcast(best is not None) else None

    def _run_in(self, root: str) -> Checkpoints:
        """Trainer builds its optimizer anew if it tries again with a smaller batch."""
        trainer = self._trainer
        if self._optimizer_of_runs is not trainer.optimizer:
            self._open_runs.close()
            self._runs = {}
            self._optimizer_of_runs = trainer.optimizer
        if root not in self._runs:
            run = Checkpoints(
                root,
                self._plan,
                trainer.model_wrapped,
                trainer.optimizer,
                scheduler=trainer.lr_scheduler,
                keep=max(trainer.args.save_total_limit or 0, 0) or None,
                layout=self._monitor.layout,
                trainable_only=peft_internals.is_peft_model(LiveModel(trainer.model)),
                timeout=self._monitor.timeout,
            )
            self._runs[root] = self._open_runs.enter_context(run)
        return self._runs[root]


class RunKeeper(StepResumer):
    """It also saves, in Trainer's place."""

    _root: str

    def save(self, original: Original, model: Any, trial: Any = None, **kwargs: Any) -> None:
        if trial is not None:
            raise ConfigError("The trials of a hyperparameter search cannot share checkpoints=. Leave it out.")
        state = self._trainer.state
        if state.best_global_step and state.best_global_step == state.global_step:
            self._best = _Step(self._root, state.global_step)
        elif self._last is not None and state.best_global_step == self._last.step:  # evaluated after its save
            self._best = self._last
        progress, other_files = self._write_progress(lambda: original(model, trial, **kwargs))
        best_root, best_step = self._best or (None, None)
        is_best_here = best_root == self._root
        run = self._run_in(self._root)
        run.spare([best_step] if best_step is not None and is_best_here else [])
        extra = {_STATE_FILE: progress, _BEST_STEP: best_step, _BEST_ROOT: None if is_best_here else best_root}
        run.save(state.global_step, extra)
        self._last = _Step(self._root, state.global_step)
        with self._ranks().fail_together():
            if other_files:
                raise ConfigError(
                    f"{type(self._trainer).__name__} adds {listing(other_files, 3)} to Trainer's checkpoint folder, "
                    "and checkpoints= would not keep that. Leave checkpoints= out."
                )

    def _write_progress(self, save_checkpoint: Callable[[], None]) -> tuple[str | None, list[str]]:
        """The text of Trainer's state file, on the ranks that write one, and the names of any other files."""
        state = self._trainer.state
        best_elsewhere = state.best_model_checkpoint if self._best is None else None
        with tempfile.TemporaryDirectory() as scratch:
            with trainer_internals.saving_only_progress(self._trainer, scratch):
                save_checkpoint()
            files = {path.name: path for path in Path(scratch).rglob("*") if path.is_file()}
            progress = files.pop(_STATE_FILE).read_text(encoding="utf-8") if _STATE_FILE in files else None
        state.best_model_checkpoint = best_elsewhere  # Trainer may have named the temporary folder
        return progress, sorted(files)
