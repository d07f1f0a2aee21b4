"""FSDP2 must not cut the dimension that tensor parallelism has interleaved."""

from __future__ import annotations

from collections.abc import Iterator

from distgroups.backends.models.dtensor_regions import is_misdescribed
from distgroups.verification.check import Code, Fault, local_check
from distgroups.verification.job import Job, Needs

ROWS_MISORDERED = Code(
    "rows-misordered",
    "FSDP2 cuts rows that tensor parallelism has interleaved, so other tools load and gather them in the wrong order",
    "from_pretrained has then scrambled these weights. Shard them with colwise_gather_output in place of "
    "packed_colwise, or without FSDP. If only distgroups loads and saves them, ignore this code.",
)


def _misordered(job: Job) -> Iterator[Fault]:
    for name, param in job.params.items():
        if is_misdescribed(param):
            yield ROWS_MISORDERED.fault(name)


CHECKS = (local_check([ROWS_MISORDERED], Needs.PARAMS, _misordered),)
