"""Where ranks see different batches, some wrapper must reduce each trainable tensor's gradient."""

from __future__ import annotations

from collections.abc import Iterator

from distgroups.verification.check import Code, Fault, local_check
from distgroups.verification.coverage import Checked
from distgroups.verification.job import Job, Needs

GRADIENT_UNREDUCED = Code(
    "gradient-unreduced",
    "no wrapper reduces the gradients of some trainable tensors",
    "Their copies will drift apart unless you reduce them yourself. "
    "Let the wrapper manage them or freeze them. If they should differ, declare them in Layout(local=...).",
    severity="warning",
)
REDUCTION = "gradient reduction"


def _unreduced(job: Job) -> Iterator[Fault | Checked]:
    if any(job.live.spread(param).batch_groups for param in job.params.values()):
        yield Checked(REDUCTION)
    for name, param in job.params.items():
        if param.requires_grad and name not in job.rank_specific_names and job.live.is_unreduced(param):
            yield GRADIENT_UNREDUCED.fault(name)


CHECKS = (local_check([GRADIENT_UNREDUCED], Needs.PARAMS | Needs.PEERS, _unreduced),)
