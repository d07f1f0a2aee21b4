import time

import pytest
import torch.distributed as dist

import distgroups as dg
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.heartbeat import beat
from tests.support import ranks
from tests.support.commands import free_port


def rounds():
    sums = [Ranks("test", None, 30).reduce(dist.get_rank(), lambda told: sum(told.values())) for _ in range(3)]
    dist.barrier()
    store = dist.PrefixStore(f"distgroups/{dist.get_world_size()}/test", dist.group.WORLD.get_group_store())
    assert store.check(["heartbeats"]), "these are not the attempt's keys"
    left = store.check(["0/outcome"]) or store.check(["2/messages"])
    return sums, Ranks("test", None, 30).all_reduce_sum([2**64 - 1, dist.get_rank()]), left


@ranks.on_both_stores
@pytest.mark.parametrize("world", [2, 4, 8])
def test_every_rank_gets_the_result_and_the_store_is_left_clean(world):
    total = sum(range(world))
    assert ranks.same(ranks.run(world, rounds)) == ([total] * 3, [world * (2**64 - 1), total], False)


def slow_work(slow):
    both = Ranks("test", None, 1)
    try:
        with both.fail_at_next_collective(long_running=slow):
            for _ in range(30 if dist.get_rank() == 1 else 0):
                time.sleep(0.1)
                beat()
        return both.reduce(None, len)
    except dg.RankError as error:
        return error.ranks


@pytest.mark.slow
@ranks.on_both_stores
def test_slow_work_does_not_count_as_absence():
    assert ranks.same(ranks.run(2, slow_work, True)) == 2


@pytest.mark.slow
@ranks.on_both_stores
def test_a_late_rank_hears_the_same_verdict_as_the_rest():
    assert ranks.same(ranks.run(2, slow_work, False)) == (1,)


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf"), "5"])
def test_a_timeout_is_a_positive_number(timeout):
    with pytest.raises(dg.ConfigError, match="seconds"):
        Ranks("test", None, timeout)


def host_leaves(port):
    """Meets again over TCP, where rank 0's process is the store."""
    rank = dist.get_rank()
    dist.barrier()  # or one might leave the first group while the other is still joining it
    dist.destroy_process_group()
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    assert Ranks("test", None, 30).reduce(dist.get_rank(), len) == 2
    if rank == 1:
        with pytest.raises(dg.RankError) as caught:
            Ranks("test", None, 30).reduce(dist.get_rank(), len)
        return caught.value.ranks


def test_a_host_of_the_store_that_has_exited_is_named():
    assert ranks.run(2, host_leaves, free_port(), env={"RANKS_LEAVE_ALONE": "1"})[1] == (0,)


def after_the_group_is_destroyed():
    both = Ranks("test", None, 30)
    both.barrier()
    dist.destroy_process_group()
    return both.gather(both.rank)


@ranks.on_both_stores
def test_ranks_that_have_met_can_still_talk_after_their_group_is_destroyed():
    assert ranks.same(ranks.run(2, after_the_group_is_destroyed, env={"RANKS_LEAVE_ALONE": "1"})) == {0: 0, 1: 1}


def collectives():
    three, rank = Ranks("test", None, 30), dist.get_rank()
    three.require_same("alike")
    with pytest.raises(dg.RankError, match="on ranks 0, 2 and on rank 1") as caught, three.fail_together():
        three.require_same(rank % 2)
    return three.gather([rank]), three.broadcast(f"from {rank}"), caught.value.ranks


@ranks.on_both_stores
def test_gather_broadcast_and_a_difference_that_is_raised_once():
    assert ranks.same(ranks.run(3, collectives)) == ({0: [0], 1: [1], 2: [2]}, "from 0", (1,))


def failures():
    three, rank, raised = Ranks("test", None, 30), dist.get_rank(), []

    def in_a_block():
        with three.fail_together():
            if rank == 1:
                raise dg.CheckpointError("the disk is full")

    def before_a_collective_in_the_block():
        with three.fail_together():
            three.gather(1 / (rank - 2))

    def in_the_reducer():
        three.reduce(rank, lambda values: values[7])

    def with_a_value_that_is_no_json():
        three.gather({1} if rank == 0 else 1)

    for fail in (in_a_block, before_a_collective_in_the_block, in_the_reducer, with_a_value_that_is_no_json):
        with pytest.raises(dg.DistgroupsError) as caught:
            fail()
        raised.append((type(caught.value), str(caught.value)))
    return raised, three.gather(rank)


@ranks.on_both_stores
def test_a_failure_anywhere_is_one_error_everywhere_and_the_ranks_stay_in_step():
    raised, after = ranks.same(ranks.run(3, failures))
    assert raised == [
        (dg.CheckpointError, "On rank 1: the disk is full"),
        (dg.RankError, "On rank 2: ZeroDivisionError: division by zero"),
        (dg.RankError, "KeyError: 7"),
        (dg.RankError, "On rank 0: TypeError: Object of type set is not JSON serializable"),
    ]
    assert after == {0: 0, 1: 1, 2: 2}


def store_in_use():
    store = dist.group.WORLD.get_group_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return type(store).__name__


def test_the_harness_really_changes_the_store(each_store, request):
    expected = {"file": "FileStore", "tcp": "TCPStore"}[request.node.callspec.params["each_store"]]
    assert ranks.same(ranks.run(2, store_in_use)) == expected
