"""Master weights must round to the model's weights, or the next step undoes a write."""

from __future__ import annotations

from collections.abc import Iterator

from distgroups.verification.check import Code, Fault, local_check
from distgroups.verification.coverage import Checked, NotChecked
from distgroups.verification.job import Job, Needs

MASTER_DIFFERS = Code(
    "master-differs",
    "DeepSpeed's master weights disagree with the model's",
    "The next step would undo the change. Write weights with distgroups.load or distgroups.update.",
)
_MASTERS = "master weights"


def _stale_masters(job: Job) -> Iterator[Fault | Checked | NotChecked]:
    if job.masters.compared:
        yield Checked(_MASTERS)
    for reason in job.masters.why_not_compared:
        yield NotChecked(_MASTERS, reason)
    for name in job.masters.differing:
        yield MASTER_DIFFERS.fault(name)


CHECKS = (local_check([MASTER_DIFFERS], Needs.VALUES, _stale_masters),)
