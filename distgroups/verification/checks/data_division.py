"""A dataset must be divided among the ranks once. Of a share that is divided again, most goes to no rank."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from distgroups.backends.hooks.prepared_loaders import Division
from distgroups.verification.check import Check, Code, Fault, Observation, Variant, When
from distgroups.verification.coverage import Checked
from distgroups.verification.job import Job, Needs
from distgroups.verification.training.history import FIRST_STEPS

DATA_SKIPPED = Code(
    "data-skipped",
    "accelerate divides a loader that its DistributedSampler has divided already",
    "Give prepare() a loader without a DistributedSampler, or keep this one out of prepare().",
)
_DIVIDED_ONCE = "that accelerate's loader is divided once"


def _observe(job: Job) -> Iterator[Observation[Division] | Checked]:
    look = job.training
    division = look.recorder.logs.loaders.current_division()
    if division is not None and look.history.step <= FIRST_STEPS:
        yield Observation(job.scope, division)
        yield Checked(_DIVIDED_ONCE)


def _compare(topic: str, variants: Sequence[Variant[Division]]) -> Iterator[Fault]:
    """The two may rightly nest, as when the sampler divides among nodes. Then each pair of shares has a rank.

    Ranks whose samplers all take one share leave the others to ranks that are not their peers, or out on purpose.
    """
    divisions = [variant.value for variant in variants if variant.value is not None]
    if not divisions:
        return
    first = divisions[0]
    sampler_parts = {one.by_sampler.part for one in divisions}
    if len(sampler_parts) < 2:
        return
    if first.is_dispatched:
        seen = 1 / len(sampler_parts)
    else:
        pairs = {(one.by_sampler.part, one.by_accelerate.part) for one in divisions}
        seen = len(pairs) / (len(sampler_parts) * len({one.by_accelerate.part for one in divisions}))
    if seen < 1:
        ranks = [rank for variant in variants for rank in variant.ranks]
        detail = f"each epoch leaves out {1 - seen:.0%} of the samples"
        yield DATA_SKIPPED.fault(detail=detail, ranks=ranks, line=first.line)


CHECKS = (
    Check(
        codes=(DATA_SKIPPED,),
        needs=Needs.TRAINING | Needs.PEERS,
        observe=_observe,
        value_type=Division,
        when=When.ALWAYS,
        compare=_compare,
    ),
)
