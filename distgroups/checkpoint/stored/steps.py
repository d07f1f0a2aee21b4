"""The steps in a run's folder: which are whole, and which to resume from. Nothing here changes a file."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from distgroups.base.errors import CheckpointError, DamagedCheckpointError, warn
from distgroups.base.text import bullets, listing, name_list
from distgroups.checkpoint.format import names, saved_folder
from distgroups.checkpoint.format.run_manifest import (
    ABANDONED,
    MANIFEST,
    MARKS,
    OPTIMIZER,
    RANK_FILE,
    SEEN_BY,
    STEP_FOLDER,
    UNFINISHED,
    RootModel,
    RunManifest,
    rank_file,
)
from distgroups.checkpoint.storage.interface import Listing, OversizedFileError, ShortFileError, Storage
from distgroups.checkpoint.storage.locations import FileLocation


class NotFinite(NamedTuple):
    """The parameters and the optimizer state that hold NaN, and those that hold inf."""

    nan_keys: list[str]
    inf_keys: list[str]

    @property
    def all_keys(self) -> list[str]:
        return self.nan_keys + self.inf_keys


class StepFolder:
    """One save's folder. It is looked into only as far as it is asked, and only once. Failures are `OSError`s."""

    def __init__(self, storage: Storage, name: str = "", step: int = 0, root: Storage | None = None) -> None:
        self.storage = storage
        self.name = name
        self.step = step
        self._root = root  # the run's folder, unless the user has named this one itself

    @classmethod
    def in_run(cls, root: Storage, name: str) -> StepFolder:
        return cls(root.subfolder(name), name, int(name.split("-")[1]), root)

    @functools.cached_property
    def files(self) -> dict[str, int]:
        files = self.storage.list_files()
        if files or self._root is None or self.storage.is_folder() or self.name not in self._root.list_folders():
            return files
        raise OSError(f"{self.name} is listed there, but cannot be found")

    @functools.cached_property
    def is_link(self) -> bool:
        return self._root is not None and self._root.is_link(self.name)

    @property
    def is_finished(self) -> bool:
        return MANIFEST in self.files

    @property
    def is_leftover(self) -> bool:
        """Whether a save or a deletion of ours has not finished. Without the mark it may be half of a copy."""
        is_empty = all(name in MARKS or name.startswith(SEEN_BY) for name in self.files)
        return not self.is_finished and (UNFINISHED in self.files or is_empty) and not self.is_link

    @property
    def has_rank_files(self) -> bool:
        return any(map(RANK_FILE.fullmatch, self.files))

    def place_of(self, mark: str) -> FileLocation:
        """A link's marks lie beside it, since the folder behind it is another run's."""
        if self._root is not None and self.is_link:
            return FileLocation(self._root, f"{mark}-{self.name}")
        return FileLocation(self.storage, mark)

    @functools.cached_property
    def marks(self) -> set[str]:
        places = {mark: self.place_of(mark) for mark in MARKS} if self.is_link else {}
        beside = {mark for mark, place in places.items() if place.storage.exists(place.name)}
        return beside | (self.files.keys() & MARKS)

    @property
    def is_abandoned(self) -> bool:
        return bool(self.marks)

    @functools.cached_property
    def manifest(self) -> RunManifest:
        path = self.storage.path(MANIFEST)
        try:
            return RunManifest.from_bytes(self.storage.read_bytes(MANIFEST), path)
        except OversizedFileError as error:
            raise DamagedCheckpointError(f"{path} is no manifest of ours: {error}.") from error
        except (FileNotFoundError, ShortFileError) as error:
            raise DamagedCheckpointError(
                f"{path} is missing. The save or a copy of it was not finished, a link leads nowhere, "
                "or it is on another node's disk."
            ) from error

    @functools.cached_property
    def run_id(self) -> str | None:
        """None if the manifest is missing or damaged."""
        try:
            return self.manifest.run_id if self.is_finished else None
        except DamagedCheckpointError:
            return None

    @functools.cached_property
    def not_finite(self) -> NotFinite:
        return NotFinite(self.manifest.nan_keys, self.manifest.inf_keys)

    @functools.cached_property
    def damage(self) -> str | None:
        """What is wrong with it, as far as its manifest and the sizes of its files show."""
        try:
            manifest = self.manifest
        except DamagedCheckpointError as error:
            return str(error)
        numbers = range(len(manifest.files))
        # Where each node has a disk of its own, the other nodes' files are not expected here.
        disks = {manifest.files[number].disk for number in numbers if rank_file(number) in self.files} or {0}
        expected = {rank_file(n): manifest.files[n].size for n in numbers if manifest.files[n].disk in disks}
        faulty = [name for name, size in expected.items() if not self._has_size(name, size)]
        return f"In {self.storage.path()}, {listing(faulty, 3)} are missing or truncated." if faulty else None

    @property
    def is_whole(self) -> bool:
        return self.is_finished and self.damage is None

    def skimmed(self) -> StepFolder:
        """The same, with what its manifest tells and without the manifest. Thousands of those would fill the memory."""
        if self.run_id is not None:
            self.damage, self.not_finite  # noqa: B018 (they are cached)
            with contextlib.suppress(AttributeError):  # it was skimmed before
                del self.manifest
        return self

    def _has_size(self, name: str, size: int) -> bool:
        """NFS may list the size that a file had while another node wrote it. Opening the file asks the server."""
        if name not in self.files or self.files[name] == size:
            return name in self.files
        with contextlib.suppress(FileNotFoundError), contextlib.closing(self.storage.open(name)) as file:
            return file.size == size
        return False


