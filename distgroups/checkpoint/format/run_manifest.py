"""The names and the manifest of a running checkpoint. This is a stored format (docs/long-runs.md)."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from pydantic import Field, NonNegativeInt, field_validator

from distgroups.checkpoint.format.manifest import SAVE_ID, DtypeName, Manifest, Record, SealedRecord
from distgroups.sharding.pieces import AnyRegion, Region, region_from_lists, region_to_lists

MANIFEST = "manifest.json"
STEP_FOLDER = re.compile(rf"step-(\d+)-({SAVE_ID.pattern})")
RANK_FILE = re.compile(r"rank-\d{5,}\.safetensors")
ABANDONED = "abandoned"  # an empty file in a step that the run has gone back from
REPLACED = "replaced"  # likewise, in the first copy of a step that was saved again. It is that step's reserve.
MARKS = (ABANDONED, REPLACED)
UNFINISHED = "unfinished"  # an empty file in a step while it is written or deleted. A manifest outranks it.
SEEN_BY = "seen-by-"  # in the names of the empty files by which ranks find out whether they share a disk
_USERS_OBJECT = re.compile(r"state\[.+\]")  # the stored name of what `state=` was given

# A key in a rank's file starts with one of these, or with `model_prefix`.
WEIGHTS = "weights/"
OPTIMIZER = "optimizer/"
SHARDED = "sharded/"  # the DTensors in the state of objects
OWN = "own/"  # their other tensors, and copies that differ from the lowest rank's
OWN_RECORD = "own"  # the whole key of an `OwnRecord`, as bytes


def step_folder(step: int, save_id: str) -> str:
    """No two saves have the same, so nothing is ever replaced, and no node can remember that it did not exist."""
    return f"step-{step:08d}-{save_id}"


def rank_file(number: int) -> str:
    return f"rank-{number:05d}.safetensors"


def model_prefix(name: str) -> str:
    """For the weights of a further model, by its name in `state=`."""
    return f"models/{quote(name, safe='')}/"


class SavedTensor(Record):
    key: str
    dtype: DtypeName
    shape: list[NonNegativeInt]


class SavedRegion(Record):
    """A file holds this region of each tensor in a set. So a thousand ranks need not each list every tensor."""

    tensor_set: NonNegativeInt  # an index into `RunManifest.tensor_sets`
    frame: list[NonNegativeInt]
    offsets: list[NonNegativeInt]
    sizes: list[NonNegativeInt]

    @property
    def region(self) -> Region:
        return Region(tuple(self.frame), tuple(self.offsets), tuple(self.sizes))


class SavedBoxes(Record):
    """As a `SavedRegion`, for a region that is several boxes. The file's tensors are then flat."""

    tensor_set: NonNegativeInt
    boxes: list[list[NonNegativeInt]]  # as `region_to_lists` writes them

    @property
    def region(self) -> AnyRegion:
        return region_from_lists(self.boxes)


def region_fields(region: AnyRegion) -> dict[str, Any]:
    """Those of its `SavedRegion` or its `SavedBoxes`."""
    return region._asdict() if isinstance(region, Region) else {"boxes": region_to_lists(region)}


class RankFile(Record):
    size: NonNegativeInt
    disk: NonNegativeInt  # the number of the first rank that sees the same folder
    regions: list[SavedRegion | SavedBoxes]
    own_sha256: str  # of its `OwnRecord`


class RootModel(Record):
    """A model that lies in the run's folder itself."""

    save_id: str | None  # None if another tool wrote it


class RunManifest(SealedRecord):
    version: Literal[2, 3]
    step: NonNegativeInt
    run_id: str  # the id of the run's first save. A resume takes it over.
    model: Manifest  # as `save` would write it, but for the files
    other_models: dict[str, Manifest]  # by name in `state=`
    tensors: list[SavedTensor]  # all that are stored in pieces
    tensor_sets: list[str]  # indices into `tensors`, as `write_ranges` writes them
    files: list[RankFile]  # by the number of the rank in its group
    sharded_digests: dict[str, str]
    objects: list[str]  # the names of all that any rank has stored for itself
    alike: list[str]  # those that were the same on every rank. Only the first file of each disk has them.
    nan_keys: list[str]  # of parameters and optimizer state. A buffer may rightly hold anything.
    inf_keys: list[str]  # likewise
    model_in_root: RootModel | None  # as the save found it
    spared: list[NonNegativeInt] = Field(default_factory=list)  # the steps that `keep` leaves; not in version 2

    @field_validator("model_in_root", mode="before")
    @classmethod
    def _read_version_2(cls, stored: object) -> object:
        """It has the id alone, or "" for another tool's model."""
        return {"save_id": stored or None} if isinstance(stored, str) else stored

    def tensors_in(self, tensor_set: int) -> list[int]:
        """Indices into `tensors`. Raises `ValueError` if there is no such tensor."""
        numbers: list[int] = []
        for part in self.tensor_sets[tensor_set].split(","):
            first, _, last = part.partition("-")
            if int(last or first) >= len(self.tensors):
                raise ValueError(f"there is no tensor number {last or first}")
            numbers += range(int(first), int(last or first) + 1)
        return numbers

    @property
    def users_objects(self) -> list[str]:
        """Those of `objects` that are neither random state nor a backend's."""
        return list(filter(_USERS_OBJECT.fullmatch, self.objects))


class OwnRecord(Record):
    """What one rank has stored for itself."""

    objects: dict[str, object]  # as `format.values` encodes them
    # Encoded, by a model's prefix and a name: its weights and module values that differ from the lowest rank's.
    copies: dict[str, object] = Field(default_factory=dict)
    regions: dict[str, list[list[int]]] = Field(default_factory=dict)  # frame, offsets and sizes, of pieces among those
    buffers: dict[str, str] = Field(default_factory=dict)  # version 2 has these in place of `copies`, with their keys
    digests: dict[str, str]  # of the tensors that those refer to
    on_device: list[str]  # the keys of the objects' tensors that were on an accelerator


class _Range(NamedTuple):
    first: int
    last: int


def write_ranges(ascending: Iterable[int]) -> str:
    """0, 1, 2, 5 as ``0-2,5``."""
    ranges: list[_Range] = []
    for number in ascending:
        if ranges and ranges[-1].last + 1 == number:
            ranges[-1] = _Range(ranges[-1].first, number)
        else:
            ranges.append(_Range(number, number))
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)
