"""What a save takes from one model and its optimizer, while training waits.

Planning a save takes many exchanges. So the plan is kept, and serves again for as long as every rank's tensors keep
their outline. A save then only finds the pieces, and reads the step counts, the options and the schedule.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from distgroups.backends import LiveModel, open_optimizers
from distgroups.backends.dtensor import find_shard, is_sharded_unlike, shard_key
from distgroups.base.errors import warn
from distgroups.base.text import name_ranks
from distgroups.checkpoint import optimizer_state, schedule_records
from distgroups.checkpoint.copies import compare_copies
from distgroups.checkpoint.format.state_fields import Structure
from distgroups.checkpoint.manifest import ElementwiseField, ScalarField, WholeField
from distgroups.checkpoint.model_state import ShardedItem
from distgroups.checkpoint.optimizer_additions import with_additions
from distgroups.checkpoint.optimizer_state import MASTER, state_key
from distgroups.checkpoint.running.disks import Disk
from distgroups.checkpoint.running.replica_samples import Sample, Verdict, compare_samples, take_sample
from distgroups.checkpoint.running.run_manifest import OPTIMIZER
from distgroups.checkpoint.running.shares import Share, choose_shares, fetch_first_ranks
from distgroups.checkpoint.save_plan import SavePlan, SaveRequest, plan_save
from distgroups.checkpoint.tensor_files import TensorSpec
from distgroups.planning import catalog_of
from distgroups.sharding.checksum import LATEST
from distgroups.sharding.pieces import Piece, Region, Replicas
from distgroups.sharding.ranks import Ranks

Scalars = dict[str, dict[str, Any]]  # by parameter and field, the optimizer's state that is one number


class ModelState(NamedTuple):
    """The tensors are still the live ones. Keys have their prefix."""

    plan: SavePlan  # with no pieces in it
    specs: dict[str, TensorSpec]  # of all ranks' tensors
    shares: dict[str, Share]
    buffers: dict[str, torch.Tensor]  # this rank's copies of those of which a lower rank's are saved
    scalars: Scalars  # newer than the plan's, for the parameters that this rank describes
    sample: Sample | None = None  # None if it has been judged already


class _Location(NamedTuple):
    """Where a stored tensor is in the live job."""

    name: str  # of the parameter or the buffer
    field: str | None = None  # of its optimizer state
    described: ElementwiseField | WholeField | None = None  # None for a master copy


class _KeptShare(NamedTuple):
    location: _Location
    region: Region
    replicas: Replicas
    counts: bool
    shard_key: Hashable  # None if there is no quick way to find the piece again


class _Kept(NamedTuple):
    """It refers to no optimizer state, so it keeps no memory alive that the job has let go."""

    plan: SavePlan
    outline: list[Any]
    specs: dict[str, TensorSpec]
    shares: dict[str, _KeptShare]
    buffers: dict[str, _Location]
    scalar_fields: dict[str, list[str]]
    replicated: list[_Location]  # the parameters that other ranks have too


class _Job:
    """A model and its optimizer at this moment, as far as one rank can tell."""

    def __init__(self, request: SaveRequest) -> None:
        self.live = LiveModel(request.model)
        self.refs = self.live.parameters | self.live.buffers
        names = (entry.name for entry in catalog_of(request.plan_or_catalog))
        self.parameters = {name: self.refs[name].tensor for name in names if name in self.refs}
        self.optimizers = open_optimizers(self.live, request.optimizer)
        params = with_additions(optimizer_state.name_params(self.parameters, self.optimizers))
        self.params = {param.name: param for param in params}
        self.states = {name: param.state for name, param in self.params.items()}

    def outline(self) -> list[Any]:
        """All that a plan depends on, besides the regions of the pieces."""
        outline: list[Any] = []
        for name, ref in self.live.parameters.items():
            outline.append((name, id(ref.tensor), ref.tensor.dtype, ref.tensor.requires_grad))
        for name, ref in self.live.buffers.items():
            outline.append((name, ref.persistent and _kind_of(ref.tensor)))
        for name, param in self.params.items():
            outline.append(
                (name, param.held.group_index, [(field, _kind_of(one)) for field, one in self.states[name].items()])
            )
        return outline

    def has_partial_state(self) -> bool:
        """Finding a piece of such state is a collective."""
        for param in self.params.values():
            if any(is_sharded_unlike(value, param.held.stepped) for value in param.state.values()):
                return True
        return False

    def piece(self, location: _Location) -> Piece:
        if location.field is None:
            return self.live.piece(self.refs[location.name].tensor)
        if location.described is None:
            return self.params[location.name].held.stepped_piece()
        return optimizer_state.state_piece(self.params[location.name], location.field, location.described)

    def keep(self, location: _Location, share: Share) -> _KeptShare:
        key = shard_key(self._tensor(location), share.piece)
        return _KeptShare(location, share.piece.region, share.piece.replicas, share.counts, key)

    def find_again(self, kept: _KeptShare) -> Piece:
        if kept.shard_key is not None:
            data = find_shard(self._tensor(kept.location), kept.shard_key, kept.region)
            if data is not None:
                return Piece(kept.region, data, kept.replicas)
        return self.piece(kept.location)

    def _tensor(self, location: _Location) -> Any:
        """None for a master copy."""
        if location.field is None:
            return self.refs[location.name].tensor
        return None if location.described is None else self.states[location.name].get(location.field)

    def scalars(self, fields_by_name: Mapping[str, list[str]]) -> Scalars:
        found: Scalars = {}
        for name, fields in fields_by_name.items():
            state = self.states[name]
            found[name] = {field: _as_number(state[field]) for field in fields}
        return found


def _kind_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return (value.shape, value.dtype, value.layout == torch.strided and value.stride())
    return value if isinstance(value, Structure) else type(value)


def _as_number(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value


class ModelReader:
    def __init__(self, request: SaveRequest, prefix: str) -> None:
        self._request = request
        self._prefix = prefix  # of its weights' keys
        self._kept: _Kept | None = None
        self._replicas_agree = False
        self.verdict: Verdict | None = None  # on the samples, when the replicas were last compared whole

    def read_again(self) -> ModelState | None:
        """With no exchange. None if this rank needs a new plan, and then all ranks must call `plan_and_read`."""
        kept = self._kept
        if kept is None:
            return None
        job = _Job(self._request)
        if job.outline() != kept.outline:
            return None
        shares = {key: Share(job.find_again(share), share.counts) for key, share in kept.shares.items()}
        if any(shares[key].piece.region != share.region for key, share in kept.shares.items()):
            return None
        optimizer = kept.plan.optimizer
        if optimizer is not None:
            param_groups = optimizer_state.describe_groups(job.optimizers, list(job.params.values()))
            optimizer = optimizer.model_copy(update={"groups": param_groups})
        schedulers = schedule_records.open_schedulers(job.live, job.parameters, self._request.scheduler)
        return ModelState(
            plan=replace(kept.plan, optimizer=optimizer, schedulers=list(map(schedule_records.record, schedulers))),
            specs=kept.specs,
            shares=shares,
            buffers={key: job.piece(location).data for key, location in kept.buffers.items()},
            scalars=job.scalars(kept.scalar_fields),
            sample=take_sample(map(job.piece, kept.replicated)),
        )

    def plan_and_read(self, disk: Disk, ranks: Ranks) -> ModelState:
        """Collective."""
        self._kept = None
        plan = plan_save(self._request, ranks.choosing_replicas_among(disk.ranks))
        replicated = {
            item.key: item.piece
            for item in plan.weights
            if item.key in plan.catalog and item.piece is not None and item.piece.is_replicated
        }
        self._watch_replicas(plan, replicated.values(), ranks)
        items = {self._prefix + item.key: item for item in plan.weights}
        not_parameters = {key: item for key, item in items.items() if item.key not in plan.catalog}
        items |= {OPTIMIZER + item.key: item for item in plan.optimizer_items}
        pieces = {key: item.piece for key, item in items.items() if item.piece is not None}
        buffers = {key: pieces[key].data for key, item in not_parameters.items() if _may_differ(item, plan, ranks)}
        if not disk.is_shared_by_all:
            pieces |= fetch_first_ranks(not_parameters, plan, disk, ranks)
        specs = {key: item.spec for key, item in items.items()}

        with ranks.fail_at_next_collective():
            needs_exchanges = (
                plan.global_view.is_split or plan.entries or (not_parameters and not disk.is_shared_by_all)
            )
            job = None if needs_exchanges else _Job(self._request)
            plan = _without_pieces(plan)
            if job is None or job.has_partial_state():
                return ModelState(plan, specs, choose_shares(pieces, (), disk, ranks), buffers, {})
            locations = dict(self._locations(plan))
            spread = _replicated_as_weights(locations, job) if self._replicas_agree and disk.is_shared_by_all else {}
            shares = choose_shares(pieces | spread, spread, disk, ranks)
            self._kept = _Kept(
                plan=plan,
                outline=job.outline(),
                specs=specs,
                shares={key: job.keep(locations[key], one) for key, one in shares.items()},
                buffers={key: locations[key] for key in buffers},
                scalar_fields=_scalar_fields(plan, job, ranks),
                replicated=list(map(_Location, replicated)),
            )
        return ModelState(plan, specs, shares, buffers, {})

    def _watch_replicas(self, plan: SavePlan, pieces: Iterable[Piece], ranks: Ranks) -> None:
        """Comparing them whole takes a pass over each. The first save does, and any whose samples say something new."""
        with ranks.fail_at_next_collective():
            sample = take_sample(pieces)
        verdict = Verdict(*ranks.reduce(sample, compare_samples))
        if verdict == self.verdict:
            return
        self._replicas_agree = _compare_replicas(plan, ranks)
        if verdict.nan_ranks:
            with ranks.fail_together():  # a warning may be set to raise
                if ranks.is_first:
                    warn(f"Replicated parameters hold NaN on {name_ranks(verdict.nan_ranks)}. See verify.")
        self.verdict = verdict

    def _locations(self, plan: SavePlan) -> Iterator[tuple[str, _Location]]:
        for item in plan.weights:
            yield self._prefix + item.key, _Location(item.key)
        for name, state in ({} if plan.optimizer is None else plan.optimizer.state).items():
            if state.master:
                yield OPTIMIZER + state_key(name, MASTER), _Location(name, MASTER)
            for field, described in state.fields.items():
                if isinstance(described, ElementwiseField | WholeField):
                    yield OPTIMIZER + state_key(name, field), _Location(name, field, described)


def _compare_replicas(plan: SavePlan, ranks: Ranks) -> bool:
    with ranks.fail_at_next_collective(long_running=True):
        pieces = {item.key: item.piece for item in plan.weights if item.piece is not None}
        checksums = dict(zip(pieces, LATEST.checksums(pieces.values()), strict=True))
    return compare_copies(plan, checksums, ranks)


def _may_differ(item: ShardedItem, plan: SavePlan, ranks: Ranks) -> bool:
    """Whether it is a buffer that training may take another way here than on the lowest rank, as BatchNorm's."""
    piece = item.piece
    if piece is None or item.key not in plan.live.buffers or not piece.data.is_floating_point():
        return False
    return piece.region.is_whole and not ranks.is_first_replica(piece.replicas)


