"""See that no replica's values are lost to those of the lowest rank.

Copies that a wrapper keeps in step, or that the layout declares, can only have drifted, and the lowest rank's will do.
Any others may be different tensors under one name, as experts are. Where they differ, each rank stores its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from distgroups.base.errors import CheckpointError
from distgroups.base.text import name_list
from distgroups.checkpoint.split.agreement import WholeState
from distgroups.checkpoint.split.global_view import GlobalView, SplitView, in_rank_order
from distgroups.checkpoint.split.holders import local_layout
from distgroups.checkpoint.state.copies import Copy, differing_copies
from distgroups.checkpoint.state.job import State, Weight
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.hashes import short_hash
from distgroups.sharding.checksum import LATEST
from distgroups.sharding.pieces import Piece


class Replicated(NamedTuple):
    """This rank's pieces of parameters, their state and sharded buffers that other ranks should have too, by key."""

    kept_equal: dict[str, Piece]
    unguarded: dict[str, Piece]
    numbers: list[Copy]  # a hash of the step count and the like of each unguarded parameter


class Comparison(NamedTuple):
    has_drifted: bool  # among those that are kept equal
    own_keys: list[str]  # the unguarded ones that differ


def find_replicated(whole: WholeState, own_keys: Collection[str], ranks: Ranks) -> Replicated:
    """But for `own_keys`, which are known to differ."""
    replicated = Replicated({}, {}, [])
    if ranks.size == 1:
        return replicated
    view, inventory, known = whole.agreement.view, whole.inventory, set(own_keys)
    for name, weight in inventory.weights.items():
        if not weight.piece.is_replicated or view.is_spare(name) or is_whole_buffer(weight):
            continue
        state = inventory.states.get(name)
        of_state = {} if state is None else state.pieces
        pieces = {key: one for key, one in ({name: weight.piece} | of_state).items() if one.is_replicated}
        if weight.is_parameter and is_kept_equal(name, whole.state, view, ranks):
            replicated.kept_equal.update(pieces)
            continue
        replicated.unguarded.update({key: piece for key, piece in pieces.items() if key not in known})
        if state is not None and state.pieces and state.numbers:
            its_hash = int(short_hash(state.numbers), 16)
            replicated.numbers.append(Copy(name, next(iter(of_state.values())).replicas, its_hash))
    return replicated


def is_whole_buffer(weight: Weight) -> bool:
    """Such a one often differs, as BatchNorm's do. Its digest shows each rank whether its own is like the lowest's."""
    return not weight.is_parameter and weight.piece.region.is_whole


def is_kept_equal(name: str, state: State, view: GlobalView, ranks: Ranks) -> bool:
    if isinstance(view, SplitView) and not view.holders[name].is_in_whole_stage:
        return True  # the layout has placed it on just these ranks
    weight = state.weights[name]
    return state.live.spread(weight.tensor).keeps_equal(ranks.among_members(weight.piece.replicas))


def compare_replicas(
    whole: WholeState, replicated: Replicated, checksums: Mapping[str, int], title: str, ranks: Ranks
) -> Comparison:
    """Collective. It goes by the `checksums` of this rank's pieces. `title` is where they are to be saved."""

    def copies(pieces: Mapping[str, Piece]) -> list[Copy]:
        return [Copy(key, piece.replicas, checksums[key]) for key, piece in pieces.items()]

    view = whole.agreement.view
    if isinstance(view, SplitView):
        _compare_stages(whole, view, checksums, title, ranks)
    drifted = differing_copies(copies(replicated.kept_equal), ranks)
    if drifted:
        ranks.warn(
            f"Ranks hold different values of {name_list(_parameter_names(drifted, whole))}, and {title} gets only the "
            "lowest rank's. They are meant to be equal, and have drifted apart. See verify."
        )
    counted_apart = differing_copies(replicated.numbers, ranks)
    own_keys = differing_copies(copies(replicated.unguarded), ranks)
    own_parameters = [name for name in _parameter_names(own_keys, whole) if name in view.whole]
    if counted_apart or own_parameters:
        _warn_or_refuse(own_parameters, counted_apart, view, title, ranks)
    return Comparison(bool(drifted), own_keys)


def _parameter_names(keys: Iterable[str], whole: WholeState) -> list[str]:
    catalog = whole.agreement.view.whole
    return list(dict.fromkeys(key if key in catalog else key.partition("/")[0] for key in keys))


def _warn_or_refuse(names: list[str], counted_apart: list[str], view: GlobalView, title: str, ranks: Ranks) -> None:
    layout = local_layout(counted_apart + names, (entry.name for entry in view.whole))
    with ranks.fail_at_next_collective():
        local = set(map(view.name, view.names.local_parameters)) if isinstance(view, SplitView) else set()
        unparted = [name for name in names if name in local]
        if unparted:
            raise CheckpointError(
                f"{name_list(unparted)} are declared local and differ between ranks, but the layout gives them one "
                "name on all. Give each rank its own names= or part=, or leave both out to store them by rank."
            )
        if counted_apart:
            raise CheckpointError(
                f"The ranks have stepped {name_list(counted_apart)} differently, and all but the lowest rank's counts "
                f"would be lost. If they rightly differ, as experts do, keep them all with layout={layout}."
            )
    ranks.warn(
        f"Ranks hold different values of {name_list(names)}, which no wrapper keeps equal, so {title} gets each "
        "rank's. On another number of ranks, and for other tools, it has only the lowest rank's. "
        f"If they rightly differ, as experts do, declare them with layout={layout}. Otherwise see verify."
    )


def _compare_stages(whole: WholeState, view: SplitView, checksums: Mapping[str, int], title: str, ranks: Ranks) -> None:
    """Each stage's copy is summed from its own pieces, since the stages may shard it in different ways."""
    live = whole.state.live
    own = {}
    for name in whole.inventory.weights:
        if view.holders[name].is_in_several_stages:
            weight = whole.state.weights[name]
            replicas = view.replicas_in_stage(weight, live.piece(weight.tensor), live)
            own[name] = checksums[name] if ranks.is_first_replica(replicas) else 0
    differing = ranks.reduce([view.stage, own], _differing_between_stages)
    buffers = [name for name in differing if name not in view.whole]
    if buffers:
        raise CheckpointError(
            f"Several pipeline stages have {name_list(buffers)}, with different values. Give each stage's a name of "
            f'its own, as in Layout(stage=1, names={{"{buffers[0]}": "stage1.{buffers[0]}"}}).'
        )
    if differing:
        ranks.warn(
            f"The stages' copies of {name_list(differing)} differ, and {title} gets only the lowest rank's. "
            "Sum their gradients across the stages. See verify."
        )


def _differing_between_stages(received: Mapping[int, Any]) -> list[str]:
    sums: dict[str, dict[Any, int]] = defaultdict(lambda: defaultdict(int))
    for stage, checksums in in_rank_order(received):
        for name, checksum in checksums.items():
            sums[name][stage] = (sums[name][stage] + checksum) % LATEST.modulus
    return [name for name, by_stage in sums.items() if len(set(by_stage.values())) > 1]
