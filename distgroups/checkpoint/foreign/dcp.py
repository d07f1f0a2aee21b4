"""A folder of torch.distributed.checkpoint, as the nested state dict that was saved."""

from __future__ import annotations

import functools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from distgroups.base.errors import CheckpointError
from distgroups.checkpoint.foreign.contents import expecting
from distgroups.checkpoint.foreign.pickles import read_archive, read_pickle
from distgroups.checkpoint.format.tensor_files import TensorSpec
from distgroups.checkpoint.storage.interface import Storage
from distgroups.checkpoint.storage.locations import FileLocation
from distgroups.checkpoint.stored.blocks import Extent
from distgroups.checkpoint.stored.checkpoint import file_inside
from distgroups.checkpoint.stored.files import damaged_file
from distgroups.checkpoint.stored.tensors import StoredTensor
from distgroups.sharding.pieces import Region, Shape
from distgroups.sharding.tiles import Cut

METADATA = re.compile(r"(__\d+)?\.metadata")  # each rank writes its own in a save without collectives


class _Item(NamedTuple):
    """A chunk of a tensor, or any other value: an archive of `torch.save` inside a larger file."""

    location: FileLocation
    start: int
    length: int


def _chunked(key: str, spec: TensorSpec, chunks: Mapping[Region, _Item]) -> StoredTensor:
    regions = list(chunks)

    @functools.cache
    def locate(number: int) -> Extent:
        item = chunks[regions[number]]
        chunk = read_archive(*item)
        if not isinstance(chunk, StoredTensor) or chunk.spec != TensorSpec(regions[number].sizes, spec.dtype):
            raise damaged_file(item.location, f"its chunk of {key} is not the one that the metadata lists")
        return chunk.locate(0)

    return StoredTensor(spec, Cut(regions), locate)


def read_tree(folder: Storage) -> Any:
    """Tensors stay in their files. Every other value is read."""
    values: dict[str, Any] = {}
    paths: dict[str, Sequence[Any]] = {}
    specs: dict[str, TensorSpec] = {}
    chunks: dict[str, dict[Region, _Item]] = defaultdict(dict)
    with expecting("a distributed checkpoint", folder.path()):
        sizes = folder.list_files()
        for name in filter(METADATA.fullmatch, sizes):
            metadata = read_pickle(FileLocation(folder, name)).fields
            items = _items(folder, sizes, metadata["storage_data"])
            paths.update(metadata.get("planner_data") or {})
            for key, described in metadata["state_dict_metadata"].items():
                values[key] = None  # for the order
                if described.title.endswith(".BytesStorageMetadata"):
                    values[key] = read_archive(*items[key, ()])
                    continue
                specs[key] = TensorSpec(described.fields["size"], _dtype_in(described.fields["properties"].fields))
                for chunk in described.fields["chunks"]:
                    region = Region(specs[key].shape, chunk.fields["offsets"], chunk.fields["sizes"])
                    if region.numel and (key, region.offsets) in items:
                        chunks[key][region] = items[key, region.offsets]
        for key, spec in specs.items():
            _require_whole(key, spec.shape, list(chunks[key]), folder)
            values[key] = _chunked(key, spec, chunks[key])
        return _nest({tuple(paths.get(key, [key])): value for key, value in values.items()})


def _dtype_in(properties: Any) -> Any:
    return properties["dtype"] if isinstance(properties, Mapping) else properties[0]


def _items(
    folder: Storage, sizes: Mapping[str, int], storage_data: Mapping[Any, Any]
) -> dict[tuple[str, Shape], _Item]:
    """By key and offsets. `sizes` are those of the folder's files."""
    locate = functools.cache(functools.partial(file_inside, folder))
    items = {}
    for index, stored in storage_data.items():
        if stored.fields.get("transform_descriptors"):
            raise CheckpointError(
                f"{folder.path()} is written through {', '.join(stored.fields['transform_descriptors'])}, "
                "which is not supported. Load it with torch, and save it without extensions."
            )
        item = _Item(locate(stored.fields["relative_path"]), stored.fields["offset"], stored.fields["length"])
        if "/" not in item.location.name and item.start + item.length > sizes.get(item.location.name, 0):
            raise damaged_file(item.location, "it is shorter than the metadata says")
        items[index.fields["fqn"], index.fields.get("offset") or ()] = item
    return items


def _require_whole(key: str, shape: Shape, regions: Sequence[Region], folder: Storage) -> None:
    are_inside = all(map(Region.whole(shape).contains, regions))
    if not are_inside or sum(region.numel for region in regions) != math.prod(shape):
        raise CheckpointError(f"The chunks of {key} in {folder.path()} do not make one tensor. Were all ranks' copied?")


def _nest(by_path: Mapping[tuple[Any, ...], Any]) -> Any:
    """In a path, a number is a place in a list. Any key of a dict has been turned into text."""
    if list(by_path) == [()]:
        return by_path[()]
    branches: dict[Any, dict[tuple[Any, ...], Any]] = defaultdict(dict)
    for path, value in by_path.items():
        branches[path[0]][path[1:]] = value
    if all(isinstance(key, int) for key in branches):
        return [_nest(branches[place]) for place in sorted(branches)]
    return {key: _nest(branch) for key, branch in branches.items()}
