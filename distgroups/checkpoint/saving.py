"""`save`."""

from __future__ import annotations

import contextlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from distgroups._checksum import by_holders, finish
from distgroups._errors import CheckpointError, DistgroupsError, warn
from distgroups._exchange import TIMEOUT, Ranks, short_hash
from distgroups._pieces import dtype_name
from distgroups._text import name_list
from distgroups.backends import LiveModel, conventions
from distgroups.catalog import Catalog
from distgroups.catalog.catalog import bind
from distgroups.checkpoint import folder as layout
from distgroups.checkpoint import group_options, optimizer_state
from distgroups.checkpoint.digests import all_agree, describe, digests_of, live_items
from distgroups.checkpoint.progress import Progress
from distgroups.checkpoint.tensor_files import Item, TensorFile, pack
from distgroups.planning import Plan, catalog_of


def save(
    catalog: Catalog | Plan,
    model: nn.Module,
    path: str | os.PathLike[str],
    optimizer: Any = None,
    *,
    scheduler: Any = None,
    extra: Mapping[str, Any] | None = None,
    trainable_only: bool = False,
    max_file_bytes: int = 5_000_000_000,
    group: dist.ProcessGroup | None = None,
    timeout: float = TIMEOUT,
) -> None:
    """Write whole tensors under their canonical names, in the Hugging Face layout. Collective and atomic.

    `path` is a folder on a file system that all ranks share; a checkpoint already there is replaced.
    Pass the plan in place of the catalog to record it, so that `load` can tell what has changed since.

    Args:
        optimizer: One optimizer, or a list or dict of several.
        scheduler: Its step count is recorded, for `load` to bring a new one to.
        extra: JSON data of your own, such as the step. The first rank's is stored.
        trainable_only: Leave out frozen parameters, as for LoRA.
    """
    ranks = Ranks("save", group, timeout)
    contents = ranks.together(
        lambda: _Contents(catalog, model, optimizer, trainable_only, ranks),
        same=lambda c: (os.fspath(path), max_file_bytes, describe(c.weights), [g["names"] for g in c.groups]),
    )
    state = ranks.combine(
        lambda: optimizer_state.describe_state(contents.slots, ranks),
        lambda told: {name: about for some in told.values() for name, about in some.items()},
    )

    if ranks.is_first and (stateful := conventions.with_extra_state(contents.live)):
        warn(f"What get_extra_state() returns is not saved, for {name_list(stateful)}. Carry it in extra=.")

    def plan_files() -> tuple[list[list[Item]], list[list[Item]]]:
        moments = optimizer_state.state_items(contents.catalog, contents.slots, state, ranks)
        return pack(contents.weights, max_file_bytes) or [[]], pack(moments, max_file_bytes)

    weights, moments = ranks.together(plan_files)
    if len(ranks.members) > 1 and not ranks.combine(contents.replica_hashes, all_agree, slow=True) and ranks.is_first:
        # Not an error: a run that has drifted by a bit is still worth saving.
        warn(f"Ranks hold different values of replicated parameters, and {path} gets the lowest rank's. See verify.")
    digests = digests_of([item for items in weights + moments for item in items], ranks, contents.live.accelerator)
    folder, moment_files = Path(path), [f"optimizer-{at + 1:05d}.safetensors" for at in range(len(moments))]

    def begin() -> dict[str, Any]:
        manifest = {
            "catalog": json.loads(contents.catalog.to_json()),
            "plan": json.loads(catalog.to_json()) if isinstance(catalog, Plan) else None,
            "digests": {item.key: digests[item.key] for item in contents.weights},
            "trainable_only": trainable_only,
            "subgroup": ranks.members if dist.is_initialized() and len(ranks.members) < dist.get_world_size() else None,
            "optimizer": None if optimizer is None else {"groups": contents.groups, "state": state},
            "optimizer_files": moment_files,
            "optimizer_digests": {item.key: digests[item.key] for items in moments for item in items},
            "schedulers": [group_options.position(one) for one in group_options.schedulers_of(scheduler)],
            "extra": _as_json(extra or {}),
        }
        with _writing(folder):
            claimed = layout.begin(folder, manifest, len(weights), contents.configs())
            for file in files_of(claimed):
                file.create()
        return claimed

    def files_of(claimed: Mapping[str, Any]) -> list[TensorFile]:
        paths = [layout.staged(folder, claimed["id"], name) for name in claimed["files"]]
        paths += [layout.own_folder(folder, claimed["id"]) / name for name in moment_files]
        return [TensorFile(path, items, claimed["id"]) for path, items in zip(paths, weights + moments, strict=True)]

    def commit() -> None:
        homes = {item.key: name for name, items in zip(claimed["files"], weights, strict=True) for item in items}
        metadata = {"total_size": sum(item.nbytes for item in contents.weights), "distgroups": claimed["id"]}
        with _writing(folder):
            layout.commit(folder, claimed, {"metadata": metadata, "weight_map": homes})

    try:
        claimed = ranks.from_first(begin, slow=True)
        files = files_of(claimed)
        ranks.together(lambda: _write(folder, files, ranks), slow=True)
        ranks.together(lambda: _read_back(folder, files, digests, ranks), slow=True)
        ranks.from_first(commit, slow=True)
    except DistgroupsError:
        if ranks.is_first:
            with contextlib.suppress(OSError):
                layout.sweep(folder)
        raise


