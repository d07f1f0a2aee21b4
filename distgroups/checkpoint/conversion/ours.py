"""A running checkpoint of `Checkpoints`, or a `save` folder. Both have their names and their manifest already."""

from __future__ import annotations

import contextlib
import secrets

from distgroups.base.errors import CheckpointError
from distgroups.base.text import listing
from distgroups.checkpoint.conversion import frameworks
from distgroups.checkpoint.conversion.contents import Request
from distgroups.checkpoint.conversion.lazy_tensors import SourceTensor
from distgroups.checkpoint.conversion.writing import Conversion
from distgroups.checkpoint.locations import FileLocation
from distgroups.checkpoint.manifest import FORMAT_VERSION
from distgroups.checkpoint.reading import Checkpoint
from distgroups.checkpoint.running.objects import title_of
from distgroups.checkpoint.running.rank_files import RankFiles
from distgroups.checkpoint.running.steps import CONFIG_FILES, StepFolder, running_checkpoint_at
from distgroups.checkpoint.sources import Source
from distgroups.checkpoint.storage import Storage


def read(folder: Storage, request: Request, open_files: contextlib.ExitStack) -> Conversion | None:
    """None if distgroups did not write it. `open_files` gets what must be closed afterwards."""
    step = running_checkpoint_at(folder)
    if step is not None:
        return _read_step(step, request, open_files)
    for candidate in (folder.subfolder(frameworks.BESIDE), folder):
        if candidate.is_folder() and candidate.current_save_id() is not None:
            request.refuse_key(folder.path())
            checkpoint = open_files.enter_context(Checkpoint.open(candidate.path(), request.with_optimizer))
            others = frameworks.other_files(folder)
            return _copy(checkpoint, "distgroups", request)._replace(files=others.copied, left_out=others.left_out)
    return None


def _read_step(step: StepFolder, request: Request, open_files: contextlib.ExitStack) -> Conversion:
    files = open_files.enter_context(RankFiles(step))
    run = files.manifest
    if request.key is not None and request.key not in run.other_models:
        others = listing([repr(name) for name in run.other_models]) or "none"
        raise CheckpointError(
            f"{files.title} has no model {request.key!r}. Those that were in state= are: {others}. "
            "Leave out --key for the model that was trained."
        )
    conversion = _copy(Checkpoint.of_run(files, request.key), f"distgroups.Checkpoints at step {run.step}", request)
    left_out = [title_of(name) for name in run.other_models if name != request.key] + run.objects
    configs = {name: FileLocation(step.storage, name) for name in CONFIG_FILES if name in step.files}
    if request.key is not None and run.other_models[request.key].digests.keys() != run.model.digests.keys():
        configs = {}  # they describe the trained model, and this is no copy of it
    manifest = conversion.manifest.model_copy(update={"extra": run.model.extra})
    return conversion._replace(manifest=manifest, files=configs, left_out=left_out)


def _copy(checkpoint: Checkpoint, kind: str, request: Request) -> Conversion:
    saved = checkpoint.manifest
    if saved is None or saved.version != FORMAT_VERSION:
        raise CheckpointError(f"{checkpoint.title} is a folder of distgroups.save already. load reads it as it is.")
    if request.scheduler_steps is not None or request.optimizer_class is not None:
        raise CheckpointError(
            f"{checkpoint.title} has its optimizer's class and its scheduler's whole state. "
            "Leave out --optimizer-class and --scheduler-steps."
        )
    if request.optimizer_keys or request.groups:
        raise CheckpointError(f"{checkpoint.title} has its optimizer by name. Leave out --optimizer-key and --group.")
    changes: dict[str, object] = {
        "id": secrets.token_hex(6),
        # These describe the source's files.
        "tilings": {},
        "adapter_names": {},
        "adapter_config": None,
        "subgroup": None,
    }
    state = checkpoint.optimizer_state
    if not request.with_optimizer:
        changes |= {"optimizer": None, "schedulers": []}
        state = None
    manifest = saved.model_copy(update=changes)
    return Conversion(kind, manifest, _tensors_of(checkpoint.weights), _tensors_of(state), files={}, left_out=[])


def _tensors_of(source: Source | None) -> dict[str, SourceTensor]:
    return {} if source is None else {key: SourceTensor(source, key) for key in source.specs}
