"""`save`: plan, scan the values, stage the files, write, read back, and commit."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import nn

from distgroups.backends.process_groups import open_ranks
from distgroups.base.errors import CheckpointError
from distgroups.base.text import name_list
from distgroups.catalog import Catalog
from distgroups.checkpoint import names
from distgroups.checkpoint.file_owners import write_files
from distgroups.checkpoint.locations import storage_at
from distgroups.checkpoint.progress import Progress
from distgroups.checkpoint.replacing import Replacement, Staging
from distgroups.checkpoint.save_checks import Values, check_not_finite, scan_values
from distgroups.checkpoint.save_plan import SavePlan, SaveRequest, config_files, make_index, make_manifest, plan_save
from distgroups.checkpoint.staged_files import FileSet, lay_out_files
from distgroups.checkpoint.storage import Storage, explained
from distgroups.planning import Plan
from distgroups.sharding.layout import Layout, resolve_layout
from distgroups.sharding.ranks import Ranks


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
    group: dist.ProcessGroup | None = None,
    timeout: float | None = None,
) -> None:
    """Write whole tensors under their canonical names, in the Hugging Face layout. Collective and atomic.

    `path` is a folder that all ranks share, as a path or a URL; a checkpoint already there is replaced.
    Pass the plan in place of the catalog to record it, so that `load` can tell what has changed since.

    Args:
        optimizer: One optimizer, or a list or dict of several.
        scheduler: One or several, for `load` to bring new ones to where they stand.
        extra: JSON data of your own, such as the step. The first rank's is stored.
        trainable_only: Leave out frozen parameters, as for LoRA. A PEFT model also gets PEFT's adapter files.
        original_format: Store the keys and shapes that `save_pretrained` does, which inference servers read.
        allow_nan: Replace a checkpoint that has no NaN even if this state has.
        layout: Which stage and experts this rank holds. All go into one checkpoint. `group` gives that field singly.

    Example:
        >>> dg.save(plan, model, "ckpt", optimizer, extra={"step": 100})
        >>> dg.load(plan, model, "ckpt", optimizer).extra
        {'step': 100}
    """
    layout = resolve_layout(layout, group=group)
    ranks = open_ranks("save", layout.group, timeout)
    with ranks.fail_at_next_collective():
        storage = storage_at(path)
    request = SaveRequest(
        plan_or_catalog=catalog,
        model=model,
        path=storage.path(),
        optimizer=optimizer,
        scheduler=scheduler,
        extra=extra or {},
        trainable_only=trainable_only,
        original_format=original_format,
        allow_nan=allow_nan,
        max_file_bytes=max_file_bytes,
        layout=layout,
    )
    plan = plan_save(request, ranks)
    values = scan_values(plan, ranks)
    replacement = Replacement(storage)
    try:
        staging = _begin(plan, values, replacement, storage, ranks)
        file_sets = lay_out_files(plan, staging)
        _write(plan, file_sets, staging, storage, ranks)
        _read_back(file_sets, values.digests, storage, ranks)
        _commit(plan, staging, replacement, storage, ranks)
    except BaseException as error:
        replacement.abort()
        if isinstance(error, CheckpointError):
            _raise_takeover(replacement, ranks)
        raise


def _raise_takeover(replacement: Replacement, ranks: Ranks) -> None:
    """A job that takes the folder over removes this save's files, so the first error may be only a symptom."""
    with ranks.fail_together():
        if replacement.takeover is not None:
            raise replacement.takeover


def _begin(plan: SavePlan, values: Values, replacement: Replacement, storage: Storage, ranks: Ranks) -> Staging:
    """The first rank takes the folder over and stores the manifest."""
    staging = None
    with ranks.fail_at_next_collective(long_running=True), _as_checkpoint_error(storage):
        if ranks.is_first:
            check_not_finite(plan, values, storage)
            manifest = make_manifest(plan, values.digests, values.nan_keys, ranks)
            staging = replacement.begin(manifest, config_files(plan))
    return Staging(*ranks.broadcast(staging))


def _write(plan: SavePlan, file_sets: list[FileSet], staging: Staging, storage: Storage, ranks: Ranks) -> None:
    with ranks.fail_together(long_running=True), _as_checkpoint_error(storage):
        if not storage.exists(names.manifest_file(staging.save_id)):
            raise CheckpointError(
                f"The files that rank {ranks.members[0]} created in {storage.path()} are not visible. "
                "The folder must be one that all nodes share. distgroups.Checkpoints also takes each node's own disk."
            )
        files = [file for file_set in file_sets for file in file_set.files]
        pieces = [some for file_set in file_sets for some in file_set.pieces_by_file(ranks)]
    with ranks.fail_together(long_running=True), _as_checkpoint_error(storage):
        write_files(files, pieces, storage, ranks, plan.request.layout.group, plan.live.accelerator_device())


def _read_back(file_sets: list[FileSet], digests: Mapping[str, str], storage: Storage, ranks: Ranks) -> None:
    """A storage that loses writes must not get to replace a good checkpoint.

    The tensors are dealt out to the ranks in order of size, so that each reads about as much.
    """
    sizes = {item.key: item.spec.nbytes for file_set in file_sets for item in file_set.items}
    by_size = sorted(sizes, key=sizes.__getitem__)
    my_turn = ranks.members.index(ranks.rank)
    mine = {key for turn, key in enumerate(by_size) if turn % ranks.size == my_turn}
    progress = Progress(f"checking {storage.path()}", sum(sizes[key] for key in mine), ranks.is_first)
    with ranks.fail_together(long_running=True), _as_checkpoint_error(storage):
        found = [file_set.read_digests(mine, storage, progress) for file_set in file_sets]
        lost = [key for some in found for key, digest in some.items() if digest != digests[key]]
        if lost:
            raise CheckpointError(
                f"{name_list(lost)} did not read back from {storage.path()} as they were written. "
                "The storage has lost or changed some bytes, or the model has changed during the save."
            )


def _commit(plan: SavePlan, staging: Staging, replacement: Replacement, storage: Storage, ranks: Ranks) -> None:
    advice = "The folder holds the old checkpoint or the new one. Save again."
    with ranks.fail_together(long_running=True), explained("save to", storage, advice):
        if ranks.is_first:
            replacement.commit(staging, make_index(plan, staging.save_id, staging.weight_names))


def _as_checkpoint_error(storage: Storage) -> contextlib.AbstractContextManager[None]:
    return explained("save to", storage, "A checkpoint that was there is untouched; replacing one needs room for both.")
