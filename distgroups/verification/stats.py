"""Weight, gradient and update norms for each group."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from distgroups.backends import LiveModel, OptimizerAdapter, open_optimizers
from distgroups.backends.hooks.clip_log import ClipLog
from distgroups.backends.libraries.torch_internals import open_ranks
from distgroups.base.errors import ConfigError, warn
from distgroups.base.patches import Patches
from distgroups.catalog import Catalog
from distgroups.catalog.catalog import bind
from distgroups.planning import Plan
from distgroups.planning.grouping import Group
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.sets import first_replica, rank_set
from distgroups.sharding.layout import Layout, resolve_layout
from distgroups.sharding.pieces import Piece
from distgroups.verification import averages
from distgroups.verification.hooks import ABOUT_TO_STEP
from distgroups.verification.norms import Norms, Reader, WeightSample, stepped_weights

Stats = dict[str, float]

_MOST_SAMPLED = 1 << 23  # elements on each rank, for the update


class _Term(NamedTuple):
    """Where one tensor's norm is added."""

    key: str  # in the result
    shared_label: str | None  # if the layout declares it shared. Only the first stage that does counts it.


class _Member(NamedTuple):
    name: str
    param: torch.Tensor
    group_id: str
    shared_label: str | None
    is_local: bool  # each rank has its own

    def term(self, quantity: str) -> _Term:
        return _Term(f"{quantity}/{self.group_id}", self.shared_label)


class _Measured(NamedTuple):
    """What one rank sends."""

    stage: int | str | None
    fingerprint: str
    rates: Stats
    norms: Stats  # of the pieces that count on this rank
    shared_norms: dict[str, Stats]  # the same for each shared tensor, by label


def group_stats(
    plan: Plan,
    model: nn.Module,
    optimizer: Any = None,
    *,
    step: Callable[[], Any] | None = None,
    layout: Layout | None = None,
    timeout: float | None = None,
) -> dict[str, float]:
    """The L2 norms of each group, as ``{"weight_norm/<group_id>": ..., "grad_norm/<group_id>": ...}``. Collective.

    Replicas and ties count once. Gradient norms are there only between the last backward pass and the step. Call it
    before you clip, or through `step` or `before_step`: those give the norm from before clipping on every backend.
    With `optimizer`, each group's current lr is added as ``"lr/<group_id>"``.

    Args:
        step: A function that clips, if you do, and steps `optimizer`. It may run the backward pass too. It is called,
            and ``"update_norm/<group_id>"`` is added: how far it moved the weights, or their master copies.
            Above 8 million elements on a rank, that is estimated from a sample of that size.
        layout: How the ranks rightly differ. A group's norm covers all stages, and every rank's local tensors.

    Example:
        >>> model(torch.tensor([1, 2])).sum().backward()
        >>> stats = dg.group_stats(plan, model, optimizer, step=optimizer.step)
        >>> [key for key in stats if key.endswith("/default")]
        ['grad_norm/default', 'lr/default', 'update_norm/default', 'weight_norm/default']
    """
    measurement = Measurement(plan.catalog, plan.planned_groups, model, optimizer, resolve_layout(layout), timeout)
    if step is None:
        hooked = ABOUT_TO_STEP.get()
        return measurement.take() if hooked is None else measurement.take(hooked.clips, [hooked.optimizer])
    if not callable(step):
        raise ConfigError(f"step takes a function, such as optimizer.step, and not {step!r}.")
    adapters = open_optimizers(LiveModel(model), optimizer)
    if not adapters:
        raise ConfigError("To measure a step, group_stats needs the optimizer that takes it.")
    stats: Stats = {}

    def measure_once() -> None:
        if not stats:
            stats.update(measurement.take(clips, keeps_weights=True))

    with Patches() as patches:
        clips = ClipLog(patches)
        for adapter in adapters:
            adapter.add_step_pre_hook(patches, measure_once)
        step()
    if not stats:  # it was only a micro-batch, or a loss scaler skipped it
        return {key: value for key, value in measurement.take().items() if not key.startswith("grad_norm/")}
    return dict(sorted((stats | measurement.updates()).items()))


