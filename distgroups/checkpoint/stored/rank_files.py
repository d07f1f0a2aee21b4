"""A running checkpoint's files. Each tensor has a tile in the file of each rank that held a piece of it."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from distgroups.base.errors import CheckpointError, DamagedCheckpointError
from distgroups.checkpoint.format.manifest import damaged_manifest
from distgroups.checkpoint.format.run_manifest import MANIFEST, SavedTensor, rank_file
from distgroups.checkpoint.format.tensor_files import TensorSpec
from distgroups.checkpoint.storage.interface import explained
from distgroups.checkpoint.storage.locations import FileLocation
from distgroups.checkpoint.stored.blocks import Extent
from distgroups.checkpoint.stored.own_files import OwnFile
from distgroups.checkpoint.stored.source import Source, TensorFile
from distgroups.checkpoint.stored.steps import StepFolder
from distgroups.checkpoint.stored.tensors import StoredTensor
from distgroups.sharding.pieces import AnyRegion, Region, Shape
from distgroups.sharding.tiles import Cut


class _Place(NamedTuple):
    """Where a box is stored."""

    file_number: int
    shape: Shape  # of the file's tensor
    start: int  # the box's first element in that


class _Pieces(NamedTuple):
    """How a tensor is stored. Many are stored alike."""

    cut: Cut
    places: list[_Place]  # one for each region


class RankFiles(contextlib.ExitStack):
    """A running checkpoint. A file is opened when it is first read, so a rank of a large job opens few."""

    def __init__(self, folder: StepFolder) -> None:
        super().__init__()
        self.title = folder.storage.path()
        self._storage = folder.storage
        self._opened: dict[int, Source] = {}
        self._own_files: dict[int, OwnFile] = {}
        self._pieces: dict[tuple[int, ...], _Pieces] = {}  # by the tensor sets that a tensor is in
        with explained("read", folder.storage):
            self.manifest = folder.manifest
            self._numbers_here: Sequence[int] = range(len(self.manifest.files))
            self._is_on_several_disks = len({file.disk for file in self.manifest.files}) > 1
            if self._is_on_several_disks:
                self._numbers_here = [number for number in self._numbers_here if rank_file(number) in folder.files]
        self._sets_by_key: dict[str, list[int]] = defaultdict(list)
        tensors = self.manifest.tensors
        try:
            for set_number in range(len(self.manifest.tensor_sets)):
                for number in self.manifest.tensors_in(set_number):
                    self._sets_by_key[tensors[number].key].append(set_number)
        except ValueError as error:
            raise damaged_manifest(self._storage.path(MANIFEST), error) from error

    def source(self, prefix: str) -> Source:
        """The whole tensors whose keys start with `prefix`, without it."""
        chosen = {one.key.removeprefix(prefix): one for one in self.manifest.tensors if one.key.startswith(prefix)}
        return Source(self.title, {key: self._tensor(chosen[key]) for key in sorted(chosen)})

    def file(self, number: int) -> Source:
        if number not in self._opened:
            opened = TensorFile.open(FileLocation(self._storage, rank_file(number)), self)
            if opened.header.save_id != self.manifest.model.id:
                raise DamagedCheckpointError(f"{opened.location.path} is another save's. Copy the checkpoint again.")
            self._opened[number] = Source.of_files(opened.location.path, [opened])
        return self._opened[number]

    def first_file_here(self) -> int:
        """The number of the file that has what was the same on every rank."""
        firsts = [number for number in self._numbers_here if self.manifest.files[number].disk == number]
        if not firsts:
            raise self._elsewhere("the first file of any node")
        return firsts[0]

    def last_file_here(self) -> int:
        return self._numbers_here[-1]

    def own_file(self, number: int) -> OwnFile:
        if number not in self._numbers_here:
            raise self._elsewhere(rank_file(number))
        if number not in self._own_files:
            self._own_files[number] = OwnFile.read(self.file(number), self.manifest.files[number].own_sha256)
        return self._own_files[number]

    def _tensor(self, saved: SavedTensor) -> StoredTensor:
        key = saved.key
        cut, places = self._pieces_of(key)

        def locate(number: int) -> Extent:
            place = places[number]
            file = self.file(place.file_number)
            if key not in file.specs or file.specs[key].shape != place.shape:
                raise DamagedCheckpointError(
                    f"{file.title} does not hold its piece of {key}. Copy the checkpoint again."
                )
            extent = file.tensors[key].locate(0)
            strides = Region.whole(cut.regions[number].sizes).strides
            return extent._replace(start=extent.start + place.start * extent.dtype.itemsize, strides=strides)

        spec = TensorSpec(tuple(saved.shape), getattr(torch, saved.dtype))
        return StoredTensor(spec, cut, locate, lambda: self._elsewhere(f"pieces of {key}"))

    def _pieces_of(self, key: str) -> _Pieces:
        set_numbers = tuple(self._sets_by_key[key])
        if set_numbers not in self._pieces:
            places: dict[Region, _Place] = {}
            for set_number in set_numbers:
                for region, file_number in self._regions_by_set[set_number]:
                    start = 0
                    for box in region.boxes:
                        places.setdefault(box, _Place(file_number, region.sizes, start))  # each disk may have a copy
                        start += box.numel
            self._pieces[set_numbers] = _Pieces(Cut(list(places)), list(places.values()))
        return self._pieces[set_numbers]

    @functools.cached_property
    def _regions_by_set(self) -> dict[int, list[tuple[AnyRegion, int]]]:
        """Each with the number of its file."""
        found = defaultdict(list)
        for number in self._numbers_here:
            for saved in self.manifest.files[number].regions:
                found[saved.tensor_set].append((saved.region, number))
        return found

    def _elsewhere(self, what: str) -> CheckpointError:
        if not self._is_on_several_disks:
            return damaged_manifest(self._storage.path(MANIFEST), f"it does not list all {what}")
        return DamagedCheckpointError(
            f"{self.title} was saved to several nodes' own disks, and this one lacks {what}. "
            "Resume with each rank on the node that it was on, or copy all the nodes' files into one folder."
        )
