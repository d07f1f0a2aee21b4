"""A running checkpoint of `Checkpoints`, or a `save` folder. Both have their names and their manifest already."""

from __future__ import annotations

import contextlib

from distgroups.base.errors import CheckpointError
from distgroups.base.text import listing
from distgroups.checkpoint.foreign import frameworks
from distgroups.checkpoint.foreign.contents import Request
from distgroups.checkpoint.format.names import CONFIG_FILES
from distgroups.checkpoint.format.saved_folder import current_save_id
from distgroups.checkpoint.state.objects import title_of
from distgroups.checkpoint.storage.interface import Storage, explained
from distgroups.checkpoint.storage.locations import FileLocation
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.checkpoint.stored.rank_files import RankFiles
from distgroups.checkpoint.stored.steps import StepFolder, running_checkpoint_at


def open_ours(folder: Storage, request: Request) -> Checkpoint | None:
    """None if distgroups did not write it."""
    with contextlib.ExitStack() as open_files, explained("read", folder):
        step = running_checkpoint_at(folder)
        checkpoint = _open_save(folder, request, open_files) if step is None else _open_step(step, request, open_files)
        if checkpoint is not None:
            _apply_request(checkpoint, request)
            checkpoint.enter_context(open_files.pop_all())
    return checkpoint


def _open_save(folder: Storage, request: Request, open_files: contextlib.ExitStack) -> Checkpoint | None:
    for candidate in (folder.subfolder(frameworks.BESIDE), folder) if folder.is_folder() else ():
        if candidate.is_folder() and current_save_id(candidate) is not None:
            request.refuse_key(folder.path())
            checkpoint = Checkpoint.open(candidate.path(), request.with_optimizer)
            open_files.enter_context(checkpoint.pop_all())
            checkpoint.side_files, checkpoint.unread = frameworks.other_files(folder)
            return checkpoint
    return None


def _open_step(step: StepFolder, request: Request, open_files: contextlib.ExitStack) -> Checkpoint:
    files = open_files.enter_context(RankFiles(step))
    run = files.manifest
    if request.key is not None and request.key not in run.other_models:
        others = listing([repr(name) for name in run.other_models]) or "none"
        raise CheckpointError(
            f"{files.title} has no model {request.key!r}. Those that were in state= are: {others}. "
            "Leave out --key for the model that was trained."
        )
    checkpoint = Checkpoint.of_run(files, request.key)
    chosen = run.model if request.key is None else run.other_models[request.key]
    checkpoint.manifest = chosen.model_copy(update={"extra": run.model.extra})
    checkpoint.written_by = f"distgroups.Checkpoints at step {run.step}"
    checkpoint.unread = [title_of(name) for name in run.other_models if name != request.key] + run.objects
    if chosen.digests.keys() == run.model.digests.keys():  # the configs describe the trained model and its copies
        checkpoint.side_files = {name: FileLocation(step.storage, name) for name in CONFIG_FILES if name in step.files}
    return checkpoint


def _apply_request(checkpoint: Checkpoint, request: Request) -> None:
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
    if not request.with_optimizer:
        checkpoint.manifest = saved.model_copy(update={"optimizer": None, "schedulers": []})
        checkpoint.optimizer_state = None
