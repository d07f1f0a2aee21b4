"""Write the state in Trainer's checkpoints by name."""

from __future__ import annotations

import contextlib
import errno
import shutil
import tempfile
from pathlib import Path
from typing import Any

from distgroups import checkpoint
from distgroups.backends import LiveModel
from distgroups.backends.libraries import trainer_internals
from distgroups.backends.libraries.torch_internals import open_ranks
from distgroups.backends.optimizers.loss_scales import EngineCounters
from distgroups.backends.upstream import imported_class
from distgroups.base.errors import BackendError, CheckpointError, DamagedCheckpointError, warn
from distgroups.checkpoint.foreign.contents import ENGINE_COUNTERS
from distgroups.checkpoint.saving.checks import DivergedError
from distgroups.checkpoint.storage.claims import TakenOverError
from distgroups.integrations import trainer_files
from distgroups.integrations.monitor import Monitor
from distgroups.ranks.collectives import Ranks

# As from a mounted bucket, which cannot rename. Trainer's own format may need no more than it has.
_NOT_SUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EINVAL)


def can_save_by_name(trainer: Any, monitor: Monitor) -> bool:
    """A save needs one folder for the whole job, and must not drop what a subclass stores with the optimizer."""
    if trainer.args.save_only_model or trainer.args.save_on_each_node or monitor.layout.group is not None:
        return False
    if trainer_internals.saves_optimizer_its_own_way(trainer):
        warn(
            f"{type(trainer).__name__} saves the optimizer itself, so its checkpoints stay in Trainer's format and may "
            "not resume under another backend. To silence this, pass save_by_name=False to prepare_trainer."
        )
        return False
    return True


class Saver:
    def __init__(self, trainer: Any, monitor: Monitor) -> None:
        self._trainer = trainer
        self._monitor = monitor
        self._has_warned = False

    def save(self, output_dir: str) -> bool:
        """Collective. False if the state cannot be saved by name: a checkpoint by position is better than none."""
        folder = Path(output_dir)
        ranks = open_ranks("save", None, self._monitor.timeout)
        try:
            self._save(folder, ranks)
        except (CheckpointError, BackendError) as error:
            # Only a rank that met the error knows its cause.
            if ranks.reduce(_must_keep_earlier_save(error), lambda by_rank: any(by_rank.values())):
                raise
            with ranks.fail_together(long_running=True):
                if ranks.is_first:
                    trainer_files.remove_our_save(folder)
                    self._warn_once(error)
            return False
        return True

    def _save(self, folder: Path, ranks: Ranks) -> None:
        trainer = self._trainer
        is_peft = isinstance(LiveModel(trainer.model).root.module, imported_class("peft", "PeftModel"))
        trainer_writes_model = is_peft or trainer_internals.saves_model_its_own_way(trainer)
        extra = {}
        if trainer.is_deepspeed_enabled:
            extra[ENGINE_COUNTERS] = EngineCounters(trainer.model_wrapped).state_dict()
        destination = folder / trainer_files.BESIDE if trainer_writes_model else folder
        with contextlib.ExitStack() as earlier_save:
            with ranks.fail_together(long_running=True):
                if ranks.is_first:
                    earlier_save.enter_context(trainer_files.trainers_save_aside(folder, destination))
            checkpoint.save(
                self._monitor.plan,
                trainer.model_wrapped,
                destination,
                trainer.optimizer,
                scheduler=trainer.lr_scheduler,
                extra=extra,
                trainable_only=is_peft,
                layout=self._monitor.layout,
                timeout=self._monitor.timeout,
            )
            with ranks.fail_together(long_running=True):
                earlier_save.close()
        if trainer_writes_model:
            trainer_internals.save_model_for_checkpoint(trainer, str(folder))
        with ranks.fail_together(long_running=True):
            if not trainer_writes_model:
                _add_trainers_other_files(trainer, folder, ranks)
            if ranks.is_first:
                trainer_files.write_placeholders(folder)

    def _warn_once(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                "Trainer saves this checkpoint by position, so it will resume only with the same plan and backend. "
                f"It could not be saved by name: {error}"
            )


def _must_keep_earlier_save(error: BaseException | None) -> bool:
    """A storage that fails, a takeover or NaN. Another format would not help."""
    if error is None:
        return False
    if isinstance(error, OSError):
        return error.errno not in _NOT_SUPPORTED
    is_no_matter_of_format = isinstance(error, TakenOverError | DamagedCheckpointError | DivergedError)
    return is_no_matter_of_format or _must_keep_earlier_save(error.__cause__)


def _add_trainers_other_files(trainer: Any, folder: Path, ranks: Ranks) -> None:
    """They are written apart first, because `save_pretrained` deletes the weights that it finds."""
    with tempfile.TemporaryDirectory() as scratch:
        apart = Path(scratch, folder.name)  # its permissions are copied too, and those of `scratch` are private
        trainer_internals.save_without_weights(trainer, str(apart))
        if ranks.is_first:
            saved_already = shutil.ignore_patterns("model*.safetensors*", "config.json", "generation_config.json")
            shutil.copytree(apart, folder, ignore=saved_already, dirs_exist_ok=True)
