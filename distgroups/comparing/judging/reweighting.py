"""Tell whether two gradients are sums of the same backward passes, and with what weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distgroups.comparing.judging.pairs import Gap, StepPair
from distgroups.comparing.record import MAX_PASSES, Batch
from distgroups.sharding.sketch import SIZE, best_factor, length

# Of the difference. Passes that have nothing to do with it leave two thirds or more, even if there are MAX_PASSES.
_UNEXPLAINED = 0.25
_NEGLIGIBLE = 0.01  # of the largest weight


class Reweighting(NamedTuple):
    batches: list[Batch]
    ratios: list[float]  # how many times as much each counts in the job as in the reference
    factor: float  # the job's weights together, over the reference's

    @property
    def dropped(self) -> list[Batch]:
        limit = _NEGLIGIBLE * float(np.median(np.abs(self.ratios)) or max(np.abs(self.ratios)))
        return [batch for batch, ratio in zip(self.batches, self.ratios, strict=True) if abs(ratio) <= limit]

    @property
    def is_mean_of_means(self) -> bool:
        """Whether a pass's targets count the less the more it has. The count may be one off for each sample."""
        tokens = [batch.tokens or 0 for batch in self.batches]
        if not all(tokens) or len(set(tokens)) == 1 or min(self.ratios) <= 0:
            return False
        spread = np.std(np.log(self.ratios))
        return bool(np.std(np.log(self.ratios) + np.log(tokens)) < 0.5 * spread)


def can_fit(pair: StepPair) -> bool:
    """Too many passes, for the sketch or for a very small model, would fit any gradient."""
    batches = pair.job.batches
    elements = sum(pair.runs.numel(name) for name, tensor in pair.job.tensors.items() if tensor.gradient is not None)
    has_passes = len(batches) > 1 and all(batch.gradient is not None for batch in batches)
    return has_passes and len(batches) <= MAX_PASSES * min(1.0, elements / SIZE)


def is_mean_of_means(pair: StepPair, gaps: Sequence[Gap]) -> bool:
    weights = fit(pair, gaps)
    return weights is not None and weights.is_mean_of_means


def fit(pair: StepPair, gaps: Sequence[Gap]) -> Reweighting | None:
    """None unless other weights on the job's passes explain the difference."""
    if not can_fit(pair):
        return None
    passes = np.array([batch.gradient for batch in pair.job.batches]).T
    job = np.sum([gap.job for gap in gaps], axis=0)
    reference = np.sum([gap.reference for gap in gaps], axis=0)
    if not all(np.isfinite(values).all() and values.any() for values in (passes, job, reference)):
        return None
    job_weights, reference_weights = np.linalg.lstsq(passes, np.stack([job, reference], axis=1), rcond=1e-6)[0].T
    factor = best_factor(job, reference)
    difference = job - factor * reference
    explained = passes @ (job_weights - factor * reference_weights)
    if not length(difference - explained) < _UNEXPLAINED * length(difference):
        return None
    if length(reference - passes @ reference_weights) > _UNEXPLAINED * length(reference):
        return None
    counted = np.abs(reference_weights) > 1e-4 * np.abs(reference_weights).max()
    batches = [batch for batch, is_counted in zip(pair.job.batches, counted, strict=True) if is_counted]
    ratios = job_weights[counted] / reference_weights[counted]
    return Reweighting(batches, ratios.tolist(), float(job_weights.sum() / reference_weights.sum()))
