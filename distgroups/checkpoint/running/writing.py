"""Write a snapshot, and then remove what it outdates. This runs in a thread, and talks only through the store."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from distgroups.base.errors import CheckpointError, DamagedCheckpointError, RankError
from distgroups.checkpoint.manifest import FORMAT_VERSION, Manifest, SavedOptimizer
from distgroups.checkpoint.running import run_manifest, steps
from distgroups.checkpoint.running.model_reader import Scalars
from distgroups.checkpoint.running.read_back import require_digests
from distgroups.checkpoint.running.retention import Retention
from distgroups.checkpoint.running.run_manifest import OwnRecord, RankFile, RunManifest, SavedTensor
from distgroups.checkpoint.running.snapshot import Snapshot
from distgroups.checkpoint.running.steps import StepFolder
from distgroups.checkpoint.running.totals import Totals, add_up
from distgroups.checkpoint.save_plan import SavePlan, make_manifest
from distgroups.checkpoint.storage import explained
from distgroups.checkpoint.tensor_files import TensorSpec, lay_out
from distgroups.sharding.pieces import dtype_name, host_memory
from distgroups.sharding.ranks import Ranks


class _Table(NamedTuple):
    """Where all pieces are, as JSON."""

    tensor_sets: list[str]
    files: list[dict[str, Any]]


class Writer:
    """One save. Its methods are collective, and end the same way on every rank."""

    def __init__(
        self, snapshot: Snapshot, extra: Mapping[str, Any], run_id: str, retention: Retention, ranks: Ranks
    ) -> None:
        self._run_id = run_id
        self._snapshot = snapshot
        self._extra = extra
        self._retention = retention
        self._spared = sorted(retention.spared)
        self._root = retention.root
        self._ranks = ranks
        self._leads_disk = ranks.rank == snapshot.disk.first_rank
        self._name = run_manifest.step_folder(snapshot.step, snapshot.save_id)
        self.folder = StepFolder.in_run(self._root, self._name)

    def write(self) -> None:
        self._retention.before_save(self._snapshot.disk, self._ranks)
        try:
            self._write()
            if self._retention.keep == 1:  # there will be no other to fall back on
                self._read_back()
        except (CheckpointError, RankError) as error:
            # Where ranks are absent, some may have seen the save succeed and be removing older ones.
            if not (isinstance(error, RankError) and error.absent):
                self.discard()
            raise

    def remove_outdated(self) -> None:
        self._retention.after_save(self.folder, self._snapshot.disk, self._ranks)

    def discard(self) -> None:
        """Free the room of a failed save. If a takeover is why it failed, this raises that."""
        with self._ranks.fail_together(long_running=True), contextlib.suppress(OSError):
            if self._leads_disk:
                self._retention.discard(StepFolder.in_run(self._root, self._name))
                self._retention.claim.require_held()

    def _write(self) -> None:
        ranks, storage = self._ranks, self.folder.storage
        with ranks.fail_at_next_collective(long_running=True), self._explained():
            if self._leads_disk:
                storage.make_folder()
                storage.write_bytes(run_manifest.UNFINISHED, b"")
                storage.sync()
        totals = add_up(self._snapshot, ranks)
        with ranks.fail_at_next_collective(long_running=True), self._explained():
            file_record = self._write_own_file(totals)
        table = _Table(*ranks.reduce(file_record, _join_files))
        # The first rank's manifest is the one that a resume goes by, so it comes last.
        if not self._snapshot.disk.is_shared_by_all:
            with ranks.fail_together(long_running=True), self._explained():
                if self._leads_disk and not ranks.is_first:
                    self._finish(totals, table)
        with ranks.fail_together(long_running=True), self._explained():
            if ranks.is_first:
                self._finish(totals, table)

    def _read_back(self) -> None:
        try:
            require_digests(self.folder, self._ranks)
        except DamagedCheckpointError as error:
            raise self._not_as_written(str(error)) from error

    def _not_as_written(self, damage: str) -> CheckpointError:
        return CheckpointError(
            f"Step {self.folder.step} did not read back as it was written. {damage} Older checkpoints are untouched."
        )

    def _write_own_file(self, totals: Totals) -> dict[str, Any]:
        contents = self._snapshot.contents
        objects = {name: one for name, one in contents.objects.items() if self._leads_disk or name not in totals.alike}
        differing = [key for key in contents.buffers if totals.own_digests[key] != totals.digests[key]]
        own = {key: tensor for encoded in objects.values() for key, tensor in encoded.tensors.items()}
        record = OwnRecord(
            objects={name: encoded.value for name, encoded in objects.items()},
            buffers={key: run_manifest.OWN + key for key in differing},
            digests={key: totals.own_digests[key] for key in own}
            | {run_manifest.OWN + key: totals.own_digests[key] for key in differing},
            on_device=[key for encoded in objects.values() for key in encoded.on_device],
        )
        record_bytes = bytearray(json.dumps(record.model_dump()).encode())
        tensors = {key: share.piece.data for key, share in contents.shares.items()}
        tensors |= own | {record.buffers[key]: contents.buffers[key] for key in differing}
        tensors[run_manifest.OWN_RECORD] = torch.frombuffer(record_bytes, dtype=torch.uint8)

        specs = {key: TensorSpec(tuple(tensor.shape), tensor.dtype) for key, tensor in tensors.items()}
        layout = lay_out(specs, self._snapshot.save_id)
        members = self._ranks.members
        with self.folder.storage.create(run_manifest.rank_file(members.index(self._ranks.rank))) as file:
            file.write(layout.header_bytes)
            for key in layout.header.starts:
                file.write(host_memory(tensors[key]))
        return {
            "size": layout.size,
            "disk": members.index(self._snapshot.disk.first_rank),
            "regions": [
                {"tensor_set": run_manifest.write_ranges(numbers), **region._asdict()}
                for region, numbers in totals.regions.items()
            ],
            "own_sha256": hashlib.sha256(record_bytes).hexdigest(),
        }

    def _finish(self, totals: Totals, table: _Table) -> None:
        storage = self.folder.storage
        for name, text in self._snapshot.configs.items():
            storage.write_bytes(name, text.encode())
        manifest = self._make_manifest(totals, table)
        self._retention.claim.require_held()
        storage.put(run_manifest.MANIFEST, manifest.to_bytes())
        if not self.folder.is_whole:
            raise self._not_as_written(self.folder.damage or "")
        with contextlib.suppress(OSError):  # the manifest outranks it
            storage.remove([run_manifest.UNFINISHED])

    def _make_manifest(self, totals: Totals, table: _Table) -> RunManifest:
        contents = self._snapshot.contents
        plan = replace(
            contents.plan,
            request=replace(contents.plan.request, extra=self._extra),
            optimizer=_with_scalars(contents.plan.optimizer, totals.scalars),
        )
        return RunManifest(
            version=FORMAT_VERSION,
            step=self.folder.step,
            run_id=self._run_id,
            model=self._manifest_of(
                plan, [run_manifest.WEIGHTS, run_manifest.OPTIMIZER], totals, self._snapshot.configs
            ),
            other_models={
                name: self._manifest_of(other, [run_manifest.model_prefix(name)], totals, {})
                for name, other in contents.other_plans.items()
            },
            tensors=[
                SavedTensor(key=key, dtype=dtype_name(contents.specs[key].dtype), shape=list(contents.specs[key].shape))
                for key in totals.keys
            ],
            tensor_sets=table.tensor_sets,
            files=[RankFile.model_validate(file) for file in table.files],
            sharded_digests={key: one for key, one in totals.digests.items() if key.startswith(run_manifest.SHARDED)},
            objects=totals.objects,
            alike=totals.alike,
            nan_keys=list(filter(self._is_trained, totals.nan_keys)),
            inf_keys=list(filter(self._is_trained, totals.inf_keys)),
            model_in_root=steps.model_in(self._root),
            spared=self._spared,
        )

    def _is_trained(self, key: str) -> bool:
        """Whether it is a parameter of any model, or optimizer state."""
        contents = self._snapshot.contents
        plans = {run_manifest.model_prefix(name): plan for name, plan in contents.other_plans.items()}
        plans[run_manifest.WEIGHTS] = contents.plan
        return key.startswith(run_manifest.OPTIMIZER) or any(
            key.startswith(prefix) and key.removeprefix(prefix) in plan.catalog for prefix, plan in plans.items()
        )

    def _manifest_of(self, plan: SavePlan, prefixes: list[str], totals: Totals, configs: Mapping[str, str]) -> Manifest:
        keys = {key.removeprefix(prefix): key for prefix in prefixes for key in totals.keys if key.startswith(prefix)}
        nan_keys = set(totals.nan_keys)
        manifest = make_manifest(
            plan,
            {bare: totals.digests[key] for bare, key in keys.items()},
            [bare for bare, key in keys.items() if key in nan_keys],
            self._ranks,
        )
        hashes = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in configs.items()}
        changes = {"id": self._snapshot.save_id, "files": [], "optimizer_files": [], "configs": hashes}
        return manifest.model_copy(update=changes)

    def _explained(self) -> contextlib.AbstractContextManager[None]:
        return explained(f"save step {self.folder.step} to", self._root, "Older checkpoints are untouched.")


def _join_files(received: Mapping[int, Any]) -> _Table:
    """Most ranks name the same sets of tensors, so each is written once and then goes by its number."""
    set_numbers: dict[str, int] = {}
    files = [received[rank] for rank in sorted(received)]
    for file in files:
        for region in file["regions"]:
            region["tensor_set"] = set_numbers.setdefault(region["tensor_set"], len(set_numbers))
    return _Table(list(set_numbers), files)


def _with_scalars(optimizer: SavedOptimizer | None, scalars: Scalars) -> SavedOptimizer | None:
    if optimizer is None:
        return None
    states = dict(optimizer.state)
    for name, values in scalars.items():
        fields = dict(states[name].fields)
        for field, value in values.items():
            fields[field] = fields[field].model_copy(update={"value": value})
        states[name] = states[name].model_copy(update={"fields": fields})
    return optimizer.model_copy(update={"state": states})
