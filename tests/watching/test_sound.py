"""No false alarms."""

import pytest

from tests.watching import harness
from tests.watching.sound import CASES

BACKENDS = list(dict.fromkeys(backend for backends in CASES.values() for backend in backends))


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_sound_scripts_get_no_finding(backend):
    scripts = [script for script, backends in CASES.items() if backend in backends]
    reports = harness.reports(scripts, backend, harness.ON_TWO_RANKS.get(backend))
    alarms = [f"{script.__name__}:\n{report}" for script, report in reports.items() if report.findings]
    assert not alarms, "\n\n".join(alarms)
