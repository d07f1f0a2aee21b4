"""Choose the checkpoint to resume from, check all of it, and only then change the run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from distgroups.base.errors import CheckpointError, DamagedCheckpointError, warn
from distgroups.base.text import bullets, listing, name_list
from distgroups.checkpoint.format import run_manifest, values
from distgroups.checkpoint.loading.group_options import Winner
from distgroups.checkpoint.loading.load import apply_load, check_load
from distgroups.checkpoint.loading.plan import LoadPlan
from distgroups.checkpoint.running.host_buffer import HostBuffer
from distgroups.checkpoint.running.other_checkpoints import refuse_other_checkpoints
from distgroups.checkpoint.running.own_state import OwnState
from distgroups.checkpoint.running.read_back import read_back
from distgroups.checkpoint.running.retention import Retention
from distgroups.checkpoint.state.job import Job
from distgroups.checkpoint.state.objects import RunObjects, title_of
from distgroups.checkpoint.storage.interface import Storage, explained
from distgroups.checkpoint.stored import steps
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.checkpoint.stored.rank_files import RankFiles
from distgroups.checkpoint.stored.steps import StepFolder
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.layout import Layout

_Checked = TypeVar("_Checked")


class ResumeOptions(NamedTuple):
    step: int | None = None  # if it is given, no other will do
    strict: bool = True
    options: Winner = "auto"
    buffers: Mapping[str, HostBuffer] = {}  # by the prefix of each model, memory that its tensors may be read into


def resume_newest(
    retention: Retention, wanted: ResumeOptions, job: Job, layout: Layout, objects: RunObjects, ranks: Ranks
) -> StepFolder | None:
    """Collective. Returns the one that it took, or None if the run has no checkpoint."""

    def check(folder: StepFolder) -> Restore:
        return Restore(folder, wanted, job, layout, objects, ranks)

    folders = _listed_by_first(retention.root, ranks)
    restore = _newest_to_pass(check, retention.root, folders, wanted.step, retention.damaged, ranks)
    if restore is None:
        return None
    with restore:
        dropped = restore.dropped_state()
        if dropped and wanted.strict:
            raise CheckpointError(
                f"{restore.folder.storage.path()} has state that this run would drop:{bullets(dropped)}"
                "Nothing was loaded. To go on without it, pass strict=False."
            )
        restore.apply()
    with ranks.fail_together():  # a warning may be set to raise
        if ranks.is_first:
            restore.warn_of_what_is_lost(dropped)
    retention.after_resume(restore.folder, folders, is_rollback=wanted.step is not None, ranks=ranks)
    return restore.folder


def newest_extra(root: Storage, ranks: Ranks) -> dict[str, Any] | None:
    """Collective. The `extra` of the newest that passes its digests, for a framework that has no model yet."""

    def check(folder: StepFolder) -> dict[str, Any]:
        read_back(folder, ranks)
        return folder.manifest.model.extra

    return _newest_to_pass(check, root, _listed_by_first(root, ranks), None, set(), ranks)


def _listed_by_first(root: Storage, ranks: Ranks) -> list[StepFolder]:
    """Empty on the other ranks. A collective must follow."""
    with ranks.fail_at_next_collective(long_running=True), explained("read", root):
        return steps.step_folders(root) if ranks.is_first else []


def _newest_to_pass(
    check: Callable[[StepFolder], _Checked],
    root: Storage,
    folders: list[StepFolder],
    step: int | None,
    damaged: set[str],
    ranks: Ranks,
) -> _Checked | None:
    """Collective. The first rank proposes folders until all have passed one. Those that fail join `damaged`."""
    remaining = steps.candidates(folders, step)
    passed_over: list[str] = []
    while True:
        with ranks.fail_at_next_collective(long_running=True), explained("read", root):
            proposed = steps.first_to_take(remaining, passed_over)
        name, passed_over = ranks.broadcast([None if proposed is None else proposed.name, passed_over])
        if name is None:
            _require_nothing_to_resume(root, step, passed_over, ranks)
            return None
        folder = proposed or StepFolder.in_run(root, name)
        try:
            checked = check(folder)
        except DamagedCheckpointError as error:
            damaged.add(name)
            passed_over.append(f"step {folder.step}: {error}")
            continue
        damaged.discard(name)
        if passed_over:
            with ranks.fail_together():  # a warning may be set to raise
                if ranks.is_first:
                    steps.warn_of_passed_over(folder, passed_over)
        return checked


def _require_nothing_to_resume(root: Storage, step: int | None, passed_over: list[str], ranks: Ranks) -> None:
    """Collective. A run whose checkpoints cannot be read must not start again from 0 as if it had none."""
    if passed_over:
        remedy = "To start afresh, move them away." if step is None else "Move it away, or resume from another step."
        raise CheckpointError(f"The run in {root.path()} cannot be resumed:{bullets(passed_over)}{remedy}")
    if step is not None:
        raise CheckpointError(f"{root.path()} has no checkpoint of step {step}. steps() lists those that it has.")
    with ranks.fail_at_next_collective(long_running=True), explained("read", root):
        if ranks.is_first:
            refuse_other_checkpoints(root)
        own = [folder.name for folder in steps.step_folders(root) if ranks.is_first or folder.is_finished]
    if ranks.reduce(own, _are_only_elsewhere):
        raise CheckpointError(
            f"Other nodes have checkpoints in {root.path()}, and the node of rank {ranks.members[0]} has none. Resume "
            "with each rank on the node that it was on, or copy all the nodes' files into one shared folder."
        )


def _are_only_elsewhere(names_by_rank: dict[int, list[str]]) -> bool:
    at_first = set(names_by_rank[min(names_by_rank)])
    return any(not at_first.issuperset(names) for names in names_by_rank.values())


class Restore(contextlib.AbstractContextManager["Restore"]):
    """A checkpoint that has been checked against the run. Making one is collective, and changes nothing."""

    def __init__(
        self, folder: StepFolder, wanted: ResumeOptions, job: Job, layout: Layout, objects: RunObjects, ranks: Ranks
    ) -> None:
        self.folder = folder
        self._objects = objects
        self._ranks = ranks
        with contextlib.ExitStack() as open_files:
            with ranks.fail_together(long_running=True):  # what follows runs the user's code, which may be collective
                self._files = open_files.enter_context(RankFiles(folder))
                if len(folder.manifest.files) == ranks.size:  # at a URL, all ranks then wait for this at one time
                    self._files.own_file(ranks.members.index(ranks.rank))
            self._plans = self._check_models(job, layout, wanted)
            self._own = OwnState(self._files, objects, ranks)
            with ranks.fail_together(long_running=True):
                self._unclaimed = self._unclaimed_objects()
            open_files.pop_all()

    def __exit__(self, *details: object) -> None:
        self._files.close()

    def _check_models(self, job: Job, layout: Layout, wanted: ResumeOptions) -> dict[str, LoadPlan]:
        """By the prefix of each model's keys."""
        files = self._files

        def check(prefix: str, its_job: Job, checkpoint: Checkpoint) -> LoadPlan:
            allocate = wanted.buffers[prefix].allocate if prefix in wanted.buffers else None
            return check_load(
                its_job, checkpoint, layout, self._ranks, wanted.strict, wanted.options, allocate=allocate
            )

        plans = {run_manifest.WEIGHTS: check(run_manifest.WEIGHTS, job, Checkpoint.of_run(files))}
        for name, other in self._objects.models.items():
            if name in files.manifest.other_models:
                prefix = run_manifest.model_prefix(name)
                plans[prefix] = check(prefix, other, Checkpoint.of_run(files, name))
        return plans

    def _unclaimed_objects(self) -> list[str]:
        """Those that are not in `state=`, but for any whose state was empty, as that of most Lightning callbacks is."""
        files = self._files
        unclaimed = [name for name in files.manifest.users_objects if name not in self._objects.by_name]
        first_files_objects = files.own_file(files.first_file_here()).record.objects if unclaimed else {}
        empty = values.encode({})
        return [
            name for name in unclaimed if name not in files.manifest.alike or first_files_objects.get(name) != empty
        ]

    def dropped_state(self) -> list[str]:
        """Collective. What is saved and that no rank would take, each with its remedy."""
        manifest, plan = self._files.manifest, self._plans[run_manifest.WEIGHTS]
        dropped = [f"{name}: pass it in state=" for name in self._unclaimed]
        models = [title_of(name) for name in manifest.other_models if name not in self._objects.models]
        dropped += [f"the model {name}: pass it in state=" for name in models]
        if manifest.model.schedulers and not plan.schedule_updates:
            dropped.append("the scheduler's: pass scheduler=")
        if manifest.model.optimizer is not None and plan.optimizer is None:
            dropped.append("the optimizer's: pass optimizer=")
        if manifest.model.optimizer is not None and plan.optimizer is not None:
            with_state = [name for name in plan.optimizer.dropped if manifest.model.optimizer.state[name].fields]
            if with_state:
                dropped.append(f"the optimizer's of {name_list(with_state)}: add them to it before you resume")
        unexpected = [name for its_plan in self._plans.values() for name in its_plan.unexpected]
        if unexpected:
            dropped.append(f"{name_list(unexpected)}: the model has no such names")
        return self._ranks.reduce(dropped, _on_all_ranks)

    def apply(self) -> None:
        """Collective."""
        first, *others = self._plans.values()
        apply_load(first, self._ranks)
        try:
            for plan in others:
                apply_load(plan, self._ranks)
            with self._ranks.fail_together(long_running=True):
                self._own.apply()
        except CheckpointError as error:
            raise CheckpointError(f"{error} The model and its optimizer have been loaded already.") from error

    def warn_of_what_is_lost(self, dropped: list[str]) -> None:
        manifest, title = self._files.manifest, self._files.title
        state = self._plans[run_manifest.WEIGHTS].optimizer
        saved = [*manifest.objects, *map(title_of, manifest.other_models)]
        given = [name for name, kept in self._objects.by_name.items() if kept.is_users]
        given += map(title_of, self._objects.models)
        new = [name for name in given if name not in saved] + ([] if state is None else state.fresh)
        new += [name for plan in self._plans.values() for name in plan.missing]
        if new:
            warn(f"{title} has no state for {name_list(new)}, so that starts afresh.")
        if dropped:
            warn(f"With strict=False, this state of {title} is dropped:{bullets(dropped).rstrip()}")
        if self._own.from_lowest_rank:
            warn(f"In {title}, {listing(self._own.from_lowest_rank)} differ by rank. All get the lowest rank's.")
        if not self._own.has_same_ranks:
            lost = [name for name in self._objects.by_name if name in saved and name not in self._own.restored]
            warn(
                f"{title} was saved by {len(manifest.files)} ranks and is resumed by {self._ranks.size}, so what each "
                f"rank had for itself cannot carry over, and stays as it is now: {listing(lost, 20)}. "
                "Set the data's position from the step."
            )


def _on_all_ranks(lists: Mapping[int, list[str]]) -> list[str]:
    common = set.intersection(*map(set, lists.values()))
    return [one for one in lists[min(lists)] if one in common]
