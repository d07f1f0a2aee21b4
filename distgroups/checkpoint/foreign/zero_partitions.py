"""Where each parameter's state lies in the flat partitions that DeepSpeed's optimizers save."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from distgroups.base.errors import CheckpointError
from distgroups.base.text import listing
from distgroups.checkpoint.foreign.contents import Group, Member
from distgroups.checkpoint.foreign.torch_optimizers import members_states
from distgroups.checkpoint.format.tensor_files import TensorSpec
from distgroups.checkpoint.state.optimizer_state import MASTER, SCALAR_FIELDS
from distgroups.checkpoint.stored.tensors import StoredTensor
from distgroups.sharding.pieces import Region, Shape
from distgroups.sharding.tiles import Cut

Shapes = Mapping[str, Sequence[int]]  # of the parameters in one flat tensor, in its order
# From a field and each rank's flat tensor of it to each parameter's tensor.
_CutUp = Callable[[str, Sequence[StoredTensor]], dict[str, StoredTensor]]


class Partition(NamedTuple):
    """One rank's part of a flat tensor, and of the state that goes with it."""

    master: StoredTensor
    state: Mapping[str, Any]


def _members(partitions: Sequence[Partition], cut_up: _CutUp, title: str) -> dict[str, Member]:
    """`partitions` are those of one flat tensor on all the ranks that share it."""
    _require_one_step([one.state for one in partitions], title)
    first = partitions[0].state
    scalars = {field: value for field, value in first.items() if not _is_flat(field, value)}
    unplaced = [field for field, value in scalars.items() if not _is_scalar(value)]
    if unplaced:
        raise CheckpointError(
            f"In {title}, {listing(unplaced)} describes a rank's whole partition and not its elements, "
            "so it cannot be moved by name. Pass --no-optimizer."
        )
    parts = {field: cut_up(field, [one.state[field] for one in partitions]) for field in first if field not in scalars}
    return {
        name: Member(scalars | {field: by_name[name] for field, by_name in parts.items()}, master)
        for name, master in cut_up(MASTER, [one.master for one in partitions]).items()
    }


def _is_flat(field: str, value: Any) -> bool:
    is_vector = isinstance(value, StoredTensor) and len(value.spec.shape) == 1
    return is_vector and not (field in SCALAR_FIELDS and value.spec.numel == 1)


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
    numels = [math.prod(shape) for shape in shapes.values()]
    lengths = [numel + padding for numel, padding in zip(numels, paddings or [0] * len(numels), strict=True)]
    *starts, end = itertools.accumulate(lengths, initial=0)

    def cut_up(field: str, flats: Sequence[StoredTensor]) -> dict[str, StoredTensor]:
        *bounds, total = itertools.accumulate((flat.spec.numel for flat in flats), initial=0)
        final_padding = total - end
        if not 0 <= final_padding < 4 * len(flats):
            raise _wrong_size(field, total, end, title)
        row = Cut([Region.flat(total, bound, flat.spec.numel) for bound, flat in zip(bounds, flats, strict=True)])
        runs = (Region.flat(total, start, numel) for start, numel in zip(starts, numels, strict=True))
        return {name: _in_a_row(tuple(shapes[name]), run, flats, row) for name, run in zip(shapes, runs, strict=True)}

    return _members(partitions, cut_up, title)


def _in_a_row(shape: Shape, run: Region, flats: Sequence[StoredTensor], row: Cut) -> StoredTensor:
    """The tensor that is a run in a row of flat ones."""
    regions, extents = [], []
    for number, overlap in row.overlaps(run):
        regions.append(Region.flat(run.numel, overlap.start - run.start, overlap.numel))
        extents.append(flats[number].locate(0).at((overlap.start - row.regions[number].start,)))
    return StoredTensor(TensorSpec(shape, flats[0].spec.dtype), Cut(regions), lambda number: extents[number])


def side_by_side(shape: Shape, flats: Sequence[StoredTensor], start: int, length: int) -> StoredTensor:
    """The tensor of which each flat one has `length` elements from `start`. What is left over is padding."""
    spec = TensorSpec(shape, flats[0].spec.dtype)
    return StoredTensor(spec, _even_cut(spec.numel, length), lambda rank: flats[rank].locate(0).at((start,)))


@functools.lru_cache(maxsize=256)
def _even_cut(numel: int, length: int) -> Cut:
    return Cut([Region.flat(numel, start, min(length, numel - start)) for start in range(0, numel, max(1, length))])


def members_side_by_side(partitions: Sequence[Partition], shapes: Shapes, title: str) -> dict[str, Member]:
    """Stage 3: each parameter is cut among the ranks by itself, and a rank's cuts lie in a row."""
    lengths = [-(-math.prod(shape) // len(partitions)) for shape in shapes.values()]
    *starts, end = itertools.accumulate(lengths, initial=0)

    def cut_up(field: str, flats: Sequence[StoredTensor]) -> dict[str, StoredTensor]:
        for flat in flats:
            if flat.spec.numel != end:
                raise _wrong_size(field, flat.spec.numel, end, title)
        places = zip(shapes, starts, lengths, strict=True)
        return {name: side_by_side(tuple(shapes[name]), flats, start, length) for name, start, length in places}

    return _members(partitions, cut_up, title)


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
        groups.append(Group(param_group, members))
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
    return Group(options, members_in_a_row(partitions, shapes, title, paddings[index] if paddings else ()))