class Measurement:
    """Of one step, for groups that may be only a part of a plan's. Both methods are collective."""

    def __init__(
        self,
        catalog: Catalog,
        groups: Sequence[Group],
        model: nn.Module,
        optimizer: Any,
        layout: Layout,
        timeout: float | None,
    ) -> None:
        self._catalog = catalog
        self._groups = groups
        self._model = model
        self._optimizer = optimizer
        self._layout = layout
        self._timeout = timeout
        self._sample = WeightSample({}, _MOST_SAMPLED)
        self._update_terms: dict[str, _Term] = {}  # by name, for what is in the sample

    def take(
        self, clips: ClipLog | None = None, stepping: Sequence[OptimizerAdapter] = (), keeps_weights: bool = False
    ) -> Stats:
        """The rates, and the norms of weights and gradients. `updates` needs the weights kept.

        An optimizer that is `stepping` may know a loss scale that the model does not.
        """
        ranks = open_ranks("group_stats", self._layout.group, self._timeout)
        counts = functools.partial(_counts_here, ranks.rank, self._stage_ranks(ranks))
        with ranks.fail_at_next_collective():
            live = self._live()
            params = _bind(self._catalog, live)
            members = list(self._members(live, params))
            optimizers = open_optimizers(live, self._optimizer)
            loss_scales = _pending_loss_scales([*optimizers, *stepping])
            norms = _norms(live, members, counts, loss_scales, clips)
            if keeps_weights:
                self._keep_weights(live, optimizers, members, counts)
            measured = self._message(live, norms, _rates(self._groups, optimizers, params))
        return ranks.reduce(measured, _total)

    def updates(self) -> Stats:
        """How far the weights have moved since they were kept."""
        ranks = open_ranks("group_stats", self._layout.group, self._timeout)
        with ranks.fail_at_next_collective():
            norms: dict[_Term, float] = defaultdict(float)
            for name, moved in self._sample.moved().items():
                term = self._update_terms[name]
                norms[term] = math.hypot(norms[term], moved.update_norm)
            measured = self._message(self._live(), norms, {})
        return ranks.reduce(measured, _total)

    def _live(self) -> LiveModel:
        averaged_copy = averages.copy_inside(self._catalog, self._model)
        return LiveModel(self._model if averaged_copy is None else averaged_copy)

    def _stage_ranks(self, ranks: Ranks) -> frozenset[int]:
        """A tensor may seem replicated on all ranks, and is so only within its stage."""
        if self._layout.stage is None:
            return rank_set(ranks.members)
        return rank_set(rank for rank, stage in ranks.gather(self._layout.stage).items() if stage == self._layout.stage)

    def _members(self, live: LiveModel, params: Mapping[str, torch.Tensor]) -> Iterator[_Member]:
        local_names = self._layout.local_names(self._catalog)
        shared_labels = {self._catalog[name].name: label for label, name in self._layout.shared.items()}
        later_copies = {id(tie.tensor) for tie in live.stage_ties().values() if not tie.is_first_copy}
        for param_group in self._groups:
            for name in param_group.names:
                if id(params[name]) not in later_copies:
                    yield _Member(name, params[name], param_group.id, shared_labels.get(name), name in local_names)

    def _keep_weights(
        self,
        live: LiveModel,
        optimizers: Sequence[OptimizerAdapter],
        members: Sequence[_Member],
        counts: Callable[[_Member, Piece], bool],
    ) -> None:
        stepped = {id(held.param): stepped_weights(live, one, held) for one in optimizers for held in one.params}
        readers: dict[str, Reader] = {}
        for member in members:
            read = stepped.get(id(member.param))
            if read is not None and counts(member, read()):
                readers[member.name] = read
                self._update_terms[member.name] = member.term("update_norm")
        self._sample = WeightSample(readers, _MOST_SAMPLED)

    def _message(self, live: LiveModel, norms: Mapping[_Term, float], rates: Stats) -> _Measured:
        def of(label: str | None) -> Stats:
            return {term.key: norm for term, norm in norms.items() if term.shared_label == label}

        stage = live.pipeline_stage() if self._layout.stage is None else self._layout.stage
        shared_norms = {label: of(label) for label in self._layout.shared}
        return _Measured(stage, self._catalog.fingerprint(), rates, of(None), shared_norms)


