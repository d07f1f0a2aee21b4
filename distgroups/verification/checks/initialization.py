"""Every tensor must have memory, and values that someone put there."""

from __future__ import annotations

from collections.abc import Iterator

from distgroups.catalog.ties import is_unset
from distgroups.verification.check import Code, Fault, local_check
from distgroups.verification.coverage import Checked
from distgroups.verification.job import Job, Needs

ON_META = Code(
    "on-meta",
    "tensors are still on the meta device",
    "Call distgroups.materialize(model, device), then initialize or load them. Before that, pass values=False.",
)
BUFFER_UNSET = Code(
    "buffer-unset",
    "buffers still hold what materialize filled them with",
    "No checkpoint has non-persistent buffers. Initialize them, as transformers' init_weights() does, before loading.",
)


def _uninitialized(job: Job) -> Iterator[Fault | Checked]:
    yield Checked("meta tensors")
    for name, ref in (job.live.parameters | job.live.buffers).items():
        if ref.tensor.is_meta:
            yield ON_META.fault(name)
        elif not ref.persistent and is_unset(ref.tensor):
            yield BUFFER_UNSET.fault(name)


CHECKS = (local_check([ON_META, BUFFER_UNSET], Needs.VALUES, _uninitialized),)
