"""The entry points for training frameworks, which import their framework on first use."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

from distgroups.base.arguments import require_counts
from distgroups.base.errors import ConfigError, require
from distgroups.checkpoint.storage.locations import absolute
from distgroups.integrations.monitor import Monitor
from distgroups.integrations.optimizers import Elementwise, Makers
from distgroups.planning import Plan
from distgroups.sharding.layout import Layout

_SAVE_EVERY = 500


def prepare_trainer(
    trainer: Any,
    plan: Plan | None = None,
    optimizer: Makers | None = None,
    *,
    every: int = 100,
    layout: Layout | None = None,
    ignore: str | Iterable[str] = (),
    raise_on_error: bool = True,
    timeout: float | None = None,
    save_by_name: bool = True,
    elementwise: Elementwise = None,
    checkpoints: str | os.PathLike[str] | None = None,
    strict: bool = True,
) -> Callable[[], None]:
    """Make a transformers Trainer train with the plan's groups. Call it before `trainer.train()`.

    It also adds a callback that verifies at the start and each `every` steps, and then adds each group's
    lr and norms to Trainer's next row of the log. It returns a function that undoes all this, and a second call
    replaces the first.

    Args:
        plan: By default, the training arguments' rate and decay, with `recipes.no_decay()`.
        optimizer: A class, or a function of the groups. By default, the one that the training arguments name.
            The plan's options outrank the arguments'. A dict of those, by the plan's `optimizer` label,
            makes one `WholeTensorOptimizer`.
        elementwise: As for `distgroups.prepare`.
        layout, ignore, timeout: As for `distgroups.verify`.
        raise_on_error: If false, a finding or a failure to measure is a warning, given once, and training goes on.
        save_by_name: Whether Trainer's checkpoints hold the state by name, so that they resume under another plan,
            backend or rank count. If false, Trainer writes its own format.
        checkpoints: A path or a URL. Trainer's checkpoints then go there in the background, as with `Checkpoints`, and
            ``train(resume_from_checkpoint=True)`` resumes from the newest there or in `output_dir`, if any.
        strict: If false, a resume may drop saved state, start the optimizer afresh, or match its state by position.

    Example:
        >>> from transformers import Trainer, TrainingArguments
        >>> trainer = Trainer(model, TrainingArguments("out", use_cpu=True))
        >>> undo = dg.prepare_trainer(trainer, every=50)  # and then trainer.train()
    """
    require("transformers")
    from distgroups.integrations.trainer import Options, install
    from distgroups.integrations.trainer_settings import plan_from_arguments

    if plan is None:
        plan = plan_from_arguments(trainer)
    monitor = Monitor(plan, every=every, layout=layout, ignore=ignore, raise_on_error=raise_on_error, timeout=timeout)
    return install(trainer, monitor, Options(optimizer, elementwise, save_by_name, checkpoints, strict))


def lightning_callback(
    plan: Plan,
    *,
    every: int = 100,
    layout: Layout | None = None,
    ignore: str | Iterable[str] = (),
    raise_on_error: bool = True,
    timeout: float | None = None,
    checkpoints: str | os.PathLike[str] | None = None,
    save_every: int = _SAVE_EVERY,
    keep: int | None = None,
    strict: bool = True,
) -> Any:
    """A Lightning callback that verifies at the start and each `every` steps, and logs each group's lr and norms.

    Catalog the LightningModule itself, and build the optimizer from ``plan.groups(self.trainer.model)``.

    Args:
        layout, ignore, timeout: As for `distgroups.verify`.
        raise_on_error: If false, a finding or a failure to measure is a warning, given once, and training goes on.
        checkpoints: A path or a URL. `fit` then resumes from the newest checkpoint there, if there is one, and saves
            there in the background, as with `Checkpoints`: each `save_every` steps, and at the end.
        keep: How many of those checkpoints to keep. By default, all.
        strict: As for `Checkpoints.resume`.

    Example:
        >>> import lightning
        >>> trainer = lightning.Trainer(callbacks=[dg.lightning_callback(plan, every=50)], logger=False)
    """
    require("lightning")
    from distgroups.integrations.lightning import PlanCallback
    from distgroups.integrations.lightning_runs import SaveSettings, SavingCallback

    monitor = Monitor(plan, every=every, layout=layout, ignore=ignore, raise_on_error=raise_on_error, timeout=timeout)
    require_counts(save_every=save_every)
    if checkpoints is not None:
        return SavingCallback(monitor, SaveSettings(absolute(checkpoints), save_every, keep, strict))
    if keep is not None or save_every != _SAVE_EVERY or not strict:
        raise ConfigError("save_every=, keep= and strict= need checkpoints=, the path or URL to save to.")
    return PlanCallback(monitor)
