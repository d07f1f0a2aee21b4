"""On as many ranks as saved a checkpoint, what a rank had for itself goes over the lowest rank's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from distgroups.base.errors import CheckpointError
from distgroups.base.text import name_list
from distgroups.checkpoint.loading.module_values import with_own_values
from distgroups.checkpoint.loading.plan import BufferReplacement, CopyItem, LoadPlan
from distgroups.checkpoint.split.replicas import is_kept_equal
from distgroups.checkpoint.stored.own_files import StoredValue
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.pieces import Piece


def with_own_copies(plan: LoadPlan, ranks: Ranks) -> LoadPlan:
    manifest, saved_count = plan.checkpoint.manifest, plan.checkpoint.rank_count
    if manifest is not None and (manifest.own_keys or manifest.own_files) and saved_count != ranks.size:
        lost = name_list(manifest.own_keys) or "buffers or extra state"
        reason = f"each of the {saved_count} ranks had its own {lost}, and the number of ranks is now {ranks.size}"
        return replace(plan, lost_copies=reason)
    own = plan.checkpoint.own_copies(ranks.members.index(ranks.rank), ranks.size)
    return _with_own(plan, own, ranks) if own else plan


def refuse_lost_parameters(plan: LoadPlan) -> None:
    """Once the ranks' plans are joined. Whole buffers and extra state give way with only a warning."""
    manifest = plan.checkpoint.manifest
    if plan.is_strict and plan.lost_copies is not None and manifest is not None and manifest.own_keys:
        raise CheckpointError(
            f"In {plan.checkpoint.title}, {plan.lost_copies}, so a load would drop all but the lowest rank's. "
            "Load it on as many ranks, wrapped as before. To go on with the lowest rank's, pass strict=False."
        )


def _with_own(plan: LoadPlan, own: Mapping[str, StoredValue], ranks: Ranks) -> LoadPlan:
    state, view, _ = plan.destination
    saved_names, targets = plan.saved_names, plan.destination.targets()
    stored_names = set(saved_names.values())
    keys_by_weight = defaultdict(list)  # by a saved name: that itself, and the keys of its optimizer state
    for key in own:
        keys_by_weight[key if key in stored_names else key.partition("/")[0]].append(key)
    copies, replacements = dict(plan.copies), list(plan.replacements)
    replaced = {replacement.key for replacement in replacements}
    own_state: dict[str, StoredValue] = {}
    unplaced = []
    for name, key in saved_names.items():
        if name not in state.weights or key not in keys_by_weight:
            continue
        weight, stored = state.weights[name], own.get(key)
        is_sharded_anew = stored is not None and stored.region != weight.piece.region
        if stored is not None and key in replaced:
            replacements.append(BufferReplacement(weight.refs, stored.source, key))
        elif is_sharded_anew or (weight.is_parameter and is_kept_equal(name, state, view, ranks)):
            unplaced.append(name)
        else:
            own_state |= {state_key: own[state_key] for state_key in keys_by_weight[key] if state_key != key}
            if stored is not None:
                for at, target in enumerate(targets[name]):
                    copies[name, at] = CopyItem(stored.source, key, Piece.whole(target.data))
    if unplaced:
        plan = replace(
            plan, lost_copies=f"ranks had their own {name_list(unplaced)}, which are now wrapped in another way"
        )
    own_values = {
        key: own[key] for key in own if key.partition("/")[0] not in stored_names or key in plan.values.places
    }
    values = with_own_values(plan.values, own_values, state, view)
    return replace(plan, copies=copies, replacements=replacements, values=values, own_state=own_state)
