"""Run the variants of one script, faulty and sound, in one start of the ranks."""

import gc
from typing import NamedTuple

from distgroups.base.report import merged
from tests.support import ranks, trainers
from tests.watching.harness import cause_of, watched


class Said(NamedTuple):
    """The one finding of a faulty variant. Its line is the one that a comment marks as the cause."""

    code: str
    severity: str = "error"
    words: str = ""
    names: set | None = None
    by_step: int = 5


QUIET = None


def call(script, *args):
    """For variants that begin with their script."""
    script(*args)


def _watch_each(script, variants):
    gc.freeze()  # so that each search for a model is short
    reports = []
    for variant in variants:
        trainers.forget_earlier_trainers()
        reports.append(watched(script, *variant)[0])
    return reports


def _problem(report, said):
    if said is QUIET:
        return "a false alarm" if report.findings else None
    if [(one.code, one.severity) for one in report.findings] != [(said.code, said.severity)]:
        return f"not the {said.severity} {said.code} alone"
    (finding,) = report.findings
    if said.code not in cause_of(finding) or finding.step > said.by_step:
        return "another line, or too late"
    if said.words not in finding.message or said.names not in (None, set(finding.names)):
        return "other words or names"
    return None


def require(script, expected, world=2):
    """`expected` is by the script's arguments."""
    by_rank = ranks.run(world, _watch_each, script, list(expected), timeout=200, store="tcp")
    reports = [merged(its_reports) for its_reports in zip(*by_rank, strict=True)]
    problems = [
        f"{variant}: {problem}\n{report}"
        for (variant, said), report in zip(expected.items(), reports, strict=True)
        if (problem := _problem(report, said))
    ]
    assert not problems, "\n\n".join(problems)
