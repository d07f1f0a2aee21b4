"""`Checkpoints`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from distgroups.backends.libraries.torch_internals import around_resumed_iterators, open_ranks
from distgroups.base.arguments import require_counts
from distgroups.base.collector import gc_paused
from distgroups.base.errors import CheckpointError, ConfigError, DamagedCheckpointError, warn
from distgroups.base.patches import Patches
from distgroups.catalog import Catalog
from distgroups.checkpoint.format import values
from distgroups.checkpoint.loading.group_options import Winner
from distgroups.checkpoint.running.background import BackgroundSave
from distgroups.checkpoint.running.resuming import Restore, ResumeOptions, resume_newest
from distgroups.checkpoint.running.retention import Retention
from distgroups.checkpoint.running.signals import HeldSignals
from distgroups.checkpoint.running.snapshot import Snapshot, Snapshots
from distgroups.checkpoint.running.writing import Writer
from distgroups.checkpoint.saving import extra_data
from distgroups.checkpoint.state.job import Job
from distgroups.checkpoint.state.objects import RunObjects
from distgroups.checkpoint.storage.interface import explained
from distgroups.checkpoint.storage.locations import Location, absolute, storage_at
from distgroups.checkpoint.stored.steps import StepFolder, candidates, first_to_take, step_folders
from distgroups.planning import Plan, catalog_of
from distgroups.ranks.collectives import Ranks, require_timeout
from distgroups.ranks.patience import Patience
from distgroups.sharding.layout import Layout, resolve_layout


class Checkpoints:
    """The checkpoints of one run, which are written in the background and hold its whole state.

    Make it on every rank, once the model is wrapped. Its first save takes the folder over from any other job.

    Args:
        root: A path or a URL. It may be each node's own disk.
        optimizer, scheduler, layout, trainable_only, timeout: As for `save`.
        state: Further objects by name: models, generators, and anything with `state_dict` and `load_state_dict`.
            Random state, and DeepSpeed's and accelerate's loss scales, are kept without being named.
        keep: How many checkpoints to keep. By default, all.
        signals: Those that `save_if_signalled` answers, such as `signal.SIGTERM`. They are caught inside the block.

    Attributes:
        extra: What `save` was given at the step that was resumed, with the step added. Empty until then.

    Example:
        >>> with dg.Checkpoints("run", plan, model, optimizer, keep=2) as run:  # or "s3://bucket/run"
        ...     for step in range(run.resume(), 3):
        ...         model(torch.tensor([step])).sum().backward()
        ...         optimizer.step()
        ...         optimizer.zero_grad()
        ...         run.save(step + 1)
        >>> run.steps()
        [2, 3]
    """

    def __init__(
        self,
        root: Location,
        plan: Plan | Catalog,
        model: nn.Module,
        optimizer: Any = None,
        *,
        scheduler: Any = None,
        state: Mapping[str, Any] | None = None,
        keep: int | None = None,
        layout: Layout | None = None,
        signals: int | Iterable[int] = (),
        trainable_only: bool = False,
        timeout: float | None = None,
    ) -> None:
        if keep is not None:
            require_counts(keep=keep)
        if timeout is not None:
            require_timeout(timeout)
        catalog_of(plan)  # refuses anything else now, and not at the first save
        self.extra: dict[str, Any] = {}
        self._root = storage_at(absolute(root))
        self._retention = Retention(self._root, keep)
        self._timeout = timeout
        self._signals = HeldSignals(signals)
        self._job = Job(plan, model, optimizer, scheduler)
        self._layout = resolve_layout(layout)
        self._objects = RunObjects(state, model, optimizer)
        self._snapshots = Snapshots(self._job, self._objects, self._layout, trainable_only, self._root)
        self._patches = Patches()
        self._in_flight: BackgroundSave | None = None
        self._first_save_id: str | None = None
        self._run_id: str | None = None
        self._is_known_to_be_resumable = False
        self._step_saved_since_training: int | None = None
        self._last_extra: Any = None  # encoded

    def __enter__(self) -> Checkpoints:
        self._signals.hold(self._patches)
        return self

    def __exit__(self, error_class: type[BaseException] | None, *details: object) -> None:
        with self._patches:
            try:
                self.wait()
            except Exception as error:
                if error_class is None:
                    raise
                warn(f"The save that was in flight has failed too: {error}")
            finally:
                if self._in_flight is None:
                    self._snapshots.release()

    def resume(self, step: int | None = None, *, strict: bool = True, options: Winner = "auto") -> int:
        """Restore the newest whole checkpoint and return its step, or 0 if there is none. Collective.

        A damaged one is passed over with a warning, and so is one with NaN or inf that an older one lacks. If none
        is left, it raises. With `step`, it restores that one or raises, and the next save abandons all later steps.

        Args:
            strict: If False, saved state that this run has no place for is dropped, and names need not match.
            options: Whose group options win, as for `load`.

        Example:
            for step in range(run.resume(), total):
                train_one_step()
        """
        self._join()
        ranks = self._open_ranks("resume")
        with ranks.fail_at_next_collective():
            self._give_notes()
            step = None if step is None else _as_step(step)
        ranks.require_same([step, bool(strict), list(self._objects.models)])
        self._step_saved_since_training = None
        folder = resume_newest(
            self._retention,
            ResumeOptions(step, strict, options, self._snapshots.buffers),
            self._job,
            self._layout,
            self._objects,
            ranks,
        )
        if folder is None:
            return 0
        self.extra = folder.manifest.model.extra
        self._run_id = folder.manifest.run_id
        # An unbroken run made its iterators long ago, so making them anew must not move the generators on.
        preserved = functools.partial(self._objects.random.preserved, self._objects.generators)
        around_resumed_iterators(self._patches, preserved)
        return self.extra["step"]

    def save(self, step: int, extra: Mapping[str, Any] | None = None) -> None:
        """Copy the state to the host, and write it in the background. Collective. Call it between two steps.

        It first waits for the save before it, and raises that one's failure. `extra` is as for `distgroups.save`,
        and the first rank's is stored.

        Example:
            run.save(step + 1, extra={"loss": loss.item()})
        """
        self._save(step, extra, makes_room=True)

    def _save(self, step: int, extra: Mapping[str, Any] | None, makes_room: bool) -> None:
        """If it `makes_room`, it first deletes what earlier saves have left."""
        self._join()
        ranks = self._open_ranks("save")
        snapshot, extra = self._take_snapshot(step, extra, ranks)
        # Under a name of its own, so that its exchanges mix with neither the training thread's nor another run's.
        self._first_save_id = self._first_save_id or snapshot.save_id
        background_ranks = self._open_ranks(f"save (background {self._first_save_id})")
        self._run_id = self._run_id or snapshot.save_id
        writer = Writer(snapshot, extra, self._run_id, self._retention, background_ranks)
        if snapshot.disk.is_shared_by_all or self._is_known_to_be_resumable:
            self._in_flight = BackgroundSave([functools.partial(writer.write, makes_room), writer.remove_outdated])
        else:
            writer.write(makes_room)
            self._require_resumable(writer, ranks)
            self._in_flight = BackgroundSave([writer.remove_outdated])
        self._step_saved_since_training, self._last_extra = snapshot.step, values.encode(extra)

    @gc_paused()
    def _take_snapshot(
        self, step: int, extra: Mapping[str, Any] | None, ranks: Ranks
    ) -> tuple[Snapshot, dict[str, Any]]:
        """Returns the snapshot, and a copy of `extra` on the host that has the step."""
        with ranks.fail_at_next_collective():
            live = self._snapshots.describe()
            self._give_notes()
            step = _as_step(step)
            extra_data.require_storable(extra or {})
            copied = values.decode(values.encode({**(extra or {}), "step": step}))
        # The claim comes first. An earlier job could otherwise delete the files by which the ranks find their disks.
        if self._first_save_id is None:
            with ranks.fail_at_next_collective(long_running=True), explained("save to", self._root):
                if ranks.is_first:
                    self._retention.claim.take()
        return self._snapshots.take(live, step, ranks), copied

    def spare(self, steps: Iterable[int]) -> None:
        """Have `keep` leave these steps alone, in place of those that it spared before.

        Only the first rank's call matters. The next save stores them, and `resume` restores them.

        Example:
            run.spare([best_step])
        """
        if not isinstance(steps, Iterable):
            raise ConfigError(f"spare takes a list of steps, not {steps!r}.")
        self._retention.spared = frozenset(map(_as_step, steps))

    def save_if_signalled(self, step: int, extra: Mapping[str, Any] | None = None) -> bool:
        """Call it after every step. If any rank has had one of `signals`, all save, wait, and return True.

        It costs an all-reduce of two numbers. It also raises the failure of a save, as soon as that is known.
        `extra` is as for `save`.

        Example:
            if run.save_if_signalled(step + 1):
                break
        """
        if not self._signals.is_holding:
            raise ConfigError("save_if_signalled works inside `with Checkpoints(..., signals=signal.SIGTERM)`.")
        is_signalled = self._signals.received is not None
        has_failed = self._in_flight is not None and self._in_flight.error is not None
        ranks = self._open_ranks("save")
        signalled_ranks, failed_ranks = ranks.all_reduce_sum([is_signalled, has_failed], self._objects.device)
        if not signalled_ranks and not failed_ranks:
            self._step_saved_since_training = None  # the caller goes on to train
            return False
        with ranks.fail_at_next_collective():
            extra_data.require_storable(extra or {})
            has_new_extra = extra is not None and values.encode({**extra, "step": step}) != self._last_extra
        if ranks.broadcast(has_new_extra) or step != self._step_saved_since_training:
            self._save_urgently(step, extra)
        self.wait()
        self._signals.is_answered = True
        return True

    def _save_urgently(self, step: int, extra: Mapping[str, Any] | None) -> None:
        """The job is about to be killed, so nothing is deleted first, unless the save fails without that room."""
        with self._retention.hurried():
            self._join()
        try:
            self._save(step, extra, makes_room=False)
            self._join()
        except CheckpointError:
            self.save(step, extra)

    def wait(self) -> None:
        """Wait for the save in flight. If it has failed, this raises on every rank, once.

        Example:
            run.save(step)
            run.wait()  # the checkpoint is whole
        """
        self._join()
        self._give_notes()

    def steps(self) -> list[int]:
        """Those of the whole checkpoints, oldest first. It does not wait, and one rank may call it alone.

        Example:
            run.steps()  # [500, 1000, 1500]
        """
        with Patience(self._timeout).applied(), explained("read", self._root):
            return sorted({folder.step for folder in self._sound_folders() if folder.skimmed().is_whole})

    def path(self, step: int | None = None) -> str:
        """The folder of a step, or of the newest good one, for `load`, `digest` and the commands. It does not wait.

        Example:
            dg.load(plan, other_model, run.path(500))
        """
        with Patience(self._timeout).applied(), explained("read", self._root):
            folder = first_to_take(candidates(self._sound_folders(), step), [])
        if folder is None:
            of_step = "" if step is None else f" of step {step}"
            raise CheckpointError(f"{self._root.path()} has no whole checkpoint{of_step}.")
        return folder.storage.path()

    def _join(self) -> None:
        in_flight = self._in_flight
        if in_flight is None:
            return
        in_flight.join()
        self._in_flight = None
        if in_flight.error is not None:
            self._step_saved_since_training = None
            raise in_flight.error

    def _give_notes(self) -> None:
        """Give the warnings that the save's thread has left. This may raise, on the first rank of a disk alone."""
        while self._retention.notes:
            warn(self._retention.notes.pop(0))

    def _sound_folders(self) -> list[StepFolder]:
        """The steps' folders, but for those in which a resume has found damage."""
        return [folder for folder in step_folders(self._root) if folder.name not in self._retention.damaged]

    def _open_ranks(self, operation: str) -> Ranks:
        return open_ranks(f"Checkpoints.{operation}", self._layout.group, self._timeout)

    def _require_resumable(self, writer: Writer, ranks: Ranks) -> None:
        """On nodes' own disks, the first save tries all of a resume that changes nothing."""
        try:
            with Restore(
                writer.folder, ResumeOptions(), self._job._replace(scheduler=None), self._layout, self._objects, ranks
            ):
                self._is_known_to_be_resumable = True
        except DamagedCheckpointError as error:
            writer.discard()
            raise CheckpointError(
                f"The nodes do not share {self._root.path()}, and some would need pieces that only others have, so "
                "this run could not be resumed. Save to a folder that all nodes share, or to an object store."
            ) from error


def _as_step(step: Any) -> int:
    if isinstance(step, bool) or not hasattr(step, "__index__") or operator.index(step) < 0:
        raise ConfigError(f"step is a whole number from 0, not {step!r}.")
    return operator.index(step)
