"""Run the checks just before some of a job's steps.

The `Recorder` hears what the script does, and calls `look`. A look observes on this rank, posts the observations,
and goes on. The last rank to post compares them, and the others learn the outcome at their next look.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import nn

from distgroups.backends import LiveModel
from distgroups.backends.hooks.quiet_hooks import QuietHooks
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
from distgroups.verification.checks.agreement import ARGUMENTS_DIFFER
from distgroups.verification.checks.updates import NEVER_STEPPED
from distgroups.verification.comparison import Outcome
from distgroups.verification.coverage import NotChecked
from distgroups.verification.job import Job, Needs
from distgroups.verification.training.causes import with_cause
from distgroups.verification.training.history import History
from distgroups.verification.training.ledger import Ledger
from distgroups.verification.training.looking import take_look
from distgroups.verification.training.peers import Peers, find_peers
from distgroups.verification.training.recorder import Recorder

_NEWS_PATIENCE = 2.0  # seconds that a rank with a new finding waits, so that it is said once for all ranks
_UNUSED_TIMEOUT = 1.0


@dataclass(frozen=True)
class Expectation:
    """What to hold an optimizer to."""

    model: nn.Module
    plan_or_catalog: Plan | Catalog
    optimizers: list[Any]
    silent: frozenset[str] = frozenset()  # the codes that mean nothing here
    reworded: Mapping[str, Code] = field(default_factory=dict)  # by `Code.key`


class Client(Protocol):
    def expectation_for(self, history: History, histories: Sequence[History]) -> Expectation | None: ...
    def found(self, finding: Finding) -> None: ...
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
    ) -> None:
        """`name` is the same on every rank, and no other auditor's."""
        self._name = name
        self.findings: dict[tuple[str, str], Finding] = {}  # the first of each kind
        self.ledger = Ledger(checks)
        self.latest_job: Job | None = None  # only while the client is told of the look
        self.board = Board()
        self._client = client
        self._checks = checks
        self.ignored = ignored
        self.layout = layout
        self._found_before_step: dict[str, set[tuple[str, str]]] = {}  # by `History.key`
        self._patches = Patches()
        self.hooks = QuietHooks(
            self._patches,
            on_error=lambda error: self.cannot_check(_describe_failure(error)),
            on_capture=lambda: self.cannot_check("what is captured in a CUDA graph"),
        )
        self.recorder = Recorder(self.hooks, self, every)

    def close(self) -> None:
        self._patches.undo()
        self.collect()

    @property
    def not_checked(self) -> list[str]:
        left_out = self.ledger.not_checked
        if self.board.abandoned:
            left_out.append("agreement between ranks at some steps (they did not all take them)")
        return left_out

    def cannot_check(self, what: str) -> None:
        self.ledger.cannot_check(what)

    def stepped(self, history: History) -> None:
        for kind in self._found_before_step.pop(history.key, ()):
            self.findings.pop(kind, None)  # it was only late
        self._client.stepped(history)

    def collect(self, patience: float = 0.0) -> None:
        """Learn the outcomes of earlier looks."""
        for reply in self.board.collect(patience):
            self.ledger.complete_round(reply["round"], reply["compared"])
            self._learn(report_from(reply["report"]))

    def wait_for_ranks(self, world_size: int, patience: float) -> None:
        """Wait up to `patience` seconds for all ranks to call this."""
        everyone = list(range(world_size))
        name = f"{self._name}/end"
        self.board.post(name, everyone, None, {}, _as_json(name, lambda summaries, fetch: Outcome(Report(), [])))
        self.collect(patience)

    def look(self, history: History) -> None:
        try:
            with allowing_flat_parameters(), torch.no_grad():
                self._look(history)
        except Exception as error:
            self.cannot_check(_describe_failure(error))
        try:
            self._client.looked()
        finally:
            self.latest_job = None

    def _look(self, history: History) -> None:
        expected = self._client.expectation_for(history, self.recorder.histories)
        if expected is None:
            return
        peers = find_peers(LiveModel(expected.model))
        job = self._open_job(expected, history, peers)
        observed = comparison.observe(self._checks, job, goes_on_after_errors=True)
        unspoken = [NotChecked(code, "ignored") for code in job.ignored - self.ignored]
        observed = observed._replace(not_checked=[one for one in observed.not_checked if one not in unspoken])

        summary, values = comparison.pack(self._checks, observed)
        compare = functools.partial(
            self._compare, expected, job.ignored, history.step, self._lines(expected, job, history)
        )
        alone = compare({this_rank(): summary}, values.get).report
        if history.step == 0:
            news = {finding.kind for finding in alone.findings} - self.findings.keys()
            self._found_before_step[history.key] = news & {(NEVER_STEPPED.name, NEVER_STEPPED.severity)}
        # Without a wrapper, the ranks can still be compared in how they shuffle and whether they share gradients.
        members = peers.ranks if len(peers.ranks) > 1 else rank_set(job.ranks.members)
        name = self._round_name(history, peers, members) if len(members) > 1 else None
        self.ledger.add_look(history, observed, len(peers.ranks), name)
        if name is not None:
            self.board.post(name, sorted(members), summary, values, _as_json(name, compare))
            has_news = any(finding.kind not in self.findings for finding in alone.findings)
            self.collect(_NEWS_PATIENCE if has_news else 0.0)
        self._learn(alone)

    def _open_job(self, expected: Expectation, history: History, peers: Peers) -> Job:
        ignored = self.ignored | expected.silent | {ARGUMENTS_DIFFER.name}
        ranks = Ranks("watch", self.layout.group, _UNUSED_TIMEOUT)  # for who they are; it makes no exchange
        job = Job(
            expected.plan_or_catalog, expected.model, expected.optimizers, True, ignored, self.layout, ranks, peers
        )
        if Needs.OPTIMIZER in job.has:
            job.add_training(take_look(job, history, self.recorder, peers))
            self.latest_job = job
        return job

    def _lines(self, expected: Expectation, job: Job, history: History) -> dict[Action, Line]:
        lines = dict(self.recorder.lines)
        if history.built_at is not None:
            lines[Action.BUILD_OPTIMIZER] = history.built_at
        first_module = self.recorder.first_module and self.recorder.first_module()
        is_inside_wrapper = first_module is job.live.root.module and first_module is not expected.model
        if is_inside_wrapper and Action.FORWARD in lines:
            lines[Action.BYPASS_WRAPPER] = lines[Action.FORWARD]
        return lines

    def _compare(
        self,
        expected: Expectation,
        ignored: frozenset[str],
        step: int,
        lines: Mapping[Action, Line],
        summaries: dict[int, Any],
        fetch: Callable[[str], Any],
    ) -> Outcome:
        report, compared = comparison.compare_packed(self._checks, ignored, expected.reworded, summaries, fetch)
        findings = tuple(with_cause(one, step, lines) for one in report.findings)
        return Outcome(dataclasses.replace(report, findings=findings), compared)

    def _round_name(self, history: History, peers: Peers, members: frozenset[int]) -> str:
        """Ranks that have taken different numbers of steps, as after DDP's `join`, still agree on the clock."""
        moment = f"{self._name}/{history.key}/{replicas_key(members)}/{peers.clock}"
        if peers.clock is None:
            return f"{moment}/{history.step}"
        history.looks_at_clock = Counter({peers.clock: history.looks_at_clock[peers.clock] + 1})
        return f"{moment}/{history.looks_at_clock[peers.clock]}"

    def _learn(self, report: Report) -> None:
        for finding in report.findings:
            if finding.kind not in self.findings:
                self.findings[finding.kind] = finding
                self._client.found(finding)


def _as_json(round_name: str, compare: Callable[..., Outcome]) -> Reducer:
    def reduce(summaries: dict[int, Any], fetch: Callable[[str], Any]) -> dict[str, Any]:
        report, compared = compare(summaries, fetch)
        return {"round": round_name, "report": dataclasses.asdict(report), "compared": compared}

    return reduce


def _describe_failure(error: Exception) -> str:
    return f"some steps ({comparison.describe_error(error)})"
