"""Which rank writes which piece of a running checkpoint. Each disk gets one copy of all that its ranks hold."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping

from distgroups.checkpoint.running.disks import Disk
from distgroups.checkpoint.split.agreement import WholeState
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.sets import Replicas, deal, first_replica
from distgroups.sharding.layout import Layout
from distgroups.sharding.pieces import Piece
from distgroups.sharding.transfer import Route, Transfer


def place_pieces(pieces: Mapping[str, Piece], equal_keys: Collection[str], disk: Disk, ranks: Ranks) -> list[str]:
    """The keys of those that this rank writes.

    The lowest replica on a disk writes a piece. Those known to be equal are dealt out to all replicas, by size.
    """
    written = set()
    sizes_by_replicas: dict[Replicas, dict[str, int]] = defaultdict(dict)
    for key, piece in pieces.items():
        if key in equal_keys and disk.is_shared_by_all:
            sizes_by_replicas[piece.replicas][key] = piece.data.nbytes
        elif first_replica(piece.replicas, disk.ranks) == ranks.rank:
            written.add(key)
    for replicas, sizes in sizes_by_replicas.items():
        writers = deal(sizes, ranks.among_members(replicas))
        written.update(key for key, writer in writers.items() if writer == ranks.rank)
    return [key for key, piece in pieces.items() if key in written and 0 not in piece.region.sizes]


def needs_fetching(whole: WholeState, disk: Disk) -> bool:
    catalog = whole.agreement.view.whole
    return not disk.is_shared_by_all and any(key not in catalog for key in whole.agreement.weights)


def fetch_first_ranks(whole: WholeState, layout: Layout, disk: Disk, ranks: Ranks) -> dict[str, Piece]:
    """Collective. Of buffers and module values the first rank's copy counts, so every other disk needs that one."""
    weights, catalog = whole.agreement.weights, whole.agreement.view.whole
    own = {key: piece for key, piece in whole.pieces().items() if key in weights and key not in catalog}
    keys = ranks.broadcast([key for key, piece in own.items() if _is_on_all(piece, ranks)])
    if not keys:
        return {}
    is_receiver = ranks.rank == disk.first_rank and not ranks.is_first
    received = {key: Piece.whole(weights[key].empty()) for key in keys if is_receiver}
    pieces = {key: [piece] for key, piece in received.items()}
    routes = {key: Route.of(*weights[key], ranks.members[0], pieces.get(key, ())) for key in keys}
    transfer = Transfer(routes, layout.group, model_device=whole.state.live.accelerator_device())
    transfer.scatter({key: own[key].data.contiguous() for key in transfer.owned}, pieces)
    return received


def _is_on_all(piece: Piece, ranks: Ranks) -> bool:
    return piece.region.is_whole and (piece.replicas is None or len(piece.replicas) >= ranks.size)
