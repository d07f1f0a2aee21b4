"""Open a checkpoint, ours or anyone's: find its files, and hold them to its manifest if it has one."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from distgroups.base.errors import CatalogError, CheckpointError, warn
from distgroups.base.text import listing, name_list
from distgroups.catalog import Buffer, Catalog, Entry
from distgroups.checkpoint.format import names, run_manifest
from distgroups.checkpoint.format.manifest import Manifest, damaged_manifest
from distgroups.checkpoint.format.saved_folder import NOT_AS_WRITTEN, current_save_id, read_manifest
from distgroups.checkpoint.format.tilings import restore_tilings
from distgroups.checkpoint.storage.interface import Storage, explained
from distgroups.checkpoint.storage.locations import FileLocation, Location, file_at, storage_at
from distgroups.checkpoint.stored.own_files import OwnFile, StoredValue
from distgroups.checkpoint.stored.rank_files import RankFiles
from distgroups.checkpoint.stored.source import Source, TensorFile
from distgroups.checkpoint.stored.steps import running_checkpoint_at
from distgroups.ranks.patience import Patience
from distgroups.sharding.checksum import ALGORITHMS, LATEST, Algorithm

Paths = Location | Sequence[Location]


@dataclass(frozen=True)
class Checkpoint:
    """Weights, and the manifest if distgroups saved them or could have. It can be read while its files are open."""

    weights: Source
    manifest: Manifest | None = None
    optimizer_state: Source | None = None
    # How many ranks may have copies of their own, and how to read those of one, by its number.
    rank_count: int = 0
    read_copies: Callable[[int], dict[str, StoredValue]] = lambda number: {}
    is_adapter: bool = False  # whether the weights are PEFT's file
    adapter_config: Mapping[str, Any] | None = None
    left_out: frozenset[str] = frozenset()  # the model's names that such a file is not meant to hold
    # What `convert` needs besides.
    written_by: str = "distgroups"  # for messages
    side_files: Mapping[str, FileLocation] = field(default_factory=dict)  # such as a tokenizer, by name
    unread: Sequence[str] = ()  # what else the source holds

    @staticmethod
    @contextlib.contextmanager
    def open(path: Paths, with_optimizer: bool = False) -> Iterator[Checkpoint]:
        """Open a folder, an index, a file, a list of files, or a run's newest step. No tensor is read.

        All the files of a `save` are opened at the start, so it stays whole while another job replaces it.
        """
        is_several = isinstance(path, Iterable) and not isinstance(path, str)
        paths: list[Any] = list(path) if is_several else [path]  # type: ignore[arg-type]
        if not paths:
            raise CheckpointError("The list of checkpoint files is empty.")
        with contextlib.ExitStack() as open_files:
            with Patience.current().applied():  # one for all the tries
                checkpoint = _open_while_replaced(paths, with_optimizer, open_files)
            yield checkpoint

    @classmethod
    def of_run(cls, files: RankFiles, other_model: str | None = None) -> Checkpoint:
        """A running checkpoint's model and optimizer, or a further model in it."""
        prefix = run_manifest.WEIGHTS if other_model is None else run_manifest.model_prefix(other_model)
        manifest = files.manifest.model if other_model is None else files.manifest.other_models[other_model]
        return cls(
            weights=_listed(files.source(prefix), manifest.digests),
            manifest=manifest,
            optimizer_state=None if manifest.optimizer is None else files.source(run_manifest.OPTIMIZER),
            rank_count=len(files.manifest.files),
            read_copies=lambda number: files.own_file(number).copies(prefix),
        )

    @property
    def title(self) -> str:
        return self.weights.title

    @property
    def nbytes(self) -> int:
        sources = [self.weights] if self.optimizer_state is None else [self.weights, self.optimizer_state]
        return sum(spec.nbytes for source in sources for spec in source.specs.values())

    @property
    def saved_digests(self) -> Mapping[str, str]:
        """Those of the weights, as they were recorded by the save."""
        return {} if self.manifest is None else self.manifest.digests

    @property
    def digest_algorithm(self) -> Algorithm:
        return LATEST if self.manifest is None else ALGORITHMS[self.manifest.digest_version]

    @property
    def lists_module_values(self) -> bool:
        return self.manifest is not None and self.manifest.version > 1

    @property
    def module_values(self) -> Mapping[str, Any]:
        """What the state dict had besides the catalog's dense tensors, encoded."""
        return {} if self.manifest is None else self.manifest.entries

    @functools.cached_property
    def catalog(self) -> Catalog | None:
        if self.manifest is None:
            return None
        try:
            return Catalog.from_json(json.dumps(self.manifest.catalog))
        except CatalogError as error:
            raise damaged_manifest(f"The manifest of {self.title}", error) from error

    @functools.cached_property
    def ties(self) -> dict[str, tuple[str, ...]]:
        """All the names of each tensor that was tied when it was saved, by its key."""
        if self.catalog is None:
            return {}
        items: list[Entry | Buffer] = [*self.catalog.entries, *self.catalog.buffers]
        return {item.name: item.aliases for item in items if len(item.aliases) > 1 and item.name in self.weights.specs}

    def own_copies(self, number: int, of_ranks: int) -> dict[str, StoredValue]:
        """What that rank had in place of the lowest rank's, by name. They mean nothing on another number of ranks."""
        return self.read_copies(number) if of_ranks == self.rank_count and number > 0 else {}