def step_folders(root: Storage, listed: Listing | None = None) -> list[StepFolder]:
    """Newest first. A link that leads nowhere is among them. `listed` saves listing the root again."""
    listed = listed or root.listing()
    found = []
    for name in filter(STEP_FOLDER.fullmatch, [*listed.folders, *sorted(listed.links & listed.files.keys())]):
        folder = StepFolder.in_run(root, name)
        folder.is_link = name in listed.links
        found.append(folder)
    return sorted(found, key=lambda folder: -folder.step)


class Candidate(NamedTuple):
    folder: StepFolder
    objection: str | None  # why not to take it


def candidates(folders: Sequence[StepFolder], step: int | None = None) -> Iterator[Candidate]:
    """What a resume considers, in order. With `step`, it also takes one that is abandoned or has diverged."""
    diverged = functools.cache(lambda: divergences(folders))
    wanted = (folder for folder in folders if step in (None, folder.step))
    for _, of_one_step in itertools.groupby(wanted, key=lambda folder: folder.step):
        for folder in sorted(of_one_step, key=lambda folder: (ABANDONED in folder.marks, folder.is_abandoned)):
            if folder.is_leftover:
                continue
            if step is None and ABANDONED in folder.marks:
                yield Candidate(folder, "A later save has taken its place, as after a rollback.")
            elif step is None and folder.is_whole and folder.not_finite.all_keys:
                yield Candidate(folder, diverged().get(folder.name))
            else:
                yield Candidate(folder, folder.damage)


def first_to_take(remaining: Iterable[Candidate], passed_over: list[str]) -> StepFolder | None:
    """The objections to those before it are added to `passed_over`."""
    for folder, objection in remaining:
        if objection is None:
            return folder
        passed_over.append(f"step {folder.step}: {objection}")
    return None


def warn_of_passed_over(taken: StepFolder, reasons: Sequence[str]) -> None:
    if reasons:
        warn(f"Step {taken.step} is taken, since what is newer cannot be:{bullets(reasons).rstrip()}")


def divergences(folders: Iterable[StepFolder]) -> dict[str, str]:
    """By name, those with NaN or inf that an older one of their run lacks. What all have had is no divergence."""
    found = {}
    last_good: dict[str | None, StepFolder] = {}  # by run
    in_line = [folder for folder in folders if not folder.is_abandoned and folder.run_id is not None]
    for folder in sorted(in_line, key=lambda folder: (folder.step, len(folder.not_finite.all_keys))):
        reason = divergence(folder, last_good.get(folder.run_id, folder))
        if reason is None:
            last_good[folder.run_id] = folder
        else:
            found[folder.name] = reason
    return found


def divergence(newer: StepFolder, older: StepFolder) -> str | None:
    """Which tensors hold NaN or inf, and did not in the older one."""
    nan_keys = sorted(set(newer.not_finite.nan_keys).difference(older.not_finite.nan_keys))
    inf_keys = sorted(set(newer.not_finite.inf_keys).difference(older.not_finite.inf_keys))
    # A weight that the older one lacks may have been a mask all along.
    stored = {tensor.key for tensor in older.manifest.tensors} if inf_keys else set()
    inf_keys = [key for key in inf_keys if key in stored or key.startswith(OPTIMIZER)]
    if not nan_keys and not inf_keys:
        return None
    return f"{name_list(key.partition('/')[2] for key in nan_keys or inf_keys)} hold {'NaN' if nan_keys else 'inf'}."


def running_checkpoint_at(storage: Storage) -> StepFolder | None:
    """The folder itself if it is a step's, or the step that a resume would take if it is a run's.

    None if it is neither, or if it holds a saved model that is newer than that step.
    """
    if not storage.is_folder():
        return None
    itself = StepFolder(storage)
    has_model = not itself.files.keys().isdisjoint(names.MAIN_FILES)
    if not has_model and (itself.has_rank_files or (itself.is_finished and STEP_FOLDER.search(storage.path()))):
        return itself
    folders = step_folders(storage)
    passed_over: list[str] = []
    folder = first_to_take(candidates(folders), passed_over)
    if folder is None and folders and not has_model:
        raise CheckpointError(f"{storage.path()} has no whole checkpoint. {listing(passed_over, 3, ' ')}".strip())
    if folder is None:
        return None
    if has_model:
        return _unless_model_is_newer(folder, storage)
    warn_of_passed_over(folder, passed_over)
    return folder


def model_in(root: Storage) -> RootModel | None:
    main = saved_folder.main_file(root)
    return None if main is None else RootModel(save_id=saved_folder.writer_of(root, main))


def _unless_model_is_newer(folder: StepFolder, root: Storage) -> StepFolder | None:
    """It warns unless the model is known to be the newer, since `from_pretrained` always takes that."""
    found_then = folder.manifest.model_in_root
    if found_then is None or found_then != model_in(root):
        return None
    if found_then.save_id is None:
        warn(f"The model in {root.path()} is taken, but step {folder.step} may be newer: {folder.storage.path()}.")
        return None
    warn(f"Step {folder.step} is taken, since the model in {root.path()} is older. Give that a folder of its own.")
    return folder
