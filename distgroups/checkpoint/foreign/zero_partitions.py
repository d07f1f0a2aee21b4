"""Where each parameter's state lies in the flat partitions that DeepSpeed's optimizers save."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from distgroups.base.errors import CheckpointError
from distgroups.base.text import listing
from distgroups.checkpoint.foreign.contents import Group, Member
from distgroups.checkpoint.foreign.torch_optimizers import members_states, options_of
from distgroups.checkpoint.format.tensor_files import TensorSpec
from distgroups.checkpoint.state.optimizer_state import MASTER, SCALAR_FIELDS
from distgroups.checkpoint.stored.tensors import StoredTensor
from distgroups.sharding.pieces import Region, Shape
from distgroups.sharding.tiles import Cut

Shapes = Mapping[str, Sequence[int]]  # of the parameters in one flat tensor, in its order


class Partition(NamedTuple):
    """One rank's part of a flat tensor, and of the state that goes with it."""

    master: StoredTensor
    state: Mapping[str, Any]


class _FlatState:
    """The partitions of one flat tensor on all the ranks that share it."""

    def __init__(self, partitions: Sequence[Partition], title: str) -> None:
        _require_one_step([one.state for one in partitions], title)
        first = partitions[0].state
        flat_fields = [field for field, value in first.items() if _is_flat(field, value)]
        self.scalars = {field: value for field, value in first.items() if field not in flat_fields}
        unplaced = [field for field, value in self.scalars.items() if not _is_scalar(value)]
        if unplaced:
            raise CheckpointError(
                f"In {title}, {listing(unplaced)} describes a rank's whole partition and not its elements, "
                "so it cannot be moved by name. Pass --no-optimizer."
            )
        self.flats = {field: [one.state[field] for one in partitions] for field in flat_fields}
        self.flats[MASTER] = [one.master for one in partitions]

    def member(self, tensors: dict[str, StoredTensor]) -> Member:
        """`tensors` has one parameter's part of each flat tensor."""
        master = tensors.pop(MASTER)
        return Member(self.scalars | tensors, master)


def _is_flat(field: str, value: Any) -> bool:
    return isinstance(value, StoredTensor) and len(value.spec.shape) == 1 and field not in SCALAR_FIELDS


def _is_scalar(value: Any) -> bool:
    return value.spec.numel == 1 if isinstance(value, StoredTensor) else isinstance(value, bool | int | float | None)


def _require_one_step(states: Iterable[Mapping[str, Any]], title: str) -> None:
    if len({_number(state.get("step")) for state in states}) > 1:
        raise CheckpointError(f"The ranks' files in {title} are of different steps. Copy one whole checkpoint.")


def _number(value: Any) -> Any:
    return value.read().item() if isinstance(value, StoredTensor) else value


def members_in_a_row(
    partitions: Sequence[Partition], shapes: Shapes, title: str, paddings: Sequence[int] = ()
) -> dict[str, Member]:
    """Stages 0 to 2: the parameters lie in a row, each followed by its padding, and the row is cut among the ranks."""
    state = _FlatState(partitions, title)
    numels = [math.prod(shape) for shape in shapes.values()]
    lengths = [numel + padding for numel, padding in zip(numels, paddings or [0] * len(numels), strict=True)]
    starts = list(itertools.accumulate(lengths, initial=0))
    bounds = {}
    for field, flats in state.flats.items():
        bounds[field] = list(itertools.accumulate((flat.spec.numel for flat in flats), initial=0))
        final_padding = bounds[field][-1] - starts[-1]
        if not 0 <= final_padding < 4 * len(flats):
            raise _wrong_size(field, bounds[field][-1], starts[-1], title)
    members = {}
    for (name, shape), start in zip(shapes.items(), starts, strict=False):
        parts = {field: _in_a_row(tuple(shape), flats, bounds[field], start) for field, flats in state.flats.items()}
        members[name] = state.member(parts)
    return members


def _in_a_row(shape: Shape, flats: Sequence[StoredTensor], bounds: Sequence[int], start: int) -> StoredTensor:
    """The tensor that begins at `start` in a row of flat ones, which begin at `bounds`."""
    numel = math.prod(shape)
    regions, extents = [], []
    done = 0
    while done < numel:
        number = bisect.bisect_right(bounds, start + done) - 1
        length = min(numel - done, bounds[number + 1] - start - done)
        regions.append(Region.flat(numel, done, length))
        extents.append(flats[number].locate(0).at((start + done - bounds[number],)))
        done += length
    return StoredTensor(TensorSpec(shape, flats[0].spec.dtype), Cut(regions), extents.__getitem__)


