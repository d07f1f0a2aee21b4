"""Make one load of the plans of ranks that hold different experts or stages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from distgroups.checkpoint.digests import StoredRegion
from distgroups.checkpoint.global_view import SplitView, in_rank_order
from distgroups.checkpoint.load_plan import LoadPlan, ReadItem
from distgroups.checkpoint.stored.source import Source
from distgroups.sharding.pieces import Region
from distgroups.sharding.ranks import Ranks


def join_plans(plan: LoadPlan, ranks: Ranks) -> LoadPlan:
    """Collective. Every rank then lists the same reads and has the same outcome, and still copies only its own."""
    global_view = plan.destination.global_view
    if not isinstance(global_view, SplitView):
        return plan
    global_view.require_same(plan.state is None, plan.describe(), ranks)
    saved_names = plan.saved_names
    own = {
        "weights": [(read.stored.key, read.name) for read in plan.weight_reads],
        "state": [(read.stored.key, read.name) for read in plan.state_reads],
        "entry_keys": plan.entry_keys,
        "missing_entries": plan.missing_entries,
        "notes": plan.option_notes,
        "fresh": [] if plan.state is None else plan.state.fresh,
        "lagging": [] if plan.state is None else plan.state.lagging,
        "restored": [] if plan.state is None else [saved_names[name] for name in plan.state.states],
    }
    joined = ranks.reduce(own if global_view.speaks_for_share else None, _join)
    checkpoint = plan.checkpoint
    plan = replace(
        plan,
        weight_reads=_all_reads(
            joined["weights"], plan.weight_reads, checkpoint.weights, checkpoint.saved_digests, ranks
        ),
        entry_keys=joined["entry_keys"],
        missing_entries=joined["missing_entries"],
        option_notes=joined["notes"],
    )
    if plan.state is None or checkpoint.optimizer_state is None or checkpoint.manifest is None:
        return plan
    digests = checkpoint.manifest.optimizer_digests
    restored = set(joined["restored"])
    dropped = [name for name in plan.state.dropped if name not in restored]
    return replace(
        plan,
        state=replace(plan.state, fresh=joined["fresh"], lagging=joined["lagging"], dropped=dropped),
        state_reads=_all_reads(joined["state"], plan.state_reads, checkpoint.optimizer_state, digests, ranks),
    )


def _join(received: Mapping[int, Any]) -> dict[str, Any]:
    messages = in_rank_order(received)
    joined: dict[str, Any] = {}
    for field in ("entry_keys", "missing_entries", "notes", "fresh", "lagging", "restored"):
        joined[field] = list(dict.fromkeys(item for message in messages for item in message[field]))
    # One stored tensor may fill two that are tied no longer. The holders of the first check it.
    for field in ("weights", "state"):
        joined[field] = {}
        for message in messages:
            for key, name in message[field]:
                joined[field].setdefault(key, name)
    return joined


def _all_reads(
    names: Mapping[str, str], own: Sequence[ReadItem], source: Source, digests: Mapping[str, str], ranks: Ranks
) -> list[ReadItem]:
    """Of a tensor that other ranks check, this one reads an empty region."""
    own_reads = {(read.stored.key, read.name): read for read in own}
    alone = frozenset({ranks.rank})
    reads = []
    for key, name in names.items():
        nothing = StoredRegion(source, key, Region.flat(source.specs[key].numel, 0, 0))
        reads.append(own_reads.get((key, name), ReadItem(nothing, alone, digests.get(key), name)))
    return reads
