"""Open a checkpoint of any format, and write it as a `save` folder."""

from __future__ import annotations

import contextlib
import os

from distgroups.base.errors import CheckpointError, warn
from distgroups.base.text import listing
from distgroups.checkpoint.converting import ours, overlap
from distgroups.checkpoint.converting.writing import write
from distgroups.checkpoint.foreign.contents import Request
from distgroups.checkpoint.foreign.naming import UNKNOWN_CLASS
from distgroups.checkpoint.foreign.opening import open_foreign
from distgroups.checkpoint.format import names
from distgroups.checkpoint.format.manifest import SavedOptimizer, ScalarField
from distgroups.checkpoint.storage.interface import Storage, explained
from distgroups.checkpoint.storage.locations import file_at, storage_at
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.checkpoint.stored.steps import step_folders

_STATE_FILES = (".pt", ".bin", ".distcp", ".safetensors", "latest")  # how their names end


def convert(
    source: str,
    destination: str,
    request: Request,
    max_file_bytes: int,
    overwrite: bool,
    model_path: str | None = None,
) -> Checkpoint:
    """Returns what was written. Neither the source nor `model_path`, where the model came from, is ever changed."""
    origin, target = storage_at(source), storage_at(destination)
    with explained("write to", target):
        _require_apart(target, origin, model_path)
        _require_free(target, overwrite)
    with contextlib.ExitStack() as open_files:
        checkpoint = ours.open_ours(origin, request, open_files)
        if checkpoint is None:
            checkpoint = open_foreign(source, request, open_files)
            _question_optimizer(checkpoint, request)
        write(checkpoint, target, max_file_bytes)
    return checkpoint


def _question_optimizer(checkpoint: Checkpoint, request: Request) -> None:
    manifest, title = checkpoint.manifest, checkpoint.title
    if manifest is None or manifest.optimizer is None:
        return
    groups, states = manifest.optimizer.groups, manifest.optimizer.state
    if request.scheduler_steps is None:
        _require_one_count([one.steps for one in manifest.schedulers], manifest.optimizer, title)
    if any(states[name].fields for one in groups if one.optimizer_class == UNKNOWN_CLASS for name in one.names):
        warn(f"{title} does not show which optimizer wrote it, so load will refuse the state. Pass --optimizer-class.")


def _require_one_count(scheduler_steps: list[int], optimizer: SavedOptimizer, title: str) -> None:
    """accelerate steps a scheduler once for each rank, and `prepare` only once. The next run may use either."""
    counts = (state.fields.get("step") for state in optimizer.state.values())
    optimizer_steps = int(max((count.value or 0 for count in counts if isinstance(count, ScalarField)), default=0))
    for steps in scheduler_steps:
        if 0 < optimizer_steps < steps and steps % optimizer_steps == 0:
            raise CheckpointError(
                f"In {title} the scheduler has taken {steps} steps and the optimizer {optimizer_steps}, as when "
                "accelerate steps it once for each rank. If the next run steps it once for each optimizer step, as "
                f"distgroups.prepare does, pass --scheduler-steps {optimizer_steps}. "
                f"If it counts as the old run did, pass --scheduler-steps {steps}."
            )


def _require_apart(target: Storage, origin: Storage, model_path: str | None) -> None:
    if overlap.overlaps(origin, target):
        raise CheckpointError(
            f"Writing to {target.path()} could change the source, {origin.path()}: one is the other or lies in it, "
            "or they have the same files. Pass a new folder outside the source."
        )
    if model_path is not None and os.path.exists(model_path):
        folder = storage_at(model_path) if os.path.isdir(model_path) else file_at(model_path).storage
        if overlap.shares_files(folder, target):
            raise CheckpointError(f"Writing to {target.path()} could change --model {model_path}. Pass a new folder.")


def _require_free(target: Storage, overwrite: bool) -> None:
    """`overwrite` lets a save of ours be replaced, also one that was killed, but never another tool's checkpoint."""
    folders = target.list_folders()
    saves = [name for name in folders if name.startswith(names.SAVE_FOLDER_PREFIX)]
    present = [name for name in [*target.list_files(), *folders] if not name.startswith(".") and name not in saves]
    has_others_state = not saves and any(name.endswith(_STATE_FILES) for name in present)
    if has_others_state or step_folders(target):
        raise CheckpointError(f"{target.path()} holds a checkpoint that would be lost or hidden. Pass a new folder.")
    if present and not overwrite:
        raise CheckpointError(f"{target.path()} has {listing(present, 3)}. Pass a new folder, or --overwrite.")
