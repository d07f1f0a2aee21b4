"""The manifest: all that a checkpoint holds besides tensors. This is a stored format (docs/checkpoints.md)."""

from __future__ import annotations

import hashlib
import json
import re
from typing import Annotated, Any, Final, Literal, TypeVar

import pydantic
import torch

from distgroups.base.errors import CheckpointError, DamagedCheckpointError
from distgroups.checkpoint.format import values
from distgroups.checkpoint.format.state_fields import upgrade_tree

FORMAT_VERSION: Final = 3
SAVE_ID = re.compile(r"[0-9a-f]{12}")
# From version 2 a manifest ends with the SHA-256 of all that comes before this.
_SEAL = re.compile(rb', "sha256": "([0-9a-f]{64})"}\s*$')
_Sealed = TypeVar("_Sealed", bound="SealedRecord")


class NewerFormatError(CheckpointError):
    """A manifest is sound, but a later release wrote it."""


def _require_dtype(name: str) -> str:
    if not isinstance(getattr(torch, name, None), torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return name


def _require_permutation(dims: list[int] | None) -> list[int] | None:
    if dims is not None and sorted(dims) != list(range(len(dims))):
        raise ValueError(f"{dims} is not an order of dimensions")
    return dims


DtypeName = Annotated[str, pydantic.AfterValidator(_require_dtype)]
# How a tensor lay in memory, outermost dimension first, unless as usual. Matrix products round differently by it.
DimOrder = Annotated[list[int] | None, pydantic.AfterValidator(_require_permutation)]


class Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, strict=True, extra="forbid", populate_by_name=True)


class ElementwiseField(Record):
    """Optimizer state with one value for each element of the parameter. It can be sharded in any way."""

    kind: Literal["elementwise"] = "elementwise"
    dtype: DtypeName
    dim_order: DimOrder = None


class WholeField(Record):
    """Optimizer state of any other shape, such as Adafactor's rows. It needs the whole parameter."""

    kind: Literal["whole"] = "whole"
    dtype: DtypeName
    shape: list[pydantic.NonNegativeInt]
    dim_order: DimOrder = None


class ScalarField(Record):
    """One value for the whole parameter, such as the step count. Without a dtype it is a Python number."""

    kind: Literal["scalar"] = "scalar"
    dtype: DtypeName | None
    value: bool | int | float | None


class NestedField(Record):
    """Any other value, such as a list. The tensors and numbers inside are fields of their own."""

    kind: Literal["nested"] = "nested"
    tree: Annotated[Any, pydantic.BeforeValidator(upgrade_tree)]  # encoded


StateField = Annotated[ElementwiseField | WholeField | ScalarField | NestedField, pydantic.Field(discriminator="kind")]


class ParamState(Record):
    """One parameter's optimizer state. Its tensors are in the optimizer files."""

    dtype: DtypeName  # of the tensor that was stepped
    master: bool  # whether that was a master copy in another dtype, which is then stored too
    fields: dict[str, StateField]

    @pydantic.model_validator(mode="after")
    def _require_inner_fields(self) -> ParamState:
        nested = {field: one for field, one in self.fields.items() if isinstance(one, NestedField)}
        inside = values.tensor_keys([one.tree for one in nested.values()])
        if not set(inside) <= self.fields.keys() - nested.keys():
            raise ValueError("a list or a dict in it lacks some of its values")
        return self


class SavedAdditions(Record):
    """What the `state_dict()` of a group's optimizer had besides its parameters' state and its groups."""

    order: str | None  # a hash of the names in all its groups, if the value may go by their positions
    value: Any  # encoded. With an order, only the first group has it.


class SavedGroup(Record):
    optimizer_class: str = pydantic.Field(validation_alias="class", serialization_alias="class")
    library: str | None = None  # the package that implements its step; version 1 does not say
    options: dict[str, Any]  # as plain data, in which a list stands for a tuple
    exact_options: dict[str, Any] = {}  # encoded, those that are of other types
    additions: SavedAdditions | None = None
    names: list[str]


class SavedOptimizer(Record):
    groups: list[SavedGroup]
    state: dict[str, ParamState]  # by canonical name

    @pydantic.model_validator(mode="after")
    def _require_groups(self) -> SavedOptimizer:
        if not self.state.keys() <= {name for param_group in self.groups for name in param_group.names}:
            raise ValueError("it has state of parameters that are in no group")
        return self


class PlannedGroup(Record, extra="allow"):
    options: dict[str, Any]
    names: list[str]


class SavedPlan(Record, extra="allow"):
    """`Plan.to_json()`, of which loading needs only the groups."""

    groups: list[PlannedGroup]


class SchedulerPart(Record):
    """A scheduler, or one of the objects inside it."""

    kind: str  # its class
    settings: dict[str, Any]  # only ever compared
    progress: dict[str, Any]  # encoded
    per_group: list[str]  # the settings and progress that are lists with a value for each group


class SavedScheduler(Record):
    steps: int
    follows_metric: bool = False
    members: list[list[str]] = []  # the names in each of its optimizer's groups
    parts: dict[str, SchedulerPart] = {}  # by path; version 1 has none


