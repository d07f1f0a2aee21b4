"""A checkpoint has one copy of each parameter and of its state. See what the other copies would lose by that.

Copies that a wrapper keeps in step, or that the layout declares, can only have drifted, and the run is still worth
saving. Any others may be different tensors under one name, as experts are, so there a difference is refused.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from distgroups.base.errors import CheckpointError, warn
from distgroups.base.text import name_list
from distgroups.checkpoint.split.agreement import WholeState
from distgroups.checkpoint.split.global_view import SplitView, in_rank_order
from distgroups.checkpoint.split.holders import local_layout
from distgroups.checkpoint.state.copies import Copy, differing_copies
from distgroups.checkpoint.state.items import held_pieces
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.sets import common_ranks, rank_set
from distgroups.sharding.checksum import LATEST
from distgroups.sharding.pieces import Piece


class Replicated(NamedTuple):
    """This rank's pieces of parameters and optimizer state that other ranks should have too, by key."""

    kept_equal: dict[str, Piece]
    unguarded: dict[str, Piece]


def find_replicated(whole: WholeState, ranks: Ranks) -> Replicated:
    replicated = Replicated({}, {})
    members = rank_set(ranks.members)
    for name, weight in whole.state.weights.items() if ranks.size > 1 else ():
        if not weight.is_parameter or name not in whole.inventory.weights:
            continue
        pieces = {name: weight.piece} | held_pieces(whole.inventory.optimizer_items.get(name, ()))
        pieces = {key: piece for key, piece in pieces.items() if piece.is_replicated}
        if pieces:
            (replicated.kept_equal if _is_kept_equal(name, whole, members) else replicated.unguarded).update(pieces)
    return replicated


def _is_kept_equal(name: str, whole: WholeState, members: frozenset[int]) -> bool:
    weight, view = whole.state.weights[name], whole.agreement.view
    if isinstance(view, SplitView) and not view.holders[name].is_in_whole_stage:
        return True  # the layout has placed it on just these ranks
    spread = whole.state.live.spread(weight.tensor)
    replicas = members if weight.piece.replicas is None else common_ranks(weight.piece.replicas, members)
    return bool(spread.process_groups) and len(common_ranks(replicas, spread.holders)) == len(replicas)


def compare_replicas(
    whole: WholeState, replicated: Replicated, checksums: Mapping[str, int], title: str, ranks: Ranks
) -> bool:
    """Collective. Whether they agree, by the `checksums` of this rank's pieces. `title` is where they are to go."""

    def differing(pieces: Mapping[str, Piece]) -> list[str]:
        return differing_copies((Copy(key, piece.replicas, checksums[key]) for key, piece in pieces.items()), ranks)

    view = whole.agreement.view
    drifted = differing(replicated.kept_equal | replicated.unguarded)
    if drifted:
        different = differing(replicated.unguarded)
        with ranks.fail_together():  # a warning may be set to raise
            if different:
                raise _would_be_lost(_parameter_names(different, whole), whole)
            if ranks.is_first:
                warn(
                    f"Ranks hold different values of {name_list(_parameter_names(drifted, whole))}, and {title} gets "
                    "only the lowest rank's. They are meant to be equal, and have drifted apart. See verify."
                )
    if isinstance(view, SplitView):
        _compare_stages(whole, view, checksums, title, ranks)
    return not drifted


def _parameter_names(keys: Iterable[str], whole: WholeState) -> list[str]:
    catalog = whole.agreement.view.whole
    return list(dict.fromkeys(key if key in catalog else key.partition("/")[0] for key in keys))


def _would_be_lost(names: Sequence[str], whole: WholeState) -> CheckpointError:
    view = whole.agreement.view
    local = set(map(view.name, view.names.local_parameters)) if isinstance(view, SplitView) else set()
    unparted = [name for name in names if name in local]
    if unparted:
        return CheckpointError(
            f"{name_list(unparted)} are declared local and differ between ranks, but the layout gives them one "
            "name on all. Give each rank its own names= or part=, or leave both out to store them by rank."
        )
    layout = local_layout(names, (entry.name for entry in view.whole))
    return CheckpointError(
        f"Ranks hold different values or optimizer state of {name_list(names)}, which no wrapper keeps equal, so all "
        f"but the lowest rank's would be lost. If they rightly differ, as experts do, keep them with layout={layout}. "
        "If they should be equal, broadcast them first, and see verify for why they are not."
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
    if not differing:
        return
    with ranks.fail_together():
        if ranks.is_first:
            warn(
                f"The stages' copies of {name_list(differing)} differ, and {title} gets only the lowest rank's. "
                "Sum their gradients across the stages. See verify."
            )


def _differing_between_stages(received: Mapping[int, Any]) -> list[str]:
    sums: dict[str, dict[Any, int]] = defaultdict(lambda: defaultdict(int))
    for stage, checksums in in_rank_order(received):
        for name, checksum in checksums.items():
            sums[name][stage] = (sums[name][stage] + checksum) % LATEST.modulus
    return [name for name, by_stage in sums.items() if len(set(by_stage.values())) > 1]
