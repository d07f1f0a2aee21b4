"""When a gradient that differs says nothing of the job, since the script may not use the batches as they come."""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from distgroups.base.report import Finding, Report
from distgroups.comparing.judging import Verdict, codes
from distgroups.comparing.record import Record, Step
from distgroups.sharding.sketch import length

_ABOUT_GRADIENTS = (codes.GRADIENT_SCALED, codes.SAMPLES_REWEIGHTED, codes.GRADIENT_WRONG)
_ALIKE = 0.05  # of a gradient's length. Rounding stays far below it.


def with_doubts(verdict: Verdict, job: Record, reference: Record) -> Verdict:
    """A script that agrees with its reference has cut the batch rightly, so a pass stands."""
    findings = tuple(_doubted(finding, job, reference) for finding in verdict.report.findings)
    return dataclasses.replace(verdict, report=Report(findings, verdict.report.skipped))


def _doubted(finding: Finding, job: Record, reference: Record) -> Finding:
    doubt = _doubt(finding, job, reference) if finding.code in _ABOUT_GRADIENTS else None
    if doubt is None:
        return finding
    return dataclasses.replace(finding, code=codes.NOT_COMPARED, message=f"{finding.message.splitlines()[0]}\n{doubt}")


def _doubt(finding: Finding, job: Record, reference: Record) -> str | None:
    if finding.code == codes.SAMPLES_REWEIGHTED and _has_most_batches(job, finding.step):
        return (
            "But that step took more batches than any other, so the script may have dropped some on purpose, "
            "as after a spike. Turn that off for the comparison."
        )
    if _slices_shared_batch(job.steps[0]):
        return (
            "But ranks take their own parts of one batch, and on one rank the script may not take all of it. "
            "Check that it slices by the number of ranks, or give each rank its own samples."
        )
    if _passes_per_batch(reference) > _passes_per_batch(job):
        return (
            "But the script cuts a batch into micro-batches itself, and makes more of the merged one. "
            "Check that it divides the loss by their real number, or take each micro-batch from the DataLoader."
        )
    return None


def _slices_shared_batch(step: Step) -> bool:
    """Whether ranks that were given the same samples have other gradients."""
    by_samples = defaultdict(list)
    for batch in step.batches:
        if batch.samples and batch.gradient is not None:
            by_samples[batch.micro_step, batch.samples].append(batch.gradient)
    return any(length(one - first) > _ALIKE * length(first) for first, *others in by_samples.values() for one in others)


def _passes_per_batch(record: Record) -> float:
    return max(len(step.batches) for step in record.steps) / (record.ranks * record.accumulation)


def _has_most_batches(job: Record, number: int | None) -> bool:
    """The step after it may be the short one at an epoch's end, so that one alone shows nothing."""
    own = next(len(step.batches) for step in job.steps if step.number == number)
    others = [len(step.batches) for step in job.steps if step.number != number]
    return (number != 1 or len(others) > 1) and own > max(others)
