"""One process of a run: put the hooks in, record the steps, leave the record, and end."""

from __future__ import annotations

import atexit
import contextlib
import functools
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from distgroups.backends.hooks import loaders, one_rank, randomness, writers
from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.backends.hooks.training_events import Action
from distgroups.backends.libraries.torch_internals import open_ranks
from distgroups.base.errors import DistgroupsError
from distgroups.base.patches import Patches
from distgroups.comparing import draws, samples
from distgroups.comparing.earlier_saves import protect_earlier_saves
from distgroups.comparing.recording import Recording
from distgroups.comparing.scratch import Scratch
from distgroups.comparing.settings import (
    SECONDS_TO_BE_ENDED,
    VARIABLE,
    Alone,
    CannotCompareError,
    Process,
    RunFolder,
    RunSettings,
    process_name,
    write_json,
)
from distgroups.comparing.totals import has_all_parts, leave_part
from distgroups.watching.models import remember_modules_before_freezing

_PATIENCE = 120.0  # seconds that a rank waits for the others to reach the last step
_POLL_SECONDS = 0.1
_MOST_SERVED = 4096  # batches in one step of the reference


def arm() -> None:
    """Launchers and workers are armed too, and never record a step."""
    settings = RunSettings.read(Path(os.environ[VARIABLE]))
    RecordedProcess(settings, functools.partial(_wait_to_be_ended, RunFolder(settings.folder)))


def _wait_to_be_ended(folder: RunFolder) -> NoReturn:
    """The command ends all that it has started, so that neither a `finally` nor a shell's next line runs.

    Either might save, upload or delete a checkpoint. A rank on another machine ends itself, as if it had failed.
    """
    try:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        mark = folder.waiting / process_name(os.getpid())
        mark.touch()
        deadline = time.monotonic() + SECONDS_TO_BE_ENDED
        while not folder.may_end.exists() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if folder.may_end.exists():
            mark.unlink()
    finally:
        os._exit(1)


def _named(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).partition(os.linesep)[0].rstrip('.')}"


