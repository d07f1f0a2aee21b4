"""One of a run's models from save to save: what the ranks have agreed on, and whether its replicas are equal."""

from __future__ import annotations

from typing import NamedTuple

from distgroups.base.text import name_ranks
from distgroups.checkpoint.format.run_manifest import OPTIMIZER
from distgroups.checkpoint.format.tensor_files import require_known_dtypes
from distgroups.checkpoint.running.disks import Disk
from distgroups.checkpoint.running.drift import Drift, Sample, compare_samples, take_sample
from distgroups.checkpoint.running.placing import PlacedPiece, fetch_first_ranks, needs_fetching, place_pieces
from distgroups.checkpoint.saving.own_copies import OwnCopy, own_copies, shard_checksums
from distgroups.checkpoint.split.agreement import Agreement, WholeState, agree
from distgroups.checkpoint.split.replicas import compare_replicas, find_replicated
from distgroups.checkpoint.state.copies import Copy
from distgroups.checkpoint.state.inventory import Records
from distgroups.checkpoint.state.items import held_pieces
from distgroups.checkpoint.state.job import Job, State
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.checksum import LATEST
from distgroups.sharding.layout import Layout
from distgroups.sharding.pieces import Piece


class ModelPart(NamedTuple):
    """What this rank stores of one model."""

    agreement: Agreement
    records: Records  # this rank's
    pieces: dict[str, PlacedPiece]  # by key in the rank's file
    own_copies: dict[str, OwnCopy]  # those that turn out to be like the lowest rank's are not written
    own_keys: list[str]
    shard_checksums: list[Copy]


class RunModel:
    def __init__(self, job: Job, prefix: str, layout: Layout, trainable_only: bool) -> None:
        self.job = job
        self.drift: Drift | None = None  # as the samples showed it when the replicas were last compared whole
        self._prefix = prefix  # of its weights' keys
        self._layout = layout
        self._trainable_only = trainable_only
        self._agreement: Agreement | None = None
        self._has_drifted = False
        self._own_keys: list[str] = []

    def as_agreed(self, state: State, disk: Disk, ranks: Ranks) -> WholeState | None:
        """With no exchange. None if this rank needs one, and then all ranks must call `agree`."""
        whole = None if self._agreement is None else self._agreement.apply(state, ranks)
        return None if whole is None or needs_fetching(whole, disk) else whole

    def agree(self, state: State, ranks: Ranks) -> WholeState:
        """Collective."""
        self._agreement = None
        whole = agree(state, self._layout, ranks, self._trainable_only)
        with ranks.fail_at_next_collective(long_running=True):
            require_known_dtypes(whole.agreement.weights | whole.agreement.optimizer_tensors)
            sample = self.sample(whole, ranks)
        drift = Drift(*ranks.reduce(sample, compare_samples))
        if drift != self.drift:
            self._compare_whole(whole, drift, ranks)
        self._agreement, self.drift = whole.agreement, drift._replace(in_unguarded=False)  # those are own now
        return whole

    def sample(self, whole: WholeState, ranks: Ranks) -> Sample:
        return take_sample(find_replicated(whole, self._own_keys, ranks))

    def fetch(self, whole: WholeState, disk: Disk, ranks: Ranks) -> dict[str, Piece]:
        """Collective."""
        return {} if disk.is_shared_by_all else fetch_first_ranks(whole, self._layout, disk, ranks)

    def part(self, whole: WholeState, fetched: dict[str, Piece], disk: Disk, ranks: Ranks) -> ModelPart:
        """Its tensors are still the live ones."""
        replicated = find_replicated(whole, self._own_keys, ranks)
        equal = {*replicated.unguarded, *(() if self._has_drifted else replicated.kept_equal)}
        pieces = held_pieces([*whole.weights, *whole.optimizer_items]) | fetched
        placed = place_pieces(pieces, equal, disk, ranks)
        buffers = [name for name in whole.inventory.weights if not whole.state.weights[name].is_parameter]
        return ModelPart(
            agreement=whole.agreement,
            records=whole.inventory.records,
            pieces={self._key(key, whole.agreement): piece for key, piece in placed.items()},
            own_copies=own_copies(whole, buffers + self._own_keys, ranks),
            own_keys=self._own_keys,
            shard_checksums=shard_checksums(whole, buffers),
        )

    def _key(self, key: str, agreement: Agreement) -> str:
        return (self._prefix if key in agreement.weights else OPTIMIZER) + key

    def _compare_whole(self, whole: WholeState, drift: Drift, ranks: Ranks) -> None:
        """It takes a pass over each replica. The first save does that, and any whose samples show something new."""
        with ranks.fail_at_next_collective(long_running=True):
            replicated = find_replicated(whole, self._own_keys, ranks)
            pieces = held_pieces(whole.inventory.weights.values()) | replicated.kept_equal | replicated.unguarded
            checksums = dict(zip(pieces, LATEST.checksums(pieces.values()), strict=True))
        comparison = compare_replicas(whole, replicated, checksums, "the checkpoint", ranks)
        self._has_drifted, self._own_keys = comparison.has_drifted, self._own_keys + comparison.own_keys
        if drift.nan_ranks:
            ranks.warn(f"Replicated parameters hold NaN on {name_ranks(drift.nan_ranks)}. See verify.")