def _replicated_as_weights(locations: Mapping[str, _Location], job: _Job) -> dict[str, Piece]:
    """The replicated parameters, and the state that all their replicas have. Any replica can write those."""
    found = {}
    for key, location in locations.items():
        if location.name not in job.parameters:
            continue
        weight = job.piece(_Location(location.name))
        held = (
            job.piece(location) if location.described is None else job.params[location.name].for_state.stepped_piece()
        )
        if weight.is_replicated and held.replicas == weight.replicas and held.region.numel:
            found[key] = job.piece(location)
    return found


def _scalar_fields(plan: SavePlan, job: _Job, ranks: Ranks) -> dict[str, list[str]]:
    """As in a plan, the rank that has a parameter's first element describes it."""
    found = {}
    for name, state in ({} if plan.optimizer is None else plan.optimizer.state).items():
        piece = job.params[name].for_state.stepped_piece()
        if piece.region.numel and piece.region.start == 0 and ranks.is_first_replica(piece.replicas):
            found[name] = [field for field, described in state.fields.items() if isinstance(described, ScalarField)]
    return found


def _without_pieces(plan: SavePlan) -> SavePlan:
    def stripped(items: Iterable[ShardedItem]) -> list[ShardedItem]:
        return [item._replace(piece=None) for item in items]

    return replace(
        plan,
        weights=stripped(plan.weights),
        weight_files=[],
        adapter=None,
        optimizer_files=[stripped(plan.optimizer_items)],
    )
