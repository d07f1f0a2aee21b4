"""Which steps stay in a run's folder. Nothing else calls `delete_step`, and this is the rule:

A save deletes what unfinished saves have left. With `keep=N` it also deletes checkpoints of its own run, up to
its own step, that are not spared and are among neither the N newest nor the N newest good ones. It deletes
nothing else, nothing that a link in the folder leads to, and nothing once another job has taken over.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from distgroups.base.errors import CheckpointError
from distgroups.base.text import listing, name_list
from distgroups.checkpoint.format.run_manifest import ABANDONED, MARKS, REPLACED, SEEN_BY, STEP_FOLDER
from distgroups.checkpoint.running.deleting import delete_step
from distgroups.checkpoint.running.disks import Disk
from distgroups.checkpoint.storage.claims import Claim, TakenOverError
from distgroups.checkpoint.storage.interface import NEVER, Listing, Storage, explained
from distgroups.checkpoint.stored import steps
from distgroups.checkpoint.stored.steps import StepFolder
from distgroups.ranks.collectives import Ranks


class _Survey(NamedTuple):
    """One listing of the run's folder. The claim is checked after it, so it shows nothing of a later job's."""

    root: Listing
    folders: list[StepFolder]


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
        self._last_good: StepFolder | None = None  # with its manifest read, since it may be deleted
        self._resumed: StepFolder | None = None  # until a save has gone on from it
        self._is_rollback = False  # whether that save abandons the later ones
        self._staying: set[str] = set()  # whatever is saved next, so they need not be looked into at every save
        self._sighted: set[str] = set()  # those that were no leftovers
        self._told_of: set[str] = set()
        self._hurry = threading.Event()
        self._is_tidy = False  # whether the last save has deleted all that it meant to

    def after_resume(self, folder: StepFolder, folders: Sequence[StepFolder], is_rollback: bool, ranks: Ranks) -> None:
        """Collective. The first rank has chosen `folder` among `folders`."""
        spared: list[int] = []
        with ranks.fail_at_next_collective(long_running=True), explained("read", self.root):
            if ranks.is_first:
                spared = [step for one in [folder, *_newest_after(folder, folders)] for step in one.manifest.spared]
        self.spared = self.spared.union(ranks.broadcast(spared))
        self._last, self._last_good = folder.name, folder
        self._resumed, self._is_rollback = folder, is_rollback
        self._staying.clear()
        self._sighted.clear()
        self._is_tidy = False

    def before_save(self, disk: Disk, ranks: Ranks, makes_room: bool) -> None:
        """Check the claim. If it `makes_room`, delete what the last save did not get to.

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
        if makes_room and not (self._is_tidy and disk.is_shared_by_all):
            self._tidy(disk, ranks, NEVER)
        self._is_tidy = False

    def after_save(self, new: StepFolder, disk: Disk, ranks: Ranks) -> None:
        """Collective. `new` is whole."""
        survey = None
        with ranks.fail_at_next_collective(long_running=True), self._failure_as_note():
            if ranks.is_first:
                survey = self._put_in_front(new)
        self._last = new.name
        self._is_tidy = True
        self._tidy(disk, ranks, self._hurry, survey)
        self._is_tidy &= not self._hurry.is_set()
        ranks.barrier()

    @contextlib.contextmanager
    def hurried(self) -> Iterator[None]:
        """For the training thread to wait in. The save in flight leaves its deleting to the next one."""
        self._hurry.set()
        try:
            yield
        finally:
            self._hurry.clear()

    def discard(self, failed: StepFolder) -> None:
        """Delete this job's own failed save. If that looks whole, a job that has taken over may be resting on it."""
        with contextlib.suppress(OSError, CheckpointError):  # the save's error is the one to show
            if not failed.is_finished or self.claim.is_held():
                delete_step(self.root, failed, NEVER)

    def _survey(self, known: StepFolder | None = None) -> _Survey:
        listed = self.root.listing()
        folders = steps.step_folders(self.root, listed)
        return _Survey(listed, [known if known is not None and one.name == known.name else one for one in folders])

    def _tidy(self, disk: Disk, ranks: Ranks, stop: threading.Event, survey: _Survey | None = None) -> None:
        """The first rank's disk comes last, so that after a kill or a stop it still shows what is to go."""
        outdated = None
        with ranks.fail_at_next_collective(long_running=True), self._failure_as_note():
            if ranks.is_first:
                survey = survey or self._survey()
                outdated = self._outdated(survey)
        if not disk.is_shared_by_all:
            outdated_names = ranks.broadcast([folder.name for folder in outdated or ()])
            with ranks.fail_at_next_collective(long_running=True), self._failure_as_note():
                if ranks.rank == disk.first_rank and not ranks.is_first:
                    own = self._survey()
                    leftovers = [folder for folder in self._unsettled(own.folders) if folder.is_leftover]
                    named = [StepFolder.in_run(self.root, name) for name in outdated_names]
                    self._delete_all(leftovers + named, own, stop)
            if ranks.reduce(stop.is_set(), lambda by_rank: any(by_rank.values())):
                return
        with ranks.fail_at_next_collective(long_running=True), self._failure_as_note():
            if survey is not None and outdated is not None:
                self._delete_all(outdated, survey, stop)

    def _unsettled(self, folders: Sequence[StepFolder]) -> list[StepFolder]:
        """Those to look into. While there are no more than `keep`, that is once for each."""
        has_room = self.keep is None or len(folders) <= self.keep
        settled = self._staying | self._sighted if has_room else self._staying
        unsettled = [folder for folder in folders if folder.name not in settled]
        self._sighted.update(folder.name for folder in unsettled if not folder.is_leftover)
        return unsettled

    def _outdated(self, survey: _Survey) -> list[StepFolder]:
        folders = self._unsettled(survey.folders)
        leftovers = [folder for folder in folders if folder.is_leftover]
        last = next((folder for folder in survey.folders if folder.name == self._last), None)
        if self.keep is None or last is None or not last.is_whole:
            return leftovers
        earlier = [one.skimmed() for one in folders if one.step <= last.step and one != last]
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
        linked = self._linked_paths(survey.root)
        return leftovers + [folder for folder in outdated if not linked or _real_path(folder.storage) not in linked]

    def _linked_paths(self, listed: Listing) -> set[Path]:
        """What links such as `best` lead to, or into."""
        links = itertools.filterfalse(STEP_FOLDER.fullmatch, listed.links)
        targets = [_real_path(self.root.subfolder(name)) for name in links]
        return {path for target in targets for path in (target, *target.parents)}

    def _delete_all(self, folders: Sequence[StepFolder], survey: _Survey, stop: threading.Event) -> None:
        self.claim.require_held()
        self.root.remove([name for name in survey.root.files if name.startswith(f".{SEEN_BY}")])
        for folder in itertools.takewhile(lambda folder: not stop.is_set(), folders):
            if delete_step(self.root, folder, stop):
                self._staying.add(folder.name)
            self.claim.require_held()

    def _put_in_front(self, new: StepFolder) -> _Survey:
        """Abandon what `new` replaces, oldest first, so that a kill leaves the restart no step from the middle."""
        is_good = self._judge(new)
        survey = self._survey(new)
        self.claim.require_held()
        start = self._resumed
        if start is not None and start.is_abandoned:
            self._take_back(start)
        for folder in reversed(survey.folders):
            is_replaced = folder.step == new.step and is_good
            is_undone = start is not None and self._is_rollback and folder.step > start.step
            if (is_replaced or is_undone) and folder.name != new.name and folder.is_finished:
                is_reserve = not is_undone and folder.run_id == new.run_id and not folder.not_finite.all_keys
                self._mark(folder, REPLACED if is_reserve else ABANDONED)
        self._resumed = None
        self._tell_of_later(new, survey.folders)
        return survey

    def _judge(self, new: StepFolder) -> bool:
        """Whether it is good, with a note on NaN and on new inf."""
        reason = steps.divergence(new, self._last_good or new)
        if reason is not None:
            self.notes.append(f"At step {new.step}, {reason} It is saved, but counts as no good checkpoint.")
            return False
        if new.manifest.nan_keys:
            nan_names = name_list(key.partition("/")[2] for key in new.manifest.nan_keys)
            self.notes.append(f"At step {new.step}, {nan_names} hold NaN, as they have since the run's first save.")
        self._last_good = new
        return True

    def _tell_of_later(self, new: StepFolder, folders: Sequence[StepFolder]) -> None:
        known = self.damaged | self._told_of
        later = [folder.skimmed() for folder in folders if folder.step > new.step and folder.name not in known]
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


def _newest_after(resumed: StepFolder, folders: Sequence[StepFolder]) -> list[StepFolder]:
    """The copies of its run's last step that has a sound manifest, if the resume has passed over that step."""
    later = [one for one in folders if one.step >= resumed.step and one.name != resumed.name]
    in_line = (one for one in later if not one.is_abandoned and one.run_id == resumed.run_id)
    return next((list(copies) for _, copies in itertools.groupby(in_line, key=lambda one: one.step)), [])


def _real_path(folder: Storage) -> Path:
    """For a storage that has links."""
    return Path(os.path.realpath(folder.path().rpartition("://")[2]))