class RecordedProcess:
    """`end` does not return. It is called once the steps are recorded, or cannot be.

    The files are guarded already, by `sitecustomize`.
    """

    def __init__(self, settings: RunSettings, end: Callable[[], NoReturn]) -> None:
        self._settings = settings
        self._end = end
        self._folder = RunFolder(settings.folder)
        self._started = Process([sys.executable, *sys.orig_argv[1:]], os.getcwd(), dict(os.environ))
        self._accumulation = 1
        self._is_finished = False
        self._has_own_batch = False  # the reference's latest is not one of the job's
        self._patches = patches = Patches()
        self._hooks = hooks = QuietHooks(patches, self._on_error, self._on_capture)
        self._wait_for_saves: Callable[[], None] = lambda: None

        if settings.may_save:
            self._wait_for_saves = writers.follow_background_saves(patches)
            protect_earlier_saves(patches, settings.started_at, self._on_error)
        else:
            scratch = Scratch(self._folder.scratch, settings.started_at)
            writers.hold_back_writers(patches, scratch)
            hooks.surround(torch.autograd, "backward", before=lambda *args, **kwargs: scratch.note_training())
        if settings.is_altered:
            # By rank, so that ranks of a script that forgets to seed still differ.
            draws.seed_process(int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0"))))
            randomness.turn_dropout_off(hooks)
            if not settings.leaves_samples:
                loaders.seed_each_sample(patches, draws.seeded_for_sample)
        self._recording = recording = Recording(settings, hooks, self._on_step_ended)
        randomness.hear_own_generators(hooks, recording.draws.draws_from)
        remember_modules_before_freezing(hooks)
        hooks.surround(dist, "destroy_process_group", before=self._on_leaving_group)
        atexit.register(self._on_exit)
        patches.on_undo(lambda: atexit.unregister(self._on_exit))
        if settings.alone is None:
            self._hear_samples()
        else:
            self._run_alone(settings.alone)

    def finish_quietly(self) -> None:
        """Collective. Leave the record of the steps so far, since the script has ended."""
        self._hooks.quiet(self._finish)()

    def _finish(self) -> None:
        self._recording.end_step()
        if self._is_finished or not self._recording.record.steps:
            return
        self._is_finished = True
        if has_all_parts(self._folder.parts):
            raise CannotCompareError("The command trains more than once. Compare each of its jobs by itself.")
        record, ranks = self._recording.record, open_ranks("compare", None, _PATIENCE)
        if ranks.size < int(os.environ.get("WORLD_SIZE", 1)):
            raise CannotCompareError(
                "The ranks have no process group, so each trains by itself. "
                "On a CPU, accelerate does that unless it is helped: see distgroups.create_accelerator."
            )
        counts = ranks.reduce(len(record.steps), lambda counts: sorted(set(counts.values())))
        if len(counts) > 1:
            raise CannotCompareError(f"Some ranks took only {min(counts)} steps. Pass --steps {min(counts)}.")
        record.ranks = ranks.size
        if self._settings.leaves_samples:
            self._leave_samples(ranks.rank)
        with ranks.fail_together():
            self._wait_for_saves()
        leave_part(self._folder.parts, record, self._recording.terms, ranks, self._recording.device)
        if ranks.size > 1:
            dist.barrier()  # the first rank may host the store, which the others are still reading

    def _hear_samples(self) -> None:
        recording = self._recording

        def delivered(reading: loaders.Reading, notes: list[samples.Note], data: Any) -> None:
            recording.begin_step()
            recording.did(Action.FETCH)
            recording.samples.delivered(reading, notes, data)

        take_note = functools.partial(
            samples.take_note, self._folder.samples if self._settings.leaves_samples else None
        )
        loaders.Loaders(self._patches, recording.draws.loading).hear(take_note, self._hooks.quiet(delivered))
        one_rank.hear_accumulation(self._hooks, self._on_accumulation)

    def _run_alone(self, alone: Alone) -> None:
        recording, feed = self._recording, alone.feed
        assert self._settings.follows is not None
        merged = samples.MergedBatches(RunFolder(self._settings.follows).samples, alone.job_ranks)

        def make_batch(collate: loaders.Collate) -> Any:
            self._hooks.quiet(recording.end_step)()
            return self._hooks.quiet(merged.make)(recording.number, collate)

        def delivered(is_served: bool) -> None:
            self._has_own_batch = not is_served
            if not is_served:
                return
            recording.begin_step()
            recording.served += 1
            if recording.served > _MOST_SERVED:
                raise CannotCompareError("On one rank the script reads batches without end. Pass --against.")

        def require_jobs_batch(*args: Any, **kwargs: Any) -> None:
            if self._has_own_batch:
                raise CannotCompareError(
                    "On one rank the script trains on a batch that the job passed over. It may skip batches by count, "
                    "as a resume by hand does. Compare it from a fresh start, and check the resume with --resumed."
                )

        def refuse_to_wait(world_size: int) -> None:
            raise CannotCompareError(f"The script itself asks for {world_size} ranks. Pass --against another launch.")

        served = loaders.Loaders(self._patches, recording.draws.loading)
        served.serve(feed.dataset, feed.first_reading, alone.length, make_batch, self._hooks.quiet(delivered))
        one_rank.run_on_one_rank(self._hooks, alone.job_ranks, feed.accumulation, alone.keeps_accumulation)
        self._hooks.surround(torch.autograd, "backward", before=require_jobs_batch)
        one_rank.hear_wait_for_ranks(self._hooks, refuse_to_wait)
        self._patches.set_attribute(sys, "excepthook", self._on_uncaught)

    def _leave_samples(self, rank: int) -> None:
        try:
            feed = self._recording.samples.leave(rank, self._accumulation)
        except CannotCompareError as error:
            self._recording.record.not_compared.append(str(error))
            return
        if rank == 0:
            write_json(self._folder.feed, feed)
            if multiprocessing.parent_process() is None:
                write_json(self._folder.process, self._started)

    def _on_accumulation(self, micro_batches: int) -> None:
        self._accumulation = max(self._accumulation, micro_batches)

    def _on_step_ended(self) -> None:
        if len(self._recording.record.steps) == self._settings.steps:
            self._finish()
            self._end()

    def _on_leaving_group(self, group: Any = None) -> None:
        if group in (None, dist.group.WORLD) and sys.exc_info()[0] is None:
            self._finish()

    def _on_exit(self) -> None:
        if not hasattr(sys, "last_value"):  # where Python keeps an uncaught exception
            self.finish_quietly()

    def _on_uncaught(self, error_class: type[BaseException], error: BaseException, traceback: Any) -> None:
        sys.__excepthook__(error_class, error, traceback)
        self.note_failure(error)

    def note_failure(self, error: BaseException) -> None:
        """Of the script, in the reference."""
        said = f"On one rank the script failed with {_named(error)}."
        if isinstance(error, MemoryError) or any(words in str(error) for words in ("out of memory", "can't allocate")):
            self._leave_reason(f"{said} The model and the merged batch must fit: make them smaller, or pass --against.")
        else:
            self._leave_reason(f"{said} If it needs several ranks, as a mesh does, pass --against another launch.")

    def _on_capture(self) -> None:
        self._on_error(CannotCompareError("The step is captured in a CUDA graph. Turn that off for the comparison."))

    def _on_error(self, error: Exception) -> None:
        """A record with a gap in it could pass or fail for no reason, so the run ends."""
        is_explained = isinstance(error, CannotCompareError | DistgroupsError)
        self._leave_reason(str(error) if is_explained else f"The run could not be recorded: {_named(error)}.")
        self._is_finished = True
        self._end()

    def _leave_reason(self, reason: str) -> None:
        with contextlib.suppress(OSError):
            (self._folder.reasons / process_name(os.getpid())).write_text(reason)
