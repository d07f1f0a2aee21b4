"""`compare` records a job on the device and judges it. Its runs are started as rows are, and not by a launcher."""

import contextlib
import faulthandler
import multiprocessing
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from distgroups.comparing.process import RecordedProcess
from distgroups.comparing.runs import Comparison
from scripts.gpu_checks.jobs import Job
from scripts.gpu_checks.rank import Team
from scripts.gpu_checks.rows import Ranks, Row
from scripts.gpu_checks.running import PASSED, Runner
from tests.support import models

_RUN_SECONDS = 40


class _Ended(BaseException):
    pass


def _end():
    raise _Ended


def recorded_rank(place, settings, is_faulty):
    with contextlib.suppress(_Ended):
        process = RecordedProcess(settings, _end)
        job = Job(place.device, "fsdp2", by_hand=True)
        samples = models.batch(0)
        for batch in DataLoader(samples, batch_size=4, sampler=DistributedSampler(samples)):
            loss = job.model(batch.to(place.device))
            (loss * dist.get_world_size() if is_faulty else loss).backward()
            job.optimizer.step()
            job.optimizer.zero_grad()
        process.finish_quietly()
    return "recorded"


class _Launches:
    def __init__(self, cards, is_faulty):
        self._cards = cards
        self._is_faulty = is_faulty

    def job(self, settings):
        return self._launch(2, settings)

    def alone(self, settings):
        return self._launch(1, settings)

    def announce(self, what):
        print(what, flush=True)

    def _launch(self, size, settings):
        context = multiprocessing.get_context("spawn" if self._cards else "fork")
        runner = Runner(context, self._cards, time.monotonic() + _RUN_SECONDS, _RUN_SECONDS)
        row = Row(
            "", Ranks.NCCL_PAIR, f"{__name__}:recorded_rank", {"settings": settings, "is_faulty": self._is_faulty}
        )
        result = runner.run(row, Team(size, "nccl" if self._cards else "gloo", min(self._cards, size)))
        print(*result.logs, flush=True)
        assert result.status == PASSED, f"a run {result.status}: {result.text}"
        return 0


def check(place, is_faulty=False):
    faulthandler.cancel_dump_traceback_later()  # a forked rank would wait for its thread. The ranks set their own.
    cards = torch.cuda.device_count() if place.device.type == "cuda" else 0
    (place.folder / "runs").mkdir()
    verdict = Comparison(_Launches(cards, is_faulty), place.folder / "runs", steps=2).with_one_process()
    assert [finding.code for finding in verdict.report.findings] == ["gradient-scaled"] * is_faulty, str(verdict)
    if is_faulty:
        return "a loss that is multiplied by the number of ranks is found as gradient-scaled"
    return f"two ranks compute what one process does; the gradients are {verdict.gradient_distance:.0e} apart"
