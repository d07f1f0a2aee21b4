"""The folders of accelerate's `save_state` and of Trainer, on any backend."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from distgroups.backends import LiveModel
from distgroups.base.errors import CheckpointError
from distgroups.base.text import listing
from distgroups.checkpoint.foreign import dcp, deepspeed
from distgroups.checkpoint.foreign.contents import Contents, Request, choose_parts, expecting, quoted
from distgroups.checkpoint.foreign.naming import name_contents
from distgroups.checkpoint.foreign.pickles import read_archive
from distgroups.checkpoint.foreign.positions import Positions
from distgroups.checkpoint.foreign.torch_optimizers import read_groups
from distgroups.checkpoint.format import names
from distgroups.checkpoint.format.saved_folder import current_save_id
from distgroups.checkpoint.huggingface import pretrained
from distgroups.checkpoint.storage.interface import Storage
from distgroups.checkpoint.storage.locations import FileLocation
from distgroups.checkpoint.stored.checkpoint import Checkpoint, file_inside
from distgroups.checkpoint.stored.files import reading

OPTIMIZER_FILE = "optimizer.pt"
SCHEDULER_FILE = "scheduler.pt"
TRAINER_STATE = "trainer_state.json"
BESIDE = "distgroups"  # the subfolder for our save, where Trainer has to write the model itself
SAFETENSORS = (".safetensors", ".safetensors.index.json")  # how the names end that `load` reads
_LATEST = "latest"  # names DeepSpeed's newest tag
# In order of preference. accelerate numbers all models but the first, and under DCP that one too.
_WEIGHTS = (
    re.compile(r"pytorch_model_fsdp(?:_(\d+))?(?:\.bin)?"),
    re.compile(r"(?:adapter_)?model(?:_(\d+))?\.safetensors(?:\.index\.json)?"),
    re.compile(r"(?:pytorch|adapter)_model(?:_(\d+))?\.bin(?:\.index\.json)?"),
)
_ENGINE = re.compile(r"pytorch_model(_\d+)?")  # the tag that accelerate gives each DeepSpeed model
_OPTIMIZER = re.compile(r"optimizer(?:_(\d+))?(?:\.bin|\.pt)?")
_SCHEDULER = re.compile(r"scheduler(?:_(\d+))?\.(?:bin|pt)")
_BY_RANK = re.compile(r"(pytorch_model_fsdp|optimizer)(_\d+)?_rank\d+\.bin")
# The files and folders whose contents are converted, or mean nothing once the rest is.
_CONVERTED = re.compile(
    "|".join(
        [
            *(pattern.pattern for pattern in (*_WEIGHTS, _OPTIMIZER, _SCHEDULER, names.WEIGHT_FILE)),
            r"(pytorch_)?model(_\d+)?-\d+-of-\d+\.(bin|safetensors)",
            r".*_(model|optim)_states\.pt",
            r"zero_to_\w+\.py",
            rf"{names.SAVE_FOLDER_PREFIX}[0-9a-f]+",
            r"\..*",
            BESIDE,
            _LATEST,
        ]
    )
)


def our_save_in(folder: Storage) -> Storage | None:
    candidates = [folder.subfolder(BESIDE), folder] if folder.is_folder() else []
    return next((one for one in candidates if one.is_folder() and current_save_id(one) is not None), None)


def open_folder(folder: Storage, request: Request, open_files: contextlib.ExitStack) -> Checkpoint | None:
    """None if the folder has no model of theirs. `open_files` gets what must be closed afterwards."""
    title, present = folder.path(), [*folder.list_files(), *folder.list_folders()]
    tag = deepspeed_tag(folder)
    is_trainers = TRAINER_STATE in present
    schedulers = list(filter(_SCHEDULER.fullmatch, present))
    positions = Positions(request, is_trainers, drops_empty_groups=tag is not None)
    if tag is not None:
        request.refuse_key(title)
        contents = deepspeed.read_contents(tag, positions)
        if contents.scheduler_steps:
            schedulers = []
    else:
        _refuse_files_by_rank(folder)
        models = next(filter(None, (_by_key(present, pattern) for pattern in _WEIGHTS)), None)
        if models is None:
            return None
        optimizers = _by_key(present, _OPTIMIZER)
        key = _choose_model(folder, list(models), request.key)
        contents = Contents("Trainer" if is_trainers else "accelerate" if optimizers else "a model")
        contents.weights = _read_weights(folder, models.pop(key), request, open_files)
        contents.left_out += models.values()
        if request.with_optimizer:
            # accelerate counts models, optimizers and schedulers apart, so equal numbers do not make a pair.
            chosen = choose_parts(list(optimizers), schedulers, list(models.values()), request.optimizer_keys, title)
            parts = optimizers | {name: name for name in schedulers}
            contents.left_out += [name for part, name in parts.items() if part not in chosen]
            schedulers = [name for name in schedulers if name in chosen]
            with expecting("a torch optimizer", title):
                states = [_read_state(folder, optimizers[part], "optimizer") for part in optimizers if part in chosen]
                contents.groups = read_groups(states, positions, title)
    for name in schedulers if request.with_optimizer else ():
        contents.add_scheduler(name, read_archive(FileLocation(folder, name)))
    if is_trainers:
        with expecting("Trainer's state", folder.path(TRAINER_STATE)):
            contents.add_extra({"step": _read_json(folder, TRAINER_STATE)["global_step"]})
    return with_other_files(name_contents(contents, request, title), folder, tag)


def deepspeed_tag(folder: Storage) -> Storage | None:
    """The folder of the save that DeepSpeed would load from this one."""
    if _is_tag(folder):
        return folder
    engines = [name for name in folder.list_folders() if _ENGINE.fullmatch(name)]
    if len(engines) > 1:  # `latest` then names only the last that was saved
        raise CheckpointError(f"{folder.path()} has the models {quoted(engines)}. Pass one's folder.")
    if _LATEST in folder.list_files():
        location = FileLocation(folder, _LATEST)
        with reading(location) as file:
            name = file.read_whole().decode().strip()
        tag = folder.subfolder(file_inside(folder, name).name)
        if not _is_tag(tag):
            raise CheckpointError(f"{location.path} names {name}, which holds no model. Pass the folder of one tag.")
        return tag
    tags = [name for name in folder.list_folders() if _is_tag(folder.subfolder(name))]
    if len(tags) > 1:
        raise CheckpointError(f"{folder.path()} has the tags {listing(tags)}, and no `latest`. Pass one tag's folder.")
    return folder.subfolder(tags[0]) if tags else None


def placeholder_files() -> dict[str, bytes]:
    """A Trainer that finds no such files resumes silently with a new optimizer. These make it stop."""
    note = "The state is stored by name. Call distgroups.prepare_trainer before resuming."
    states = {OPTIMIZER_FILE: {"state": {}, "param_groups": [], "note": note}, SCHEDULER_FILE: {"note": note}}
    files = {}
    for name, state in states.items():
        buffer = io.BytesIO()
        torch.save(state, buffer)
        files[name] = buffer.getvalue()
    return files


def _is_tag(folder: Storage) -> bool:
    return any(map(deepspeed.MODEL_FILE.fullmatch, folder.list_files()))


def _by_key(present: Iterable[str], pattern: re.Pattern[str]) -> dict[str, str]:
    """The names that match, by accelerate's number for each. If two have one number, each is its own key."""
    numbered = sorted((int(found[1] or 0), found.string) for found in map(pattern.fullmatch, present) if found)
    by_number = {str(number): name for number, name in numbered}
    return by_number if len(by_number) == len(numbered) else {name: name for _, name in numbered}


