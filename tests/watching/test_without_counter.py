"""A backend that does not count its collectives, or counts something else."""

import contextlib
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import distgroups as dg
from tests.support import ranks
from tests.watching.harness import Run, own_batch, watched
from tests.watching.sound import ranks_take_different_numbers_of_steps

NOT_COUNTED = "agreement between ranks (torch does not count this backend's collectives)"


def unsupported(process_group):
    """As "nccl-lazy" in torch 2.15 and 2.16, which inherits the method of all backends."""
    raise RuntimeError("Backend nccl-lazy does not yet support sequence numbers.")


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
    dist.ProcessGroup._get_sequence_number_for_group = lambda process_group: 0
    with mock.patch.object(dist, "get_backend", return_value="a plugin"):
        constant = watch_faulty_job()
    del dist.ProcessGroup._get_sequence_number_for_group
    return counted, raising, constant, watch_faulty_job()


@pytest.mark.slow
def test_ranks_are_then_not_checked_against_each_other_and_each_is_still_checked():
    (found, _, checked), *uncounted = ranks.run(2, with_and_without_counter)[0]
    assert {"gradients-reused", "replicas-differ"} <= found
    assert "replicas" in checked
    for found, skipped, checked in uncounted:
        assert found == {"gradients-reused"}
        assert "replicas" not in checked
        assert NOT_COUNTED in skipped
        assert not [what for what in skipped if what.startswith("some steps")]


def stepping_before_any_collective():
    with contextlib.redirect_stderr(io.StringIO()), dg.watch() as watcher:
        run = Run("fsdp1_NO_SHARD")
        with run.model.no_sync():
            run.model(own_batch(0)).backward()
        run.step()
        count = dist.group.WORLD._get_sequence_number_for_group()
        dist.barrier()
    return count, {finding.code for finding in watcher.report.findings}, watcher.report.skipped


@pytest.mark.slow
def test_a_true_count_of_nothing_is_believed():
    for count, found, skipped in ranks.run(2, stepping_before_any_collective):
        assert count == 0
        assert "gradients-differ" in found
        assert NOT_COUNTED not in skipped


def joining_with_an_idle_backend():
    """In a group with two backends torch asks the GPU's, which may have run a barrier and nothing else."""
    with (
        mock.patch.object(dist.ProcessGroup, "_get_sequence_number_for_group", lambda process_group: 1),
        mock.patch.object(dist, "get_backend_config", return_value="cpu:gloo,cuda:nccl"),
    ):
        report, _ = watched(ranks_take_different_numbers_of_steps, "ddp")
    return report


@pytest.mark.slow
def test_a_count_that_stands_still_beside_another_backend_is_not_believed():
    for report in ranks.run(2, joining_with_an_idle_backend):
        assert report.findings == ()
        assert NOT_COUNTED in report.skipped


def two_ranks_have_a_word():
    """gloo counts it. They would then seem to be ahead of the third, and be compared with a later step or none."""
    with contextlib.redirect_stderr(io.StringIO()), dg.watch() as watcher:
        run = Run("ddp")
        run.train(map(own_batch, range(3)))
        if dist.get_rank() == 0:
            dist.send(torch.ones(1), 1)
        elif dist.get_rank() == 1:
            dist.recv(torch.ones(1), 0)
        run.train(map(own_batch, range(3, 7)))
        dist.barrier()
    return watcher.report.findings, watcher.auditor.board.completed


@pytest.mark.slow
def test_what_some_ranks_send_each_other_does_not_put_them_out_of_step():
    assert ranks.run(3, two_ranks_have_a_word) == [((), 7)] * 3