class _Contents:
    def __init__(
        self, subject: Catalog | Plan, model: nn.Module, optimizer: Any, trainable_only: bool, ranks: Ranks
    ) -> None:
        self.catalog, self.live, self._trainable_only = catalog_of(subject), LiveModel(model), trainable_only
        frozen = {entry.name for entry in self.catalog if trainable_only and not entry.trainable}
        self.weights = [item for item in live_items(self.catalog, self.live, ranks) if item.key not in frozen]
        opened = self.live.optimizers(optimizer)
        self.slots = optimizer_state.named_slots(bind(self.catalog, self.live), opened)
        self.groups = optimizer_state.describe_groups(opened, self.slots)

    def replica_hashes(self) -> dict[str, str]:
        pieces = {name: self.live.piece(param) for name, param in bind(self.catalog, self.live).items()}
        replicated = {
            item.key: pieces[item.key] for item in self.weights if item.key in pieces and pieces[item.key].is_replicated
        }
        return {key: short_hash(sums) for key, sums in by_holders(replicated).items()}

    def configs(self) -> dict[str, str]:
        if self._trainable_only:  # with a config, from_pretrained would fill the rest with random values
            return {}
        sizes = Counter[torch.dtype]()
        for item in self.weights:
            sizes[item.dtype] += item.nbytes * item.dtype.is_floating_point
        return conventions.config_files(self.live, max(sizes, key=sizes.__getitem__, default=None))


def _as_json(extra: Mapping[str, Any]) -> Any:
    try:
        if (data := json.loads(json.dumps(extra))) == extra:
            return data
        problem = "it would not come back equal"
    except (TypeError, ValueError) as error:
        problem = str(error)
    raise CheckpointError(f"extra must be plain JSON, with text keys and lists for tuples: {problem}.")


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"Cannot save to {folder}: {error.strerror or error}. A checkpoint that was there is untouched; "
            "replacing one needs room for both."
        ) from error


def _write(folder: Path, files: list[TensorFile], ranks: Ranks) -> None:
    if not files[0].path.exists():
        raise CheckpointError(
            f"The files that rank {ranks.members[0]} created in {folder} are not visible. Every rank writes its own "
            "pieces, so the folder must be on a file system that all nodes share."
        )
    total = sum(piece.data.nbytes for file in files for _, piece in file.mine)
    progress = Progress(f"saving {folder}", total, ranks.is_first)
    with _writing(folder), ThreadPoolExecutor(4) as pool:
        syncs = []
        for file in (file for file in files if file.mine):
            file.write(progress.advance)
            syncs.append(pool.submit(file.sync))  # the disk takes this file while the next is written
        for sync in syncs:
            sync.result()


def _read_back(folder: Path, files: list[TensorFile], digests: Mapping[str, str], ranks: Ranks) -> None:
    """A file system that loses concurrent writes to one file must not get to replace a good checkpoint."""
    by_size = sorted(((file, item) for file in files for item in file.items), key=lambda pair: pair[1].nbytes)
    mine = by_size[ranks.members.index(ranks.rank) :: len(ranks.members)]
    progress, lost = Progress(f"checking {folder}", sum(item.nbytes for _, item in mine), ranks.is_first), []
    with _writing(folder):
        for file, item in mine:
            if finish(file.read_back(item), dtype_name(item.dtype), item.shape) != digests[item.key]:
                lost.append(item.key)
            progress.advance(item.nbytes)
    if lost:
        raise CheckpointError(
            f"{name_list(lost)} did not read back from {folder} as they were written. The file system must keep "
            "writes that several nodes make to one file, and the model must not change during a save."
        )
