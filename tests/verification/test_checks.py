"""A check is a value: a new one needs nothing but a place in the list."""

import torch.distributed as dist

import distgroups as dg
from distgroups.verification import verifier
from distgroups.verification.check import Code, agreement_check, local_check
from distgroups.verification.job import Needs
from tests.support import models, ranks
from tests.support.jobs import Job

IN_EVAL = Code("in-eval", "modules are in eval mode", "Call model.train().", severity="warning")
MODES_DIFFER = Code("modes-differ", "modules are in another mode", "Switch all ranks alike.")


def in_eval(job):
    for name, ref in job.live.parameters.items():
        if not ref.module.training:
            yield IN_EVAL.fault(name)


def modes(job):
    return {name: {"training": ref.module.training} for name, ref in job.live.parameters.items()}


def with_new_checks():
    verifier.CHECKS += (local_check([IN_EVAL], Needs.MODEL, in_eval), agreement_check(MODES_DIFFER, Needs.MODEL, modes))
    job = Job("fsdp2")
    assert dg.verify(job.plan).findings == dg.verify(job.plan, job.model).findings == ()
    job.module.norm.train(dist.get_rank() != 1)
    return dg.verify(job.plan, job.model, raise_on_error=False)


def test_new_checks_run_are_compared_and_are_reported():
    local, agreement = ranks.same(ranks.run(3, with_new_checks)).findings
    names = ("norm.weight", "norm.bias")
    assert (local.code, local.severity, local.names, local.ranks) == ("in-eval", "warning", names, (1,))
    assert (agreement.code, agreement.names, agreement.ranks) == ("modes-differ", names, (1,))
    assert "training True on ranks 0, 2, False on rank 1" in agreement.message


def every_rank_its_own():
    model = models.tiny()
    model.norm.bias.data += dist.get_rank()
    return dg.verify(models.plan_of(model), model, raise_on_error=False)


def test_with_too_many_variants_the_details_come_from_some_and_all_ranks_are_named():
    (found,) = ranks.same(ranks.run(10, every_rank_its_own)).findings
    assert (found.code, found.names, found.ranks) == ("replicas-differ", ("norm.bias",), tuple(range(1, 10)))
    assert "details from some of them" in found.message


def test_a_fault_that_its_check_does_not_list_is_never_a_clean_report(monkeypatch):
    monkeypatch.setattr(verifier, "CHECKS", (local_check([MODES_DIFFER], Needs.MODEL, in_eval),))
    model = models.tiny().eval()
    report = dg.verify(dg.Catalog.of(model), model, raise_on_error=False)
    assert "in-eval" in str(report)
    assert not report.ok
