"""Stored tensors by key: those of safetensors files, those that `update` is given, or others made of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from distgroups.backends.libraries.torch_internals import is_dtensor
from distgroups.base.errors import CheckpointError
from distgroups.base.text import name_list
from distgroups.checkpoint.format import names
from distgroups.checkpoint.format.tensor_files import Header, UnsupportedDtypeError, read_header
from distgroups.checkpoint.storage.interface import StoredFile
from distgroups.checkpoint.storage.locations import FileLocation
from distgroups.checkpoint.stored.blocks import fill_blocks
from distgroups.checkpoint.stored.files import File, damaged_file
from distgroups.checkpoint.stored.tensors import StoredTensor
from distgroups.sharding.pieces import Piece, Region
from distgroups.sharding.tiles import Tiling


class TensorFile(NamedTuple):
    """An open safetensors file."""

    location: FileLocation
    file: StoredFile
    header: Header

    @classmethod
    def open(cls, location: FileLocation, open_files: contextlib.ExitStack) -> TensorFile:
        try:
            file = open_files.enter_context(contextlib.closing(location.storage.open(location.name)))
            return cls(location, file, read_header(file))
        except UnsupportedDtypeError as error:
            raise CheckpointError(f"In {location.path}, {error}, which is not supported.") from error
        except (OSError, ValueError, RecursionError) as error:
            advice = f"Pickled files (.bin, .pt) are never opened. {names.convert_advice(location.path)}"
            raise damaged_file(location, error, advice) from error


class Source:
    """Tensors by key, of which any region can be read without the rest."""

    def __init__(self, title: str, tensors: Mapping[str, StoredTensor], is_in_memory: bool = False) -> None:
        self.title = title  # for messages
        self.tensors = tensors
        self.specs = {key: tensor.spec for key, tensor in tensors.items()}
        self.is_in_memory = is_in_memory

    @classmethod
    def of_files(cls, title: str, files: Iterable[TensorFile]) -> Source:
        tensors = {}
        paths: dict[str, str] = {}  # of each tensor's file
        for location, opened, header in files:
            file, path = File(location, opened), location.path
            for key, spec in header.specs.items():
                if key in tensors:
                    raise CheckpointError(
                        f"{key} is in both {paths[key]} and {path}. Pass the files of one checkpoint."
                    )
                paths[key] = path
                tensors[key] = StoredTensor.in_order(spec, file, header.starts[key])
        return cls(title, tensors)

    @classmethod
    def given(cls, tensors: Mapping[str, torch.Tensor], targets: Iterable[torch.Tensor]) -> Source:
        """The whole tensors that `update` is given. `targets` are the tensors that it is about to write."""
        require_whole_tensors(tensors)
        # A value that is a view of the model, as from state_dict(), could be overwritten before it is read.
        written = {target.untyped_storage().data_ptr() for target in targets}
        stored = {}
        for key, tensor in tensors.items():
            is_written = tensor.untyped_storage().data_ptr() in written
            stored[key] = StoredTensor.in_memory(tensor.detach().clone() if is_written else tensor.detach())
        return cls("what was passed", stored, is_in_memory=True)

    def retiled(self, tilings: Mapping[str, Tiling]) -> Source:
        """The tensors that `tilings` makes of these, and those that no tiling uses, as they are.

        A tensor of which a part is not stored is left out.
        """
        used = {tile.key for tiling in tilings.values() for tile in tiling.tiles}
        tensors = {key: tensor for key, tensor in self.tensors.items() if key not in used}
        for name, tiling in tilings.items():
            shapes = tiling.source_shapes
            if not shapes.keys() <= self.specs.keys():
                continue
            if name in tensors:
                raise CheckpointError(f"{self.title} holds {name} twice: also as {tiling.tiles[0].key}.")
            dtypes = {self.specs[key].dtype for key in shapes}
            if len(dtypes) != 1 or any(self.specs[key].shape != shape for key, shape in shapes.items()):
                raise CheckpointError(
                    f"{name_list(shapes)} in {self.title} do not have the shapes and the one dtype that make {name}."
                )
            tensors[name] = StoredTensor.made_of(tiling, self.tensors)
        return Source(self.title, tensors, self.is_in_memory)

    def read_into(self, targets: Mapping[str, Piece]) -> None:
        """Fill each piece with its region of the tensor of that key. They are read together."""
        fill_blocks(block for key, target in targets.items() for block in self.tensors[key].blocks(target))

    def read(self, key: str, region: Region | None = None) -> torch.Tensor:
        return self.tensors[key].read(region)


def require_whole_tensors(tensors: Mapping[str, Any]) -> None:
    for key, value in tensors.items():
        if not isinstance(value, torch.Tensor):
            raise CheckpointError(f"{key} is a {type(value).__name__}. Pass torch tensors.")
    unusable = [key for key, value in tensors.items() if value.is_meta or is_dtensor(value)]
    if unusable:
        raise CheckpointError(
            f"{name_list(unusable)} are not whole tensors with values. Those of a sharded model come from gather()."
        )
