"""Copy a run's state to the host. This is all of a save that training waits for."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from distgroups.base.errors import RankError
from distgroups.base.text import listing, name_ranks
from distgroups.checkpoint.format import names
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


class RankPart(NamedTuple):
    """What this rank stores of a step."""

    models: dict[str, ModelPart]  # by the prefix of their keys
    objects: dict[str, EncodedObject]
    sharded: dict[str, TensorSpec]  # the DTensors in the objects
    sharded_pieces: dict[str, PlacedPiece]

    @property
    def pieces(self) -> dict[str, PlacedPiece]:
        return {key: one for model in self.models.values() for key, one in model.pieces.items()} | self.sharded_pieces


class Snapshot(NamedTuple):
    """Nothing in it changes when training goes on."""

    step: int
    save_id: str
    disk: Disk
    configs: dict[str, str]
    model_names: dict[str, str]  # for the prefix of each further model, its name in `state=`
    part: RankPart


class _Outcome(NamedTuple):
    save_id: str
    drifts: list[Drift] | None  # one for each model. None if some rank's state is not as was agreed.


class Snapshots:
    """Takes one after another, in the same memory. Each is valid until the next is taken."""

    def __init__(self, job: Job, objects: RunObjects, layout: Layout, trainable_only: bool, root: Storage) -> None:
        self._objects = objects
        self._root = root
        self._model_names = {model_prefix(name): name for name in objects.models}
        self._models = {WEIGHTS: RunModel(job, WEIGHTS, layout, trainable_only, is_trained=True)}
        for prefix, name in self._model_names.items():
            self._models[prefix] = RunModel(
                objects.models[name], prefix, layout, trainable_only=False, is_trained=False
            )
        self._disk: Disk | None = None
        self._configs: dict[str, str] = {}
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
                models = {prefix: model.part(wholes[prefix], {}, disk, ranks) for prefix, model in self._models.items()}
                part = self._copy(models, objects, disk, ranks)
        outcome = _Outcome(*ranks.reduce([step, list(self._models), samples], _decide))
        drifts = [Drift(*fields) for fields in outcome.drifts or ()]
        if part is None or drifts != [model.drift for model in self._models.values()]:
            part = self._agree_and_copy(states, objects, disk, ranks)
        return Snapshot(step, outcome.save_id, disk, self._configs, self._model_names, part)

    def _as_agreed(self, states: Mapping[str, State], disk: Disk, ranks: Ranks) -> dict[str, WholeState] | None:
        wholes = {}
        for prefix, model in self._models.items():
            whole = model.as_agreed(states[prefix], disk, ranks)
            if whole is None:
                return None
            wholes[prefix] = whole
        return wholes

    def _agree_and_copy(
        self, states: Mapping[str, State], objects: dict[str, EncodedObject], disk: Disk, ranks: Ranks
    ) -> RankPart:
        wholes = {prefix: model.agree(states[prefix], ranks) for prefix, model in self._models.items()}
        fetched = {prefix: model.fetch(wholes[prefix], disk, ranks) for prefix, model in self._models.items()}
        with ranks.fail_together():
            models = {
                prefix: model.part(wholes[prefix], fetched[prefix], disk, ranks)
                for prefix, model in self._models.items()
            }
            part = self._copy(models, objects, disk, ranks)
            if ranks.rank == disk.first_rank:
                configs = config_files(wholes[WEIGHTS])
                self._configs = {name: configs[name] for name in names.CONFIG_FILES if name in configs}
        return part

    def _copy(
        self, models: dict[str, ModelPart], objects: dict[str, EncodedObject], disk: Disk, ranks: Ranks
    ) -> RankPart:
        """The same, with copies on the host in place of the live tensors."""
        sharded = {key: piece for encoded in objects.values() for key, piece in encoded.sharded.items()}
        specs = {key: TensorSpec(piece.region.frame, piece.data.dtype) for key, piece in sharded.items()}
        live = RankPart(models, objects, specs, place_pieces(sharded, (), disk, ranks))
        pieces = live.pieces
        piece_copies = dict(
            zip(pieces, self._piece_buffer.copy([one.piece.data for one in pieces.values()]), strict=True)
        )
        own = [
            tensor for model in models.values() for one in model.own_copies.values() for tensor in one.tensors.values()
        ]
        own += [tensor for encoded in objects.values() for tensor in encoded.tensors.values()]
        own_copies = dict(zip(map(id, own), self._own_buffer.copy(own), strict=True))

        def on_host(placed: Mapping[str, PlacedPiece]) -> dict[str, PlacedPiece]:
            return {key: one._replace(piece=one.piece._replace(data=piece_copies[key])) for key, one in placed.items()}

        def own_on_host(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            return {key: own_copies[id(tensor)] for key, tensor in tensors.items()}

        def model_on_host(model: ModelPart) -> ModelPart:
            copies = {name: one._replace(tensors=own_on_host(one.tensors)) for name, one in model.own_copies.items()}
            return model._replace(pieces=on_host(model.pieces), own_copies=copies)

        return RankPart(
            models={prefix: model_on_host(model) for prefix, model in models.items()},
            objects={name: one._replace(tensors=own_on_host(one.tensors), sharded={}) for name, one in objects.items()},
            sharded=specs,
            sharded_pieces=on_host(live.sharded_pieces),
        )


def _decide(messages: Mapping[int, Any]) -> _Outcome:
    calls = {rank: (step, tuple(prefixes)) for rank, (step, prefixes, _) in messages.items()}
    sides = ranks_by_value(calls)
    if len(sides) > 1:
        steps = [f"step {calls[ranks[0]][0]} on {name_ranks(ranks)}" for ranks in sides]
        raise RankError(f"save was given {listing(steps)}. Pass the same step, and the same models in state=, on all.")
    samples = [its_samples for *_, its_samples in messages.values()]
    if None in samples:
        return _Outcome(secrets.token_hex(6), None)
    drifts = [compare_samples(dict(zip(messages, of_model, strict=True))) for of_model in zip(*samples, strict=True)]
    return _Outcome(secrets.token_hex(6), drifts)
