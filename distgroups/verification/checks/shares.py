"""Checks of what must be true of a tensor on all ranks before it is a fault."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from distgroups.verification.check import Check, Code, Fault, Observation, Variant, When
from distgroups.verification.coverage import Checked, NotChecked
from distgroups.verification.job import Job, Needs


class _Claim(NamedTuple):
    """What one rank finds to be true."""

    shares: dict[str, float]  # by name: this rank's share of the tensor, as in `Trained.share`
    ranks_needed: int  # how many ranks must make a claim for any of it to count


def on_all_ranks_check(
    code: Code, find_names: Callable[[Job], Iterable[str | Checked | NotChecked]], *, of_every_tensor: bool = False
) -> Check[_Claim]:
    """`find_names` gives the tensors of whose part on this rank it is true.

    With `of_every_tensor` it gives all or none, and it is a fault only if no rank that steps any gives none.
    """

    def observe(job: Job) -> Iterator[Observation[_Claim] | Checked | NotChecked]:
        trained = job.training.trained
        shares = {}
        for found in find_names(job):
            if isinstance(found, str):
                shares[found] = trained[found].share
            else:
                yield found
        if shares or (of_every_tensor and not trained):
            ranks_needed = len(job.training.peers.ranks) if of_every_tensor else 1
            yield Observation(job.scope, _Claim(shares, ranks_needed))

    return Check(
        codes=(code,),
        needs=Needs.TRAINING,
        observe=observe,
        value_type=_Claim,
        when=When.ANY_OBSERVED,
        compare=functools.partial(_add_up, code),
        needs_all_variants=True,
    )


def _add_up(code: Code, topic: str, variants: Sequence[Variant[_Claim]]) -> Iterator[Fault]:
    claims = [(variant.ranks, variant.value) for variant in variants if variant.value is not None]
    claiming_ranks = sum(len(ranks) for ranks, _ in claims)
    if any(claiming_ranks < claim.ranks_needed for _, claim in claims):
        return
    totals: dict[str, float] = defaultdict(float)
    for ranks, claim in claims:
        for name, share in claim.shares.items():
            totals[name] += share * len(ranks)
    whole = {name for name, total in totals.items() if total > 1 - 1e-9}
    yield from (code.fault(name) for name in totals if name in whole)
    for ranks, claim in claims:
        if not whole.isdisjoint(claim.shares):
            yield code.fault(ranks=ranks)
