"""How one save replaces another in a folder, in a single step.

The main file (`model.safetensors`, or else the index) names a save. All else of that save is in
`distgroups-<id>/`, or has a name that no other file has, so replacing the main file switches everything at once.
Where there is no rename, the main file is always an index, which is small enough to be written anew.

A later job takes the folder over without waiting. Where there is a rename, a save changes a shared name only by moving
a file out of or into its own `staged/`. The later job removes that folder first, so the earlier can change nothing,
even if it has just checked its claim.
"""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from distgroups.base.errors import CheckpointError, warn
from distgroups.base.text import listing, name_ranks
from distgroups.checkpoint.format import names
from distgroups.checkpoint.format.manifest import Manifest
from distgroups.checkpoint.format.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, INDEX, MAIN_FILES, WEIGHTS
from distgroups.checkpoint.format.saved_folder import read_manifest, writer_of
from distgroups.checkpoint.huggingface.peft_files import find_adapter_files
from distgroups.checkpoint.saving.cleaner import SaveCleaner, Saves, saves_in, sha256
from distgroups.checkpoint.storage.claims import Claim, TakenOverError
from distgroups.checkpoint.storage.interface import Storage


class ClaimedNames(NamedTuple):
    """What a save that has begun may write. It is JSON, so that the first rank can tell the others."""

    save_id: str
    weight_names: list[str]  # the names that the weight files will have after the commit
    staged_weights: list[str]  # where they are until then
    configs: dict[str, str]  # the SHA-256 of each config file
    adapter_config: str | None  # that of PEFT's, if its files are to be written


