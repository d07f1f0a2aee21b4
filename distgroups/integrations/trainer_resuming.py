"""Resume Trainer from a checkpoint by name where that can be done, and otherwise as Trainer would."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.fsdp import StateDictType

from distgroups import checkpoint
from distgroups.backends.libraries.torch_internals import open_ranks
from distgroups.backends.libraries.trainer_internals import Original
from distgroups.backends.optimizers.loss_scales import EngineCounters
from distgroups.base.errors import CheckpointError, DamagedCheckpointError, DistgroupsError, warn
from distgroups.base.text import name_list
from distgroups.checkpoint.foreign.contents import ENGINE_COUNTERS, Request
from distgroups.checkpoint.foreign.opening import open_foreign
from distgroups.checkpoint.foreign.positions import NameGroups, trainers_groups
from distgroups.checkpoint.loading.load import apply_load, check_load
from distgroups.checkpoint.state.job import Job
from distgroups.checkpoint.storage.interface import explained
from distgroups.checkpoint.storage.locations import storage_at
from distgroups.integrations import trainer_files
from distgroups.integrations.monitor import Monitor
from distgroups.integrations.trainer_files import Format
from distgroups.ranks.collectives import Ranks

_REMEDY = (
    "Run `distgroups convert` on it, and resume from the new folder. "
    "Or resume it as it was saved: on that backend, with those ranks, that optimizer and those groups. "
    "The checkpoints that prepare_trainer writes from then on resume anywhere. "
    "Or start a new run from its weights."
)


class _Found(NamedTuple):
    """What a folder holds."""

    saved_as: Format
    is_native: bool  # whether Trainer reads that format on this backend
    groups: NameGroups | None = None  # of a whole optimizer in a pickle, if its names can be recovered

    @property
    def shortfall(self) -> str | None:
        """Why a resume would not go on as the saved run would have. It continues a sentence about the folder."""
        if self.saved_as is Format.NO_STATE:
            return "holds no optimizer state, so the optimizer and the schedule would start afresh in mid-run"
        if self.saved_as is Format.PLAIN and self.groups is None:
            return "has no parameter names, so the optimizer's state would be matched to the groups by position"
        return None


class Resumer:
    """Trainer loads the weights, and then the optimizer. Where it cannot do the first, the second step does both."""

    def __init__(self, trainer: Any, monitor: Monitor, strict: bool) -> None:
        self._trainer = trainer
        self._monitor = monitor
        self._strict = strict
        self._plan = monitor.plan
        # Now, while the model is not wrapped.
        self._trainers_groups = trainers_groups(trainer.model, self._plan.catalog, trainer.get_decay_parameter_names)

    def load_weights(self, original: Original, folder: str, *args: Any, **kwargs: Any) -> None:
        found = self._inspect(Path(folder))
        if found.saved_as is Format.FSDP_SHARDED and not self._trainer.accelerator.is_fsdp2:
            _create_state(self._trainer.optimizer.optimizer)
        if found.is_native:
            with _as_checkpoint_error(folder):
                original(folder, *args, **kwargs)

    def load_engine(self, original: Original, engine: Any, folder: str, *args: Any, **kwargs: Any) -> None:
        if self._inspect(Path(folder)).is_native:
            with _as_checkpoint_error(folder):
                original(engine, folder, *args, **kwargs)

    def load_optimizer(self, original: Original, folder: str | None) -> None:
        if folder is None:
            original(folder)
            return
        found = self._inspect(Path(folder))
        if found.saved_as is Format.BY_NAME:
            self._load_our_save(Path(folder))
            return
        if found.groups is not None and self._load_by_name(folder, found.groups, found.is_native):
            return
        if found.is_native:
            with _as_checkpoint_error(folder):
                original(folder)
        else:
            self._load(Path(folder))
        if found.shortfall is not None:
            self._warn(f"{folder} {found.shortfall}.")
        if found.saved_as is Format.FSDP_SHARDED and self._strict:
            self._require_moments(folder)

    def load_best(self, original: Original) -> None:
        folder = Path(self._trainer.state.best_model_checkpoint)
        if self._format_of(folder) in self._native_formats():
            original()
        else:
            self._load(folder)

    def _require_moments(self, folder: str) -> None:
        optimizer = self._trainer.optimizer
        if self._trainer.accelerator.is_fsdp2 and "betas" in optimizer.defaults and not optimizer.state:
            raise CheckpointError(
                f"accelerate has dropped the Adam moments in {folder}, as its release 1.11 does under FSDP2. "
                "Upgrade it, or run `distgroups convert` on the folder and resume from the new one."
            )

    def _warn(self, message: str) -> None:
        if self._ranks().is_first:
            warn(message)

    def _ranks(self) -> Ranks:
        return open_ranks("resume", self._monitor.layout.group, self._monitor.timeout)

    def _native_formats(self) -> tuple[Format, ...]:
        """Those that Trainer reads on this backend."""
        if self._trainer.is_deepspeed_enabled:
            return (Format.DEEPSPEED,)
        if self._trainer.is_fsdp_enabled:
            is_whole = self._trainer.accelerator.state.fsdp_plugin.state_dict_type == StateDictType.FULL_STATE_DICT
            return (Format.FSDP_WHOLE if is_whole else Format.FSDP_SHARDED,)
        return (Format.PLAIN, Format.NO_STATE)

    def _format_of(self, folder: Path) -> Format:
        """Collective. The first rank decides, so that all take the same steps even if some cannot see the files."""
        ranks = self._ranks()
        with ranks.fail_at_next_collective(), explained("read", storage_at(folder)):
            saved_as = trainer_files.format_of(folder).name if ranks.is_first else None
        return Format[ranks.broadcast(saved_as)]

    def _inspect(self, folder: Path) -> _Found:
        """Collective. It refuses what cannot be resumed, before anything is loaded."""
        saved_as = self._format_of(folder)
        is_native = saved_as in self._native_formats()
        groups = None
        with self._ranks().fail_together(long_running=True):
            if saved_as in (Format.PLAIN, Format.FSDP_WHOLE):
                groups = trainer_files.read_groups(folder, self._plan.catalog, self._trainers_groups)
            is_portable = groups is not None or saved_as in (Format.BY_NAME, Format.NO_STATE)
            if not (is_portable or is_native):
                raise CheckpointError(
                    f"Trainer wrote {folder} under {saved_as.value}, "
                    f"in a form that this backend cannot read and that cannot be matched by name. {_REMEDY}"
                )
            if saved_as is Format.DEEPSPEED:
                self._require_deepspeed_groups(folder)
        found = _Found(saved_as, is_native, groups)
        if self._strict and found.shortfall is not None:
            raise CheckpointError(
                f"{folder} {found.shortfall}. To go on all the same, pass strict=False to prepare_trainer. "
                "Or start a new run from its weights."
            )
        return found

    def _load_by_name(self, folder: str, groups: NameGroups, is_native: bool) -> bool:
        """Collective. False if the state is left to Trainer, which is right where the groups are as they were."""
        trainer, ranks = self._trainer, self._ranks()
        request = Request(model=trainer.model_wrapped, catalog=self._plan.catalog, members=groups)
        job = Job(self._plan, trainer.model_wrapped, trainer.optimizer, trainer.lr_scheduler)
        with contextlib.ExitStack() as open_files:
            try:
                with ranks.fail_together(long_running=True):
                    theirs = open_foreign(folder, request, open_files)
                plan = check_load(job, theirs, self._monitor.layout, ranks, self._strict, "optimizer")
            except DamagedCheckpointError:
                raise
            except CheckpointError as error:
                if is_native and groups == self._planned_groups():
                    return False
                raise CheckpointError(f"{error} {_REMEDY}") from error
            self._warn_of_fresh(folder, apply_load(plan, ranks))
        return True

    def _planned_groups(self) -> NameGroups:
        return [list(param_group.names) for param_group in self._plan.planned_groups]

    def _require_deepspeed_groups(self, folder: Path) -> None:
        """ZeRO loads by position, and silently gives weights to the wrong parameters if the sizes allow."""
        saved_groups = trainer_files.read_deepspeed_groups(folder)
        if saved_groups is None:
            return
        catalog = self._plan.catalog
        saved = [{catalog[name].name for name in members if name in catalog} for members in saved_groups]
        if saved != [set(members) for members in self._planned_groups()]:
            raise CheckpointError(
                f"DeepSpeed wrote {folder} with other groups than the plan's, and loads them by position. {_REMEDY}"
            )

    def _load(self, folder: Path, optimizer: Any = None, scheduler: Any = None) -> checkpoint.LoadResult:
        return checkpoint.load(
            self._plan,
            self._trainer.model_wrapped,
            trainer_files.our_save_in(folder) or folder,
            optimizer,
            scheduler=scheduler,
            strict=self._strict,
            layout=self._monitor.layout,
            timeout=self._monitor.timeout,
        )

    def _load_our_save(self, folder: Path) -> None:
        trainer = self._trainer
        result = self._load(folder, trainer.optimizer, trainer.lr_scheduler)
        if trainer.is_deepspeed_enabled:
            EngineCounters(trainer.model_wrapped).load_state_dict(result.extra.get(ENGINE_COUNTERS, {}))
        self._warn_of_fresh(str(folder), result)

    def _warn_of_fresh(self, folder: str, result: checkpoint.LoadResult) -> None:
        if result.fresh:
            self._warn(f"{folder} has no optimizer state for {name_list(result.fresh)}, which start afresh.")


def _create_state(optimizer: torch.optim.Optimizer) -> None:
    """accelerate reads a sharded FSDP1 checkpoint only into state that exists, and silently drops the rest.

    Whatever this step does to the weights and the state, the checkpoint then overwrites.
    """
    for param_group in optimizer.param_groups:
        for param in param_group["params"]:
            if param.numel():
                param.grad = torch.zeros_like(param)
    optimizer.step()
    optimizer.zero_grad()


@contextlib.contextmanager
def _as_checkpoint_error(folder: str) -> Iterator[None]:
    try:
        yield
    except (DistgroupsError, torch.OutOfMemoryError):  # Trainer may retry the second with a smaller batch
        raise
    except (Exception, CheckpointException) as error:
        raise CheckpointError(
            f"Trainer wrote {folder} in its own format, and cannot load it into this job "
            f"({type(error).__name__}, shown above). {_REMEDY}"
        ) from error
