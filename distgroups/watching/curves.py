"""Each group's rate, gradient norm and update over the steps, for a report's plots.

Only a step with a look is measured. Each rank measures its own pieces, and the sums go through the store.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distgroups.backends.hooks.clip_log import ClipLog
from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.ranks.board import Board
from distgroups.ranks.collectives import this_rank
from distgroups.ranks.hashes import replicas_key
from distgroups.ranks.sets import first_replica
from distgroups.reporting.outcome import Curve, Point, finite_or_none, ratio
from distgroups.sharding.pieces import Piece
from distgroups.verification.job import Job
from distgroups.verification.norms import Norms, WeightSample, stepped_weights
from distgroups.verification.training.history import FIRST_STEPS, History, host_number
from distgroups.verification.training.recorder import Recorder

_MOST_SAMPLED = 1 << 20  # elements on each rank, for the update
_MOST_POINTS = 8192  # of all the groups of one optimizer
_MOST_STEPS = 256
_FEWEST_STEPS = 32
_PATIENCE = 1.0  # seconds that the first rank waits for the others' sums. They have just taken the same step.


class _GroupNorms(NamedTuple):
    """Of one rank's pieces, or of all. A gradient that cannot be read has the norm NaN."""

    title: str
    lr: float | None
    gradient: float
    weight: float
    update: float


class _OpenStep(NamedTuple):
    """What a look has measured, until the step is taken."""

    number: int
    holders: frozenset[int]  # the ranks whose sums are needed
    groups: list[_GroupNorms]
    group_of: dict[str, int]  # an index, by name
    sample: WeightSample


