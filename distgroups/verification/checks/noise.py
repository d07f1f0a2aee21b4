"""Data-parallel ranks should each draw their own noise for their own samples."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distgroups.base.call_sites import Line, shown
from distgroups.ranks.hashes import replicas_key, short_hash
from distgroups.verification.check import Check, Code, Fault, Observation, Variant, When
from distgroups.verification.coverage import Checked, NotChecked, needs_steps
from distgroups.verification.job import Job, Needs
from distgroups.verification.training.noise_log import LAST_STEP

NOISE_REPEATED = Code(
    "noise-repeated",
    "data-parallel ranks draw the same noise for different samples",
    "A step then sees no more noise than one rank does. Unless that is meant, seed each rank differently once the "
    "model is built: torch.manual_seed(seed + rank), or accelerate's set_seed(seed, device_specific=True).",
    severity="warning",
)
_NOISE = "that ranks draw different noise"
_DISTINCT_DRAWS = 3  # noise that is the same at every step is fixed on purpose


class _Draws(NamedTuple):
    """Hashes over the steps that were heard."""

    noise: str
    losses: str
    line: Line


def _observe(job: Job) -> Iterator[Observation[_Draws] | Checked | NotChecked]:
    look = job.training
    log = look.recorder.logs.noise
    if len(look.peers.batch_ranks) == 1 or look.history.step > LAST_STEP:
        return
    if look.history.step > 1 and not log.has_listened:
        yield NotChecked(_NOISE, "the job is compiled")
    for name, (line, hashes) in log.noise.items():
        if len(set(hashes)) < _DISTINCT_DRAWS:
            yield needs_steps(_NOISE, _DISTINCT_DRAWS + 1)
            continue
        losses = [step.loss for step in look.history.data]
        draws = _Draws(short_hash(hashes)[:12], short_hash(losses)[:12], line)
        yield Observation(f"{replicas_key(look.peers.batch_ranks)}/{name}", draws)
        yield Checked(_NOISE)


def _compare(topic: str, variants: Sequence[Variant[_Draws]]) -> Iterator[Fault]:
    """A seed for all, or for each local rank, makes sets of one size. Chance, among many ranks, does not.

    Ranks that have the same losses too are `data-repeated`.
    """
    by_noise = defaultdict(list)
    for variant in variants:
        if variant.value is not None:
            by_noise[variant.value.noise].append((variant.ranks, variant.value))
    if len({sum(len(ranks) for ranks, _ in alike) for alike in by_noise.values()}) > 1:
        return
    for alike in by_noise.values():
        if len({draws.losses for _, draws in alike}) > 1:
            line = alike[0][1].line
            ranks = [rank for its_ranks, _ in alike for rank in its_ranks]
            yield NOISE_REPEATED.fault(detail=f"at {shown(line)}", ranks=ranks, line=line)


CHECKS = (
    Check(
        codes=(NOISE_REPEATED,),
        needs=Needs.TRAINING | Needs.PEERS,
        observe=_observe,
        value_type=_Draws,
        when=When.ALWAYS,
        compare=_compare,
    ),
)
