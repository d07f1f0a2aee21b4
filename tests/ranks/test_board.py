"""Rounds that no rank waits for."""

import random
from collections import Counter
from types import SimpleNamespace

import torch.distributed as dist

from distgroups.ranks import board, rounds, waiting
from distgroups.ranks.board import Board
from tests.support import ranks


def post(onto, message, name="round", attachments=None):
    onto.post(name, [0, 1], message, attachments or {}, lambda messages, fetch: sorted(messages.values()))


def post_around_a_restart(dead_ranks):
    board.join()
    if dist.get_rank() in dead_ranks:
        post(Board(), "dead")
    dist.barrier()
    board._JOINED.clear()  # as in new processes, on the same store
    board.join()
    dist.barrier()
    living = Board()
    if dist.get_rank() == 1:
        post(living, "living")
        assert living.collect() == []
    dist.barrier()
    if dist.get_rank() == 0:
        post(living, "living")
    dist.barrier()
    return living.collect()


@ranks.on_both_stores
def test_what_a_dead_attempt_posted_or_concluded_is_not_taken():
    for dead_ranks in ([0], [0, 1]):
        assert ranks.same(ranks.run(2, post_around_a_restart, dead_ranks)) == [["living", "living"]]


def count_keys():
    dist.barrier()
    count = dist.group.WORLD.get_group_store().num_keys()
    dist.barrier()
    return count


def noise(rank):
    return random.Random(rank).randbytes(5 << 20).hex()


def large_attachments():
    def reducer(messages, fetch):
        return [fetch(name) == noise(rank) for rank, name in messages.items()], fetch("common"), fetch("unknown")

    board.join()
    keys_before = count_keys()
    own, name = Board(), f"of{dist.get_rank()}"
    own.post("round", [0, 1], name, {name: noise(dist.get_rank()), "common": 7}, reducer)
    return own.collect(patience=30), count_keys() - keys_before


def test_attachments_of_any_size_reach_the_reducer_and_leave_nothing_behind():
    assert ranks.same(ranks.run(2, large_attachments, store="tcp")) == ([[[True, True], 7, None]], 0)


def post_alone():
    board.join()
    keys_before = count_keys()
    own = Board()
    if dist.get_rank() == 0:
        board._KEPT_SECONDS = 0
        for number in range(5):
            post(own, None, f"alone {number}", {"value": number})
    for number in range(board._KEPT_ROUNDS):
        post(own, dist.get_rank(), f"together {number}")
    dist.barrier()
    replies = own.collect()
    return replies, own.abandoned, count_keys() - keys_before


def test_old_rounds_that_a_rank_never_came_to_are_cleared():
    (replies, abandoned, keys_left), _ = ranks.run(2, post_alone, store="tcp")
    assert replies == [[0, 1], [0, 1]]
    assert abandoned == 3
    assert keys_left == 2 * 4  # the two newest of them, with an attachment each


def wait_alone_among_many(members):
    """How often it asked the store while it waited, and for how many seconds of a clock that only sleep moves."""
    counts = Counter()
    has_outcome = rounds.Round.has_outcome

    def counting(this_round):
        counts["requests"] += 1
        return has_outcome(this_round)

    rounds.Round.has_outcome = counting
    waiting.time = SimpleNamespace(
        monotonic=lambda: counts["seconds"], sleep=lambda seconds: counts.update(seconds=seconds)
    )
    own = Board()
    own.post("round", list(range(members)), None, {}, lambda messages, fetch: None)
    assert own.collect(patience=20) == []
    return counts["requests"], counts["seconds"]


def test_many_ranks_that_wait_ask_the_store_no_more_often_in_all_than_a_few():
    ((requests, seconds),) = ranks.run(1, wait_alone_among_many, 16_384)
    assert 20 <= seconds < 21
    assert 0 < requests * 16_384 / seconds <= 20_000
