"""Data-parallel ranks must divide the data between them, and shuffle it anew for each epoch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distgroups.backends.hooks.training_events import Action
from distgroups.base.call_sites import Line
from distgroups.base.text import name_ranks
from distgroups.ranks.hashes import replicas_key, short_hash
from distgroups.verification.check import Check, Code, Fault, Observation, Variant, When, local_check
from distgroups.verification.coverage import Checked, NotChecked, needs_steps
from distgroups.verification.job import Job, Needs
from distgroups.verification.training.history import FIRST_STEPS

_DIVIDE = "Give the loader a DistributedSampler, or draw each rank's batches with a seed of its own."
DATA_REPEATED = Code(
    "data-repeated", "data-parallel ranks get the same batches", f"They all do one rank's work. {_DIVIDE}"
)
DATA_MAYBE_REPEATED = Code(
    "data-repeated",
    "data-parallel ranks seem to get the same batches",
    f"That is right if the model divides a batch among them itself. Otherwise: {_DIVIDE}",
    severity="warning",
    case="likely",
)
_SET_EPOCH = "Call sampler.set_epoch(epoch) before each epoch."
EPOCH_REPEATED = Code("epoch-repeated", "a shuffled epoch repeats the batches of an earlier one", _SET_EPOCH)
ORDER_REPEATED = Code(
    "epoch-repeated",
    "a shuffled epoch repeats the order of an earlier one",
    f"That is harmless if the dataset shuffles itself. Otherwise: {_SET_EPOCH}",
    severity="warning",
    case="order",
)
SEEDS_DIFFER = Code(
    "sampler-seeds-differ",
    "ranks shuffle differently before each takes its part, so they overlap and skip samples",
    "Give DistributedSampler the same seed, and set_epoch the same number, on every rank.",
)
_BATCHES = "that ranks get different batches"
_EPOCHS = "shuffling for each epoch"
_SEEDS = "samplers' seeds"
_DISTINCT_STEPS = 3  # a constant, such as the first loss of a model that starts at zero, is no evidence


class _Stream(NamedTuple):
    """A hash of each over the first steps. None if it was not seen, or did not vary."""

    batches: str | None
    model_inputs: str | None
    losses: str | None


class _Shuffle(NamedTuple):
    sampler_rank: int
    seed: int
    epoch: int
    line: Line | None


def _observe_stream(job: Job) -> Iterator[Observation[_Stream] | Checked | NotChecked]:
    look = job.training
    steps = look.history.data[1:]  # the first may follow a peek at the data, and has no model input
    if len(look.peers.batch_ranks) == 1 or look.history.step > FIRST_STEPS:
        return
    if len(steps) < _DISTINCT_STEPS:
        yield needs_steps(_BATCHES, _DISTINCT_STEPS + 1)
        return
    stream = _Stream(*(_hash_if_varied(hashes) for hashes in zip(*steps, strict=True)))
    yield Observation(replicas_key(look.peers.batch_ranks), stream)
    yield Checked(_BATCHES) if any(stream) else NotChecked(_BATCHES, "no batch or loss was seen to vary")


def _hash_if_varied(hashes: Sequence[str | None]) -> str | None:
    return short_hash(hashes)[:12] if len(set(hashes) - {None}) >= _DISTINCT_STEPS else None


def _compare_streams(topic: str, variants: Sequence[Variant[_Stream]]) -> Iterator[Fault]:
    """Ranks may rightly load one batch and each take a part, or gather one loss. Dropout makes losses differ."""
    by_data = defaultdict(list)
    for variant in variants:
        if variant.value is not None:
            by_data[variant.value.batches, variant.value.model_inputs].append(variant)
    for (batches, model_inputs), alike in by_data.items():
        same_loss = [one for one in alike if len(one.ranks) > 1 and one.value is not None and one.value.losses]
        ranks = [rank for variant in alike for rank in variant.ranks]
        if same_loss:
            code = DATA_REPEATED if batches or model_inputs else DATA_MAYBE_REPEATED
            yield code.fault(ranks=[rank for variant in same_loss for rank in variant.ranks])
        elif (model_inputs or batches) and len(ranks) > 1:
            yield DATA_MAYBE_REPEATED.fault(ranks=ranks)


def _repeated_epoch(job: Job) -> Iterator[Fault | Checked | NotChecked]:
    epochs = job.training.history.epochs
    if epochs:
        yield Checked(_EPOCHS) if len(epochs) > 1 else NotChecked(_EPOCHS, "no second epoch was seen")
    repeat = job.training.history.repeat
    if repeat is not None:
        code = EPOCH_REPEATED if repeat.later.has_same_batches(repeat.earlier) else ORDER_REPEATED
        yield code.fault(detail=f"the sampler is at epoch {repeat.later.epoch} again", line=repeat.later.line)


def _observe_shuffle(job: Job) -> Iterator[Observation[_Shuffle] | Checked]:
    look = job.training
    if look.history.epochs and look.history.step <= FIRST_STEPS:
        first = look.history.epochs[0]
        if first.replicas > 1:
            line = look.recorder.lines.get(Action.BUILD_SAMPLER, first.line)
            shuffle = _Shuffle(first.sampler_rank, first.seed, first.epoch, line)
            yield Observation(f"{first.dataset_size} among {first.replicas}", shuffle)
            yield Checked(_SEEDS)


def _compare_shuffles(topic: str, variants: Sequence[Variant[_Shuffle]]) -> Iterator[Fault]:
    """Groups of ranks may each divide the data by a seed of their own. Then each seed has every sampler rank."""
    by_order = defaultdict(list)
    for variant in variants:
        if variant.value is not None:
            by_order[variant.value.seed + variant.value.epoch].append((variant.ranks, variant.value))
    parts = {frozenset(shuffle.sampler_rank for _, shuffle in alike) for alike in by_order.values()}
    if len(parts) == 1:
        return
    for alike in by_order.values():
        ranks = [rank for its_ranks, _ in alike for rank in its_ranks]
        _, shuffle = alike[0]
        detail = f"seed {shuffle.seed} and epoch {shuffle.epoch} on {name_ranks(ranks)}"
        yield SEEDS_DIFFER.fault(detail=detail, ranks=ranks, line=shuffle.line)


CHECKS = (
    Check(
        codes=(DATA_REPEATED, DATA_MAYBE_REPEATED),
        needs=Needs.TRAINING | Needs.PEERS,
        observe=_observe_stream,
        value_type=_Stream,
        when=When.ALWAYS,
        compare=_compare_streams,
    ),
    local_check([EPOCH_REPEATED, ORDER_REPEATED], Needs.TRAINING, _repeated_epoch),
    Check(
        codes=(SEEDS_DIFFER,),
        needs=Needs.TRAINING | Needs.PEERS,
        observe=_observe_shuffle,
        value_type=_Shuffle,
        when=When.ALWAYS,
        compare=_compare_shuffles,
    ),
)
