"""Write a snapshot, and then remove what it outdates. This runs in a thread, and talks only through the store."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from distgroups.base.errors import CheckpointError, DamagedCheckpointError, RankError
from distgroups.checkpoint.format import run_manifest
from distgroups.checkpoint.format.manifest import FORMAT_VERSION, Manifest
from distgroups.checkpoint.format.run_manifest import OPTIMIZER, WEIGHTS, RankFile, RunManifest, SavedTensor
from distgroups.checkpoint.running.joining import JoinedStep, join_parts
from distgroups.checkpoint.running.read_back import read_back
from distgroups.checkpoint.running.retention import Retention
from distgroups.checkpoint.running.snapshot import Snapshot
from distgroups.checkpoint.saving.description import make_description, make_manifest
from distgroups.checkpoint.saving.own_copies import differing, write_rank_file
from distgroups.checkpoint.storage.interface import explained
from distgroups.checkpoint.storage.locations import FileLocation
from distgroups.checkpoint.storage.outages import patiently
from distgroups.checkpoint.stored import steps
from distgroups.checkpoint.stored.steps import StepFolder
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.pieces import dtype_name


class _Table(NamedTuple):
    """Where all pieces are, as JSON."""

    tensor_sets: list[str]
    files: list[dict[str, Any]]
    with_copies: dict[
        str, list[int]
    ]  # by a model's prefix, the numbers of the files that have a rank's own values of it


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

    def write(self, makes_room: bool) -> None:
        try:
            self._retention.before_save(self._snapshot.disk, self._ranks, makes_room)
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
        joined = join_parts(self._snapshot, ranks)
        with ranks.fail_at_next_collective(long_running=True), self._explained():
            file_record = patiently(functools.partial(self._write_own_file, joined))
        table = _Table(*ranks.reduce(file_record, _join_files))
        # The first rank's manifest is the one that a resume goes by, so it comes last.
        if not self._snapshot.disk.is_shared_by_all:
            with ranks.fail_together(long_running=True), self._explained():
                if self._leads_disk and not ranks.is_first:
                    self._finish(joined, table)
        with ranks.fail_together(long_running=True), self._explained():
            if ranks.is_first:
                self._finish(joined, table)

    def _read_back(self) -> None:
        try:
            read_back(self.folder, self._ranks)
        except DamagedCheckpointError as error:
            raise self._not_as_written(str(error)) from error

    def _not_as_written(self, damage: str) -> CheckpointError:
        return CheckpointError(
            f"Step {self.folder.step} did not read back as it was written. {damage} Older checkpoints are untouched."
        )

    def _write_own_file(self, joined: JoinedStep) -> dict[str, Any]:
        """Returns its row for the table of all files."""
        part, members = self._snapshot.part, self._ranks.members
        pieces, digests = part.pieces, joined.own_digests
        location = FileLocation(self.folder.storage, run_manifest.rank_file(members.index(self._ranks.rank)))
        # An object that is alike on all ranks is written once on each disk.
        objects = {name: one for name, one in part.objects.items() if self._leads_disk or name not in joined.alike}
        stored_values = {
            prefix + name: data for prefix, one in joined.records.items() for name, data in one.module_values.items()
        }
        copies = differing(part.copies, digests, stored_values, joined.totals)
        written = write_rank_file(location, self._snapshot.save_id, pieces, copies, objects, digests)
        numbers_by_region = defaultdict(list)
        for number, key in enumerate(joined.specs):
            if key in pieces:
                numbers_by_region[pieces[key].region].append(number)
        broadcast = {prefix + name for prefix, model in part.models.items() for name in model.broadcast}
        lasting = [name for name in copies if name not in broadcast]
        return {
            **written._asdict(),
            "has_copies": [prefix for prefix in part.models if any(name.startswith(prefix) for name in lasting)],
            "disk": members.index(self._snapshot.disk.first_rank),
            "regions": [
                {"tensor_set": run_manifest.write_ranges(numbers), **run_manifest.region_fields(region)}
                for region, numbers in numbers_by_region.items()
            ],
        }

    def _finish(self, joined: JoinedStep, table: _Table) -> None:
        storage = self.folder.storage
        for name, text in self._snapshot.part.configs.items():
            storage.write_bytes(name, text.encode())
        manifest = self._make_manifest(joined, table)
        self._retention.claim.require_held()
        storage.put(run_manifest.MANIFEST, manifest.to_bytes())
        if not self.folder.is_whole:
            raise self._not_as_written(self.folder.damage or "")
        with contextlib.suppress(OSError):  # the manifest outranks it
            storage.remove([run_manifest.UNFINISHED])

    def _make_manifest(self, joined: JoinedStep, table: _Table) -> RunManifest:
        snapshot, totals = self._snapshot, joined.totals
        trained = {key for key in totals if key.startswith(OPTIMIZER)}
        for prefix, model in snapshot.part.models.items():
            trained.update(prefix + entry.name for entry in model.agreement.view.whole)
        return RunManifest(
            version=FORMAT_VERSION,
            step=self.folder.step,
            run_id=self._run_id,
            model=self._manifest_of(WEIGHTS, joined, table, self._extra, snapshot.part.configs),
            other_models={
                name: self._manifest_of(prefix, joined, table, {}, {}) for prefix, name in snapshot.model_names.items()
            },
            tensors=[
                SavedTensor(key=key, dtype=dtype_name(spec.dtype), shape=list(spec.shape))
                for key, spec in joined.specs.items()
            ],
            tensor_sets=table.tensor_sets,
            files=[RankFile.model_validate(file) for file in table.files],
            sharded_digests={key: totals[key].digest for key in snapshot.part.sharded},
            objects=joined.objects,
            alike=joined.alike,
            nan_keys=[key for key, total in totals.items() if total.has_nan and key in trained],
            inf_keys=[key for key, total in totals.items() if total.has_inf and key in trained],
            model_in_root=steps.model_in(self._root),
            spared=self._spared,
        )

    def _manifest_of(
        self, prefix: str, joined: JoinedStep, table: _Table, extra: Mapping[str, Any], configs: Mapping[str, str]
    ) -> Manifest:
        """Of one model, as `save` would write it but for the files."""
        model = self._snapshot.part.models[prefix]
        with_copies = set(table.with_copies.get(prefix, ()))
        own_files = [file["own_sha256"] if number in with_copies else None for number, file in enumerate(table.files)]
        return make_manifest(
            make_description(model.agreement, joined.records[prefix], model.own_keys, extra),
            weights={key: joined.totals[prefix + key] for key in model.agreement.weights},
            state={key: joined.totals[OPTIMIZER + key] for key in model.agreement.optimizer_tensors},
            id=self._snapshot.save_id,
            files=[],
            optimizer_files=[],
            own_files=own_files if with_copies else [],
            configs={name: hashlib.sha256(text.encode()).hexdigest() for name, text in configs.items()},
        )

    def _explained(self) -> contextlib.AbstractContextManager[None]:
        return explained(f"save step {self.folder.step} to", self._root, "Older checkpoints are untouched.")


def _join_files(received: Mapping[int, Any]) -> _Table:
    """Most ranks name the same sets of tensors, so each is written once and then goes by its number."""
    set_numbers: dict[str, int] = {}
    files = [received[rank] for rank in sorted(received)]
    with_copies = defaultdict(list)
    for number, file in enumerate(files):
        for prefix in file.pop("has_copies"):
            with_copies[prefix].append(number)
        for region in file["regions"]:
            region["tensor_set"] = set_numbers.setdefault(region["tensor_set"], len(set_numbers))
    return _Table(list(set_numbers), files, with_copies)