def side_by_side(shape: Shape, flats: Sequence[StoredTensor], start: int, length: int) -> StoredTensor:
    """The tensor of which each flat one has `length` elements from `start`. What is left over is padding."""
    spec = TensorSpec(shape, flats[0].spec.dtype)
    return StoredTensor(spec, _even_cut(spec.numel, length), lambda rank: flats[rank].locate(0).at((start,)))


@functools.lru_cache(maxsize=256)
def _even_cut(numel: int, length: int) -> Cut:
    return Cut([Region.flat(numel, start, min(length, numel - start)) for start in range(0, numel, max(1, length))])


def members_side_by_side(partitions: Sequence[Partition], shapes: Shapes, title: str) -> dict[str, Member]:
    """Stage 3: each parameter is cut among the ranks by itself, and a rank's cuts lie in a row."""
    state = _FlatState(partitions, title)
    lengths = [-(-math.prod(shape) // len(partitions)) for shape in shapes.values()]
    for field, flats in state.flats.items():
        for flat in flats:
            if flat.spec.numel != sum(lengths):
                raise _wrong_size(field, flat.spec.numel, sum(lengths), title)
    members = {}
    start = 0
    for (name, shape), length in zip(shapes.items(), lengths, strict=True):
        parts = {field: side_by_side(tuple(shape), flats, start, length) for field, flats in state.flats.items()}
        members[name] = state.member(parts)
        start += length
    return members


def _wrong_size(field: str, found: int, expected: int, title: str) -> CheckpointError:
    other_way = "" if field == MASTER else " Or pass --no-optimizer."
    return CheckpointError(
        f"A partition of {field} in {title} has {found} elements where the parameters have {expected}. "
        "Either the files are of different saves, or the state is quantized or was kept on NVMe. "
        f"Resume it once with DeepSpeed, in memory, and call distgroups.save.{other_way}"
    )


def stage3_groups(saved: Sequence[Mapping[str, Any]], shapes: Sequence[Shapes], title: str) -> list[Group]:
    """`saved` has each rank's optimizer, and `shapes` has each sub-group's parameters."""
    groups = []
    sub_groups = iter(range(len(shapes)))
    for index, param_group in enumerate(saved[0]["optimizer_state_dict"]["param_groups"]):
        inners = [one["optimizer_state_dict"] for one in saved]
        states = [members_states(inner, inner["param_groups"][index]) for inner in inners]
        members: dict[str, Member] = {}
        for place, sub_group in zip(range(len(param_group["params"])), sub_groups, strict=False):
            masters = [one["fp32_flat_groups"][sub_group] for one in saved]
            partitions = [Partition(master, some[place]) for master, some in zip(masters, states, strict=True)]
            members |= members_side_by_side(partitions, shapes[sub_group], title)
        groups.append(Group(options_of(param_group), members))
    if next(sub_groups, None) is not None:
        raise CheckpointError(
            f"The optimizer in {title} does not list all parameters, as with a partial offload. "
            "Resume it once with DeepSpeed, without offload_optimizer.ratio, and call distgroups.save."
        )
    return groups


def stage3_masters(saved: Sequence[Mapping[str, Any]], shapes: Sequence[Shapes], title: str) -> list[Group]:
    """The weights alone, which can be read whatever form the state has."""
    states_by_rank = [one["optimizer_state_dict"]["state"].values() for one in saved]
    _require_one_step([next(iter(states), {}) for states in states_by_rank], title)
    groups = []
    for sub_group, its_shapes in enumerate(shapes):
        partitions = [Partition(one["fp32_flat_groups"][sub_group], {}) for one in saved]
        groups.append(Group({}, members_side_by_side(partitions, its_shapes, title)))
    return groups


def stage12_group(saved: Sequence[Mapping[str, Any]], index: int, shapes: Shapes, title: str) -> Group:
    """`saved` has the optimizer of each rank that shares this group."""
    partitions = []
    options: dict[str, Any] = {}
    for one in saved:
        inner = one["base_optimizer_state"]
        if isinstance(inner, list):  # an elastic checkpoint has no options
            step = {"step": one["base_optimizer_state_step"]} if "base_optimizer_state_step" in one else {}
            state = step | inner[index]
        else:
            (state,) = members_states(inner, inner["param_groups"][index])
            options = inner["param_groups"][index]
        partitions.append(Partition(one["single_partition_of_fp32_groups"][index], state))
    paddings = saved[0].get("param_alignment_paddings")
    return Group(options_of(options), members_in_a_row(partitions, shapes, title, paddings[index] if paddings else ()))
