"""The block in which `save` and `convert` write their files. Readers see the old checkpoint until its commit."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from distgroups.base.errors import CheckpointError, DamagedCheckpointError
from distgroups.base.text import name_list
from distgroups.checkpoint.format import names
from distgroups.checkpoint.format.manifest import Description, Manifest
from distgroups.checkpoint.format.tensor_files import Specs, lay_out
from distgroups.checkpoint.format.tilings import record_tiling
from distgroups.checkpoint.saving.description import make_manifest
from distgroups.checkpoint.saving.file_writer import PlannedFile
from distgroups.checkpoint.saving.files import FilePlan, index_text
from distgroups.checkpoint.saving.replacing import ClaimedNames, Replacement
from distgroups.checkpoint.split.totals import Total
from distgroups.checkpoint.storage.interface import Storage, explained
from distgroups.checkpoint.storage.locations import FileLocation
from distgroups.checkpoint.storage.progress import Progress
from distgroups.checkpoint.stored.digests import stored_digests
from distgroups.checkpoint.stored.source import Source, TensorFile
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.sets import deal
from distgroups.sharding.checksum import LATEST
from distgroups.sharding.tiles import Tiling


@contextlib.contextmanager
def staged_save(storage: Storage, plan: FilePlan, subgroup: list[int] | None, ranks: Ranks) -> Iterator[StagedSave]:
    """Collective. Write the files in the block, and end it with `commit`. If it raises, they are removed."""
    replacement = Replacement(storage)
    try:
        claimed = None
        with ranks.fail_at_next_collective(long_running=True), failing_untouched(storage):
            if ranks.is_first:
                adapter_config = None if plan.adapter is None else plan.adapter.config
                claimed = replacement.begin(len(plan.weight_files), plan.configs, adapter_config, subgroup)
        claimed = ClaimedNames(*ranks.broadcast(claimed))
        with ranks.fail_together(long_running=True), failing_untouched(storage):
            if not storage.exists(names.unfinished_mark(claimed.save_id)):
                raise CheckpointError(
                    f"The files that rank {ranks.members[0]} created in {storage.path()} are not visible. The folder "
                    "must be one that all nodes share. distgroups.Checkpoints also takes each node's own disk."
                )
        yield StagedSave(storage, plan, claimed, replacement, ranks)
    except BaseException as error:
        with ranks.patience.applied():
            replacement.abort()
        if isinstance(error, CheckpointError):
            # A job that takes the folder over removes this save's files, so the first error may be only a symptom.
            with ranks.fail_together():
                if replacement.takeover is not None:
                    raise replacement.takeover from error
        raise


def failing_untouched(storage: Storage) -> contextlib.AbstractContextManager[None]:
    return explained("save to", storage, "A checkpoint that was there is untouched; replacing one needs room for both.")


class FileSet(NamedTuple):
    """Files that hold some tensors between them: the weights, the optimizer's state, or PEFT's adapter."""

    files: list[PlannedFile]
    specs: Specs  # as the job has them
    tilings: Mapping[str, Tiling]  # for those that are stored in another form, perhaps in several files

    def read_digests(self, chosen: Collection[str], storage: Storage, progress: Progress) -> dict[str, str]:
        """The digests of those tensors that are among `chosen`, from the bytes in the files."""
        wanted = [key for key in self.specs if key in chosen]
        tilings = {name: self.tilings[name] for name in wanted if name in self.tilings}
        keys = {name for name in wanted if name not in tilings}
        keys.update(tile.key for tiling in tilings.values() for tile in tiling.tiles)
        with contextlib.ExitStack() as open_files:
            opened = []
            for file in self.files:
                if not keys.isdisjoint(file.layout.header.specs):
                    stored = open_files.enter_context(contextlib.closing(storage.open(file.name)))
                    opened.append(TensorFile(FileLocation(storage, file.name), stored, file.layout.header))
            source = Source.of_files(storage.path(), opened).retiled(self.tilings)
            return stored_digests(source, wanted, LATEST, progress)


class StagedSave:
    def __init__(
        self, storage: Storage, plan: FilePlan, claimed: ClaimedNames, replacement: Replacement, ranks: Ranks
    ) -> None:
        self.save_id = claimed.save_id
        self._storage = storage
        self._plan = plan
        self._claimed = claimed
        self._replacement = replacement
        self._ranks = ranks
        self._optimizer_names = names.optimizer_files(len(plan.optimizer_files))
        in_own_folder = [f"{names.save_folder(self.save_id)}/{name}" for name in self._optimizer_names]
        self.file_sets = [
            FileSet(self._lay_out(claimed.staged_weights, plan.weight_files), plan.weights, plan.tilings),
            FileSet(self._lay_out(in_own_folder, plan.optimizer_files), plan.optimizer_tensors, {}),
        ]
        if plan.adapter is not None and claimed.adapter_config is not None:
            name = names.staged_file(self.save_id, names.ADAPTER_WEIGHTS)
            self.file_sets.append(FileSet(self._lay_out([name], [plan.adapter_tensors]), plan.adapter_tensors, {}))

    @property
    def files(self) -> list[PlannedFile]:
        return [file for file_set in self.file_sets for file in file_set.files]

    def commit(
        self,
        description: Description,
        totals: Mapping[str, Total],
        own_files: Sequence[str | None] = (),
        side_files: Sequence[str] = (),
    ) -> None:
        """Collective. Read all back, so that a storage which loses writes does not get to replace a good checkpoint."""
        self._read_back(totals)
        advice = "The folder holds the old checkpoint or the new one. Save again."
        with self._ranks.fail_together(long_running=True), explained("save to", self._storage, advice):
            if self._ranks.is_first:
                index = index_text(self._plan.weight_files, self.save_id, self._claimed.weight_names)
                self._replacement.commit(self._make_manifest(description, totals, own_files), index, side_files)

    def _lay_out(self, file_names: Sequence[str], files: Sequence[Specs]) -> list[PlannedFile]:
        return [PlannedFile(name, lay_out(file, self.save_id)) for name, file in zip(file_names, files, strict=True)]

    def _read_back(self, totals: Mapping[str, Total]) -> None:
        ranks, storage = self._ranks, self._storage
        sizes = {key: spec.nbytes for file_set in self.file_sets for key, spec in file_set.specs.items()}
        own_turn = {key for key, reader in deal(sizes, ranks.members).items() if reader == ranks.rank}
        progress = Progress(f"checking {storage.path()}", sum(sizes[key] for key in own_turn), ranks.is_first)
        with ranks.fail_together(long_running=True), failing_untouched(storage):
            found = [file_set.read_digests(own_turn, storage, progress) for file_set in self.file_sets]
            lost = [key for some in found for key, digest in some.items() if digest != totals[key].digest]
            if lost:
                raise DamagedCheckpointError(
                    f"{name_list(lost)} did not read back from {storage.path()} as they were written. "
                    "The storage has lost or changed some bytes, or the model has changed during the save."
                )

    def _make_manifest(
        self, description: Description, totals: Mapping[str, Total], own_files: Sequence[str | None]
    ) -> Manifest:
        plan, claimed = self._plan, self._claimed
        return make_manifest(
            description,
            weights={key: totals[key] for key in plan.weights},
            state={key: totals[key] for key in plan.optimizer_tensors},
            id=self.save_id,
            files=claimed.weight_names,
            configs=claimed.configs,
            optimizer_files=self._optimizer_names,
            tilings={name: record_tiling(tiling) for name, tiling in plan.tilings.items()},
            adapter_names={} if plan.adapter is None else plan.adapter.names,
            adapter_config=claimed.adapter_config,
            own_files=list(own_files),
        )
