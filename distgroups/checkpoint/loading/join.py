"""Make one load of the plans of all ranks, which may hold different experts or stages."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from distgroups.checkpoint.loading.plan import LoadPlan, ReadItem
from distgroups.checkpoint.split.global_view import in_rank_order
from distgroups.checkpoint.stored.digests import StoredRegion
from distgroups.checkpoint.stored.source import Source
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.pieces import Region


def join_plans(plan: LoadPlan, arguments: Any, ranks: Ranks) -> LoadPlan:
    """Collective. Every rank then lists the same reads and has the same outcome, and still copies only its own."""
    view, checkpoint, optimizer = plan.destination.view, plan.checkpoint, plan.optimizer
    save_id = None if checkpoint.manifest is None else checkpoint.manifest.id
    view.require_same([save_id, optimizer is None, arguments], plan.outline(), ranks)
    saved_names = plan.saved_names
    own = {
        "weights": [(read.stored.key, read.name) for read in plan.weight_reads],
        "state": [(read.stored.key, read.name) for read in plan.state_reads],
        "value_names": plan.value_names,
        "missing_values": plan.missing_values,
        "notes": plan.option_notes,
        "fresh": [] if optimizer is None else optimizer.fresh,
        "restored": [] if optimizer is None else [saved_names[name] for name in optimizer.states],
    }
    shares = view.collect(own, ranks)
    joined = {field: [item for share in shares for item in share[field]] for field in own}
    lost_copies = ranks.reduce(plan.lost_copies, in_rank_order) if checkpoint.rank_count > 1 else [plan.lost_copies]
    plan = replace(
        plan,
        lost_copies=next(iter(lost_copies), None),
        weight_reads=_all_reads(
            joined["weights"], plan.weight_reads, checkpoint.weights, checkpoint.saved_digests, ranks
        ),
        value_names=_each_once(joined["value_names"]),
        missing_values=_each_once(joined["missing_values"]),
        option_notes=_each_once(joined["notes"]),
    )
    if optimizer is None or checkpoint.optimizer_state is None or checkpoint.manifest is None:
        return plan
    digests = checkpoint.manifest.optimizer_digests
    restored = set(joined["restored"])
    dropped = [name for name in optimizer.dropped if name not in restored]
    return replace(
        plan,
        optimizer=replace(optimizer, fresh=_each_once(joined["fresh"]), dropped=dropped),
        state_reads=_all_reads(joined["state"], plan.state_reads, checkpoint.optimizer_state, digests, ranks),
    )


def _each_once(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))


def _all_reads(
    wanted: Iterable[Sequence[str]], own: Sequence[ReadItem], source: Source, digests: Mapping[str, str], ranks: Ranks
) -> list[ReadItem]:
    """`wanted` are pairs of a key and the name that it fills. Of what other ranks check, this one reads nothing."""
    own_reads = {(read.stored.key, read.name): read for read in own}
    alone = frozenset({ranks.rank})
    reads: dict[str, ReadItem] = {}
    for key, name in wanted:
        if key in reads:  # one stored tensor may fill two that are tied no longer. The holders of the first check it.
            continue
        if (key, name) in own_reads:
            reads[key] = own_reads[key, name]
        else:
            nothing = StoredRegion(source, key, Region.flat(source.specs[key].numel, 0, 0))
            reads[key] = ReadItem(nothing, alone, digests.get(key), name)
    return list(reads.values())
