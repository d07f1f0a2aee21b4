"""A backend that does not count its collectives."""

import contextlib
import io

import pytest
import torch.distributed as dist

import distgroups as dg
from tests.support import ranks
from tests.watching.harness import Run, own_batch


def unsupported(process_group):
    raise RuntimeError("Backend other does not yet support sequence numbers.")


def watch_faulty_job():
    """It never clears its gradients, and goes round its wrapper, so that the replicas drift."""
    with contextlib.redirect_stderr(io.StringIO()), dg.watch() as watcher:
        run = Run("ddp")
        for step in range(4):
            run.module(own_batch(step)).backward()
            run.optimizer.step()
        dist.barrier()
    return {finding.code for finding in watcher.report.findings}, watcher.report.skipped, watcher.checked


def with_and_without_counter():
    counted = watch_faulty_job()
    dist.ProcessGroup._get_sequence_number_for_group = unsupported
    raising = watch_faulty_job()
    del dist.ProcessGroup._get_sequence_number_for_group
    return counted, raising, watch_faulty_job()


@pytest.mark.slow
def test_ranks_are_then_not_checked_against_each_other_and_each_is_still_checked():
    (found, _, checked), *uncounted = ranks.run(2, with_and_without_counter)[0]
    assert {"gradients-reused", "replicas-differ"} <= found
    assert "replicas" in checked
    for found, skipped, checked in uncounted:
        assert found == {"gradients-reused"}
        assert "replicas" not in checked
        assert "agreement between ranks (torch does not count this backend's collectives)" in skipped
        assert not [what for what in skipped if what.startswith("some steps")]
