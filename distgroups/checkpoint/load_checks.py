"""Read what a load is about to copy, and refuse it if it is damaged, out of range or not the same on every rank."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from distgroups.base.errors import CheckpointError, DamagedCheckpointError
from distgroups.base.text import name_list
from distgroups.checkpoint.casts import Cast, require_values_fit
from distgroups.checkpoint.digests import Contribution, StoredRegion, add_up, stored_checksums, stored_digests
from distgroups.checkpoint.load_plan import LoadPlan, ReadItem
from distgroups.checkpoint.progress import Progress
from distgroups.sharding.agreement import agree_by_key, replicas_key, short_hash
from distgroups.sharding.checksum import LATEST
from distgroups.sharding.pieces import is_replicated
from distgroups.sharding.ranks import Ranks


def check_values(plan: LoadPlan, check_digests: bool, ranks: Ranks) -> None:
    """Collective. Each rank checksums its own parts, and the sums are added up to digests of whole tensors."""
    algorithm = plan.checkpoint.digest_algorithm
    with ranks.fail_at_next_collective(long_running=True):
        require_values_fit(_casts(plan), plan.checkpoint.title)
        stored = [read.stored for read in _reads_to_checksum(plan, check_digests, ranks)]
        progress = Progress(f"checking {plan.checkpoint.title}", sum(one.nbytes for one in stored), ranks.is_first)
        sums = dict(zip(stored, stored_checksums(stored, algorithm, progress), strict=True))
        hashes = _replica_hashes(plan, sums) if ranks.size > 1 else {}
    replicas_agree = ranks.reduce(hashes, agree_by_key)
    if not replicas_agree:
        raise DamagedCheckpointError(
            f"Ranks read different values from {plan.checkpoint.title}. If each node has its own copy, one is damaged; "
            "update() needs the same tensors on every rank. Nothing was loaded."
        )

    # From here on every rank has the same digests, and so comes to the same end.
    contributions = [_contribution(read, sums, ranks) for read in plan.reads]
    found = add_up(contributions, algorithm, ranks, plan.destination.live.accelerator_device())
    digests = {read.stored: total.digest for read, total in zip(plan.reads, found, strict=True)}
    if check_digests:
        _require_saved_digests(plan, digests)
    _require_one_value_a_tie(plan, {read.stored.key: digests[read.stored] for read in plan.weight_reads})


def _casts(plan: LoadPlan) -> Iterator[Cast]:
    # A mask that was cast along with its model already holds infinities, and is meant to.
    masks = {
        plan.match.keys[name][0]
        for name, ref in plan.destination.live.buffers.items()
        if name in plan.match.keys and ref.tensor.element_size() == 2 and ref.tensor.isinf().any()
    }
    for copy in plan.copies:
        if copy.key not in masks:
            yield Cast(StoredRegion(copy.source, copy.key, copy.target.region), copy.target.data.dtype)
    for replacement in plan.replacements:
        if replacement.key not in masks:
            yield Cast(StoredRegion.whole(plan.checkpoint.weights, replacement.key), replacement.refs[0].tensor.dtype)
    if plan.state is not None:
        regions = {read.stored.key: read.stored for read in plan.state_reads}
        yield from (Cast(regions[tensor.key], tensor.dtype) for tensor in plan.state.tensors)


def _reads_to_checksum(plan: LoadPlan, check_digests: bool, ranks: Ranks) -> list[ReadItem]:
    """Only those that have something to be compared with."""
    tied_keys = {key for keys in plan.match.keys.values() if len(keys) > 1 for key in keys}
    needed = []
    for read in plan.reads:
        # Tensors in memory are compared whole, by `_replica_hashes`.
        has_replicas = ranks.size > 1 and is_replicated(read.replicas) and not read.stored.source.is_in_memory
        if read.stored.key in tied_keys or (check_digests and (read.saved_digest is not None or has_replicas)):
            needed.append(read)
    return needed


def _replica_hashes(plan: LoadPlan, sums: Mapping[StoredRegion, int]) -> dict[str, str]:
    """A hash of what this rank has read, for each set of ranks that should have read the same."""
    local_keys = {key for name in plan.destination.local_names for key in plan.match.keys.get(name, ())}
    by_replicas = defaultdict(list)
    for read in plan.reads:
        if read.stored in sums and is_replicated(read.replicas) and read.stored.key not in local_keys:
            by_replicas[replicas_key(read.replicas)].append((read.stored.key, sums[read.stored]))
    hashes = {key: short_hash(its_sums) for key, its_sums in by_replicas.items()}
    weights = plan.checkpoint.weights
    if weights.is_in_memory:  # they are at hand, so compare the whole of each
        hashes["given"] = short_hash(stored_digests(weights, sorted(weights.specs.keys() - local_keys), LATEST))
    return hashes


def _contribution(read: ReadItem, sums: Mapping[StoredRegion, int], ranks: Ranks) -> Contribution:
    stored = read.stored
    if not ranks.is_first_replica(read.replicas):
        return Contribution(stored.key, stored.spec)
    return Contribution(stored.key, stored.spec, sums.get(stored, 0), stored.region.numel)


def _require_saved_digests(plan: LoadPlan, digests: Mapping[StoredRegion, str]) -> None:
    damaged = [read.stored.key for read in plan.reads if read.saved_digest not in (None, digests[read.stored])]
    if damaged:
        raise DamagedCheckpointError(
            f"{name_list(damaged)} in {plan.checkpoint.title} do not match the digests that were saved with them. "
            "The files were damaged or edited; use another copy. Nothing was loaded."
        )


def _require_one_value_a_tie(plan: LoadPlan, digests: Mapping[str, str]) -> None:
    for keys in plan.match.keys.values():
        if len({digests[key] for key in keys}) > 1:
            raise CheckpointError(
                f"{' and '.join(keys)} differ in {plan.checkpoint.title}, but are one tensor in the model. "
                "Build the model untied, or pass the value that should win to update(). Nothing was loaded."
            )
