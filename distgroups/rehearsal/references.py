"""What the ranks must match: one process that takes each step's batches as one."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch

from distgroups.base.errors import ConfigError
from distgroups.comparing.judging import Verdict, codes, judge
from distgroups.comparing.noise import with_noise
from distgroups.comparing.record import Record
from distgroups.planning import Plan
from distgroups.rehearsal.training import Job, train_alone

_WEIGHTS_OF_BATCHES = (codes.SAMPLES_REWEIGHTED, codes.GRADIENT_SCALED)


class References:
    """Making one trains the single process.

    It also takes the batches in turn. That gives each batch's own gradient, by which a reweighting is known. And it
    stands in where batches cannot be merged, or where the loss rightly depends on its batch, as with BatchNorm.
    """

    def __init__(self, job: Job, plan: Plan, device: torch.device) -> None:
        self._job = job
        self._plan = plan
        self._device = device
        self._in_turn = self._train(merges=False)
        self._merged: Record | None = None
        self._why_in_turn: str | None = None
        try:
            self._merged = self._train(merges=True)
        except ConfigError as error:
            self._why_in_turn = f"the batches do not train as one ({error.__cause__ or error!s:.200})"
            return
        alone = judge(self._as_ranks(self._in_turn), self._merged).report
        if any(finding.code not in _WEIGHTS_OF_BATCHES for finding in alone.findings):
            self._why_in_turn = "the loss depends on what shares a batch, or draws random numbers"

    def judge(self, record: Record) -> Verdict:
        record = self._as_ranks(record)
        if self._merged is not None:
            verdict = judge(record, self._merged)
            if verdict.report.ok or self._why_in_turn is None:
                return verdict
        unseen = f"a mean of means: one process took the ranks' batches in turn, since {self._why_in_turn}"
        return judge(record, replace(self._in_turn, unseen=[unseen]))

    def _as_ranks(self, record: Record) -> Record:
        """With the job's counts, and with the gradient of each batch as the single process found it."""
        pairs = zip(record.steps, self._in_turn.steps, strict=True)
        steps = [replace(step, batches=in_turn.batches) for step, in_turn in pairs]
        return replace(record, ranks=self._job.ranks, accumulation=self._job.accumulation, steps=steps)

    def _train(self, merges: bool) -> Record:
        """In fp32. For a job in bf16, the noise is how far bf16 takes one process from that."""
        record = self._train_in("fp32", merges)
        if self._job.precision == "fp32":
            return record
        return replace(with_noise(record, self._train_in("bf16", merges)), precision="bf16")

    def _train_in(self, precision: str, merges: bool) -> Record:
        job = self._job
        where = f"in one process in {precision}"
        task = job.task()
        try:
            record = train_alone(task, self._plan, job._replace(precision=precision), self._device, merges)
        except Exception as error:
            raise ConfigError(f"{job.model} does not train {where}: {type(error).__name__}: {error}") from error
        updates = [tensor.update for tensor in record.steps[-1].tensors.values() if tensor.update is not None]
        if not np.isfinite(updates).all():
            raise ConfigError(f"{job.model} reaches NaN or infinity {where}, so there is nothing to compare with.")
        return record