def _counts_here(rank: int, stage_ranks: frozenset[int], member: _Member, piece: Piece) -> bool:
    return member.is_local or first_replica(piece.replicas, stage_ranks) == rank


def _norms(
    live: LiveModel,
    members: Iterable[_Member],
    counts: Callable[[_Member, Piece], bool],
    loss_scales: Mapping[int, float],
    clips: ClipLog | None,
) -> dict[_Term, float]:
    norms = Norms[_Term]()
    for member in members:
        param = member.param
        adapter = live.adapter(param)
        weight = adapter.piece(param)
        gradient = adapter.gradient(param)
        if counts(member, weight):
            norms.add(member.term("weight_norm"), weight.data)
        if gradient is not None and counts(member, gradient):
            scale = adapter.gradient_scale(param) * loss_scales.get(id(param), 1.0)
            norms.add(member.term("grad_norm"), gradient.data, scale if clips is None else scale * clips.factor(param))
    return norms.totals()


def _bind(catalog: Catalog, live: LiveModel) -> Mapping[str, torch.Tensor]:
    if averages.changes_beside_averages(catalog, live):
        return bind(catalog, live)  # which raises, and lists the changes
    return {entry.name: live.parameters[entry.name].tensor for entry in catalog}


def _pending_loss_scales(optimizers: Iterable[OptimizerAdapter]) -> dict[int, float]:
    """By parameter id."""
    scales = {}
    for optimizer in optimizers:
        scale = optimizer.pending_loss_scale()
        for param_group in optimizer.param_groups:
            scales.update(dict.fromkeys(map(id, param_group["params"]), scale))
    return scales


def _rates(
    groups: Sequence[Group], optimizers: Iterable[OptimizerAdapter], params: Mapping[str, torch.Tensor]
) -> Stats:
    by_param = {}
    for adapter in optimizers:
        why_unknown = adapter.why_params_unknown()
        if why_unknown is not None:
            warn(f"group_stats has no learning rates or gradient norms: {why_unknown}.")
        by_group = [float(param_group["lr"]) for param_group in adapter.param_groups]
        by_param.update({id(held.param): by_group[held.group_index] for held in adapter.params})
    return {
        f"lr/{param_group.id}": by_param[id(params[name])]
        for param_group in groups
        for name in param_group.names
        if id(params[name]) in by_param
    }


def _total(received: dict[int, Any]) -> dict[str, float]:
    """On one rank: add up what all have measured."""
    measurements = [_Measured(*fields) for fields in received.values()]
    _require_one_model_a_stage(measurements)
    stats: dict[str, float] = {}
    counting_stage: dict[str, int | str | None] = {}
    for measured in measurements:
        counted = [measured.norms]
        for label, its_norms in measured.shared_norms.items():
            counting_stage.setdefault(label, measured.stage)
            if counting_stage[label] == measured.stage:
                counted.append(its_norms)
        for norms in counted:
            stats.update({key: math.hypot(stats.get(key, 0.0), norm) for key, norm in norms.items()})
        stats.update(measured.rates)
    return dict(sorted(stats.items()))


def _require_one_model_a_stage(measurements: Iterable[_Measured]) -> None:
    fingerprints: dict[int | str | None, str] = {}
    for measured in measurements:
        fingerprints.setdefault(measured.stage, measured.fingerprint)
        if fingerprints[measured.stage] != measured.fingerprint:
            raise ConfigError("The ranks have different models. For pipeline stages, pass layout=Layout(stage=...).")
