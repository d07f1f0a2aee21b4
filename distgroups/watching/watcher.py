"""The watcher in one process of a job: it says what the auditor finds, keeps a status, and ends the job if asked."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import socket
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.utils.data import DistributedSampler

from distgroups.backends.hooks.process_groups import hear_world_end
from distgroups.backends.hooks.tie_log import TieLog
from distgroups.backends.hooks.training_events import Action
from distgroups.base.arguments import require_counts
from distgroups.base.call_sites import frames, package_of
from distgroups.base.errors import ConfigError
from distgroups.base.report import Finding, Report
from distgroups.planning import Plan
from distgroups.ranks import board
from distgroups.ranks.collectives import this_rank
from distgroups.reporting.files import ReportFiles, checked_paths, write_whole
from distgroups.reporting.outcome import Ending, OptimizerStatus, Outcome
from distgroups.reporting.versions import loaded_versions
from distgroups.sharding.layout import Layout, resolve_layout
from distgroups.verification import ignored_codes
from distgroups.verification.checks import CHECKS
from distgroups.verification.coverage import NotChecked
from distgroups.verification.job import Job
from distgroups.verification.training.auditor import Auditor, Expectation
from distgroups.verification.training.history import FIRST_STEPS, History
from distgroups.watching.curves import Curves
from distgroups.watching.description import backends_not_run, describe_optimizer, steps_after_last_look
from distgroups.watching.ending import Crash, crash_of, uncaught_exception
from distgroups.watching.expectations import Expectations
from distgroups.watching.models import all_modules, remember_modules_before_freezing
from distgroups.watching.other_stages import OtherStages
from distgroups.watching.settings import VARIABLE, Settings
from distgroups.watching.status import STATUS_JSON, Status, outcome_of
from distgroups.watching.summary import summary_of

_ENDING_PATIENCE = 20.0  # seconds that a rank waits for the others, before it ends the job without them
_ONLY_BY_COMPARING = NotChecked(
    "whether the loss, the gradients and the updates have the right values", "`distgroups compare` shows that"
)
_current: Watcher | None = None
_watcher_numbers = itertools.count()  # a script may watch one run after another


def watch(
    plan: Plan | None = None,
    *,
    every: int = 100,
    steps: int | None = None,
    stop: bool = False,
    ignore: str | Iterable[str] = (),
    report: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None = None,
    layout: Layout | None = None,
) -> Watcher:
    """Audit the training that this process goes on to do, as ``distgroups watch`` does. It is not collective.

    Call it on every rank, before the optimizer is built. Findings go to standard error as they arise, and a summary
    follows when the process exits or the watcher is closed. It may be used in a `with` block.

    Under ``distgroups watch``, or called again, it gives the running watcher the plan, the layout and more to ignore.
    That watcher keeps its own `every`, `steps` and `stop`.

    Args:
        plan: What the groups should be. By default, they are taken as the script built them.
        every: Steps between looks, after the first ten.
        steps: Leave the `with` block after this many optimizer steps. Without one, end the process with status 0; or
            in a test of pytest or unittest, only stop watching.
        stop: End the process, with status 1, at the first error.
        ignore: A finding's code, or several, to leave out.
        report: A file, or several, that rank 0 keeps the report in: `.html`, `.md`, or else JSON.
        layout: Tensors that rightly differ by rank although a wrapper manages them.

    Example:
        >>> with dg.watch() as watcher:
        ...     optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        ...     for step in range(5):
        ...         model(torch.tensor([step])).square().mean().backward()
        ...         optimizer.step()  # zero_grad is missing
        >>> [finding.code for finding in watcher.report.findings]
        ['gradients-reused']
    """
    global _current
    if not isinstance(plan, Plan | None):
        raise ConfigError(f"watch takes a Plan or nothing, not a {type(plan).__name__}. It finds the model by itself.")
    require_counts(every=every, steps=1 if steps is None else steps)
    ignored = ignored_codes(ignore)
    layout = resolve_layout(layout)
    report_paths = checked_paths(report)
    if _current is None:
        is_under_command = VARIABLE in os.environ
        asked = Settings.from_json(os.environ[VARIABLE]) if is_under_command else Settings(every, steps, stop)
        _current = Watcher(asked, existing_modules=all_modules())
    _current.amend(plan, ignored, layout, report_paths)
    return _current


def start_for_command(settings: Settings, made: Any) -> None:
    """`made` is the object whose constructor is under way."""
    global _current
    if _current is None:
        _current = Watcher(settings, existing_modules=[])
        if isinstance(made, DistributedSampler):
            _current.auditor.recorder.did(Action.BUILD_SAMPLER)


class _StepsTaken(SystemExit):
    """It ends the `with` block. As a SystemExit it passes the script's `except Exception`."""