class Replacement:
    """One process calls `begin`, and last `commit` or `abort`. Until the commit, readers see the old save.

    Between the two, any process makes each staged file with `Storage.create`.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._claim = Claim(storage, "save")
        self._cleaner: SaveCleaner | None = None  # once it has begun
        self.takeover: TakenOverError | None = None  # after `abort`, if a later job is why this save has failed

    def begin(
        self, weight_file_count: int, configs: Mapping[str, str], adapter_config: str | None, subgroup: list[int] | None
    ) -> ClaimedNames:
        """Take the folder over and stage the config files' texts, or refuse with a `CheckpointError`.

        It keeps clear of what the folder already holds, by other names or by leaving a config or the adapter out.
        """
        storage = self._storage
        save_id = secrets.token_hex(6)
        self._claim.take()
        earlier = saves_in(storage)
        self._cleaner = SaveCleaner(storage, self._claim, save_id)
        self._cleaner.stop_earlier_saves(earlier)
        self._refuse_foreign_weights()
        self._refuse_other_stage(earlier, subgroup)
        config_hashes = self._claim_configs(earlier, configs)
        texts = {name: configs[name] for name in config_hashes}
        adapter_hash = None
        if adapter_config is not None and self._may_write_adapter(earlier):
            texts[ADAPTER_CONFIG] = adapter_config
            adapter_hash = sha256(adapter_config.encode())
        storage.subfolder(names.staging_folder(save_id)).make_folder()
        self._cleaner.remove_other_saves()

        storage.write_bytes(names.unfinished_mark(save_id), b"")
        for name, text in texts.items():
            storage.write_bytes(names.staged_file(save_id, name), text.encode())
        weight_names = self._claim_files(names.weight_files(weight_file_count), save_id)
        staged_weights = [names.staged_file(save_id, name) if storage.can_rename else name for name in weight_names]
        return ClaimedNames(save_id, weight_names, staged_weights, config_hashes, adapter_hash)

    def commit(self, manifest: Manifest, index: str | None, side_files: Sequence[str] = ()) -> None:
        """Switch to the new save, and remove the old one. All weight names but `model.safetensors` need an `index`.

        `side_files` have been staged, and replace their namesakes just after the switch.
        """
        storage = self._storage
        save_id, configs = manifest.id, manifest.configs
        cleaner = self._cleaner
        assert cleaner is not None, "commit comes after begin"
        storage.write_bytes(names.manifest_file(save_id), manifest.to_bytes())
        read_manifest(storage, save_id)  # it must read back too
        storage.remove([names.unfinished_mark(save_id)])
        replaced_configs = [name for name in configs if storage.exists(name)]
        main = WEIGHTS
        if index is not None:
            main = INDEX
            storage.write_bytes(names.staged_file(save_id, INDEX), index.encode())
        saves = saves_in(storage)
        self._claim.require_held()

        # First everything that hides no file of the previous save.
        staged_weights = manifest.files if storage.can_rename else []
        for name in [*staged_weights, *configs]:
            if name != main and name not in replaced_configs:
                self._publish(save_id, name)
        cleaner.remove_shared(find_adapter_files(storage, saves).own)
        storage.subfolder(names.save_folder(save_id)).sync()
        storage.sync()
        self._claim.require_held()

        # The switch. If the old main file is the single file, it outranks the new index until it is gone.
        self._switch(save_id, main)
        if main == INDEX:
            cleaner.remove_shared([WEIGHTS])

        try:
            for name in [*replaced_configs, *side_files]:
                self._publish(save_id, name)
            if manifest.adapter_config is not None:
                for name in (ADAPTER_WEIGHTS, ADAPTER_CONFIG):
                    storage.sync()  # so that a power cut keeps the order too
                    self._publish(save_id, name)
            storage.sync()
            cleaner.remove_other_saves()
            self._claim.require_held()
        except OSError as error:
            raise CheckpointError(
                f"The new checkpoint in {storage.path()} has replaced the old one, but finishing it failed: "
                f"{error.strerror or error}. Save again."
            ) from error
        with contextlib.suppress(OSError):  # the next save clears up
            cleaner.remove_staged(save_id)
            self._claim.release()

    def abort(self) -> None:
        """Remove what this save has left, unless it has switched. It does not raise."""
        with contextlib.suppress(OSError):
            self.takeover = self._claim.takeover()
        with contextlib.suppress(OSError, CheckpointError):
            if self._cleaner is not None:
                self._cleaner.remove_own_save()
        with contextlib.suppress(OSError):
            self._claim.release()

    def _publish(self, save_id: str, name: str) -> None:
        self._storage.publish(names.staged_file(save_id, name), name)

    def _switch(self, save_id: str, main: str) -> None:
        """A request to an object store can fail after it has taken effect, in whole or in part."""
        try:
            self._publish(save_id, main)
        except OSError:
            if self._storage.can_rename:
                raise
            if writer_of(self._storage, main) != save_id:
                self._publish(save_id, main)

    def _refuse_foreign_weights(self) -> None:
        storage = self._storage
        for name in MAIN_FILES:
            if not (storage.exists(name) or storage.is_link(name)):
                continue
            writer = writer_of(storage, name)
            if writer is None or not storage.exists(names.save_folder(writer)):
                raise CheckpointError(
                    f"{storage.path(name)} is not part of a distgroups checkpoint, so it will not be replaced. "
                    "Move it, or save to another folder."
                )

    def _refuse_other_stage(self, earlier: Saves, subgroup: list[int] | None) -> None:
        for old in filter(None, earlier.values()):
            if old.subgroup and subgroup and set(old.subgroup).isdisjoint(subgroup):
                raise CheckpointError(
                    f"{name_ranks(old.subgroup)} saved to {self._storage.path()}. "
                    "Give each pipeline stage its own folder."
                )

    def _claim_configs(self, earlier: Saves, configs: Mapping[str, str]) -> dict[str, str]:
        """The hash of each config file that may be written: it is absent, or as a save of ours wrote it."""
        storage = self._storage
        claimed = {}
        for name, text in configs.items():
            new_hash = sha256(text.encode())
            our_hashes = {new_hash, *(old.configs.get(name) for old in filter(None, earlier.values()))}
            if storage.exists(name) and sha256(storage.read_bytes(name)) not in our_hashes:
                warn(f"{storage.path(name)} was not written by distgroups, and is left as it is.")
            else:
                claimed[name] = new_hash
        return claimed

    def _may_write_adapter(self, earlier: Saves) -> bool:
        """PEFT's files are written together or not at all."""
        foreign = find_adapter_files(self._storage, earlier).foreign
        if foreign:
            warn(
                f"{self._storage.path()} has {listing(foreign)}, which distgroups did not write and leaves as they "
                "are. So PEFT will not find this save's adapter there. Move them, or save to another folder."
            )
        return not foreign

    def _claim_files(self, usual_names: list[str], save_id: str) -> list[str]:
        """The new files must not hide the previous save's before the switch, so they may need the id as a suffix."""
        are_free = self._storage.list_files().keys().isdisjoint(usual_names)
        if self._storage.can_rename and (usual_names == [WEIGHTS] or are_free):
            return usual_names
        return names.with_save_id(usual_names, save_id)
