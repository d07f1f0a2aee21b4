"""`distgroups explain`."""

from distgroups.cli.explaining import read_families
from distgroups.comparing import judging
from distgroups.config.checks.codes import ConfigCode
from distgroups.verification.verifier import CODES
from distgroups.watching.ending import JOB_FAILED
from distgroups.watching.status import NOTHING_WATCHED

EVERY_CODE = sorted({*CODES, *judging.CODES, JOB_FAILED, NOTHING_WATCHED, *(code.value for code in ConfigCode)})


def test_every_code_is_explained_once_and_no_other():
    assert sorted(code for family in read_families() for code in family.codes) == EVERY_CODE


def test_a_code_gets_its_cause_and_its_remedy(cli):
    status, output = cli("explain", "epoch-repeated")
    assert status == 0
    assert "Cause: A shuffled epoch" in output
    assert "Remedy: Call `sampler.set_epoch(epoch)`" in output


def test_without_a_code_all_are_listed(cli):
    status, output = cli("explain")
    assert status == 0
    assert set(output.replace(",", "").split()) >= set(EVERY_CODE)


def test_a_slip_gets_the_near_miss(cli):
    status, output = cli("explain", "[bold]lr-zer0")
    assert status == 2
    assert "'[bold]lr-zer0'" in output
    assert "Did you mean lr-zero" in output
