"""Read what a save is about to write: take its digests, and notice what would make it a bad checkpoint."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from distgroups.base.errors import CheckpointError, warn
from distgroups.base.text import name_list
from distgroups.checkpoint.copies import compare_copies
from distgroups.checkpoint.digests import add_up, contributions_of
from distgroups.checkpoint.save_plan import SavePlan
from distgroups.checkpoint.saved_folder import current_save_id, read_manifest
from distgroups.checkpoint.storage import Storage
from distgroups.sharding.checksum import LATEST, scan
from distgroups.sharding.ranks import Ranks


class Values(NamedTuple):
    """What is known of the whole tensors. It is the same on every rank."""

    digests: dict[str, str]
    nan_keys: list[str]
    inf_keys: list[str]


def scan_values(plan: SavePlan, ranks: Ranks) -> Values:
    """Collective. One pass over this rank's pieces gives the digests, finds NaN, and shows whether replicas agree."""
    items = plan.items
    with ranks.fail_at_next_collective(long_running=True):
        pieces = {item.key: item.piece for item in items if item.piece is not None}
        scans = dict(zip(pieces, scan(pieces.values()), strict=True))
    compare_copies(plan, {key: found.checksum for key, found in scans.items()}, ranks)

    totals = add_up(contributions_of(items, scans, ranks), LATEST, ranks, plan.live.accelerator_device())
    return Values(
        digests={total.key: total.digest for total in totals},
        nan_keys=[total.key for total in totals if total.has_nan],
        inf_keys=[total.key for total in totals if total.has_inf],
    )


def check_not_finite(plan: SavePlan, values: Values, storage: Storage) -> None:
    """On the first rank: a run that has diverged must not replace its last good checkpoint."""
    previous_id = current_save_id(storage)
    if values.nan_keys and previous_id is not None and not plan.request.allow_nan:
        already_nan: set[str] = set()
        with contextlib.suppress(CheckpointError):  # with a damaged manifest its weights may still be good
            already_nan.update(read_manifest(storage, previous_id).nan_keys)
        newly_nan = [key for key in values.nan_keys if key not in already_nan]
        if newly_nan:
            raise CheckpointError(
                f"{name_list(newly_nan)} hold NaN, so the checkpoint in {storage.path()} is not replaced. "
                "Resume from it. To keep this state, save to another folder or pass allow_nan=True."
            )
    if values.nan_keys and not plan.request.allow_nan:
        warn(f"{name_list(values.nan_keys)} hold NaN, and are saved to {storage.path()} as they are.")
    infinite_parameters = [key for key in values.inf_keys if key in plan.catalog]  # masks and observers rightly are
    if infinite_parameters:
        warn(f"{name_list(infinite_parameters)} hold infinite values, and are saved to {storage.path()} as they are.")
