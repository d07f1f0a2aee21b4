"""Each fault is named once, within ten steps, with its tensors and its line, on each backend where it can occur."""

import pytest

from tests.watching import harness
from tests.watching.faulty import CASES

BACKENDS = list(dict.fromkeys(backend for case in CASES for backend in case.backends))
# These faults begin late, and are named by this step.
LATE = {
    "outlives_its_schedule": 13,
    "never_sets_the_epoch": 13,
    "stops_training_late": 105,
    "has_no_gradient_but_zero_for_a_hundred_steps": 100,
    "only_ever_clears_its_second_optimizer": 99,
}


def problems_with(case, report):
    findings = {finding.code: finding for finding in report.findings}
    if case.code not in findings or findings.keys() - {case.code, *case.also}:
        yield "other codes"
        return
    finding = findings[case.code]
    if finding.severity != case.severity:
        yield "another severity"
    if case.names is not None and set(finding.names) != case.names:
        yield f"other names: {set(finding.names) ^ case.names}"
    if not finding.ranks or finding.step > LATE.get(case.script.__name__, 10):
        yield "no ranks, or too late"
    if case.code not in harness.cause_of(finding) if case.has_line else finding.line is not None:
        yield "another line"


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_each_fault_is_named(backend):
    cases = [case for case in CASES if backend in case.backends]
    reports = harness.reports([case.script for case in cases], backend, harness.ON_TWO_RANKS.get(backend))
    problems = [
        f"{case.script.__name__}: {problem}\n{reports[case.script]}"
        for case in cases
        for problem in problems_with(case, reports[case.script])
    ]
    assert not problems, "\n\n".join(problems)