def _open_while_replaced(paths: Sequence[Any], with_optimizer: bool, open_files: contextlib.ExitStack) -> Checkpoint:
    """One that cannot be opened may have been replaced just then. If it is the same at the next try, it is faulty."""
    tried: list[str | None] = []
    while True:
        try:
            with explained("read", storage_at(paths[0])):
                return _open(paths, with_optimizer, open_files)
        except CheckpointError:
            open_files.close()
            save_id = _current_save_at(paths[0])
            if save_id in tried:
                raise
            tried = [save_id]


def _open(paths: Sequence[Any], with_optimizer: bool, open_files: contextlib.ExitStack) -> Checkpoint:
    running = running_checkpoint_at(storage_at(paths[0])) if len(paths) == 1 else None
    if running is not None:
        return Checkpoint.of_run(open_files.enter_context(RankFiles(running)))
    main = _main_file_of(paths[0]) if len(paths) == 1 else None
    if main is not None and main.name.endswith(".json"):
        files = _open_indexed(main, open_files)
    else:
        files = [TensorFile.open(one, open_files) for one in (map(file_at, paths) if main is None else [main])]
    weights = Source.of_files(listing([os.fspath(one) for one in paths], 2), files)
    if not files:
        return Checkpoint(weights)
    storage = (main or files[0].location).storage
    if [file.location.name for file in files] == [names.ADAPTER_WEIGHTS]:  # no manifest lists its keys
        return Checkpoint(weights, is_adapter=True, adapter_config=_read_adapter_config(storage))
    manifest = _read_manifest(storage, {file.header.save_id for file in files}, weights.title, main is not None)
    if manifest is None:
        return Checkpoint(weights)

    if manifest.tilings:
        weights = weights.retiled(restore_tilings(manifest.tilings))
    folder = storage.subfolder(names.save_folder(manifest.id))
    optimizer_state = None
    if with_optimizer and manifest.optimizer is not None:
        files = [TensorFile.open(file_inside(folder, name), open_files) for name in manifest.optimizer_files]
        optimizer_state = _listed(Source.of_files(weights.title, files), manifest.optimizer_digests)
    return Checkpoint(
        weights=_listed(weights, manifest.digests, is_complete=main is not None),
        manifest=manifest,
        optimizer_state=optimizer_state,
        rank_count=len(manifest.own_files),
        read_copies=functools.partial(_read_copies, folder, manifest.own_files, open_files),
    )


def _read_copies(
    folder: Storage, hashes: Sequence[str | None], open_files: contextlib.ExitStack, number: int
) -> dict[str, StoredValue]:
    sha256 = hashes[number]
    if sha256 is None:
        return {}
    own = OwnFile.open(FileLocation(folder, run_manifest.rank_file(number)), sha256, open_files)
    return own.copies(run_manifest.WEIGHTS)


