"""Where tensors are read from: a checkpoint on disk, ours or anyone's, or a mapping."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from distgroups._errors import CheckpointError
from distgroups._pieces import Shape
from distgroups._text import listing, name_list
from distgroups.catalog import Buffer, Catalog, Entry
from distgroups.checkpoint import folder as layout
from distgroups.checkpoint.tensor_files import CODES

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
_DTYPES = {code: dtype for dtype, code in CODES.items()}


class Stored(NamedTuple):
    shape: Shape
    dtype: torch.dtype


class Source:
    """Whole tensors by key. `digests` holds those that were recorded when they were saved."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.tensors: dict[str, Stored] = {}
        self.digests: Mapping[str, str] = {}
        self.manifest: dict[str, Any] | None = None

    def read(self, keys: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """Each tensor, in an order of the source's choosing."""
        raise NotImplementedError

    @functools.cached_property
    def catalog(self) -> Catalog | None:
        return None if self.manifest is None else Catalog.from_json(json.dumps(self.manifest["catalog"]))

    def aliases(self) -> dict[str, tuple[str, ...]]:
        """All the names of each tensor that was tied when it was saved."""
        items: list[Entry | Buffer] = [*self.catalog.entries, *self.catalog.buffers] if self.catalog else []
        return {item.name: item.aliases for item in items if len(item.aliases) > 1 and item.name in self.tensors}


class Given(Source):
    def __init__(self, tensors: Mapping[str, torch.Tensor], targets: Iterable[torch.Tensor]) -> None:
        super().__init__("the given tensors")
        if not isinstance(tensors, Mapping):
            raise CheckpointError(f"update takes a mapping from names to tensors, not a {type(tensors).__name__}.")
        if odd := [
            k for k, t in tensors.items() if not isinstance(t, torch.Tensor) or t.is_meta or hasattr(t, "placements")
        ]:
            raise CheckpointError(
                f"{name_list(odd)} are not whole tensors with values. For a DTensor pass its full_tensor()."
            )
        self.tensors = {key: Stored(tuple(tensor.shape), tensor.dtype) for key, tensor in tensors.items()}
        # A value that is a view of the model, as from state_dict(), could be overwritten before it is read.
        written = {target.untyped_storage().data_ptr() for target in targets}
        self._values = {
            key: tensor.detach().clone() if tensor.untyped_storage().data_ptr() in written else tensor.detach()
            for key, tensor in tensors.items()
        }

    def read(self, keys: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
        return ((key, self._values[key]) for key in keys)


class Files(Source):
    """The tensors are mapped, not read: only the pages that are then touched come from the disk."""

    def __init__(self, title: str, paths: Iterable[Path]) -> None:
        super().__init__(title)
        self._homes: dict[str, Path] = {}
        self.writers: dict[Path, str | None] = {}
        for path in paths:
            with _opened(path) as file:
                self.writers[path] = layout.id_in(file.metadata())
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    if key in self._homes:
                        raise CheckpointError(
                            f"{key} is in both {self._homes[key]} and {path}. Pass the files of one checkpoint."
                        )
                    about = file.get_slice(key)
                    if about.get_dtype() not in _DTYPES:
                        raise CheckpointError(f"{key} in {path} is {about.get_dtype()}, which is not supported.")
                    self._homes[key] = path
                    self.tensors[key] = Stored(tuple(about.get_shape()), _DTYPES[about.get_dtype()])

    def read(self, keys: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
        by_file = defaultdict(list)
        for key in keys:
            by_file[self._homes[key]].append(key)
        for path, some in by_file.items():
            with _opened(path) as file:
                yield from ((key, file.get_tensor(key)) for key in some)

    def expect(self, digests: Mapping[str, str], complete: bool) -> None:
        self.digests = digests
        if extra := [key for key in self.tensors if key not in digests]:
            raise CheckpointError(
                f"{self.title} holds {name_list(extra)}, which its manifest does not list. It was edited."
            )
        if complete and (lost := [key for key in digests if key not in self.tensors]):
            raise CheckpointError(f"{self.title} has lost {name_list(lost)}. Copy the whole checkpoint again.")

    def optimizer_state(self) -> Files:
        if self.manifest is None or self.manifest["optimizer"] is None:
            raise CheckpointError(
                f"{self.title} holds no optimizer state. Load it without optimizer=, or save with one."
            )
        own = layout.own_folder(next(iter(self.writers)).parent, self.manifest["id"])
        state = Files(self.title, [_inside(own, name) for name in self.manifest["optimizer_files"]])
        state.expect(self.manifest["optimizer_digests"], complete=True)
        return state


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except FileNotFoundError as error:
        raise CheckpointError(f"{path} is missing. Every rank must be able to read the whole checkpoint.") from error
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"{path} is truncated, unreadable or not safetensors ({error}). Copy it again. "
            "Pickled files (.bin, .pt) are never opened; convert them to safetensors."
        ) from error


def _inside(folder: Path, name: Any) -> Path:
    """Symbolic links are followed, as the Hugging Face cache consists of them; names may not climb."""
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
        raise CheckpointError(f"The index in {folder} points outside its folder, at {name!r}. It will not be followed.")
    return folder / name


def open_checkpoint(path: Paths) -> Files:
    """Open a folder, an index, a file or a list of files. Only headers are read."""
    paths = [Path(path)] if isinstance(path, str | os.PathLike) else [Path(one) for one in path]
    if not paths:
        raise CheckpointError("The list of checkpoint files is empty.")
    title = listing([str(one) for one in paths], 2)
    whole = len(paths) == 1 and (paths[0].is_dir() or paths[0].suffix == ".json")
    if whole and paths[0].is_dir():
        paths = [_find_entry(paths[0])]
    listed = _read_index(paths[0]) if whole and paths[0].suffix == ".json" else {}
    source = Files(title, dict.fromkeys(listed.values()) or paths)
    if lost := [key for key in listed if key not in source.tensors]:
        raise CheckpointError(f"{paths[0]} lists {name_list(lost)}, which its files do not hold. Copy it again.")
    writers = set(source.writers.values())
    if whole and len(writers) > 1:
        raise CheckpointError(f"{title} mixes the files of different saves. Copy one whole checkpoint again.")
    save_id = writers.pop() if len(writers) == 1 else None
    if save_id and (whole or layout.own_folder(paths[0].parent, save_id).exists()):
        source.manifest = layout.read_manifest(paths[0].parent, save_id)
        source.expect(source.manifest["digests"], complete=whole)
    return source


def _find_entry(folder: Path) -> Path:
    if entry := layout.entry_file(folder):
        return entry
    indexes, files = sorted(folder.glob("*.safetensors.index.json")), sorted(folder.glob("*.safetensors"))
    found = indexes or [file for file in files if "-of-" not in file.name]
    if len(found) != 1:
        held = f"It has {listing([file.name for file in files], 3)}; pass the files to read." if files else ""
        raise CheckpointError(
            f"{folder} has no {layout.WEIGHTS} and no index. {held or 'Pickled files (.bin, .pt) are never opened.'}"
        )
    return found[0]


def _read_index(path: Path) -> dict[str, Path]:
    try:
        listed = dict(json.loads(path.read_bytes())["weight_map"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise CheckpointError(f"{path} is not a safetensors index ({error!r}). Copy it again.") from error
    return {key: _inside(path.parent, name) for key, name in listed.items()}
