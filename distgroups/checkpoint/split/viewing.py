"""Find out whether the ranks hold one model or shares of it, and make the global view."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from distgroups.checkpoint.split.global_names import GlobalNames, has_rank_prefixes
from distgroups.checkpoint.split.global_view import GlobalView, SplitView
from distgroups.checkpoint.split.holders import ModelShare, group_shares, list_holdings
from distgroups.checkpoint.state.job import State
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.hashes import short_hash
from distgroups.sharding.layout import Layout


def make_view(state: State, layout: Layout, ranks: Ranks, stored_keys: Iterable[str] | None = None) -> GlobalView:
    """Collective, with one exchange in an ordinary job. A load passes the keys of its checkpoint."""
    catalog, live = state.catalog, state.live
    with ranks.fail_at_next_collective():
        names = GlobalNames(catalog, live, layout)
        unnamed = names.first_unnamed
        if stored_keys is not None and unnamed is not None and has_rank_prefixes(stored_keys, unnamed):
            names.use_rank_prefix(ranks.members.index(ranks.rank))
    stage = live.pipeline_stage() if layout.stage is None else layout.stage

    def exchange_shares() -> list[ModelShare]:
        with ranks.fail_at_next_collective():
            shared = {label: names.aliases(catalog[name]) for label, name in names.shared.items()}
            holdings = list_holdings(state, names)
            model_hash = short_hash([[one for one in holdings if one.spec], stage, names.changes_nothing])
            fields = [model_hash, stage, layout.part, unnamed, shared]
            own_hash = short_hash([[one.name for one in holdings if not one.spec], fields])
        return [ModelShare(*share) for share in ranks.reduce([own_hash, *fields], group_shares)]

    shares = exchange_shares()
    if len({share.model_hash for share in shares}) == 1 and names.changes_nothing:
        return GlobalView(catalog, is_speaker=ranks.is_first)
    stages_by_rank = _stages_that_count_from_zero(shares) if stored_keys is None else []
    if stages_by_rank:
        if stage in stages_by_rank:
            names.use_rank_prefix(ranks.members.index(ranks.rank))
        shares = exchange_shares()
    names.use_ties(_names_of_ties(shares))
    return SplitView(state, names, shares, ranks)


def _stages_that_count_from_zero(shares: Sequence[ModelShare]) -> list[int | str | None]:
    """Those whose ranks all begin their local tensors with one name. Otherwise the names are global already."""
    found = []
    for stage in dict.fromkeys(share.stage for share in shares):
        its_shares = [share for share in shares if share.stage == stage]
        first_names = {share.first_unnamed for share in its_shares} - {None}
        if len(first_names) == 1 and sum(len(share.ranks) for share in its_shares) > 1:
            found.append(stage)
    return found


def _names_of_ties(shares: Sequence[ModelShare]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for share in shares:
        for label, aliases in share.shared.items():
            names[label] = list(dict.fromkeys([*names.get(label, ()), *aliases]))
    return names
