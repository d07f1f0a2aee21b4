"""`save`: describe the job, agree on it, place it in files, write those, and commit."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from torch import nn

from distgroups.backends.libraries.torch_internals import open_ranks
from distgroups.base.errors import CheckpointError
from distgroups.catalog import Catalog
from distgroups.checkpoint.format import names
from distgroups.checkpoint.format.manifest import Description
from distgroups.checkpoint.format.run_manifest import WEIGHTS, rank_file
from distgroups.checkpoint.saving import extra_data
from distgroups.checkpoint.saving.checks import check_not_finite, scan_values
from distgroups.checkpoint.saving.description import make_description
from distgroups.checkpoint.saving.file_owners import write_files
from distgroups.checkpoint.saving.files import place_in_files
from distgroups.checkpoint.saving.own_copies import (
    broadcast_buffers,
    differing,
    digests_of,
    own_copies,
    whole_buffers,
    write_rank_file,
)
from distgroups.checkpoint.saving.staging import failing_untouched, staged_save
from distgroups.checkpoint.split.agreement import WholeState, agree, owned
from distgroups.checkpoint.split.records import join_records
from distgroups.checkpoint.split.totals import Total
from distgroups.checkpoint.state.job import Job, describe
from distgroups.checkpoint.storage.interface import Storage
from distgroups.checkpoint.storage.locations import FileLocation, storage_at
from distgroups.checkpoint.stored.own_files import OwnFile
from distgroups.planning import Plan
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.layout import Layout, resolve_layout


def save(
    catalog: Catalog | Plan,
    model: nn.Module,
    path: str | os.PathLike[str],
    optimizer: Any = None,
    *,
    scheduler: Any = None,
    extra: Mapping[str, Any] | None = None,
    trainable_only: bool = False,
    original_format: bool = False,
    allow_nan: bool = False,
    max_file_bytes: int = 5_000_000_000,
    layout: Layout | None = None,
    timeout: float | None = None,
) -> None:
    """Write whole tensors under their canonical names, in the Hugging Face layout. Collective and atomic.

    `path` is a folder that all ranks share, as a path or a URL; a checkpoint already there is replaced.
    Pass the plan in place of the catalog to record it, so that `load` can tell what has changed since.

    Args:
        optimizer: One optimizer, or a list or dict of several.
        scheduler: One or several, for `load` to bring new ones to where they stand.
        extra: A dict of your own, such as the step. The first rank's is stored.
        trainable_only: Leave out frozen parameters, as for LoRA. A PEFT model also gets PEFT's adapter files.
        original_format: Store the keys and shapes that `save_pretrained` does, which inference servers read.
        allow_nan: Replace a checkpoint that has no NaN even if this state has.
        layout: Which stage and experts this rank holds. All go into one checkpoint.

    Example:
        >>> dg.save(plan, model, "ckpt", optimizer, extra={"step": 100})
        >>> dg.load(plan, model, "ckpt", optimizer).extra
        {'step': 100}
    """
    layout = resolve_layout(layout)
    ranks = open_ranks("save", layout.group, timeout)
    extra = extra or {}
    with ranks.fail_at_next_collective():
        state = describe(Job(catalog, model, optimizer, scheduler))
        if original_format and trainable_only:
            raise CheckpointError("original_format=True writes a whole model. Leave out it or trainable_only=True.")
        if ranks.is_first:
            extra_data.require_storable(extra)
        storage = storage_at(path)
    whole = agree(state, layout, ranks, trainable_only, [storage.path(), max_file_bytes, bool(original_format)])
    records = join_records(whole.inventory.records, whole.agreement.view, ranks)
    extra_data.warn_if_ranks_differ(extra, ranks)
    files = place_in_files(whole, original_format, max_file_bytes, ranks)
    pieces = files.pieces_in(whole)
    totals, own_keys = scan_values(whole, files.specs, pieces, storage.path(), ranks)
    with ranks.fail_together(long_running=True), failing_untouched(storage):
        description = make_description(whole.agreement, records, own_keys, extra)
        if ranks.is_first:
            check_not_finite(totals, whole.agreement.view.whole, allow_nan, storage)
    with staged_save(storage, files, description.subgroup, ranks) as staged:
        write_files(staged, owned(pieces, ranks), storage, ranks, layout.group, state.live.accelerator_device())
        own_files = _write_own_files(whole, description, totals, storage, staged.save_id, ranks)
        staged.commit(description, totals, own_files)


def _write_own_files(
    whole: WholeState,
    description: Description,
    totals: Mapping[str, Total],
    storage: Storage,
    save_id: str,
    ranks: Ranks,
) -> list[str | None]:
    """Collective. A rank writes one only if it has something that would be lost otherwise."""
    own_sha256 = None
    with ranks.fail_at_next_collective(long_running=True), failing_untouched(storage):
        broadcast = broadcast_buffers(whole)
        buffers = [name for name in whole_buffers(whole) if name not in broadcast]
        copies = own_copies(whole, WEIGHTS, buffers + description.own_keys, ranks)
        digests = digests_of(copies)
        stored_values = {WEIGHTS + name: data for name, data in description.entries.items()}
        copies = differing(copies, digests, stored_values, {WEIGHTS + key: total for key, total in totals.items()})
        if copies:
            name = f"{names.save_folder(save_id)}/{rank_file(ranks.members.index(ranks.rank))}"
            location = FileLocation(storage, name)
            own_sha256 = write_rank_file(location, save_id, {}, copies, {}, digests).own_sha256
            with contextlib.ExitStack() as open_files:
                written = OwnFile.open(location, own_sha256, open_files)
                written.check(written.record.digests)
    return ranks.reduce(own_sha256, _by_rank_if_any)


def _by_rank_if_any(hashes: Mapping[int, str | None]) -> list[str | None]:
    return [hashes[rank] for rank in sorted(hashes)] if any(hashes.values()) else []
