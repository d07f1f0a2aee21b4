"""The findings of a watched job: the first of each kind, and those that wait to see whether the job goes on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from distgroups.base.report import Finding, Report, merged
from distgroups.verification.checks.updates import NEVER_STEPPED

Kind = tuple[str, str]  # as `Finding.kind`
_NEVER_STEPPED = (NEVER_STEPPED.name, NEVER_STEPPED.severity)


class Moment(NamedTuple):
    """A look, as all ranks know it."""

    optimizer: str  # its `History.key`
    step: int


class Audience(Protocol):
    def found(self, finding: Finding) -> None: ...
    def withdrew(self, finding: Finding) -> None: ...


class FindingLog:
    def __init__(self, audience: Audience) -> None:
        self.findings: dict[Kind, Finding] = {}
        self._audience = audience
        self._tentative: dict[str, Report] = {}  # by optimizer, from the look at its latest step
        self._latest_looks: dict[str, int] = {}  # their steps, by optimizer
        self._said_to_be_late: str | None = None  # the optimizer of which it stands that it never steps

    def has_news(self, report: Report) -> bool:
        return any(finding.kind not in self.findings for finding in report.findings)

    def note_step(self, moment: Moment) -> None:
        """It overtakes what was tentative."""
        self._latest_looks[moment.optimizer] = moment.step
        self._tentative.pop(moment.optimizer, None)
        if moment.step and moment.optimizer == self._said_to_be_late:
            self._said_to_be_late = None
            self._audience.withdrew(self.findings.pop(_NEVER_STEPPED))

    def learn(self, moment: Moment, report: Report, tentative: Report) -> None:
        """Of any look: the other ranks' outcome may come late."""
        if tentative.findings and self._latest_looks.get(moment.optimizer) == moment.step:
            self._tentative[moment.optimizer] = merged([self._tentative.get(moment.optimizer, Report()), tentative])
        for finding in self._add(report.findings):
            if moment.step == 0 and finding.kind == _NEVER_STEPPED:
                self._said_to_be_late = moment.optimizer

    def end(self) -> None:
        """No step follows, so what is tentative stands."""
        reports, self._tentative = self._tentative, {}
        self._add(merged(reports.values()).findings)

    def _add(self, findings: Iterable[Finding]) -> list[Finding]:
        """Returns those that are new."""
        news = []
        for finding in findings:
            if finding.kind not in self.findings:
                self.findings[finding.kind] = finding
                news.append(finding)
                self._audience.found(finding)
        return news
