"""Read what a load is about to copy, and refuse it if it is damaged, out of range or not the same on every rank."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

import torch

from distgroups.base.errors import CheckpointError, DamagedCheckpointError
from distgroups.base.text import name_list
from distgroups.checkpoint.loading.casts import Cast, require_values_fit
from distgroups.checkpoint.loading.plan import LoadPlan, ReadItem
from distgroups.checkpoint.split.totals import Summand, add_up
from distgroups.checkpoint.state.copies import Copy, differing_copies
from distgroups.checkpoint.storage.progress import Progress
from distgroups.checkpoint.stored.digests import StoredRegion, require_digests, stored_checksums
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.sets import is_replicated
from distgroups.sharding.checksum import LATEST, Algorithm
from distgroups.sharding.pieces import Piece


def check_values(plan: LoadPlan, check_digests: bool, ranks: Ranks) -> None:
    """Collective. Each rank checksums its own parts, and the sums are added up to digests of whole tensors."""
    algorithm, title = plan.checkpoint.digest_algorithm, plan.checkpoint.title
    with ranks.fail_at_next_collective(long_running=True):
        require_values_fit(_casts(plan), title)
        stored = [read.stored for read in _reads_to_checksum(plan, check_digests, ranks)]
        sums = _checksums(stored, plan, ranks)
        copies = _copies_read(plan, sums) if ranks.size > 1 else []
    differing = differing_copies(copies, ranks)
    if differing:
        problem = f"Ranks read different values from {title}: {name_list(differing)}."
        if plan.checkpoint.weights.is_in_memory:
            raise CheckpointError(f"{problem} Pass the same on every rank, or on just one. Nothing was loaded.")
        raise DamagedCheckpointError(f"{problem} If each node has its own copy, one is damaged. Nothing was loaded.")

    digests = add_up_reads(plan.reads, sums, algorithm, ranks, plan.destination.state.live.accelerator_device())
    if check_digests:
        require_digests(digests, {read.stored.key: read.saved_digest for read in plan.reads}, title)
    _require_one_value_a_tie(plan, digests)


def add_up_reads(
    reads: Sequence[ReadItem],
    sums: Mapping[StoredRegion, int],
    algorithm: Algorithm,
    ranks: Ranks,
    device: torch.device | None,
) -> dict[str, str]:
    """Collective. The digest of each whole tensor, from the checksums of what the ranks have read of it."""
    counted = [read.stored for read in reads if ranks.is_first_replica(read.replicas)]
    own = {stored.key: Summand(stored.region.numel, sums.get(stored, 0)) for stored in counted}
    all_reduce = functools.partial(ranks.all_reduce_sum, model_device=device)
    totals = add_up({read.stored.key: read.stored.spec for read in reads}, own, algorithm, all_reduce)
    return {key: total.digest for key, total in totals.items()}


def _checksums(regions: Sequence[StoredRegion], plan: LoadPlan, ranks: Ranks) -> dict[StoredRegion, int]:
    algorithm = plan.checkpoint.digest_algorithm
    if plan.read_already:
        checksums = algorithm.checksums(Piece(one.region, plan.read_already[one]) for one in regions)
    else:
        progress = Progress(f"checking {plan.checkpoint.title}", sum(one.nbytes for one in regions), ranks.is_first)
        checksums = stored_checksums(regions, algorithm, progress)
    return dict(zip(regions, checksums, strict=True))


def _casts(plan: LoadPlan) -> Iterator[Cast]:
    # A mask that was cast along with its model already holds infinities, and is meant to.
    masks = {
        plan.match.keys[name][0]
        for name, weight in plan.destination.state.weights.items()
        if name in plan.match.keys and not weight.is_parameter and _has_narrow_inf(weight.tensor)
    }
    for copy in plan.copies.values():
        if copy.key not in masks:
            yield Cast(StoredRegion(copy.source, copy.key, copy.target.region), copy.target.data.dtype)
    for replacement in plan.replacements:
        if replacement.key not in masks:
            yield Cast(StoredRegion.whole(replacement.source, replacement.key), replacement.refs[0].tensor.dtype)
    if plan.optimizer is not None:
        regions = {read.stored.key: read.stored for read in plan.state_reads}
        yield from (Cast(regions[tensor.key], tensor.dtype) for tensor in plan.optimizer.tensors)


def _has_narrow_inf(tensor: torch.Tensor) -> bool:
    return tensor.element_size() == 2 and bool(tensor.isinf().any())


def _reads_to_checksum(plan: LoadPlan, check_digests: bool, ranks: Ranks) -> list[ReadItem]:
    """Only those that have something to be compared with."""
    tied_keys = {key for keys in plan.match.keys.values() if len(keys) > 1 for key in keys}
    needed = []
    for read in plan.reads:
        # Tensors in memory are compared whole, by `_copies_read`.
        has_replicas = ranks.size > 1 and is_replicated(read.replicas) and not read.stored.source.is_in_memory
        if read.stored.key in tied_keys or (check_digests and (read.saved_digest is not None or has_replicas)):
            needed.append(read)
    return needed


def _copies_read(plan: LoadPlan, sums: Mapping[StoredRegion, int]) -> list[Copy]:
    """What this rank has read that others should have read too."""
    local_keys = {key for name in plan.destination.local_names for key in plan.match.keys.get(name, ())}
    weights = plan.checkpoint.weights
    if weights.is_in_memory:  # they are at hand, so compare the whole of each
        wholes = [StoredRegion.whole(weights, key) for key in weights.specs if key not in local_keys]
        checksums = stored_checksums(wholes, LATEST)
        return [Copy(one.key, None, checksum) for one, checksum in zip(wholes, checksums, strict=True)]
    reads = [read for read in plan.reads if read.stored in sums and read.stored.key not in local_keys]
    return [Copy(read.stored.key, read.replicas, sums[read.stored]) for read in reads]


def _require_one_value_a_tie(plan: LoadPlan, digests: Mapping[str, str]) -> None:
    for keys in plan.match.keys.values():
        if len({digests[key] for key in keys}) > 1:
            raise CheckpointError(
                f"{' and '.join(keys)} differ in {plan.checkpoint.title}, but are one tensor in the model. "
                "Build the model untied, or give update() only the value that should win. Nothing was loaded."
            )