def _is_run_as_test() -> bool:
    """The process is then the test runner's, and not the training's to end."""
    return any(package_of(frame) in ("_pytest", "unittest") for frame in frames())


def _leads_another_stage(job: Job) -> bool:
    """Whether this is the first of some ranks that train a model together, and whose looks rank 0 has no part in."""
    peers = job.training.peers.ranks
    return this_rank() == min(peers) > 0 and (job.stage is not None or len(peers) > 1)


class Watcher:
    """What `watch` returns. `report` and `checked` say how things stand so far, and `close` removes every hook."""

    def __init__(self, settings: Settings, existing_modules: Iterable[Any]) -> None:
        self._settings = settings
        self._name = f"watcher {next(_watcher_numbers)}"
        self._files = ReportFiles()
        self._optimizers: dict[str, OptimizerStatus] = {}
        self._ending = Ending.RUNNING
        self._crash: Crash | None = None
        self._earlier_exception = uncaught_exception()
        self._waits_for_others = settings.stop
        self._is_closed = False
        self._rank, self._world_size = 0, 1  # remembered, since a script destroys its process group before it exits
        self._histories: dict[str, History] = {}  # of `_optimizers`, by the same keys
        self._is_in_block = False
        self._other_stages = OtherStages(self._name)
        self._leads_another_stage = False
        self._ties = TieLog()
        for module in existing_modules:
            self._ties.add_existing(module)
        self._expectations = Expectations(self._ties)
        ignored = frozenset(settings.ignore)
        self.auditor = Auditor(self, self._name, CHECKS, settings.every, ignored, Layout(), settings.steps)
        self._ties.listen(self.auditor.hooks)
        remember_modules_before_freezing(self.auditor.hooks)
        hear_world_end(self.auditor.hooks, self._publish)
        self._curves = Curves(self._name, self.auditor.recorder, self.auditor.hooks) if settings.draws_curves else None
        atexit.register(self._close_at_exit)

    def __enter__(self) -> Watcher:
        self._is_in_block = self._settings.folder is None  # the command's --steps ends the job
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> bool:
        if self._settings.folder is None and not self._is_closed:  # under the command, the script may yet recover
            self._note_crash(exception)
        self.close()
        return isinstance(exception, _StepsTaken)

    @property
    def report(self) -> Report:
        return self._outcome().report

    @property
    def checked(self) -> tuple[str, ...]:
        """What has been checked so far. `report.skipped` has the rest."""
        return tuple(self.auditor.ledger.checked)

    def amend(self, plan: Plan | None, ignored: frozenset[str], layout: Layout, report_paths: list[Path]) -> None:
        self._expectations.given_plan = plan or self._expectations.given_plan
        self.auditor.ignored |= ignored
        if layout != Layout():
            self.auditor.layout = layout
        self._files.add(report_paths, self._outcome())
        if report_paths and self._curves is None:
            self._curves = Curves(self._name, self.auditor.recorder, self.auditor.hooks)

    def close(self) -> None:
        global _current
        if self._is_closed:
            return
        self._is_closed = True
        _current = None
        atexit.unregister(self._close_at_exit)
        if self._crash is None and (self._ending is not Ending.RUNNING or sys.exc_info()[1] is not None):
            atexit.register(self._publish_late_crash)
        if self._ending is Ending.RUNNING:
            self._ending = Ending.FINISHED
        self.auditor.close(has_failed=self._crash is not None)
        self._publish()
        if self._settings.folder is None and self._rank == 0:
            print(f"\n{summary_of(self._outcome())}", file=sys.stderr, flush=True)

    # What the auditor calls.

    def expectation_for(self, history: History, histories: Sequence[History]) -> Expectation | None:
        return self._expectations.expectation_for(history, histories)

    def found(self, finding: Finding) -> None:
        self._publish()
        if self._is_first_to_say(*finding.kind):
            print(f"\ndistgroups: {finding}\n", file=sys.stderr, flush=True)

    def withdrew(self, finding: Finding) -> None:
        self._publish()
        if self._is_first_to_say("withdrawn", *finding.kind):
            said = f"the warning {finding.code} is withdrawn: that optimizer has begun to step."
            print(f"\ndistgroups: {said}\n", file=sys.stderr, flush=True)

    def looked(self) -> None:
        if dist.is_initialized():
            self._rank, self._world_size = this_rank(), dist.get_world_size()
        job = self.auditor.latest_job
        if job is not None:
            described = describe_optimizer(job)
            self._optimizers[described.key] = described
            self._histories[described.key] = job.training.history
            self._leads_another_stage |= _leads_another_stage(job)
            if self._curves is not None:
                self._curves.looked(job)
        if self._waits_for_others:
            self.auditor.collect(_ENDING_PATIENCE)
            self._waits_for_others = not self.auditor.board.has_pending_rounds
        self._publish()
        if self._settings.stop and any(one.severity == "error" for one in self.auditor.findings.values()):
            self._end_job(1)

    def stepped(self, history: History) -> None:
        if self._curves is not None:
            self._curves.stepped(history)
        if history.step == FIRST_STEPS:
            self._ties.stop_if_busy(FIRST_STEPS)
        if history.step == self._settings.steps:
            self._end_job(0)

    def _is_first_to_say(self, *subject: str) -> bool:
        try:
            return board.is_first_to_claim("/".join([self._name, *subject]))
        except dist.DistError:
            return True

    def _end_job(self, exit_status: int) -> None:
        """A rank that left at once could cut off a collective that another has yet to finish."""
        if dist.is_initialized() and self._world_size > 1:
            self.auditor.wait_for_ranks(self._world_size, _ENDING_PATIENCE)
        self._ending = Ending.STOPPED if exit_status == 0 else Ending.ABORTED
        self.close()
        if exit_status == 0 and self._is_in_block:
            raise _StepsTaken(0)
        if exit_status or self._settings.folder is not None or not _is_run_as_test():
            raise SystemExit(exit_status)

    def _note_crash(self, exception: BaseException | None) -> None:
        self._crash = None if exception is self._earlier_exception else crash_of(exception)
        if self._crash is not None:
            self._ending = Ending.INTERRUPTED if self._crash.is_interrupt else Ending.FAILED

    def _close_at_exit(self) -> None:
        self._note_crash(uncaught_exception())
        self.close()

    def _publish_late_crash(self) -> None:
        """The script's clean-up may fail once the job is ended, as a last save can. Or it closed us in a `finally`."""
        self._note_crash(uncaught_exception())
        if self._crash is not None:
            self._publish()

    def _outcome(self) -> Outcome:
        return outcome_of([self._status(), *self._other_stages.statuses], sys.orig_argv, self._ending)

    def _status(self) -> Status:
        self.auditor.recorder.count_unheard_steps()
        optimizers = tuple(replace(one, steps=self._histories[key].step) for key, one in self._optimizers.items())
        not_checked = backends_not_run(optimizers) + self.auditor.not_checked + steps_after_last_look(optimizers)
        if self._optimizers:
            not_checked.append(str(_ONLY_BY_COMPARING))
        if self._expectations.given_plan is not None and not self._expectations.given_plan_was_used:
            not_checked.insert(0, "the plan that was given (no model that is trained has its names)")
        return Status(
            rank=self._rank,
            world_size=self._world_size,
            report=Report(tuple(self.auditor.findings.values()), tuple(not_checked)),
            optimizers=optimizers,
            checked=self.checked,
            backward_passes=self.auditor.recorder.passes,
            rounds_compared=self.auditor.board.completed,
            curves=() if self._curves is None else self._curves.all,
            versions=loaded_versions(),
            ending=self._ending,
            crash=self._crash,
            time=time.time(),
        )

    def _publish(self) -> None:
        """The command's folder may be on another machine, or gone."""
        with contextlib.suppress(OSError):
            if self._settings.folder is not None:
                path = Path(self._settings.folder, f"{socket.gethostname()}-{os.getpid()}")
                write_whole(path, STATUS_JSON.dump_json(self._status()))
        if self._settings.folder is None and self._leads_another_stage:
            self._other_stages.send(self._status())
        elif self._settings.folder is None and self._rank == 0:
            self._other_stages.receive()
        if self._files.paths and self._rank == 0:
            self._files.update(self._outcome())
