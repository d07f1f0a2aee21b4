"""Copy a run's state to the host. Training waits for this, and not for the writing."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from distgroups.base.errors import RankError
from distgroups.base.text import listing, name_ranks
from distgroups.checkpoint.format.run_manifest import WEIGHTS, model_prefix
from distgroups.checkpoint.format.tensor_files import Specs, TensorSpec
from distgroups.checkpoint.running.disks import Disk, find_disk
from distgroups.checkpoint.running.drift import Drift, compare_samples
from distgroups.checkpoint.running.host_buffer import HostBuffer
from distgroups.checkpoint.running.placing import place_pieces
from distgroups.checkpoint.running.run_model import ModelRecords, RunModel
from distgroups.checkpoint.saving.description import config_files
from distgroups.checkpoint.saving.own_copies import broadcast_buffers, own_copies, whole_buffers
from distgroups.checkpoint.split.agreement import WholeState
from distgroups.checkpoint.state.job import Job, State, describe
from distgroups.checkpoint.state.objects import OwnValue, RunObjects, pieces_of
from distgroups.checkpoint.storage.interface import Storage
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.hashes import ranks_by_value
from distgroups.sharding.layout import Layout
from distgroups.sharding.pieces import Piece


class LiveRun(NamedTuple):
    """What this rank has of a run at this moment. Its tensors are the live ones."""

    states: dict[str, State]  # by the prefix of each model's keys
    objects: dict[str, OwnValue]
    sharded: dict[str, torch.Tensor]  # the DTensors in the objects


class RankPart(NamedTuple):
    """What this rank stores of a step. Its tensors are in the host buffers."""

    models: dict[str, ModelRecords]  # by the prefix of their keys
    pieces: dict[str, Piece]  # by key in the rank's file
    copies: dict[str, OwnValue]  # those that turn out to be like the lowest rank's are not written
    objects: dict[str, OwnValue]
    sharded: Specs  # the DTensors in the objects
    configs: dict[str, str]  # their texts, on the first rank of a disk


class Snapshot(NamedTuple):
    """Nothing in it changes when training goes on."""

    step: int
    save_id: str
    disk: Disk
    model_names: dict[str, str]  # for the prefix of each further model, its name in `state=`
    part: RankPart


class Snapshots:
    """Takes one after another, in the same memory. Each is valid until the next is taken."""

    def __init__(self, job: Job, objects: RunObjects, layout: Layout, trainable_only: bool, root: Storage) -> None:
        self._objects = objects
        self._root = root
        self._model_names = {model_prefix(name): name for name in objects.models}
        self._models = {WEIGHTS: RunModel(job, WEIGHTS, layout, trainable_only)}
        for prefix, name in self._model_names.items():
            self._models[prefix] = RunModel(objects.models[name], prefix, layout, trainable_only=False)
        self._disk: Disk | None = None
        # Apart from the models', so that those stay when an object's state grows.
        self._sharded_buffer, self._copy_buffer, self._object_buffer = HostBuffer(), HostBuffer(), HostBuffer()

    @property
    def buffers(self) -> dict[str, HostBuffer]:
        """By the prefix of each model, the memory for its pieces. It is free while no snapshot is being written."""
        return {prefix: model.buffer for prefix, model in self._models.items()}

    def release(self) -> None:
        for buffer in (*self.buffers.values(), self._sharded_buffer, self._copy_buffer, self._object_buffer):
            buffer.release()

    def describe(self) -> LiveRun:
        """The user's `state_dict` code may be collective, so this comes before anything that one rank may fail in."""
        return LiveRun({prefix: describe(model.job) for prefix, model in self._models.items()}, *self._objects.encode())

    def take(self, live: LiveRun, step: int, ranks: Ranks) -> Snapshot:
        """Collective. Each rank copies as was agreed for the last save, and one exchange shows if that was right."""
        if self._disk is None:
            self._disk = find_disk(self._root, ranks)
        disk = self._disk
        part, samples = None, None
        with ranks.fail_at_next_collective():
            wholes = self._as_agreed(live.states, disk, ranks)
            if wholes is not None:
                samples = [model.sample(wholes[prefix], ranks) for prefix, model in self._models.items()]
                part = self._copy(wholes, {}, live, disk, ranks)
        save_id, drifts = ranks.reduce([step, list(self._models), samples], _decide)
        last_drifts = [model.drift for model in self._models.values()]
        if part is None or drifts is None or [Drift(*fields) for fields in drifts] != last_drifts:
            wholes = {prefix: model.agree(live.states[prefix], ranks) for prefix, model in self._models.items()}
            fetched = {prefix: model.fetch(wholes[prefix], disk, ranks) for prefix, model in self._models.items()}
            with ranks.fail_together():
                part = self._copy(wholes, fetched, live, disk, ranks)
        return Snapshot(step, save_id, disk, self._model_names, part)

    def _as_agreed(self, states: Mapping[str, State], disk: Disk, ranks: Ranks) -> dict[str, WholeState] | None:
        wholes = {}
        for prefix, model in self._models.items():
            whole = model.as_agreed(states[prefix], disk, ranks)
            if whole is None:
                return None
            wholes[prefix] = whole
        return wholes

    def _copy(
        self,
        wholes: Mapping[str, WholeState],
        fetched: Mapping[str, dict[str, Piece]],
        live: LiveRun,
        disk: Disk,
        ranks: Ranks,
    ) -> RankPart:
        models = {}
        copies: dict[str, OwnValue] = {}
        of_objects = pieces_of(live.sharded)
        written = place_pieces(of_objects, (), disk, ranks)
        pieces = _pieces_in(self._sharded_buffer, {key: of_objects[key] for key in written})
        for prefix, model in self._models.items():
            whole = wholes[prefix]
            models[prefix] = ModelRecords(
                whole.agreement, whole.inventory.records, model.own_keys, broadcast_buffers(whole)
            )
            pieces |= _pieces_in(model.buffer, model.pieces(whole, fetched.get(prefix, {}), disk, ranks))
            copies |= own_copies(whole, prefix, whole_buffers(whole) + model.own_keys, ranks)
        return RankPart(
            models=models,
            pieces=pieces,
            copies=_values_in(self._copy_buffer, copies),
            objects=_values_in(self._object_buffer, live.objects),
            sharded={key: TensorSpec.of(tensor) for key, tensor in live.sharded.items()},
            configs=config_files(wholes[WEIGHTS]) if ranks.rank == disk.first_rank else {},
        )


