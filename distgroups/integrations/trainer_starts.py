"""Choose where Trainer resumes: the newest that is sound, among its `checkpoint-N` folders and the steps of runs."""

from __future__ import annotations

import heapq
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from distgroups.base.errors import CheckpointError, DamagedCheckpointError, warn
from distgroups.base.text import bullets, listing
from distgroups.checkpoint.foreign.frameworks import TRAINER_STATE
from distgroups.checkpoint.format.run_manifest import STEP_FOLDER
from distgroups.checkpoint.running.read_back import read_back
from distgroups.checkpoint.running.resuming import newest_extra
from distgroups.checkpoint.storage.interface import explained
from distgroups.checkpoint.storage.local import LocalStorage
from distgroups.checkpoint.storage.locations import Location, absolute, file_at, storage_at
from distgroups.checkpoint.stored import steps
from distgroups.checkpoint.stored.steps import StepFolder
from distgroups.integrations import trainer_damage
from distgroups.ranks.collectives import Ranks

_TRAINERS_FOLDER = re.compile(r"checkpoint-(\d+)")


class Start(NamedTuple):
    """A checkpoint to go on from."""

    parent: str  # a path or a URL
    name: str
    step: int
    objection: str | None = None  # why not to take it

    @property
    def path(self) -> str:
        return storage_at(self.parent).path(self.name)

    @property
    def is_of_run(self) -> bool:
        return STEP_FOLDER.fullmatch(self.name) is not None

    def step_folder(self) -> StepFolder:
        return StepFolder.in_run(storage_at(self.parent), self.name)


def newest(output_dir: str, root: str | None, ranks: Ranks) -> Start | None:
    """Collective. `root` is that of `checkpoints=`, whose steps win a tie. None if neither has a checkpoint."""
    output_dir = resolved(output_dir)
    with ranks.fail_at_next_collective(long_running=True):
        root_has_some = root is not None and ranks.is_first and next(_starts_in(root), None) is not None
    root_has_some = ranks.broadcast(root_has_some)
    parents = [output_dir] if root in (None, output_dir) else [str(root), output_dir]
    start = _first_sound(parents, None, ranks)
    if root is not None and not root_has_some and not (start is not None and Path(start.parent).is_relative_to(root)):
        newest_extra(storage_at(root), ranks)  # it refuses a folder that may hold a checkpoint in another form
    if start is not None and start.parent != root and root_has_some:
        _warn(f"{start.path} is taken, since {root} has nothing sound that is as new.", ranks)
    return start


def named(path: Location, ranks: Ranks) -> Start | None:
    """Collective. The step that this is, or the newest of the run that it is. None for a folder of Trainer's."""
    path = resolved(path)
    storage = storage_at(path)
    location = file_at(path)
    if STEP_FOLDER.fullmatch(location.name):
        step = StepFolder.in_run(location.storage, location.name).step
        start = _first_sound([path.replace(f"/{location.name}", "")], step, ranks)
        if start is None:
            raise CheckpointError(f"There is no checkpoint at {path}.")
        if start.name != location.name:
            raise CheckpointError(f"Step {step} is resumed from {start.name}. To take {path}, move that one away.")
        return start
    with ranks.fail_at_next_collective(long_running=True), explained("read", storage):
        is_run = ranks.is_first and not storage.exists(TRAINER_STATE) and bool(steps.step_folders(storage))
        if ranks.is_first and StepFolder(storage).has_rank_files:
            raise CheckpointError(f"{path} is a step of a run. To resume it, give it back its name step-<number>-<id>.")
    if ranks.broadcast(is_run):
        return _first_sound([path], None, ranks)
    trainer_damage.require_sound_pickles(Path(path), ranks)
    return None


def resolved(location: Location) -> str:
    """One spelling for each folder. A link such as `best` gives the step that it leads to, even if that is a link."""
    text = absolute(location).rstrip("/")
    if not isinstance(storage_at(text), LocalStorage):
        return text
    path = Path(text)
    if any(one.is_symlink() and not one.exists() for one in (path, *path.parents)):
        return text  # so that the dead link is found and refused
    if path.is_symlink() and not STEP_FOLDER.fullmatch(path.name):
        path = path.parent / os.readlink(path)
    if STEP_FOLDER.fullmatch(path.name):
        return os.path.join(os.path.realpath(path.parent), path.name)
    return os.path.realpath(path)


def _first_sound(parents: Sequence[str], step: int | None, ranks: Ranks) -> Start | None:
    """Collective. The first rank proposes, and all share the reading."""
    remaining = heapq.merge(*(_starts_in(parent, step) for parent in parents), key=lambda start: -start.step)
    passed_over: list[str] = []
    while True:
        with ranks.fail_at_next_collective(long_running=True):
            proposed = next(remaining, None) if ranks.is_first else None
        # A folder's real path may differ between nodes.
        fields = ranks.broadcast(None if proposed is None else [parents.index(proposed.parent), *proposed[1:]])
        if fields is None:
            break
        start = Start(parents[fields[0]], *fields[1:])
        objection = start.objection or _damage(start, ranks)
        if objection is None:
            if passed_over:
                _warn(f"Step {start.step} is taken, since what is newer cannot be:{bullets(passed_over)}", ranks)
            return start
        passed_over.append(f"step {start.step}: {objection}")
    if passed_over:
        raise CheckpointError(
            f"The run in {listing(parents)} cannot be resumed:{bullets(passed_over)}To start afresh, move them away."
        )
    return None


def _starts_in(parent: str, step: int | None = None) -> Iterator[Start]:
    """Newest first. With `step`, only the run's copies of that one."""
    storage = storage_at(parent)
    with explained("read", storage):
        candidates = steps.candidates(steps.step_folders(storage), step)
        of_run = (Start(parent, folder.name, folder.step, objection) for folder, objection in candidates)
        names = storage.list_folders() if step is None and isinstance(storage, LocalStorage) else []
        trainers = [Start(parent, found[0], int(found[1])) for found in map(_TRAINERS_FOLDER.fullmatch, names) if found]
        trainers.sort(key=lambda start: -start.step)
        yield from heapq.merge(of_run, trainers, key=lambda start: -start.step)


def _damage(start: Start, ranks: Ranks) -> str | None:
    """Collective."""
    try:
        if start.is_of_run:
            read_back(start.step_folder(), ranks)
        else:
            trainer_damage.require_sound(Path(start.path), ranks)
    except DamagedCheckpointError as error:
        return str(error)
    return None


def _warn(message: str, ranks: Ranks) -> None:
    with ranks.fail_together():  # a warning may be set to raise
        if ranks.is_first:
            warn(message.rstrip())
