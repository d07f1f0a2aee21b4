"""Remove other saves' files from a folder of `save`, and no file that a later job has put there since."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterable, Mapping

from distgroups.base.errors import CheckpointError
from distgroups.checkpoint.format import names
from distgroups.checkpoint.format.manifest import SAVE_ID, Manifest, NewerFormatError
from distgroups.checkpoint.format.run_manifest import RANK_FILE
from distgroups.checkpoint.format.saved_folder import current_save_id, main_file, read_manifest, writer_of
from distgroups.checkpoint.huggingface.peft_files import find_adapter_files
from distgroups.checkpoint.storage.claims import Claim
from distgroups.checkpoint.storage.interface import PARTIAL, Storage
from distgroups.ranks.heartbeat import beat
from distgroups.ranks.patience import Patience

Saves = Mapping[str, Manifest | None]  # by id. One that was killed early, or is damaged, has no manifest.


def saves_in(storage: Storage) -> dict[str, Manifest | None]:
    """Each save that has left a folder here, but for a later release's."""
    saves: dict[str, Manifest | None] = {}
    for folder in storage.list_folders():
        save_id = folder.removeprefix(names.SAVE_FOLDER_PREFIX)
        if folder == save_id or not SAVE_ID.fullmatch(save_id):
            continue
        try:
            saves[save_id] = read_manifest(storage, save_id)
        except NewerFormatError:  # it may own files that this release cannot know
            if save_id == current_save_id(storage):
                raise
        except CheckpointError:
            saves[save_id] = None
    return saves


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class SaveCleaner:
    """For the save `own_id`, which holds `claim`."""

    def __init__(self, storage: Storage, claim: Claim, own_id: str) -> None:
        self._storage = storage
        self._claim = claim
        self._own_id = own_id
        self._kept_ids = {own_id}

    def stop_earlier_saves(self, earlier: Iterable[str]) -> None:
        """Remove their `staged/`.

        Without a rename, a request that writes an earlier save's index may be on its way. That save stays until the
        next one, so that the index would not lead nowhere.
        """
        storage = self._storage
        self._claim.require_held()
        for save_id in earlier:
            if not storage.can_rename and storage.exists(names.staged_file(save_id, names.INDEX)):
                self._kept_ids.add(save_id)
            with contextlib.suppress(OSError):  # NFS keeps a file that is open. Its writer has yet to check its claim.
                self.remove_staged(save_id)

    def remove_staged(self, save_id: str) -> None:
        if self._storage.is_link(names.save_folder(save_id)) or self._storage.is_link(names.staging_folder(save_id)):
            return
        folder = self._storage.subfolder(names.staging_folder(save_id))
        folder.remove_folder()
        while staged := [name for name in folder.list_files() if name.endswith(PARTIAL)]:
            folder.remove(staged)
            folder.remove_folder()

    def remove_shared(self, file_names: Iterable[str]) -> None:
        """Remove files under names that a later job may use too."""
        for name in file_names:
            if not self._storage.can_rename:
                with Patience(0).applied():  # after an outage, the name may be a later job's
                    self._storage.remove([name])
                continue
            aside = names.staged_file(self._own_id, f"old-{name}")
            try:
                self._storage.publish(name, aside)
            except FileNotFoundError:
                if self._storage.exists(name):  # so it is `staged/` that is gone
                    raise
            self._storage.remove([aside])

    def remove_other_saves(self) -> None:
        saves = saves_in(self._storage)
        self._claim.require_held()
        self._remove_unless_current(saves.keys() - self._kept_ids, saves)

    def remove_own_save(self) -> None:
        try:
            self._remove_unless_current({self._own_id}, saves_in(self._storage))
        finally:
            self.remove_staged(self._own_id)

    def _remove_unless_current(self, save_ids: set[str], saves: Saves) -> None:
        current_id = current_save_id(self._storage)
        if current_id is None and main_file(self._storage) is not None:
            return
        current = None if current_id is None else saves.get(current_id)
        kept_configs = {} if current is None else current.configs
        for save_id in sorted(save_ids - {current_id}):
            manifest = saves.get(save_id)
            configs = {} if manifest is None else manifest.configs
            with contextlib.suppress(OSError):  # the next save tries again
                self.remove_shared(find_adapter_files(self._storage, {save_id: manifest}).own)
                self._remove_published(save_id, {name: configs[name] for name in configs if name not in kept_configs})
                self._remove_save_folder(save_id)

    def _remove_published(self, save_id: str, config_hashes: Mapping[str, str]) -> None:
        """The files are known by their names or contents, so a damaged manifest does not leave them behind."""
        storage = self._storage
        for name in storage.list_files():
            if names.WEIGHT_FILE.fullmatch(name) or name == names.INDEX:
                is_its_own = save_id in name or writer_of(storage, name) == save_id
            else:
                is_its_own = name in config_hashes and sha256(storage.read_bytes(name)) == config_hashes[name]
            if is_its_own:
                self.remove_shared([name])
            beat()

    def _remove_save_folder(self, save_id: str) -> None:
        """It stays if someone has put a file into it."""
        if self._storage.is_link(names.save_folder(save_id)):  # what is inside belongs to another checkpoint
            self._storage.remove([names.save_folder(save_id)])
            return
        self.remove_staged(save_id)
        folder = self._storage.subfolder(names.save_folder(save_id))
        files = folder.list_files()
        tensor_files = [name for name in files if names.OPTIMIZER_FILE.fullmatch(name) or RANK_FILE.fullmatch(name)]
        folder.remove([*tensor_files, *(name for name in files if name.endswith(PARTIAL))])
        self._storage.remove([names.manifest_file(save_id), names.unfinished_mark(save_id)])
        folder.remove_folder()