@dataclass
class _Series:
    """The points of one optimizer. Once there are too many, those after the first steps are kept further apart."""

    first_rank: int
    stage: int | str | None
    by_step: dict[int, dict[str, Point]] = field(default_factory=dict)  # and then by the group's title
    spacing: int = 1

    def add(self, step: int, points: dict[str, Point]) -> None:
        self.by_step[step] = points
        most_steps = max(_FEWEST_STEPS, min(_MOST_STEPS, _MOST_POINTS // max(1, len(points))))
        while len(self.by_step) > most_steps:
            self.by_step = {kept: self.by_step[kept] for kept in self._spaced_steps()}
            if len(self.by_step) > most_steps:
                self.spacing *= 2

    def _spaced_steps(self) -> list[int]:
        """The first steps, the earliest of each stretch of `spacing` steps, and the latest."""
        steps = sorted(self.by_step)
        earliest = {step // self.spacing: step for step in reversed(steps)}
        return sorted({*steps[:FIRST_STEPS], *earliest.values(), steps[-1]})


class Curves:
    """It follows a job until its hooks are undone. Only the first of the ranks that train a model keeps its points."""

    def __init__(self, name: str, recorder: Recorder, hooks: QuietHooks) -> None:
        """`name` is the same on every rank."""
        self._name = name
        self._recorder = recorder
        self._clips = ClipLog(hooks.patches)
        self._board = Board()
        self._waits_for_others = True
        self._due_next: set[str] = set()  # by `History.key`, as are these two
        self._open_steps: dict[str, _OpenStep | None] = {}  # None if measuring failed
        self._series: dict[str, _Series] = {}
        self._hooks = hooks
        hooks.patches.on_undo(self._open_steps.clear)

    @property
    def all(self) -> tuple[Curve, ...]:
        curves = []
        for key, series in self._series.items():
            by_group = defaultdict(list)
            for step in sorted(series.by_step):
                for title, point in series.by_step[step].items():
                    by_group[title].append(point)
            for title, points in by_group.items():
                curves.append(Curve(key, title, tuple(points), series.first_rank, series.stage))
        return tuple(curves)

    def looked(self, job: Job) -> None:
        """A look that is not on the schedule is left out: the other ranks may not take it."""
        history = job.training.history
        if history.step == 0 or not self._recorder.is_due(history.step):
            return
        peers = job.training.peers.ranks
        if this_rank() == min(peers) and history.key not in self._series:
            self._series[history.key] = _Series(
                min(peers), job.live.pipeline_stage() if job.stage is None else job.stage
            )
        self._open_steps[history.key] = self._hooks.quiet(_measure)(job, self._clips)

    def stepped(self, history: History) -> None:
        if self._recorder.is_due(history.step + 1):
            self._due_next.add(history.key)
        else:
            self._due_next.discard(history.key)
        self._clips.is_on = bool(self._due_next)
        if not self._clips.is_empty:
            self._clips.forget(history.params())
        step = self._open_steps.pop(history.key, None)
        if step is not None and step.number == history.step:
            self._hooks.quiet(self._add_up)(history.key, step)

    def _add_up(self, key: str, step: _OpenStep) -> None:
        message = {"key": key, "step": step.number, "groups": _with_updates(step)}
        if len(step.holders) == 1:
            self._keep(_total([message]))
            return
        name = f"{self._name}/curves/{key}/{replicas_key(step.holders)}/{step.number}"
        self._board.post(
            name, sorted(step.holders), message, {}, lambda messages, fetch: _total(list(messages.values()))
        )
        waits = key in self._series and self._waits_for_others
        for reply in self._board.collect(_PATIENCE if waits else 0.0):
            self._keep(reply)
        self._waits_for_others = self._board.completed > 0  # if none ever did, the others were not asked for a report

    def _keep(self, message: dict[str, Any]) -> None:
        series = self._series.get(message["key"])
        if series is not None:
            groups = [_GroupNorms(*fields) for fields in message["groups"]]
            trained = [group for group in groups if group.weight != 0 or group.gradient != 0]
            series.add(message["step"], {group.title: _point(message["step"], group) for group in trained})


def _measure(job: Job, clips: ClipLog) -> _OpenStep:
    look = job.training
    optimizer = look.optimizer
    local_names = job.layout.local_names(job.catalog)

    def counts(name: str, piece: Piece) -> bool:
        return name in local_names or first_replica(piece.replicas, look.peers.ranks) == this_rank()

    gradients = Norms[int]()
    unreadable = set()
    readers = {}
    loss_scale = optimizer.pending_loss_scale()
    for name, trained in look.trained.items():
        param, index = trained.held.param, trained.held.group_index
        if trained.is_gradient_hidden:
            unreadable.add(index)
        elif trained.gradient is not None and counts(name, trained.gradient):
            scale = job.live.adapter(param).gradient_scale(param) * loss_scale
            gradients.add(index, trained.gradient.data, scale * clips.factor(param))
        if counts(name, trained.stepped):
            readers[name] = stepped_weights(job.live, optimizer, trained.held)
    norms = gradients.totals() | dict.fromkeys(unreadable, math.nan)
    groups = []
    for index in range(len(optimizer.param_groups)):
        lr = host_number(optimizer.options(index).get("lr"))
        groups.append(_GroupNorms(optimizer.group_title(index), lr, norms.get(index, 0.0), 0.0, 0.0))
    group_of = {name: look.trained[name].held.group_index for name in readers}
    holders = frozenset({this_rank()}) if _holds_all(job) and not local_names else look.peers.ranks
    return _OpenStep(look.history.step, holders, groups, group_of, WeightSample(readers, _MOST_SAMPLED))


def _holds_all(job: Job) -> bool:
    """As each rank does under DDP."""
    look = job.training
    trainable = {name for name, held in job.named_params(look.optimizer) if held.param.requires_grad}
    return look.trained.keys() == trainable and all(one.stepped.region.is_whole for one in look.trained.values())


def _with_updates(step: _OpenStep) -> list[_GroupNorms]:
    groups = list(step.groups)
    for name, moved in step.sample.moved().items():
        group = groups[step.group_of[name]]
        weight, update = math.hypot(group.weight, moved.weight_norm), math.hypot(group.update, moved.update_norm)
        groups[step.group_of[name]] = group._replace(weight=weight, update=update)
    return groups


def _total(messages: list[dict[str, Any]]) -> dict[str, Any]:
    """Over the ranks, and over the groups into which a backend has split one."""
    by_title: dict[str, list[_GroupNorms]] = defaultdict(list)
    for message in messages:
        for fields in message["groups"]:
            group = _GroupNorms(*fields)
            by_title[group.title].append(group)
    return messages[0] | {"groups": [_joined(parts) for parts in by_title.values()]}


def _joined(parts: list[_GroupNorms]) -> _GroupNorms:
    return parts[0]._replace(
        gradient=math.hypot(*(part.gradient for part in parts)),
        weight=math.hypot(*(part.weight for part in parts)),
        update=math.hypot(*(part.update for part in parts)),
    )


def _point(step: int, group: _GroupNorms) -> Point:
    return Point(step, finite_or_none(group.lr), finite_or_none(group.gradient), ratio(group.update, group.weight))
