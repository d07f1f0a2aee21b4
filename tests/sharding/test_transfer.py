"""Pieces reach their owners and come back, whatever the cuts and the bucket."""

import math
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from distgroups.base.errors import BackendError, ConfigError, RankError
from distgroups.ranks.collectives import Ranks, this_rank
from distgroups.sharding.pieces import Piece, Region, as_bytes
from distgroups.sharding.transfer import Route, Transfer
from tests.support import ranks
from tests.support.devices import CARD, fake_card

SHAPES = [(7, 5), (), (0, 3), (2, 11, 3), (1,), (13,), (2, 2), (31, 17)]
DTYPES = [torch.float32, torch.bfloat16, torch.uint8, torch.complex128, torch.int64]
CUTS = ["flat", "first", "last", "one rank"]


def region_of(shape, cut, position, count):
    total = math.prod(shape)
    if cut == "one rank" or not shape:
        return Region.whole(shape) if position == count - 1 else None
    length = total if cut == "flat" else shape[0 if cut == "first" else -1]
    step = -(-length // count)
    start = min(length, position * step)
    size = min(step, length - start)
    if cut == "flat":
        return Region.flat(total, start, size)
    offsets, sizes = [0] * len(shape), list(shape)
    offsets[0 if cut == "first" else -1], sizes[0 if cut == "first" else -1] = start, size
    return Region(shape, tuple(offsets), tuple(sizes))


def listed(region):
    return () if region is None else (region,)


def example(members):
    """Whole tensors that every rank knows, their routes, and this rank's pieces, which are not contiguous."""
    generator = torch.Generator().manual_seed(0)
    wholes, routes, pieces = {}, {}, {}
    for number, (shape, cut) in enumerate((shape, cut) for shape in SHAPES for cut in CUTS):
        key = f"{shape} {cut}"
        wholes[key] = torch.randint(1, 200, shape, generator=generator).to(DTYPES[number % len(DTYPES)])
        region = region_of(shape, cut, members.index(this_rank()), len(members))
        routes[key] = Route(shape, wholes[key].dtype, members[number % len(members)], listed(region))
        if region is not None:
            pieces[key] = [Piece(region, torch.stack([region.cut(wholes[key])] * 2, dim=-1)[..., 0])]
    return wholes, routes, pieces


def there_and_back(members, group, bucket_bytes):
    wholes, routes, pieces = example(members)
    transfer = Transfer(routes, group, bucket_bytes=bucket_bytes)

    buckets = []
    transfer.stream(pieces, buckets.append, Ranks("save", group, 30))
    assert all(sum(span.data.nbytes for span in bucket) <= max(bucket_bytes, 16) for bucket in buckets)
    spans = [span for bucket in buckets for span in bucket]
    assert all(torch.equal(span.data, wholes[span.key].flatten()[span.start :][: len(span.data)]) for span in spans)
    in_order = torch.cat([as_bytes(wholes[key]) for key in transfer.owned])
    assert torch.equal(torch.cat([as_bytes(span.data) for span in spans]), in_order)

    gathered = {key: torch.zeros(route.shape, dtype=route.dtype) for key, route in transfer.owned.items()}
    transfer.gather(pieces, gathered)
    assert gathered
    assert all(torch.equal(whole, wholes[key]) for key, whole in gathered.items())
    transfer.scatter({key: whole + 1 for key, whole in gathered.items()}, pieces)
    assert all(torch.equal(piece.data, piece.region.cut(wholes[key] + 1)) for key, (piece,) in pieces.items())


def round_trips():
    for bucket_bytes in (100, 1000, 1 << 20):
        there_and_back([0, 1, 2], None, bucket_bytes)
    pair = dist.new_group([0, 2])
    if dist.get_rank() != 1:
        there_and_back([0, 2], pair, 333)


def test_pieces_go_to_their_owners_and_back():
    ranks.run(3, round_trips)


@pytest.mark.parametrize("bucket_bytes", [1, 100, 1 << 20])
def test_a_lone_process_needs_no_process_group(bucket_bytes):
    there_and_back([0], None, bucket_bytes)


def test_it_streams_while_the_program_ends():
    with mock.patch("concurrent.futures.thread._shutdown", True):
        there_and_back([0], None, 100)


def buffer_sizes(count, numel, cut):
    """The bytes sent and received in each all-to-all, by a gather and then by a stream."""
    region = region_of((numel,), cut, dist.get_rank(), 3)
    routes = {key: Route((numel,), torch.float32, key % 3, listed(region)) for key in range(count)}
    pieces = {key: [Piece(region, torch.ones(region.sizes))] for key in routes if region}
    transfer = Transfer(routes, bucket_bytes=4096)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        transfer.gather(pieces, {key: torch.empty(numel) for key in transfer.owned})
        gather_calls = spy.call_count
        transfer.stream(pieces, lambda spans: None, Ranks("save", None, 30))
    return gather_calls, max(buffer.nbytes for call in spy.call_args_list for buffer in call.args[:2])


def traffic():
    return [buffer_sizes(3, 7680, "flat"), buffer_sizes(192, 120, "flat"), buffer_sizes(3, 7680, "one rank")]


def test_collectives_follow_the_bytes_and_buffers_stay_within_a_bucket():
    few, many, lopsided = zip(*ranks.run(3, traffic), strict=True)
    assert few == many == ((5, 4096),) * 3  # each rank sends 2 * 2560 * 4 bytes
    assert lopsided == ((15, 2048), (15, 2048), (15, 4096))  # the last rank sends 2 * 7680 * 4


def replicas_and_faults():
    rank = dist.get_rank()
    region = Region.whole((5,))
    replicated = Transfer({"w": Route((5,), torch.float32, 1, listed(region))}, bucket_bytes=16)
    pieces = {"w": [Piece.whole(torch.zeros(5))]}
    replicated.scatter({"w": torch.arange(5.0)} if rank == 1 else {}, pieces)
    assert pieces["w"][0].data.tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(BackendError, match="pieces of w do not make up"):
        replicated.gather(pieces, {"w": torch.zeros(5)})
    with pytest.raises(BackendError, match="pieces of w do not make up"):
        Transfer({"w": Route((5,), torch.float32, 1, ())}).stream({}, print, Ranks("save", None, 30))

    buckets = []

    def write(spans):
        buckets.append(spans)
        if rank == 1:
            raise OSError("disk full")

    _, routes, pieces = example([0, 1, 2])
    saving = Ranks("save", None, 30)
    with pytest.raises(RankError, match=r"On rank 1: OSError: disk full"), saving.fail_together():
        Transfer(routes, bucket_bytes=64).stream(pieces, write, saving)
    return len(buckets)


def test_all_replicas_are_filled_and_a_fault_stops_every_rank():
    assert ranks.run(3, replicas_and_faults) == [1, 1, 1]


def test_a_bucket_has_a_positive_size():
    with pytest.raises(ConfigError, match="bucket_bytes"):
        Transfer({}, bucket_bytes=0)


def test_an_owner_is_in_the_group():
    with pytest.raises(ValueError, match="not in the group"):
        Transfer({"w": Route((5,), torch.float32, 1, ())})


def connections():
    """Ranks 1 and 2 hold a half each, and rank 3 holds nothing."""
    rank = dist.get_rank()
    region = Region.flat(8, 4 * (rank - 1), 4) if rank in (1, 2) else None
    with fake_card() as card:
        pieces = {"w": [Piece(region, torch.full((4,), float(rank), device=CARD))]} if region else {}
        transfer = Transfer({"w": Route((8,), torch.float32, 0, listed(region))}, model_device=CARD)
        buckets = []
        transfer.stream(pieces, buckets.append, Ranks("save", None, 30))
    return card.peers, [span.data.tolist() for bucket in buckets for span in bucket]


def test_on_cards_only_the_pairs_that_have_pieces_are_connected():
    assert ranks.run(4, connections) == [({1, 2}, [[1] * 4 + [2] * 4]), ({0}, []), ({0}, []), (set(), [])]


def barriers(count, seconds_a_bucket):
    region = Region.flat(4 * count, 2 * count * dist.get_rank(), 2 * count)
    transfer = Transfer({"w": Route((4 * count,), torch.float32, 0, listed(region))}, bucket_bytes=16)
    saving, starts = Ranks("save", None, 60), []

    def write(spans):
        time.sleep(seconds_a_bucket)
        starts.append(spans[0].start)

    with mock.patch.object(saving, "barrier", wraps=saving.barrier) as spy:
        transfer.stream({"w": [Piece(region, torch.ones(region.sizes))]}, write, saving)
    assert starts == ([] if dist.get_rank() else list(range(0, 4 * count, 4)))
    return spy.call_count


def barriers_without_and_with_delay():
    quick = barriers(100, 0)
    with mock.patch("distgroups.sharding.transfer._PATIENCE_SECONDS", 0):
        return quick, barriers(2, 1)


def test_ranks_meet_in_the_store_only_for_a_slow_owner():
    assert ranks.same(ranks.run(2, barriers_without_and_with_delay)) == (0, 1)