class SavedTile(Record):
    """A box of one of the model's tensors, and where it is in the stored tensor `key`."""

    key: str
    stored_shape: list[pydantic.NonNegativeInt]
    stored_offsets: list[pydantic.NonNegativeInt]
    offsets: list[pydantic.NonNegativeInt]
    sizes: list[pydantic.NonNegativeInt]
    dims: list[pydantic.NonNegativeInt | None]  # the stored dimension for each of the box's


class SavedTiling(Record):
    shape: list[pydantic.NonNegativeInt]
    tiles: list[SavedTile]


class SealedRecord(Record):
    """A whole file of JSON, which has a version and ends with its own checksum."""

    def to_bytes(self) -> bytes:
        unsealed = json.dumps(self.model_dump(by_alias=True)).removesuffix("}").encode()
        return unsealed + f', "sha256": "{hashlib.sha256(unsealed).hexdigest()}"}}'.encode()

    @classmethod
    def from_bytes(cls: type[_Sealed], data: bytes, path: str) -> _Sealed:
        """`path` is for the messages."""
        try:
            fields = _parse(data)
            if fields["version"] > FORMAT_VERSION:
                raise NewerFormatError(
                    f"{path} has format version {fields['version']}, and this release reads up to {FORMAT_VERSION}. "
                    "Upgrade distgroups."
                )
            if fields["version"] == 1:
                fields["schedulers"] = [{"steps": steps} for steps in fields["schedulers"]]
            return cls.model_validate(fields)
        except NewerFormatError:
            raise
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise damaged_manifest(path, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error
        except KeyError as error:
            raise damaged_manifest(path, f"it lacks {error}") from error
        except (ValueError, TypeError, RuntimeError, CheckpointError) as error:
            raise damaged_manifest(path, error) from error


class Description(Record):
    """What a manifest says of the job that was saved, wherever the tensors are."""

    version: Literal[1, 2, 3]
    catalog: dict[str, Any]  # `Catalog.to_json()`
    plan: SavedPlan | None
    trainable_only: bool
    subgroup: list[int] | None = None  # the ranks that saved, unless all did
    optimizer: SavedOptimizer | None
    schedulers: list[SavedScheduler]
    extra: Any  # from version 3 the file has it encoded
    # From version 2.
    entries: dict[str, Any] = {}  # the module values, encoded
    entries_left_out: list[str] = []
    converted_from: str | None = None  # the kind of checkpoint, if another tool wrote that and chose the names
    is_joined: bool = False  # whether ranks held different experts or stages, so that none had the whole catalog
    # From version 3.
    adapter_scaling: dict[str, dict[str, Any]] = {}  # by the name of each of PEFT's adapters
    own_keys: list[
        str
    ] = []  # the parameters, optimizer tensors and sharded buffers of which each rank has stored its own

    @pydantic.field_validator("extra")
    @classmethod
    def _decode_extra(cls, extra: Any, info: pydantic.ValidationInfo) -> Any:
        is_encoded = isinstance(extra, list) and len(extra) == 1 and info.data.get("version", 0) >= 3
        return values.decode(extra[0]) if is_encoded else extra

    @pydantic.field_serializer("extra")
    def _encode_extra(self, extra: Any) -> Any:
        return extra if values.is_plain_json(extra) else [values.encode(dict(extra))]


class Manifest(SealedRecord, Description):
    id: Annotated[str, pydantic.Field(pattern=f"^{SAVE_ID.pattern}$")]
    files: list[str]  # the weights
    configs: dict[str, str]  # the SHA-256 of each config file that this save wrote
    digests: dict[str, str]
    optimizer_files: list[str]
    optimizer_digests: dict[str, str]
    # From version 2.
    nan_keys: list[str] = []  # the tensors that hold a NaN
    tilings: dict[str, SavedTiling] = {}  # by name, the tensors that are stored in transformers' original format
    adapter_names: dict[str, str] = {}  # for each key of the file that was written for PEFT, the model's name
    adapter_config: str | None = None  # the SHA-256 of that file's config
    # From version 3. If any rank has copies of its own: for each that has, the SHA-256 of the record in its file.
    own_files: list[str | None] = []

    @property
    def digest_version(self) -> int:
        return min(self.version, 2)


def _parse(data: bytes) -> Any:
    seal = _SEAL.search(data)
    if seal is None:
        fields = json.loads(data)
        if 1 < fields["version"] <= FORMAT_VERSION:
            raise ValueError("it does not end with its checksum")
        return fields
    unsealed = data[: seal.start()]
    if hashlib.sha256(unsealed).hexdigest() != seal[1].decode():
        raise ValueError("it does not match its own checksum")
    return json.loads(unsealed + b"}")


def damaged_manifest(path: str, cause: object) -> CheckpointError:
    return DamagedCheckpointError(
        f"{path} is missing or damaged ({cause}). Copy the whole checkpoint again. "
        "To load the weights without their digests, pass the .safetensors files in place of the folder."
    )