def _choose_model(folder: Storage, keys: list[str], key: str | None) -> str:
    if key is None and len(keys) == 1:
        return keys[0]
    if key is None or key not in keys:
        raise CheckpointError(f"{folder.path()} has the models {quoted(keys)}. Say which to take with --key.")
    return key


def _refuse_files_by_rank(folder: Storage) -> None:
    by_rank = list(filter(_BY_RANK.fullmatch, folder.list_files()))
    if by_rank:
        raise CheckpointError(
            f"{folder.path()} has one pickle of live shards for each rank ({listing(by_rank, 2)}), which only those "
            "ranks can read. Resume it once as it was saved, and call distgroups.save."
        )


def _read_state(folder: Storage, name: str, key_in_dcp: str) -> Any:
    if name.endswith((".bin", ".pt")):
        return read_archive(FileLocation(folder, name))
    return dcp.read_tree(folder.subfolder(name))[key_in_dcp]


def _read_weights(folder: Storage, name: str, request: Request, open_files: contextlib.ExitStack) -> dict[str, Any]:
    if name.endswith(SAFETENSORS):
        checkpoint = open_files.enter_context(Checkpoint.open(folder.path(name)))
        # `save_pretrained` may have renamed or cut up what the optimizer stepped.
        if request.model is not None and request.catalog is not None:
            checkpoint = pretrained.as_model_has_it(checkpoint, request.catalog, LiveModel(request.model))
        return dict(checkpoint.weights.tensors)
    with expecting("a state dict", folder.path(name)):
        if not name.endswith(".json"):
            return dict(_read_state(folder, name, "model"))
        shards = dict.fromkeys(_read_json(folder, name)["weight_map"].values())
        return {key: one for shard in shards for key, one in read_archive(file_inside(folder, shard)).items()}


def _read_json(folder: Storage, name: str) -> Any:
    with reading(FileLocation(folder, name)) as file:
        return json.loads(file.read_whole())


def with_other_files(checkpoint: Checkpoint, folder: Storage, tag: Storage | None = None) -> Checkpoint:
    """With its other files, Trainer can resume from the converted folder. `tag` is DeepSpeed's, which was read."""
    files = folder.list_files()
    copied, unread = {}, list(checkpoint.unread)
    for name in itertools.filterfalse(_CONVERTED.fullmatch, files):
        if name in names.CONFIG_FILES or (TRAINER_STATE in files and name != names.ADAPTER_CONFIG):
            copied[name] = FileLocation(folder, name)
        else:
            unread.append(name)
    for name in itertools.filterfalse(_CONVERTED.fullmatch, folder.list_folders()):
        if tag is None or folder.subfolder(name).path() != tag.path():
            unread.append(f"{name}/")
    return replace(checkpoint, side_files=copied, unread=unread)
