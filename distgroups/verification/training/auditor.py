"""Run the checks just before some of a job's steps, and once more when it ends.

The `Recorder` hears what the script does, and calls `look`. A look observes on this rank, posts the observations,
and goes on. The last rank to post compares them, and the others learn the outcome at their next look.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import nn

from distgroups.backends import LiveModel
from distgroups.backends.hooks.freeing import hear_freeing
from distgroups.backends.hooks.process_groups import hear_world_end
from distgroups.backends.hooks.quiet_hooks import QuietHooks, has_compiled
from distgroups.backends.hooks.training_events import Action
from distgroups.backends.models.fsdp1 import allowing_flat_parameters
from distgroups.base.call_sites import Line
from distgroups.base.patches import Patches
from distgroups.base.report import Finding, Report, report_from
from distgroups.catalog import Catalog
from distgroups.planning import Plan
from distgroups.ranks.board import Board, Reducer
from distgroups.ranks.collectives import Ranks, this_rank
from distgroups.ranks.hashes import replicas_key
from distgroups.ranks.sets import rank_set
from distgroups.sharding.layout import Layout
from distgroups.verification import comparison
from distgroups.verification.check import Check, Code
from distgroups.verification.checks import finite
from distgroups.verification.checks.agreement import ARGUMENTS_DIFFER
from distgroups.verification.comparison import Outcome
from distgroups.verification.coverage import NotChecked
from distgroups.verification.job import Job, Needs
from distgroups.verification.training.causes import Causes, with_cause
from distgroups.verification.training.clock import Clock
from distgroups.verification.training.finding_log import Audience, FindingLog, Kind, Moment
from distgroups.verification.training.history import History
from distgroups.verification.training.last_writes import judge_last_writes
from distgroups.verification.training.ledger import Ledger
from distgroups.verification.training.looking import take_look
from distgroups.verification.training.peers import Peers, find_peers
from distgroups.verification.training.recorder import Recorder
from distgroups.verification.training.roster import MOST_OPTIMIZERS

_NEWS_PATIENCE = 2.0  # seconds that a rank waits for the others: with a new finding, and after its last look
_UNUSED_TIMEOUT = 1.0
_SOME_STEPS = "some steps"


@dataclass(frozen=True)
class Expectation:
    """What to hold an optimizer to."""

    model: nn.Module
    plan_or_catalog: Plan | Catalog
    optimizers: list[Any]
    silent: frozenset[str] = frozenset()  # the codes that mean nothing here
    reworded: Mapping[str, Code] = field(default_factory=dict)  # by `Code.key`
    lines: Mapping[Action, Line] = field(default_factory=dict)  # where the script did something to this model
    replaced_names: frozenset[str] = frozenset()  # as in `Job`


class Client(Audience, Protocol):
    def expectation_for(self, history: History, histories: Sequence[History]) -> Expectation | None: ...
    def looked(self) -> None: ...
    def stepped(self, history: History) -> None: ...


class Auditor:
    """It follows the job from when it is made until it is closed."""

    def __init__(
        self,
        client: Client,
        name: str,
        checks: Sequence[Check[Any]],
        every: int,
        ignored: frozenset[str],
        layout: Layout,
        last_step: int | None = None,
    ) -> None:
        """`name` is the same on every rank, and no other auditor's."""
        self.ledger = Ledger(checks)
        self.latest_job: Job | None = None  # only while the client is told of the look
        self.board = Board()
        self.ignored = ignored
        self.layout = layout
        self.stepped = client.stepped
        self.cannot_check = self.ledger.cannot_check
        self._name = name
        self._client = client
        self._checks = checks
        self._final_checks = [check for check in checks if check in finite.CHECKS]
        self._log = FindingLog(client)
        self._posted_at = 0.0
        self._steps_at_end = 0  # of all optimizers, when the job last seemed to end
        self._patches = Patches()
        self.hooks = QuietHooks(
            self._patches,
            on_error=self._note_failure,
            on_capture=lambda: self.cannot_check("what is captured in a CUDA graph"),
        )
        self.recorder = Recorder(self.hooks, self, every, last_step)
        self._clock = Clock(self.hooks)
        self._causes = Causes(self.hooks, self.recorder)
        hear_world_end(self.hooks, lambda: self.end(has_failed=isinstance(sys.exc_info()[1], Exception)))
        if self._final_checks:
            hear_freeing(self.hooks, self._on_freeing)

    @property
    def findings(self) -> Mapping[Kind, Finding]:
        return self._log.findings

    @property
    def not_checked(self) -> list[str]:
        left_out = self.ledger.not_checked
        if has_compiled() and self.recorder.has_lost_sight_of_steps:
            left_out.append("steps inside compiled code (backward passes went by, and no step was seen)")
        if self.board.abandoned:
            left_out.append("agreement between ranks at some steps (they did not all take them)")
        return left_out

    def close(self, has_failed: bool = False) -> None:
        self._patches.undo()
        self.end(has_failed)

    def end(self, has_failed: bool) -> None:
        """After a failure it reads no tensor, since the device may be stuck, and says nothing that is tentative."""
        with self._reading():
            last_writes = judge_last_writes(self._checks, self.ignored, self.recorder, self.ledger)
            self._log.learn(Moment("", self.recorder.steps), last_writes, Report())
        if has_failed:
            self._steps_at_end = self.recorder.steps
            self.collect()
            return
        self.collect(max(0.0, self._posted_at + _NEWS_PATIENCE - time.monotonic()))
        if self._steps_at_end < self.recorder.steps:
            self._steps_at_end = self.recorder.steps
            for history in self.recorder.histories:
                with self._reading("the weights after the last step"):
                    self._look_after_training(history)
        self._log.end()

    def collect(self, patience: float = 0.0) -> None:
        """Learn the outcomes of earlier looks."""
        for reply in self.board.collect(patience):
            if reply is not None:
                self.ledger.complete_round(reply["round"], reply["compared"])
                self._log.learn(Moment(*reply["moment"]), report_from(reply["report"]), report_from(reply["tentative"]))

    def wait_for_ranks(self, world_size: int, patience: float) -> None:
        """Wait up to `patience` seconds for all ranks to call this."""
        self.board.post(f"{self._name}/end", list(range(world_size)), None, {}, lambda messages, fetch: None)
        self.collect(patience)

    def look(self, history: History) -> None:
        self._log.note_step(Moment(history.key, history.step))
        with self._reading():
            self._look(history)
        try:
            self._client.looked()
        finally:
            self.latest_job = None

    def glance(self, history: History) -> None:
        """Add to the history how the tensors have moved, and run no check. No other rank need do the same."""
        with self._reading():
            expected = self._client.expectation_for(history, self.recorder.histories)
            if expected is not None:
                self._open_training(expected, history)

    def passed_over(self, history: History) -> None:
        """It has begun to step, and there is no room to watch it."""
        self._log.note_step(Moment(history.key, history.step))
        self.cannot_check(f"more than {MOST_OPTIMIZERS} optimizers at a time")

    @contextlib.contextmanager
    def _reading(self, what: str = _SOME_STEPS) -> Iterator[None]:
        try:
            with allowing_flat_parameters(), torch.no_grad():
                yield
        except Exception as error:
            self._note_failure(error, what)

    def _note_failure(self, error: Exception, what: str = _SOME_STEPS) -> None:
        self.cannot_check(f"{what} ({comparison.describe_error(error)})")

    def _look(self, history: History) -> None:
        expected = self._client.expectation_for(history, self.recorder.histories)
        if expected is None:
            return
        job, peers = self._open_training(expected, history)
        self.latest_job = job if Needs.TRAINING in job.has else None
        observed = comparison.observe(self._checks, job, goes_on_after_errors=True)
        unspoken = [NotChecked(code, "ignored") for code in job.ignored - self.ignored]
        observed = observed._replace(not_checked=[one for one in observed.not_checked if one not in unspoken])

        moment = Moment(history.key, history.step)
        lines = self._causes.lines_at_look(history, expected.model, job.live.root.module) | dict(expected.lines)
        compare = functools.partial(_compare, self._checks, expected, job.ignored, history.step, lines)
        summary, values = comparison.pack(self._checks, observed)
        alone = compare({this_rank(): summary}, values.get)
        # Without a wrapper, the ranks can still be compared in how they shuffle and whether they share gradients.
        members = peers.ranks if len(peers.ranks) > 1 else rank_set(job.ranks.members)
        point = self._clock.name_look(history, peers)
        if point is None:
            self.cannot_check("agreement between ranks (torch does not count this backend's collectives)")
        name = None if point is None or len(members) == 1 else self._round_name(history, members, point)
        self.ledger.add_look(history, observed, len(peers.ranks), name)
        if name is not None:
            self.board.post(name, sorted(members), summary, values, _as_json(name, moment, compare))
            self._posted_at = time.monotonic()
            self.collect(_NEWS_PATIENCE if self._log.has_news(alone.report) else 0.0)
        self._log.learn(moment, alone.report, alone.tentative)

    def _on_freeing(self, optimizer: Any) -> None:
        """The garbage collector may run at any point of the script, so what it frees is passed over."""
        if self._steps_at_end < self.recorder.steps and sys.exc_info()[1] is None:
            for history in self.recorder.histories:
                if history.optimizer() is optimizer:
                    # The model may be half gone, and that takes nothing from the looks before.
                    with contextlib.suppress(Exception), allowing_flat_parameters(), torch.no_grad():
                        self._look_after_training(history)

    def _look_after_training(self, history: History) -> None:
        """Only for NaN and inf. By now a script may rightly have loaded, merged or averaged weights on one rank."""
        checks = self._final_checks
        if not checks or not history.step or not history.is_watched:
            return
        expected = self._client.expectation_for(history, self.recorder.histories)
        if expected is None:
            return
        peers = find_peers(LiveModel(expected.model))
        job = self._open_job(expected, peers)
        moment = Moment(history.key, history.step)
        compare = functools.partial(_compare, checks, expected, job.ignored, history.step, {})
        summary, values = comparison.pack(checks, comparison.observe(checks, job))
        alone = compare({this_rank(): summary}, values.get)
        if len(peers.ranks) > 1 and self._log.has_news(alone.report):
            name = self._round_name(history, peers.ranks, f"after {self._clock.name_look(history, peers)}")
            self.board.post(name, sorted(peers.ranks), summary, values, _as_json(name, moment, compare))
            self.collect(_NEWS_PATIENCE)
        self._log.learn(moment, alone.report, alone.tentative)

    def _open_training(self, expected: Expectation, history: History) -> tuple[Job, Peers]:
        peers = find_peers(LiveModel(expected.model))
        job = self._open_job(expected, peers)
        if Needs.OPTIMIZER in job.has:
            job.add_training(take_look(job, history, self.recorder, peers))
        return job, peers

    def _open_job(self, expected: Expectation, peers: Peers) -> Job:
        ignored = self.ignored | expected.silent | {ARGUMENTS_DIFFER.name}
        ranks = Ranks("watch", self.layout.group, _UNUSED_TIMEOUT)  # for who they are; it makes no exchange
        job = Job(
            expected.plan_or_catalog, expected.model, expected.optimizers, True, ignored, self.layout, ranks, peers
        )
        job.replaced_names = expected.replaced_names
        return job

    def _round_name(self, history: History, members: frozenset[int], point: str) -> str:
        return f"{self._name}/{history.key}/{replicas_key(members)}/{point}"


def _compare(
    checks: Sequence[Check[Any]],
    expected: Expectation,
    ignored: frozenset[str],
    step: int,
    lines: Mapping[Action, Line],
    summaries: dict[int, Any],
    fetch: Callable[[str], Any],
) -> Outcome:
    def with_causes(report: Report) -> Report:
        return dataclasses.replace(report, findings=tuple(with_cause(one, step, lines) for one in report.findings))

    outcome = comparison.compare_packed(checks, ignored, expected.reworded, summaries, fetch)
    return outcome._replace(report=with_causes(outcome.report), tentative=with_causes(outcome.tentative))


def _as_json(round_name: str, moment: Moment, compare: Callable[..., Outcome]) -> Reducer:
    def reduce(summaries: dict[int, Any], fetch: Callable[[str], Any]) -> dict[str, Any]:
        outcome = compare(summaries, fetch)
        return {
            "round": round_name,
            "moment": moment,
            "report": dataclasses.asdict(outcome.report),
            "tentative": dataclasses.asdict(outcome.tentative),
            "compared": outcome.compared,
        }

    return reduce
