"""Read what a save is about to write: take its digests, and notice what would make it a bad checkpoint."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping

from distgroups.base.errors import CheckpointError, warn
from distgroups.base.text import name_list
from distgroups.catalog import Catalog
from distgroups.checkpoint.format.saved_folder import current_save_id, read_manifest
from distgroups.checkpoint.format.tensor_files import Specs
from distgroups.checkpoint.split.agreement import WholeState, owned
from distgroups.checkpoint.split.replicas import compare_replicas, find_replicated
from distgroups.checkpoint.split.totals import Total, add_up, scan_pieces
from distgroups.checkpoint.storage.interface import Storage
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.checksum import LATEST
from distgroups.sharding.pieces import Piece


class DivergedError(CheckpointError):
    """A state with NaN was to replace a checkpoint without."""


def scan_values(
    whole: WholeState, specs: Specs, pieces: Mapping[str, Piece], title: str, ranks: Ranks
) -> tuple[dict[str, Total], list[str]]:
    """Collective. One pass over this rank's pieces gives the totals, and the keys of which each rank has its own."""
    with ranks.fail_at_next_collective(long_running=True):
        scans = scan_pieces(pieces)
        replicated = find_replicated(whole, (), ranks)
    comparison = compare_replicas(whole, replicated, {key: one.checksum for key, one in scans.items()}, title, ranks)
    all_reduce = functools.partial(ranks.all_reduce_sum, model_device=whole.state.live.accelerator_device())
    return add_up(specs, {key: scans[key] for key in owned(pieces, ranks)}, LATEST, all_reduce), comparison.own_keys


def check_not_finite(totals: Mapping[str, Total], catalog: Catalog, allow_nan: bool, storage: Storage) -> None:
    """A run that has diverged must not replace its last good checkpoint."""
    nan_keys = [] if allow_nan else [key for key, total in totals.items() if total.has_nan]
    previous_id = current_save_id(storage) if nan_keys else None
    if previous_id is not None:
        already_nan: set[str] = set()
        with contextlib.suppress(CheckpointError):  # with a damaged manifest its weights may still be good
            already_nan.update(read_manifest(storage, previous_id).nan_keys)
        newly_nan = [key for key in nan_keys if key not in already_nan]
        if newly_nan:
            raise DivergedError(
                f"{name_list(newly_nan)} hold NaN, so the checkpoint in {storage.path()} is not replaced. "
                "Resume from it. To keep this state, save to another folder or pass allow_nan=True."
            )
    if nan_keys:
        warn(f"{name_list(nan_keys)} hold NaN, and are saved to {storage.path()} as they are.")
    infinite = [key for key, total in totals.items() if total.has_inf and key in catalog]  # masks rightly are
    if infinite:
        warn(f"{name_list(infinite)} hold infinite values, and are saved to {storage.path()} as they are.")
