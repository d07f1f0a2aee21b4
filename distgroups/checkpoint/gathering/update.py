"""`update`: a load from tensors in memory, be they a mapping or a stream, on all ranks or on one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

import torch
from torch import nn

from distgroups.backends.libraries.torch_internals import open_ranks
from distgroups.base.errors import CheckpointError, DistgroupsError
from distgroups.base.text import name_list
from distgroups.catalog import Catalog
from distgroups.checkpoint.gathering.streaming import StreamLoader
from distgroups.checkpoint.gathering.under_way import Pair, abandon_gathers, fetch_before_writing, release_other_ranks
from distgroups.checkpoint.loading.load import LoadResult, apply_load, check_plan
from distgroups.checkpoint.loading.plan import Destination, LoadPlan, plan_weights
from distgroups.checkpoint.state.job import Job
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.checkpoint.stored.source import Source
from distgroups.planning import Plan
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.layout import Layout, resolve_layout

_MOST_NAMES_SHOWN = 40  # with the layers folded, that is all of most models


def update(
    catalog: Catalog | Plan,
    model: nn.Module,
    tensors: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]] | None,
    *,
    strict: bool = True,
    layout: Layout | None = None,
    timeout: float | None = None,
) -> LoadResult:
    """As `load`, from whole tensors: a mapping, or a stream of pairs such as `gather` yields. Collective.

    Every rank passes the same, or one rank does and the others pass None or an empty one. A mapping is
    checked before anything changes. A stream is written as it comes, and an error names what was already written.
    For only some of the model's tensors, pass ``strict=False``.

    Example:
        >>> result = dg.update(plan, model, {"norm.bias": torch.ones(4)}, strict=False)
        >>> model.norm.bias.tolist()
        [1.0, 1.0, 1.0, 1.0]
    """
    release_other_ranks()
    layout = resolve_layout(layout)
    ranks = open_ranks("update", layout.group, timeout)
    job = Job(catalog, model)
    with ranks.fail_at_next_collective():
        given = _Given.of(tensors)
    kinds = set(ranks.reduce(given.kind, lambda kinds: list(set(kinds.values()))))
    if kinds == {"none"}:
        raise CheckpointError("update got None on every rank. Pass the tensors on all ranks, or on one.")
    if kinds == {"mapping"} or kinds <= {"empty", "none"}:
        return _from_mapping_on_all(job, given.mapping, strict, layout, ranks)
    try:
        if "mapping" in kinds:
            return _from_mapping_on_some(job, given, strict, layout, ranks)
        return _from_stream(job, given.stream, strict, layout, ranks)
    except BaseException:
        if "stream" in kinds:
            abandon_gathers()  # as all ranks do. Otherwise each would leave its own when it drops the traceback.
        raise


class _Given(NamedTuple):
    """What one rank has passed."""

    kind: Literal["mapping", "stream", "empty", "none"]
    mapping: Mapping[str, torch.Tensor]
    stream: Iterable[Pair]

    @classmethod
    def of(cls, tensors: object) -> _Given:
        if tensors is None:
            return cls("none", {}, ())
        if isinstance(tensors, Mapping):
            return cls("mapping" if tensors else "empty", tensors, ())
        if isinstance(tensors, Iterable) and not isinstance(tensors, str | torch.Tensor):
            return cls("stream", {}, tensors)
        raise CheckpointError(
            f"update takes a mapping from names to tensors, or pairs of them, not a {type(tensors).__name__}."
        )


def _from_mapping_on_all(
    job: Job, tensors: Mapping[str, torch.Tensor], strict: bool, layout: Layout, ranks: Ranks
) -> LoadResult:
    with ranks.fail_at_next_collective(long_running=True):
        destination = Destination.of(job, layout, ranks, tensors)
        source = Source.given(tensors, targets=_memory_of(destination))
        plan = plan_weights(destination, Checkpoint(source), strict, ranks)
    return _apply(check_plan(plan, True, ranks), ranks)


def _from_mapping_on_some(job: Job, given: _Given, strict: bool, layout: Layout, ranks: Ranks) -> LoadResult:
    """It is sent twice, first to be checked, so that no other rank has to hold all of it."""
    trial = StreamLoader(job, layout, ranks, is_trial=True)
    with ranks.fail_together():
        source = Source.given(given.mapping, targets=_memory_of(trial.destination))

    def send() -> Iterable[Pair]:
        return ((key, source.read(key)) for key in source.specs)

    trial.run(send() if given.mapping else given.stream, strict)
    return _from_stream(job, send(), strict, layout, ranks)


def _from_stream(job: Job, pairs: Iterable[Pair], strict: bool, layout: Layout, ranks: Ranks) -> LoadResult:
    loader = StreamLoader(job, layout, ranks)
    try:
        return _apply(loader.run(pairs, strict), ranks)
    except DistgroupsError as error:
        cause = str(error).replace("Nothing was loaded.", "").rstrip()
        written = name_list(dict.fromkeys(loader.written.values()), limit=_MOST_NAMES_SHOWN)
        error.args = (f"{cause}\nAlready written: {written}." if written else f"{cause} Nothing was loaded.",)
        raise


def _apply(plan: LoadPlan, ranks: Ranks) -> LoadResult:
    fetch_before_writing(plan.destination.state.live, [*plan.match.keys, *plan.value_names])
    return apply_load(plan, ranks)


def _memory_of(destination: Destination) -> list[torch.Tensor]:
    return [weight.piece.data for weight in destination.state.weights.values()]
