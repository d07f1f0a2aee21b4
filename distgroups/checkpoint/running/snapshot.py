"""Copy a run's state to the host. This is all of a save that training waits for."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from distgroups.base.errors import RankError
from distgroups.base.text import listing, name_ranks
from distgroups.checkpoint.names import CONFIG_FILES
from distgroups.checkpoint.running.disks import Disk, find_disk
from distgroups.checkpoint.running.host_buffer import HostBuffer
from distgroups.checkpoint.running.model_reader import ModelReader, ModelState, Scalars
from distgroups.checkpoint.running.objects import EncodedObject, RunObjects
from distgroups.checkpoint.running.replica_samples import Sample, Verdict, compare_samples
from distgroups.checkpoint.running.run_manifest import WEIGHTS, model_prefix
from distgroups.checkpoint.running.shares import Share, choose_shares
from distgroups.checkpoint.save_plan import SavePlan, SaveRequest, config_files
from distgroups.checkpoint.storage import Storage
from distgroups.checkpoint.tensor_files import TensorSpec
from distgroups.sharding.agreement import ranks_by_value
from distgroups.sharding.pieces import Piece
from distgroups.sharding.ranks import Ranks


class Contents(NamedTuple):
    """What this rank has of a checkpoint. Nothing in it changes when training goes on."""

    plan: SavePlan
    other_plans: dict[str, SavePlan]
    scalars: Scalars
    specs: dict[str, TensorSpec]  # of all that is stored in pieces, on any rank
    shares: dict[str, Share]
    buffers: dict[str, torch.Tensor]
    objects: dict[str, EncodedObject]
    samples: list[Sample | None]  # of each model's replicas


class Snapshot(NamedTuple):
    step: int
    save_id: str
    disk: Disk
    configs: dict[str, str]
    contents: Contents


class _Agreement(NamedTuple):
    save_id: str
    verdicts: list[Verdict] | None  # on each model's replicas. None if some rank needs a new plan.


class Snapshots:
    """Takes one after another, in the same memory. Each is valid until the next is taken."""

    def __init__(self, request: SaveRequest, objects: RunObjects, root: Storage) -> None:
        self._objects = objects
        self._root = root
        self._reader = ModelReader(request, WEIGHTS)
        self._other_readers = {}
        for name, (catalog, model) in objects.models.items():
            its_request = replace(
                request, plan_or_catalog=catalog, model=model, optimizer=None, scheduler=None, trainable_only=False
            )
            self._other_readers[name] = ModelReader(its_request, model_prefix(name))
        self._disk: Disk | None = None
        self._configs: dict[str, str] | None = None
        # Apart, so that the large one stays when an object's state grows.
        self._piece_buffer = HostBuffer()
        self._own_buffer = HostBuffer()

    def release(self) -> None:
        self._piece_buffer.release()
        self._own_buffer.release()

    def take(self, step: int, ranks: Ranks) -> Snapshot:
        """Collective, with one exchange if the last save's plans still hold."""
        with ranks.fail_at_next_collective():
            contents = self._copy_by_last_plans(ranks)
        message = [step, list(self._other_readers), None if contents is None else contents.samples]
        agreement = _Agreement(*ranks.reduce(message, _agree))
        if self._disk is None:
            self._disk = find_disk(self._root, ranks)
        verdicts = [Verdict(*fields) for fields in agreement.verdicts or ()]
        if contents is None or verdicts != [one.verdict for one in (self._reader, *self._other_readers.values())]:
            state = self._reader.plan_and_read(self._disk, ranks)
            others = {name: reader.plan_and_read(self._disk, ranks) for name, reader in self._other_readers.items()}
            with ranks.fail_together():
                contents = self._copy(state, others, self._disk, ranks)
                if self._configs is None:
                    self._configs = {
                        name: text for name, text in config_files(state.plan).items() if name in CONFIG_FILES
                    }
        return Snapshot(step, agreement.save_id, self._disk, self._configs or {}, contents)

    def _copy_by_last_plans(self, ranks: Ranks) -> Contents | None:
        state = self._reader.read_again()
        if state is None or self._disk is None:
            return None
        others = {}
        for name, reader in self._other_readers.items():
            other = reader.read_again()
            if other is None:
                return None
            others[name] = other
        return self._copy(state, others, self._disk, ranks)

    def _copy(self, state: ModelState, others: Mapping[str, ModelState], disk: Disk, ranks: Ranks) -> Contents:
        objects = self._objects.encode()
        specs, shares, buffers = dict(state.specs), dict(state.shares), dict(state.buffers)
        for other in others.values():
            specs |= other.specs
            shares |= other.shares
            buffers |= other.buffers
        for encoded in objects.values():
            specs |= {key: TensorSpec(one.region.frame, one.data.dtype) for key, one in encoded.sharded.items()}
            shares |= choose_shares(encoded.sharded, (), disk, ranks)

        piece_copies = self._piece_buffer.copy([share.piece.data for share in shares.values()])
        own = buffers | {key: tensor for encoded in objects.values() for key, tensor in encoded.tensors.items()}
        own_copies = dict(zip(own, self._own_buffer.copy(list(own.values())), strict=True))
        return Contents(
            plan=state.plan,
            other_plans={name: other.plan for name, other in others.items()},
            scalars=state.scalars,
            specs=specs,
            shares={
                key: Share(Piece(share.piece.region, copy, share.piece.replicas), share.counts)
                for (key, share), copy in zip(shares.items(), piece_copies, strict=True)
            },
            buffers={key: own_copies[key] for key in buffers},
            objects={
                name: encoded._replace(tensors={key: own_copies[key] for key in encoded.tensors}, sharded={})
                for name, encoded in objects.items()
            },
            samples=[one.sample for one in (state, *others.values())],
        )


def _agree(messages: Mapping[int, Any]) -> _Agreement:
    calls = {rank: (step, tuple(model_names)) for rank, (step, model_names, _) in messages.items()}
    sides = ranks_by_value(calls)
    if len(sides) > 1:
        steps = [f"step {calls[ranks[0]][0]} on {name_ranks(ranks)}" for ranks in sides]
        raise RankError(f"save was given {listing(steps)}. Pass the same step, and the same models in state=, on all.")
    samples = [its_samples for *_, its_samples in messages.values()]
    if None in samples:
        return _Agreement(secrets.token_hex(6), None)
    verdicts = [compare_samples(dict(zip(messages, of_model, strict=True))) for of_model in zip(*samples, strict=True)]
    return _Agreement(secrets.token_hex(6), verdicts)
