"""Each fault in plain torch is named, and its sound twin passes."""

import pytest

from tests.comparing.harness import codes_of, compared, steps_to_show
from tests.comparing.scripts import CASES


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.script.__name__}-{case.backend}")
def test_the_fault_is_named_and_its_twin_passes(case):
    faulty = compared(case.script, case.backend, True, steps=steps_to_show([case.code]))
    sound = compared(case.script, case.backend, False, steps=2)
    assert codes_of(faulty) == [case.code], str(faulty)
    assert "tests/" in faulty.report.findings[0].line
    assert codes_of(sound) == [], str(sound)
    assert sound.gradient_distance < 1e-5
