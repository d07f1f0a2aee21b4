"""Copy a run's state to the host. This is all of a save that training waits for."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from distgroups.base.errors import RankError
from distgroups.base.text import listing, name_ranks
from distgroups.checkpoint.format.run_manifest import WEIGHTS, model_prefix
from distgroups.checkpoint.format.tensor_files import TensorSpec
from distgroups.checkpoint.running.disks import Disk, find_disk
from distgroups.checkpoint.running.drift import Drift, compare_samples
from distgroups.checkpoint.running.host_buffer import HostBuffer
from distgroups.checkpoint.running.placing import PlacedPiece, place_pieces
from distgroups.checkpoint.running.run_model import ModelPart, RunModel
from distgroups.checkpoint.saving.description import config_files
from distgroups.checkpoint.split.agreement import WholeState
from distgroups.checkpoint.state.job import Job, State, describe
from distgroups.checkpoint.state.objects import EncodedObject, RunObjects
from distgroups.checkpoint.storage.interface import Storage
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.hashes import ranks_by_value
from distgroups.sharding.layout import Layout
from distgroups.sharding.pieces import Piece


class RankPart(NamedTuple):
    """What this rank stores of a step."""

    models: dict[str, ModelPart]  # by the prefix of their keys
    objects: dict[str, EncodedObject]
    sharded: dict[str, TensorSpec]  # the DTensors in the objects
    sharded_pieces: dict[str, PlacedPiece]
    configs: dict[str, str]  # their texts, on the first rank of a disk

    @property
    def pieces(self) -> dict[str, PlacedPiece]:
        return {key: one for model in self.models.values() for key, one in model.pieces.items()} | self.sharded_pieces

    @property
    def own_tensors(self) -> list[torch.Tensor]:
        in_copies = [copy.tensors for model in self.models.values() for copy in model.own_copies.values()]
        in_objects = [encoded.tensors for encoded in self.objects.values()]
        return [tensor for tensors in in_copies + in_objects for tensor in tensors.values()]

    def with_tensors(self, copies: Mapping[int, torch.Tensor]) -> RankPart:
        """The same, with a copy in place of each tensor, by its id."""

        def pieces(placed: Mapping[str, PlacedPiece]) -> dict[str, PlacedPiece]:
            return {
                key: PlacedPiece(Piece(piece.region, copies[id(piece.data)], piece.replicas), counts)
                for key, (piece, counts) in placed.items()
            }

        def tensors(live: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            return {key: copies[id(tensor)] for key, tensor in live.items()}

        models = {}
        for prefix, model in self.models.items():
            own = {name: copy._replace(tensors=tensors(copy.tensors)) for name, copy in model.own_copies.items()}
            models[prefix] = model._replace(pieces=pieces(model.pieces), own_copies=own)
        objects = {name: one._replace(tensors=tensors(one.tensors), sharded={}) for name, one in self.objects.items()}
        return self._replace(models=models, objects=objects, sharded_pieces=pieces(self.sharded_pieces))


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
        # Apart, so that the large one stays when an object's state grows.
        self._piece_buffer = HostBuffer()
        self._own_buffer = HostBuffer()

    def release(self) -> None:
        self._piece_buffer.release()
        self._own_buffer.release()

    def take(self, step: int, ranks: Ranks) -> Snapshot:
        """Collective. Each rank copies as was agreed for the last save, and one exchange shows if that was right."""
        if self._disk is None:
            self._disk = find_disk(self._root, ranks)
        disk = self._disk
        part, samples = None, None
        with ranks.fail_at_next_collective():
            states = {prefix: describe(model.job) for prefix, model in self._models.items()}
            objects = self._objects.encode()
            wholes = self._as_agreed(states, disk, ranks)
            if wholes is not None:
                samples = [model.sample(wholes[prefix], ranks) for prefix, model in self._models.items()]
                part = self._copy(wholes, {}, objects, disk, ranks)
        save_id, drifts = ranks.reduce([step, list(self._models), samples], _decide)
        last_drifts = [model.drift for model in self._models.values()]
        if part is None or drifts is None or [Drift(*fields) for fields in drifts] != last_drifts:
            wholes = {prefix: model.agree(states[prefix], ranks) for prefix, model in self._models.items()}
            fetched = {prefix: model.fetch(wholes[prefix], disk, ranks) for prefix, model in self._models.items()}
            with ranks.fail_together():
                part = self._copy(wholes, fetched, objects, disk, ranks)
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
        objects: dict[str, EncodedObject],
        disk: Disk,
        ranks: Ranks,
    ) -> RankPart:
        sharded = {key: piece for encoded in objects.values() for key, piece in encoded.sharded.items()}
        live = RankPart(
            models={
                prefix: model.part(wholes[prefix], fetched.get(prefix, {}), disk, ranks)
                for prefix, model in self._models.items()
            },
            objects=objects,
            sharded={key: TensorSpec(piece.region.frame, piece.data.dtype) for key, piece in sharded.items()},
            sharded_pieces=place_pieces(sharded, (), disk, ranks),
            configs=config_files(wholes[WEIGHTS]) if ranks.rank == disk.first_rank else {},
        )
        pieces = [placed.piece.data for placed in live.pieces.values()]
        own = live.own_tensors
        copies = [*self._piece_buffer.copy(pieces), *self._own_buffer.copy(own)]
        return live.with_tensors({id(tensor): copy for tensor, copy in zip(pieces + own, copies, strict=True)})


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
