"""A loss scale that the optimizer takes out of the gradients must have been put into the loss."""

from __future__ import annotations

from collections.abc import Iterator

from distgroups.verification.check import Code, Fault, local_check
from distgroups.verification.job import Job, Needs

LOSS_SCALE_UNAPPLIED = Code(
    "loss-scale-unapplied",
    "DeepSpeed's stage 0 divides the gradients by an fp16 loss scale that it never applies to the loss",
    "Use bf16, or stage 1.",
)


def _unapplied(job: Job) -> Iterator[Fault]:
    for optimizer in job.optimizers:
        scale = optimizer.unapplied_loss_scale()
        if scale is not None:
            yield LOSS_SCALE_UNAPPLIED.fault(detail=f"they are {scale:g} times too small")


CHECKS = (local_check([LOSS_SCALE_UNAPPLIED], Needs.OPTIMIZER, _unapplied),)
