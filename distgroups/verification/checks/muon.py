"""DeepSpeed's own Muon chooses its tensors by name, and must come to those that were meant."""

from __future__ import annotations

from collections.abc import Iterator

from distgroups.backends.optimizers.suitability import is_deepspeeds_muon
from distgroups.planning import muon_choice
from distgroups.verification.check import Code, Fault, local_check
from distgroups.verification.coverage import Checked
from distgroups.verification.job import Job, Needs

_REMEDY = (
    'It takes every matrix without "embed" or "lm_head" in its name. '
    "To choose yourself, use WholeTensorOptimizer in place of the config's optimizer block."
)
AGAINST_PLAN = Code("muon-choice", "DeepSpeed's Muon has chosen other tensors than the plan", _REMEDY)
AGAINST_ROLES = Code(
    "muon-choice",
    "DeepSpeed's Muon has chosen other tensors than the hidden matrices",
    _REMEDY,
    severity="warning",
    case="roles",
)


def _other_choice(job: Job) -> Iterator[Fault | Checked]:
    plan = job.plan if Needs.PLAN in job.has else None
    code = AGAINST_PLAN if muon_choice.plans_muon(plan) else AGAINST_ROLES
    for optimizer in filter(is_deepspeeds_muon, job.optimizers):
        yield Checked("Muon's choice of tensors")
        gets_muon = {
            name: bool(optimizer.param_groups[held.group_index].get("use_muon"))
            for name, held in job.named_params(optimizer)
            if name in job.params
        }
        for name, detail in muon_choice.differences(job.catalog, plan, gets_muon):
            yield code.fault(name, detail=detail)


CHECKS = (local_check([AGAINST_PLAN, AGAINST_ROLES], Needs.OPTIMIZER, _other_choice),)
