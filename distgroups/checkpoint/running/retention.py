"""Which steps stay in a run's folder. All deleting is `Retention._delete`, by this rule:

A save deletes what unfinished saves have left. With `keep=N` it also deletes checkpoints of its own run, up to
its own step, that are not spared and are among neither the N newest nor the N newest good ones. It deletes
nothing else, nothing that a link in the folder leads to, and nothing once another job has taken over.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from distgroups.base.errors import CheckpointError
from distgroups.base.text import listing, name_list
from distgroups.checkpoint.format import names
from distgroups.checkpoint.format.run_manifest import (
    ABANDONED,
    MANIFEST,
    MARKS,
    RANK_FILE,
    REPLACED,
    SEEN_BY,
    STEP_FOLDER,
    UNFINISHED,
    RunManifest,
)
from distgroups.checkpoint.running.disks import Disk
from distgroups.checkpoint.storage.claims import Claim, TakenOverError
from distgroups.checkpoint.storage.interface import PARTIAL, Storage, explained
from distgroups.checkpoint.stored import steps
from distgroups.checkpoint.stored.steps import StepFolder
from distgroups.ranks.collectives import Ranks


class Retention:
    """One job's hold on a run's folder. The first rank decides, and the first rank of each disk deletes there."""

    def __init__(self, root: Storage, keep: int | None) -> None:
        self.root = root
        self.keep = keep
        self.claim = Claim(root, "run")
        self.spared: frozenset[int] = frozenset()
        self.damaged: set[str] = set()  # the folders that a resume has found so
        self.notes: list[str] = []  # for the training thread to give as warnings
        self._last: str | None = None  # the folder that this job last resumed or saved
        self._last_good: RunManifest | None = None
        self._resumed: StepFolder | None = None  # until a save has gone on from it
        self._is_rollback = False  # whether that save abandons the later ones
        self._staying: set[str] = set()  # whatever is saved next, so they need not be looked into at every save
        self._told_of: set[str] = set()
        self._is_tidy = False  # whether the last save has deleted all that it meant to

    def after_resume(self, folder: StepFolder, is_rollback: bool, ranks: Ranks) -> None:
        """Collective."""
        spared: list[int] = []
        with ranks.fail_at_next_collective(long_running=True), explained("read", self.root):
            if ranks.is_first:
                spared = [step for one in [folder, *self._newest_after(folder)] for step in one.manifest.spared]
        self.spared = self.spared.union(ranks.broadcast(spared))
        self._last, self._last_good = folder.name, folder.manifest
        self._resumed, self._is_rollback = folder, is_rollback
        self._staying.clear()
        self._is_tidy = False

    def _newest_after(self, resumed: StepFolder) -> list[StepFolder]:
        """The copies of its run's last step that has a sound manifest, if the resume has passed over that step."""
        later = [one for one in steps.step_folders(self.root) if one.step >= resumed.step and one.name != resumed.name]
        in_line = (one for one in later if not one.is_abandoned and one.run_id == resumed.run_id)
        return next((list(copies) for _, copies in itertools.groupby(in_line, key=lambda one: one.step)), [])

    def before_save(self, disk: Disk, ranks: Ranks) -> None:
        """Delete what a killed or failed save did not get to, since the new one may need the room.

        Collective, and another collective must follow.
        """
        with ranks.fail_at_next_collective(long_running=True), explained("save to", self.root):
            if ranks.is_first:
                self.claim.take()
        if not disk.is_shared_by_all:
            ranks.barrier()  # the others come second, since a job that was taken over may be wrong about its disks
            with ranks.fail_together(long_running=True), explained("save to", self.root):
                if ranks.rank == disk.first_rank:
                    self.claim.take()
        if not (self._is_tidy and disk.is_shared_by_all):
            self._tidy(disk, ranks)
        self._is_tidy = False

    def after_save(self, new: StepFolder, disk: Disk, ranks: Ranks) -> None:
        """Collective. `new` is whole."""
        with ranks.fail_at_next_collective(long_running=True), self._failure_as_note():
            if ranks.is_first:
                self._put_in_front(new)
        self._last = new.name
        self._is_tidy = True
        self._tidy(disk, ranks)
        ranks.barrier()

    def discard(self, failed: StepFolder) -> None:
        """Delete this job's own failed save. If that looks whole, a job that has taken over may be resting on it."""
        with contextlib.suppress(OSError, CheckpointError):  # the save's error is the one to show
            if not failed.is_finished or self.claim.is_held():
                self._delete(failed)

    def _tidy(self, disk: Disk, ranks: Ranks) -> None:
        """The first rank's disk comes last, so that after a kill it still shows what is to go."""
        outdated = []
        with ranks.fail_at_next_collective(long_running=True), self._failure_as_note():
            if ranks.is_first:
                outdated = self._outdated()
        if not disk.is_shared_by_all:
            outdated_names = ranks.broadcast([folder.name for folder in outdated])
            with ranks.fail_together(long_running=True), self._failure_as_note():
                if ranks.rank == disk.first_rank and not ranks.is_first:
                    leftovers = self._leftovers(steps.step_folders(self.root))
                    self._delete_all(leftovers + [StepFolder.in_run(self.root, name) for name in outdated_names])
        with ranks.fail_at_next_collective(long_running=True), self._failure_as_note():
            if ranks.is_first:
                self._delete_all(outdated)

    def _outdated(self) -> list[StepFolder]:
        folders = steps.step_folders(self.root)
        leftovers = self._leftovers(folders)
        last = next((folder for folder in folders if folder.name == self._last), None)
        if self.keep is None or last is None or not last.is_whole:
            return leftovers
        earlier = [one for one in folders if one.step <= last.step and one.name not in self._staying and one != last]
        others = [one for one in earlier if one.run_id != last.run_id and not one.is_leftover]
        self._staying.update(folder.name for folder in others)
        self._tell_of(
            others, "which this run was not resumed from, or which lack a sound manifest. keep= never deletes those."
        )
        own = [last, *(folder for folder in earlier if folder.run_id == last.run_id)]
        diverged = steps.divergences(own)
        not_good = diverged.keys() | self.damaged
        good = [one for one in own if one.is_whole and not one.is_abandoned and one.name not in not_good]
        spared = self.spared.union(last.manifest.spared)
        kept = {*own[: self.keep], *good[: self.keep]}
        outdated = [folder for folder in reversed(own) if folder not in kept and folder.step not in spared]
        linked = self._linked_paths() if outdated else set()
        return leftovers + [folder for folder in outdated if not linked or _real_path(folder.storage) not in linked]

    def _linked_paths(self) -> set[Path]:
        """What links such as `best` lead to, or into."""
        others = itertools.filterfalse(STEP_FOLDER.fullmatch, [*self.root.list_folders(), *self.root.list_files()])
        targets = [_real_path(self.root.subfolder(name)) for name in others if self.root.is_link(name)]
        return {path for target in targets for path in (target, *target.parents)}

    def _leftovers(self, folders: Sequence[StepFolder]) -> list[StepFolder]:
        unknown = [folder for folder in folders if folder.name not in self._staying]
        if self.keep is None:
            self._staying.update(folder.name for folder in unknown if not folder.is_leftover)
        return [folder for folder in unknown if folder.is_leftover]

    def _delete_all(self, folders: Sequence[StepFolder]) -> None:
        markers = [name for name in self.root.list_files() if name.startswith(f".{SEEN_BY}")]
        self.claim.require_held()
        self.root.remove(markers)
        for folder in folders:
            self._delete(folder)
            self.claim.require_held()

    def _delete(self, folder: StepFolder) -> None:
        """The mark comes first and goes last, so that a kill leaves a whole checkpoint or a leftover."""
        if folder.is_link:
            self.root.remove([folder.name, *(folder.place_of(mark).name for mark in MARKS)])
            return
        storage = folder.storage
        if folder.files and UNFINISHED not in folder.files:
            with _unless_full():
                storage.write_bytes(UNFINISHED, b"")
        if folder.is_finished:
            storage.remove([MANIFEST])
        storage.remove([name for name in folder.files if _is_ours(name)])
        if storage.list_files().keys() <= {UNFINISHED}:
            storage.remove([UNFINISHED])
            storage.remove_folder()
        else:  # the user's files stay, and the mark says that they are no half of a copy
            self._staying.add(folder.name)

    def _put_in_front(self, new: StepFolder) -> None:
        """Abandon what `new` replaces, oldest first, so that a kill leaves the restart no step from the middle."""
        is_good = self._judge(new)
        folders = steps.step_folders(self.root)
        self.claim.require_held()
        start = self._resumed
        if start is not None and start.is_abandoned:
            self._take_back(start)
        for folder in reversed(folders):
            is_replaced = folder.step == new.step and is_good
            is_undone = start is not None and self._is_rollback and folder.step > start.step
            if (is_replaced or is_undone) and folder.name != new.name and folder.is_finished:
                is_reserve = not is_undone and folder.run_id == new.run_id and not folder.manifest.not_finite_keys
                self._mark(folder, REPLACED if is_reserve else ABANDONED)
        self._resumed = None
        self._tell_of_later(new, folders)

    def _judge(self, new: StepFolder) -> bool:
        """Whether it is good, with a note on NaN and on new inf."""
        reason = steps.divergence(new.manifest, self._last_good or new.manifest)
        if reason is not None:
            self.notes.append(f"At step {new.step}, {reason} It is saved, but counts as no good checkpoint.")
            return False
        if new.manifest.nan_keys:
            nan_names = name_list(key.partition("/")[2] for key in new.manifest.nan_keys)
            self.notes.append(f"At step {new.step}, {nan_names} hold NaN, as they have since the run's first save.")
        self._last_good = new.manifest
        return True

    def _tell_of_later(self, new: StepFolder, folders: Sequence[StepFolder]) -> None:
        known = self.damaged | self._told_of
        later = [folder for folder in folders if folder.step > new.step and folder.name not in known]
        diverged = steps.divergences([new, *later]) if later else {}
        ahead = [one for one in later if one.is_whole and not one.is_abandoned and one.name not in diverged]
        self._tell_of(ahead, f"which resume() would take in place of step {new.step}. Move away what it should not.")
        self._told_of.update(folder.name for folder in later)

    def _mark(self, folder: StepFolder, mark: str) -> None:
        if folder.marks.isdisjoint([mark, ABANDONED]):
            storage, name = folder.place_of(mark)
            storage.write_bytes(name, b"")
            folder.marks.add(mark)

    def _take_back(self, folder: StepFolder) -> None:
        for storage, name in map(folder.place_of, MARKS):
            storage.remove([name])

    def _tell_of(self, folders: Sequence[StepFolder], remark: str) -> None:
        untold = [folder.name for folder in folders if folder.name not in self._told_of]
        self._told_of.update(untold)
        if untold:
            self.notes.append(f"{self.root.path()} also holds {listing(untold, 3)}, {remark}")

    @contextlib.contextmanager
    def _failure_as_note(self) -> Iterator[None]:
        try:
            yield
        except TakenOverError:
            raise
        except (OSError, CheckpointError) as error:
            with contextlib.suppress(OSError):
                self.claim.require_held()  # a later job may have deleted the same
            self._is_tidy = False
            self.notes.append(
                f"Older checkpoints in {self.root.path()} could not be removed: {error}. The next save tries again."
            )


def _real_path(folder: Storage) -> Path:
    """For a storage that has links."""
    return Path(os.path.realpath(folder.path().rpartition("://")[2]))


def _is_ours(name: str) -> bool:
    is_passing = name in (MANIFEST + PARTIAL, *MARKS) or name.startswith(SEEN_BY)
    return is_passing or name in names.CONFIG_FILES or RANK_FILE.fullmatch(name) is not None


@contextlib.contextmanager
def _unless_full() -> Iterator[None]:
    """A disk that has no room even for a mark must still be freed."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