def _open_indexed(index: FileLocation, open_files: contextlib.ExitStack) -> list[TensorFile]:
    weight_map = _read_weight_map(index)
    files = [TensorFile.open(location, open_files) for location in dict.fromkeys(weight_map.values())]
    held = {key for file in files for key in file.header.specs}
    lost = [key for key in weight_map if key not in held]
    if lost:
        raise CheckpointError(f"{index.path} lists {name_list(lost)}, which its files do not hold. Copy it again.")
    return files


def _read_manifest(storage: Storage, save_ids: set[str | None], title: str, is_whole: bool) -> Manifest | None:
    """A folder or an index must be one whole save. Files that the user names need no manifest."""
    if len(save_ids) > 1 and is_whole:
        raise CheckpointError(f"{title} mixes the files of different saves. Copy one whole checkpoint again.")
    save_id = save_ids.pop()
    if save_ids or save_id is None:
        return None
    if is_whole:
        return read_manifest(storage, save_id)
    if storage.exists(names.save_folder(save_id)):
        try:
            return read_manifest(storage, save_id)
        except CheckpointError:
            warn(f"The manifest of {title} cannot be read, so the weights are not compared with its digests.")
    return None


def _current_save_at(path: Location) -> str | None:
    storage = storage_at(path)
    try:
        return current_save_id(storage if storage.is_folder() else file_at(path).storage)
    except OSError:  # the error that led here says more
        return None


def _main_file_of(path: Location) -> FileLocation | None:
    """The file that stands for a whole checkpoint, if the path is a folder or an index."""
    storage = storage_at(path)
    if not storage.is_folder():
        return file_at(path) if os.fspath(path).endswith(".json") else None
    present = storage.list_files()
    tensor_files = [name for name in present if name.endswith(".safetensors")]
    usual = next((name for name in names.MAIN_FILES if name in present), None)
    if usual is not None:
        return FileLocation(storage, usual)
    indexes = [name for name in present if name.endswith(".safetensors.index.json")]
    candidates = indexes or [name for name in tensor_files if "-of-" not in name]
    if len(candidates) == 1:
        return FileLocation(storage, candidates[0])
    advice = f"Pickled files (.bin, .pt) are never opened. {names.convert_advice(storage.path())}"
    if tensor_files:
        advice = f"It has {listing(tensor_files, 3)}; pass the files to read."
    raise CheckpointError(f"{storage.path()} has no {names.WEIGHTS} and no index. {advice}")


def _read_weight_map(index: FileLocation) -> dict[str, FileLocation]:
    try:
        weight_map = dict(json.loads(index.storage.read_bytes(index.name))["weight_map"])
    except (*NOT_AS_WRITTEN, ValueError, LookupError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{index.path} is not a safetensors index ({error!r}). Copy it again.") from error
    return {key: file_inside(index.storage, name) for key, name in weight_map.items()}


def _read_adapter_config(storage: Storage) -> dict[str, Any] | None:
    """None if the weights have come without one."""
    if not storage.exists(names.ADAPTER_CONFIG):
        return None
    try:
        return dict(json.loads(storage.read_bytes(names.ADAPTER_CONFIG)))
    except (ValueError, TypeError, RecursionError) as error:
        raise CheckpointError(
            f"{storage.path(names.ADAPTER_CONFIG)} is damaged ({error}), so the adapter's scale is unknown. "
            "Copy it again."
        ) from error


def file_inside(storage: Storage, name: Any) -> FileLocation:
    """Symbolic links are followed, as the Hugging Face cache consists of them; names may not climb."""
    if not isinstance(name, str) or PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise CheckpointError(
            f"The index in {storage.path()} points outside its folder, at {name!r}. It will not be followed."
        )
    return FileLocation(storage, name)


def _listed(source: Source, digests: Mapping[str, str], is_complete: bool = True) -> Source:
    """The same, once it is known to have the tensors that its manifest lists."""
    unlisted = [key for key in source.specs if key not in digests]
    if unlisted:
        raise CheckpointError(
            f"{source.title} holds {name_list(unlisted)}, which its manifest does not list. It was edited."
        )
    lost = [key for key in digests if key not in source.specs]
    if is_complete and lost:
        raise CheckpointError(f"{source.title} has lost {name_list(lost)}. Copy the whole checkpoint again.")
    return source
