"""A running checkpoint of `Checkpoints`, or a `save` folder. Both have their names and their manifest already."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

from distgroups.base.errors import CheckpointError
from distgroups.checkpoint.foreign import frameworks
from distgroups.checkpoint.foreign.contents import Request, quoted
from distgroups.checkpoint.format.names import CONFIG_FILES
from distgroups.checkpoint.state.objects import title_of
from distgroups.checkpoint.storage.interface import Storage, explained
from distgroups.checkpoint.storage.locations import FileLocation
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.checkpoint.stored.rank_files import RankFiles
from distgroups.checkpoint.stored.steps import StepFolder, running_checkpoint_at


def open_ours(folder: Storage, request: Request, open_files: contextlib.ExitStack) -> Checkpoint | None:
    """None if distgroups did not write it."""
    with explained("read", folder):
        step = running_checkpoint_at(folder)
        if step is not None:
            return _as_requested(_open_step(step, request, open_files), request)
        save = frameworks.our_save_in(folder)
        if save is None:
            return None
        request.refuse_key(folder.path())
        checkpoint = open_files.enter_context(Checkpoint.open(save.path(), request.with_optimizer))
        return _as_requested(frameworks.with_other_files(checkpoint, folder), request)


def _open_step(step: StepFolder, request: Request, open_files: contextlib.ExitStack) -> Checkpoint:
    files = open_files.enter_context(RankFiles(step))
    run = files.manifest
    if request.key is not None and request.key not in run.other_models:
        raise CheckpointError(
            f"{files.title} has no model {request.key!r}. Those that were in state= are: "
            f"{quoted(run.other_models) or 'none'}. Leave out --key for the model that was trained."
        )
    chosen = run.model if request.key is None else run.other_models[request.key]
    is_like_trained = chosen.digests.keys() == run.model.digests.keys()  # which is the model that the configs describe
    configs = [name for name in CONFIG_FILES if name in step.files and is_like_trained]
    return replace(
        Checkpoint.of_run(files, request.key),
        manifest=chosen.model_copy(update={"extra": run.model.extra}),
        written_by=f"distgroups.Checkpoints at step {run.step}",
        side_files={name: FileLocation(step.storage, name) for name in configs},
        unread=[title_of(name) for name in run.other_models if name != request.key] + run.objects,
    )


def _as_requested(checkpoint: Checkpoint, request: Request) -> Checkpoint:
    saved = checkpoint.manifest
    if saved is None or saved.version == 1:
        raise CheckpointError(f"{checkpoint.title} is a folder of distgroups.save already. load reads it as it is.")
    if request.scheduler_steps is not None or request.optimizer_class is not None:
        raise CheckpointError(
            f"{checkpoint.title} has its optimizer's class and its scheduler's whole state. "
            "Leave out --optimizer-class and --scheduler-steps."
        )
    if request.optimizer_keys or request.groups:
        raise CheckpointError(f"{checkpoint.title} has its optimizer by name. Leave out --optimizer-key and --group.")
    changes: dict[str, Any] = {"subgroup": None, "own_keys": []}
    if saved.own_files or saved.own_keys:
        checkpoint = replace(checkpoint, unread=[*checkpoint.unread, "what each rank had for itself"])
    if not request.with_optimizer:
        changes |= {"optimizer": None, "schedulers": []}
        checkpoint = replace(checkpoint, optimizer_state=None)
    return replace(checkpoint, manifest=saved.model_copy(update=changes))
