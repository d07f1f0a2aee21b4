"""What the ranks' parts of a step come to together. It runs in the save's thread, and talks only through the store."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from distgroups.base.errors import CheckpointError
from distgroups.checkpoint.format.run_manifest import OPTIMIZER
from distgroups.checkpoint.format.tensor_files import Specs, specs_to_json
from distgroups.checkpoint.running.snapshot import RankPart, Snapshot
from distgroups.checkpoint.saving.own_copies import digests_of
from distgroups.checkpoint.split.agreement import owned
from distgroups.checkpoint.split.records import join_records
from distgroups.checkpoint.split.totals import Total, add_up, scan_pieces
from distgroups.checkpoint.state.copies import Copy, hash_copies
from distgroups.checkpoint.state.inventory import Records
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.hashes import agree_by_key, short_hash
from distgroups.sharding.checksum import LATEST


class JoinedStep(NamedTuple):
    """All but the last are the same on every rank."""

    specs: Specs  # of all that is stored in pieces, in the order that gives each tensor its number
    totals: dict[str, Total]
    records: dict[str, Records]  # by the prefix of each model
    objects: list[str]  # the names of all that any rank has
    alike: list[str]  # those whose state is the same on every rank
    own_digests: dict[str, str]  # of the tensors in this rank's objects and copies


class _Hashes(NamedTuple):
    sharded: str  # of the names and shapes of the DTensors in the objects
    objects: dict[str, str]
    disk_copies: dict[str, str]  # by set of replicas, where each disk has a copy


def join_parts(snapshot: Snapshot, ranks: Ranks) -> JoinedStep:
    """Collective."""
    part, is_on_one_disk = snapshot.part, snapshot.disk.is_shared_by_all
    with ranks.fail_at_next_collective(long_running=True):
        scans = scan_pieces(part.pieces)
        digests = digests_of(part.objects) | digests_of(part.copies)
        on_own_disk = {} if is_on_one_disk else part.pieces
        hashes = _Hashes(
            sharded=short_hash(sorted(specs_to_json(part.sharded))),
            objects={
                name: short_hash([one.data, [digests[key] for key in one.tensors]])
                for name, one in part.objects.items()
            },
            disk_copies=hash_copies(Copy(key, one.replicas, scans[key].checksum) for key, one in on_own_disk.items()),
        )
    objects, alike = ranks.reduce(hashes, _compare)

    specs = _all_specs(part)
    counted = part.pieces if is_on_one_disk else owned(part.pieces, ranks)  # one disk has each piece once
    totals = add_up(specs, {key: scans[key] for key in counted}, LATEST, ranks.sum_in_store)
    records = {prefix: join_records(one.records, one.agreement.view, ranks) for prefix, one in part.models.items()}
    return JoinedStep(specs, totals, records, objects, alike, digests)


def _all_specs(part: RankPart) -> Specs:
    specs = dict(part.sharded)
    for prefix, model in part.models.items():
        specs |= {prefix + key: spec for key, spec in model.agreement.weights.items()}
        specs |= {OPTIMIZER + key: spec for key, spec in model.agreement.optimizer_tensors.items()}
    # Tensors of one shape are mostly cut alike, so in this order their numbers make few ranges.
    return {key: specs[key] for key in sorted(specs, key=lambda key: (specs[key].shape, key))}


def _compare(received: Mapping[int, Any]) -> tuple[list[str], list[str]]:
    """The names of all objects, and of those that are alike."""
    messages = {rank: _Hashes(*fields) for rank, fields in received.items()}
    if len({message.sharded for message in messages.values()}) > 1:
        raise CheckpointError(
            "The objects in state= hold different DTensors on different ranks. "
            "Pass a sharded copy of a pipeline stage as a torch.nn.Module."
        )
    if not agree_by_key({rank: message.disk_copies for rank, message in messages.items()}):
        raise CheckpointError(
            "The nodes do not share the folder, so each would keep its own copy of the replicated tensors, and their "
            "values differ. That could not be resumed. distgroups.verify says which; or save to a shared folder."
        )
    hashes_by_object = defaultdict(list)
    for message in messages.values():
        for name, its_hash in message.objects.items():
            hashes_by_object[name].append(its_hash)
    alike = [name for name, hashes in hashes_by_object.items() if hashes == [hashes[0]] * len(messages)]
    return list(hashes_by_object), alike
