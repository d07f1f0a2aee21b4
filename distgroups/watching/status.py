"""What one watched process has seen so far, and the outcome that comes of all of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import pydantic

from distgroups.base.report import Finding, Report, merged
from distgroups.reporting.outcome import Curve, Ending, OptimizerStatus, Outcome
from distgroups.watching.ending import Crash, Exit, failed_by_crash, failed_by_exit

NOTHING_WATCHED = "nothing-watched"


@dataclass(frozen=True)
class Status:
    rank: int
    world_size: int
    report: Report
    optimizers: tuple[OptimizerStatus, ...]
    checked: tuple[str, ...]  # the titles of families of checks
    backward_passes: int
    rounds_compared: int
    curves: tuple[Curve, ...]
    versions: dict[str, str]
    ending: Ending  # as far as this process can tell. It never sees a kill, nor the status that it exits with.
    crash: Crash | None
    time: float  # at which this was so, in seconds since the epoch

    @property
    def steps(self) -> int:
        return max((optimizer.steps for optimizer in self.optimizers), default=0)

    @property
    def has_ended_job(self) -> bool:
        """As --steps or --stop asked."""
        return self.ending in (Ending.STOPPED, Ending.ABORTED)


STATUS_JSON = pydantic.TypeAdapter(Status)


def outcome_of(
    statuses: Sequence[Status], command: Sequence[str], ending: Ending, ended: Exit | None = None, strict: bool = False
) -> Outcome:
    """`statuses` are in the order of their ranks."""
    report = merged(status.report for status in statuses)
    findings, skipped = report.findings, report.skipped
    has_stepped = any(status.steps for status in statuses)
    if ending is Ending.FAILED:
        findings += (_job_failed(statuses, ended),)
    elif not has_stepped:
        findings += (_nothing_watched(statuses, ending),)
    is_distributed = any(status.world_size > 1 for status in statuses)
    is_said = any(what.startswith("agreement between ranks (") for what in skipped)
    if has_stepped and is_distributed and not is_said and not any(status.rounds_compared for status in statuses):
        skipped = ("agreement between ranks (they were never seen at one step)", *skipped)
    return Outcome(
        tool="watch",
        command=command,
        ending=ending,
        report=Report(findings, skipped),
        is_strict=strict,
        exit_status=None if ended is None or ending in (Ending.STOPPED, Ending.ABORTED) else ended.status,
        versions={library: version for status in statuses for library, version in status.versions.items()},
        ranks=max((status.world_size for status in statuses), default=0),
        optimizers=_optimizers_of(statuses),
        checked=tuple(dict.fromkeys(title for status in statuses for title in status.checked)),
        curves=tuple(curve for status in _latest_of_each_rank(statuses) for curve in status.curves),
    )


def ending_of(statuses: Sequence[Status], ended: Exit) -> Ending:
    """The exit status alone does not tell: a pipe hides a crash, and a launcher may take --steps for a failure."""
    endings = {status.ending for status in _latest_of_each_rank(statuses)}
    if ended.was_signalled or Ending.INTERRUPTED in endings:
        return Ending.INTERRUPTED
    if Ending.FAILED in endings:
        return Ending.FAILED
    for ending in (Ending.ABORTED, Ending.STOPPED):
        if ending in endings:
            return ending
    return Ending.FINISHED if ended.returncode == 0 else Ending.FAILED


def _latest_of_each_rank(statuses: Sequence[Status]) -> list[Status]:
    """A launcher may restart a rank that failed. Beside those that train, a process such as their parent is no rank."""
    training = [status for status in statuses if status.optimizers]
    if not training:
        return list(statuses)
    by_rank = {status.rank: status for status in sorted(training, key=lambda status: status.time)}
    return [by_rank[rank] for rank in sorted(by_rank)]


def _optimizers_of(statuses: Sequence[Status]) -> tuple[OptimizerStatus, ...]:
    """Each as its first rank has it."""
    optimizers: dict[tuple[str, int | str | None], OptimizerStatus] = {}
    for status in _latest_of_each_rank(statuses):
        for optimizer in status.optimizers:
            optimizers.setdefault((optimizer.key, optimizer.stage), optimizer)
    return tuple(optimizers.values())


def _job_failed(statuses: Sequence[Status], ended: Exit | None) -> Finding:
    """The first rank to crash is the cause. The others then fail in a collective."""
    latest = _latest_of_each_rank(statuses)
    for status in sorted(latest, key=lambda status: status.time):
        if status.crash is not None:
            rank = status.rank if status.world_size > 1 else status.crash.rank
            return failed_by_crash(status.crash, rank, status.steps)
    assert ended is not None, "a process knows that it has failed only by a crash"
    is_exact = bool(latest) and all(status.ending is not Ending.RUNNING for status in latest)
    return failed_by_exit(ended, max((status.steps for status in latest), default=0), is_exact)


def _nothing_watched(statuses: Sequence[Status], ending: Ending) -> Finding:
    passes = max((status.backward_passes for status in statuses), default=0)
    if ending is Ending.RUNNING:
        advice = "The job has not ended."
    elif ending is Ending.INTERRUPTED:
        advice = "The job was interrupted before its first step."
    elif passes:
        advice = f"There were {passes} backward passes. Look for a missing optimizer.step(), or for the reason below."
    else:
        advice = (
            "If the job does train, run it with a Python that has distgroups, without -I, -E or a reset PYTHONPATH. "
            "If its ranks are on other machines, wrap the command on each, or pass --report on a disk that they share."
        )
    return Finding(NOTHING_WATCHED, "error", f"no optimizer step was seen and checked.\n{advice}")