def _pieces_in(buffer: HostBuffer, pieces: Mapping[str, Piece]) -> dict[str, Piece]:
    on_host = zip(pieces.items(), buffer.copy([piece.data for piece in pieces.values()]), strict=True)
    return {key: Piece(piece.region, data, piece.replicas) for (key, piece), data in on_host}


def _values_in(buffer: HostBuffer, values: Mapping[str, OwnValue]) -> dict[str, OwnValue]:
    live = {key: tensor for value in values.values() for key, tensor in value.tensors.items()}
    on_host = dict(zip(live, buffer.copy(list(live.values())), strict=True))
    return {
        name: value._replace(tensors={key: on_host[key] for key in value.tensors}) for name, value in values.items()
    }


def _decide(messages: Mapping[int, Any]) -> tuple[str, list[Drift] | None]:
    """The id of the save, and the drift of each model. None if some rank's state is not as was agreed."""
    calls = {rank: (step, tuple(prefixes)) for rank, (step, prefixes, _) in messages.items()}
    sides = ranks_by_value(calls)
    if len(sides) > 1:
        steps = [f"step {calls[ranks[0]][0]} on {name_ranks(ranks)}" for ranks in sides]
        raise RankError(f"save was given {listing(steps)}. Pass the same step, and the same models in state=, on all.")
    samples = [its_samples for *_, its_samples in messages.values()]
    if None in samples:
        return secrets.token_hex(6), None
    drifts = [compare_samples(dict(zip(messages, of_model, strict=True))) for of_model in zip(*samples, strict=True)]
    return secrets.token_hex(6), drifts
