"""Each optimizer must be able to work on the tensors that the backend hands it."""

from __future__ import annotations

from collections.abc import Iterator

from distgroups.backends.optimizers.suitability import find_unsuited
from distgroups.verification.check import Code, Fault, local_check
from distgroups.verification.coverage import Checked
from distgroups.verification.job import Job, Needs

OPTIMIZER_UNSUITED = Code(
    "optimizer-unsuited",
    "the optimizer cannot work on these shards",
    "One that needs whole matrices needs WholeTensorOptimizer. A fused or foreach one needs the groups of plan.groups.",
)


def _unsuited(job: Job) -> Iterator[Fault | Checked]:
    is_sharded = Needs.VALUES in job.has and not all(piece.region.is_whole for piece in job.pieces.values())
    if is_sharded or any(optimizer.steps_flat_tensors for optimizer in job.optimizers):
        yield Checked("the optimizer's fitness for shards")
    for optimizer in job.optimizers:
        for unsuited in find_unsuited(job.live, optimizer, job.named_params(optimizer)):
            yield OPTIMIZER_UNSUITED.fault(unsuited.name, detail=unsuited.why)


CHECKS = (local_check([OPTIMIZER_UNSUITED], Needs.OPTIMIZER, _unsuited),)
