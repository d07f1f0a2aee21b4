"""One of a run's models from save to save: what the ranks have agreed on, and whether its replicas are equal."""

from __future__ import annotations

from typing import NamedTuple

from distgroups.base.text import name_ranks
from distgroups.checkpoint.format.run_manifest import OPTIMIZER
from distgroups.checkpoint.format.tensor_files import require_known_dtypes
from distgroups.checkpoint.running.disks import Disk
from distgroups.checkpoint.running.drift import Drift, Sample, compare_samples, take_sample
from distgroups.checkpoint.running.host_buffer import HostBuffer
from distgroups.checkpoint.running.placing import fetch_first_ranks, needs_fetching, place_pieces
from distgroups.checkpoint.split.agreement import Agreement, WholeState, agree
from distgroups.checkpoint.split.replicas import compare_replicas, find_replicated
from distgroups.checkpoint.state.inventory import Records
from distgroups.checkpoint.state.job import Job, State
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.checksum import LATEST
from distgroups.sharding.layout import Layout
from distgroups.sharding.pieces import Piece


class ModelRecords(NamedTuple):
    """What this rank knows of one model, for the manifest."""

    agreement: Agreement
    records: Records
    own_keys: list[str]
    broadcast: set[str]  # the buffers that get the lowest rank's values at the next forward pass anyway


class RunModel:
    def __init__(self, job: Job, prefix: str, layout: Layout, trainable_only: bool) -> None:
        self.job = job
        self.drift: Drift | None = None  # as the samples showed it when the replicas were last compared whole
        self.prefix = prefix  # of its weights' keys
        self.buffer = HostBuffer()  # for its pieces
        self._layout = layout
        self._trainable_only = trainable_only
        self._agreement: Agreement | None = None
        self._has_drifted = False
        self.own_keys: list[str] = []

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
        return take_sample(find_replicated(whole, self.own_keys, ranks))

    def fetch(self, whole: WholeState, disk: Disk, ranks: Ranks) -> dict[str, Piece]:
        """Collective."""
        return {} if disk.is_shared_by_all else fetch_first_ranks(whole, self._layout, disk, ranks)

    def pieces(self, whole: WholeState, fetched: dict[str, Piece], disk: Disk, ranks: Ranks) -> dict[str, Piece]:
        """Those that this rank writes, by their keys in its file."""
        replicated = find_replicated(whole, self.own_keys, ranks)
        equal = {*replicated.unguarded, *(() if self._has_drifted else replicated.kept_equal)}
        pieces, weights = whole.pieces() | fetched, whole.agreement.weights
        written = place_pieces(pieces, equal, disk, ranks)
        return {(self.prefix if key in weights else OPTIMIZER) + key: pieces[key] for key in written}

    def _compare_whole(self, whole: WholeState, drift: Drift, ranks: Ranks) -> None:
        """It takes a pass over each replica. The first save does that, and any whose samples show something new."""
        with ranks.fail_at_next_collective(long_running=True):
            replicated = find_replicated(whole, self.own_keys, ranks)
            pieces = {name: weight.piece for name, weight in whole.inventory.weights.items()}
            pieces |= replicated.kept_equal | replicated.unguarded
            checksums = dict(zip(pieces, LATEST.checksums(pieces.values()), strict=True))
        comparison = compare_replicas(whole, replicated, checksums, "the checkpoint", ranks)
        self._has_drifted, self.own_keys = comparison.has_drifted, self.own_keys + comparison.own_keys
        if drift.nan_ranks:
            ranks.warn(f"Replicated parameters hold NaN on {name_ranks(drift.nan_ranks)}. See verify.")
