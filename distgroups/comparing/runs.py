"""Which runs each kind of comparison makes, and the verdict that comes of them."""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from distgroups.base.report import Finding, Report
from distgroups.comparing.doubts import with_doubts
from distgroups.comparing.following import prepare_for_followers
from distgroups.comparing.judging import Kind, Verdict, codes, judge
from distgroups.comparing.noise import precision_to_disturb, with_noise
from distgroups.comparing.record import Record
from distgroups.comparing.scratch import Scratch
from distgroups.comparing.settings import Alone, CannotCompareError, Feed, RunFolder, RunSettings, read_json
from distgroups.comparing.totals import has_all_parts, join_parts

Launch = Callable[[RunSettings], int]  # it returns the exit status, which is 0 for a run that was cut off


class Launches(Protocol):
    def job(self, settings: RunSettings) -> int: ...
    def other(self, settings: RunSettings) -> int: ...
    def alone(self, settings: RunSettings) -> int: ...
    def announce(self, what: str) -> None: ...


class _Run(NamedTuple):
    launch: Launch
    title: str
    settings: RunSettings
    record: Record


def not_compared(error: CannotCompareError) -> Verdict:
    return Verdict(Report((Finding(codes.NOT_COMPARED, "error", str(error)),)))


class Comparison:
    """Each public method makes its runs in `folder`. It raises `CannotCompareError` if one leaves no record."""

    def __init__(self, launches: Launches, folder: Path, steps: int, ignored: frozenset[str] = frozenset()) -> None:
        self._launches = launches
        self._folder = folder
        self._steps = steps
        self._ignored = ignored
        self._numbers = itertools.count(1)
        self.job_record: Record | None = None  # of the user's command, once that has left one
        self.job_status: int | None = None

    def with_one_process(self) -> Verdict:
        job = self._run(self._launches.job, "the job", leaves_weights=True, leaves_samples=True)
        if job.record.not_compared:
            raise CannotCompareError("\n".join(job.record.not_compared))
        feed = Feed(**read_json(RunFolder(job.settings.folder).feed))
        length = feed.length and math.ceil(feed.length / feed.accumulation)
        alone = Alone(feed, job.record.ranks, length, keeps_accumulation=False)
        try:
            reference = self._run_alone(job, alone)
        except CannotCompareError:
            if feed.accumulation == 1:
                raise
            return self._with_own_accumulation(job, alone, feed.batches)
        if feed.accumulation > 1 and reference.record.accumulation > 1:  # the script counts micro-batches itself too
            return self._with_own_accumulation(job, alone, feed.batches)
        verdict = self._judge(job.record, reference, "alone")
        found = {finding.code for finding in verdict.report.findings}
        if found == {codes.SCHEDULE_DIFFERS} and reference.record.accumulation != feed.batches:
            # A script may size its schedule from the loader's length and its own number of micro-batches.
            micro_batches = feed.batches if feed.accumulation > 1 else reference.record.accumulation
            return self._with_own_accumulation(job, alone, micro_batches, is_known_to_agree=True)
        return verdict

    def with_other_command(self) -> Verdict:
        job = self._run(self._launches.job, "the job", leaves_weights=True)
        other = self._run(self._launches.other, "the other command", **_following(job))
        return self._judge(job.record, other, "against")

    def with_resumed(self) -> Verdict:
        whole = self._run(self._launches.job, "the job", is_altered=False, may_save=True)
        steps = max(1, len(whole.record.steps) - 1)  # all that can follow a checkpoint
        resumed = self._run(self._launches.other, "the command that resumes", is_altered=False, steps=steps)
        return self._judge(whole.record, resumed, "resumed", is_job=True)

    def with_record(self, kept: Record) -> Verdict:
        job = self._run(self._launches.job, "the job")
        steps = len(job.record.steps)
        if steps < self._steps:
            raise CannotCompareError(f"The job ended after step {steps}, and the record goes on. Pass --steps {steps}.")
        return self._judge(kept, job, "against", is_job=True)

    def record(self) -> Record:
        """Noise is measured at once, since this job may not be there to run when it is needed."""
        job = self._run(self._launches.job, "the job")
        return job.record if precision_to_disturb(job.record) == "fp32" else self._with_noise(job, job.record)

    def _with_own_accumulation(
        self, job: _Run, alone: Alone, micro_batches: int, is_known_to_agree: bool = False
    ) -> Verdict:
        """The reference accumulates as the script has it, and gets the whole batch at each of its micro-steps."""
        feed = alone.feed
        length = feed.length and math.ceil(feed.length * micro_batches / feed.batches)
        reference = self._run_alone(job, dataclasses.replace(alone, length=length, keeps_accumulation=True))
        return self._judge(job.record, reference, "alone", has_passed_without_accumulation=is_known_to_agree)

    def _run_alone(self, job: _Run, alone: Alone) -> _Run:
        title = "its script on one rank" + (", with its own accumulation" if alone.keeps_accumulation else "")
        return self._run(self._launches.alone, title, alone=alone, **_following(job))

    def _judge(
        self, known: Record, run: _Run, kind: Kind, is_job: bool = False, has_passed_without_accumulation: bool = False
    ) -> Verdict:
        """`run` is the one to repeat, if noise must be measured. It is the reference, unless `is_job`."""

        def verdict_on(record: Record) -> Verdict:
            job, reference = (record, known) if is_job else (known, record)
            verdict = judge(job, reference, kind, self._ignored)
            return with_doubts(verdict, job, reference) if kind == "alone" else verdict

        if run.settings.is_altered:
            run.record.unseen.append("dropout, which was off")
        if kind == "alone" and run.record.accumulation > 1 and not has_passed_without_accumulation:
            run.record.unseen.append("a missing division by the number of micro-batches: one rank accumulates as well")
        if kind == "alone" and known.ranks == known.accumulation == 1:
            run.record.unseen.append("any fault of ranks or of accumulation: the job has one rank and one batch a step")
        if kind != "alone" and not any(batch.samples for step in run.record.steps for batch in step.batches):
            run.record.unseen.append("the samples: they do not come in batches from a torch DataLoader")
        verdict = verdict_on(run.record)
        return verdict_on(self._with_noise(run, known)) if verdict.wants_noise else verdict

    def _with_noise(self, run: _Run, other: Record) -> Record:
        coarser = run.record if precision_to_disturb(other) == "fp32" else other
        settings = dataclasses.replace(run.settings, disturbed=precision_to_disturb(coarser))
        return with_noise(run.record, self._launch(run.launch, f"{run.title} again, to measure rounding", settings))

    def _run(self, launch: Launch, title: str, **options: Any) -> _Run:
        folder = self._folder / str(next(self._numbers))
        settings = RunSettings(str(folder), **{"steps": self._steps, **options})
        return _Run(launch, title, settings, self._launch(launch, title, settings))

    def _launch(self, launch: Launch, title: str, settings: RunSettings) -> Record:
        folder = RunFolder(settings.folder + ("-again" if settings.disturbed else ""))
        folder.make()
        settings = dataclasses.replace(settings, folder=str(folder.path), started_at=time.time())
        self._launches.announce(title)
        try:
            status = launch(settings)
            if self.job_status is None:
                self.job_status = status
        finally:
            Scratch(folder.scratch, settings.started_at).clean_up()
        reasons = dict.fromkeys(path.read_text() for path in sorted(folder.reasons.iterdir()))
        if reasons:
            raise CannotCompareError("\n".join(reasons))
        if not has_all_parts(folder.parts):
            raise CannotCompareError(_why_no_record(title, status))
        record = join_parts(folder.parts)
        if self.job_record is None:  # each kind of comparison begins with the job
            self.job_record = record
        if status != 0:
            raise CannotCompareError(
                f"{title.capitalize()} failed with status {status} after step {len(record.steps)}. Its output is above."
            )
        is_resumed = not settings.is_altered and not settings.may_save  # its steps count from the checkpoint
        if len(record.steps) < settings.steps and not is_resumed:
            record.unseen.append(f"steps after {len(record.steps)}, where {title} ended")
        if settings.follows is not None and len(record.steps) < settings.steps:
            raise CannotCompareError(
                f"{title.capitalize()} ended after step {len(record.steps)}. Pass --steps {len(record.steps)}."
            )
        if settings.leaves_weights:
            prepare_for_followers(folder, record)
        return record


def _following(job: _Run) -> dict[str, Any]:
    return {"follows": job.settings.folder, "steps": len(job.record.steps)}


def _why_no_record(title: str, status: int) -> str:
    if status != 0:
        return f"{title.capitalize()} ended with status {status} before its steps were recorded. Its output is above."
    return (
        f"No optimizer step was seen in {title}.\n"
        "If it does train, run it with a Python that has distgroups, without -I, -E or a reset PYTHONPATH."
    )
