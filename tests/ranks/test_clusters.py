"""What a long job on many nodes meets: restarts, large messages, and ranks that are slow or stuck."""

import contextlib
import io
import os
import random
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import distgroups as dg
from distgroups.backends.libraries.torch_internals import open_ranks
from distgroups.checkpoint.saving import file_writer
from distgroups.checkpoint.storage import flushing
from distgroups.ranks import exchange, rounds, waiting
from distgroups.ranks.collectives import Ranks
from tests.support import models, ranks
from tests.support.commands import free_port, launched
from tests.support.jobs import Job


@pytest.mark.launch
def test_a_restarted_job_does_not_meet_the_dead_attempt(tmp_path):
    meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    launcher = ["torchrun", "--nproc-per-node", 2, "--max-restarts", 1, *meeting]
    text = launched(tmp_path / "log", *launcher, "tests/ranks/restarted.py")
    assert "rank 0 finished attempt 1" in text
    assert "rank 1 finished attempt 1" in text


class KilledError(BaseException):
    pass


def die_while_waiting(wait, this_round):
    raise KilledError


def after_a_death(had_met, dead, absent):
    """The `dead` ranks stop in the middle of an exchange. Then all forget everything, and the store does not."""
    rank = dist.get_rank()
    if had_met:
        Ranks("test", None, 30).barrier()
    if rank in dead:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KilledError):
            patch.setattr(waiting.Wait, "pause", die_while_waiting)
            Ranks("test", None, 30).gather("dead")
    exchange._ATTEMPTS.clear()
    dist.barrier()
    named = absent
    if absent and rank not in absent:
        with pytest.raises(dg.RankError) as caught:
            Ranks("test", None, 0.5).barrier()
        named = caught.value.ranks
    dist.barrier()
    time.sleep(0.1 if rank in dead else 0)  # so that the others first find only what the dead have left
    return named, [Ranks("test", None, 30).gather("alive") for _ in range(2)]


@ranks.on_both_stores
@pytest.mark.parametrize(
    ("had_met", "dead", "absent"), [(False, (0, 1), ()), (True, (0, 2), ()), (False, (0,), (0, 2)), (True, (1,), (1,))]
)
def test_the_dead_neither_answer_nor_count_as_present(had_met, dead, absent):
    named, gathered = ranks.same(ranks.run(3, after_a_death, had_met, dead, absent))
    assert named == absent
    assert gathered == [dict.fromkeys(range(3), "alive")] * 2


def noise(rank):
    return random.Random(rank).randbytes(9 << 20).hex()


def large_messages():
    store = dist.group.WORLD.get_group_store()
    both = Ranks("test", None, 60)
    both.barrier()
    dist.barrier()
    keys_before = store.num_keys()
    dist.barrier()
    is_whole = both.gather(noise(dist.get_rank())) == {0: noise(0), 1: noise(1)}
    dist.barrier()
    return is_whole, store.num_keys() - keys_before


@pytest.fixture
def tcp_store(monkeypatch):
    monkeypatch.setattr(ranks, "_store_kind", "tcp")


@pytest.mark.slow
def test_messages_and_replies_may_exceed_the_stores_limit_and_leave_nothing_behind(tcp_store):
    assert ranks.same(ranks.run(2, large_messages)) == (True, 0)


@pytest.mark.slow
def test_a_thousand_messages_may_add_up_to_more_than_the_stores_limit():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    members = list(range(1000))
    messages = {rank: random.Random(rank).randbytes([1_000, 10_000, 40_000][rank % 3]).hex() for rank in members}
    for rank in members:
        one_round = rounds.Round(store, members, rank)
        one_round.send(messages[rank], lambda received: received == messages)
    assert one_round.outcome() == (True, [])
    assert max(len(store.get(f"messages/{number}")) for number in range(8)) < 8 << 20


def many_tensors(folder, count):
    layers = torch.arange(float(count)).view(-1, 50, 1)
    model = torch.nn.ModuleList(torch.nn.ParameterList(expert.clone() for expert in layer) for layer in layers)
    plan = dg.Plan(dg.Catalog.of(model), lr=0.1)
    optimizer = torch.optim.SGD(plan.groups(model), momentum=0.9)
    for param in model.parameters():
        optimizer.state[param]["momentum_buffer"] = -param.detach()
    dg.save(plan, model, folder, optimizer)

    optimizer.state.clear()
    for param in model.parameters():
        param.data.fill_(dist.get_rank())
    report = dg.verify(plan, model, raise_on_error=False)
    dg.load(plan, model, folder, optimizer)
    assert torch.equal(torch.cat(list(model.parameters())), torch.arange(float(count)))
    moments = [optimizer.state[param]["momentum_buffer"] for param in model.parameters()]
    assert torch.equal(torch.cat(moments), -torch.arange(float(count)))
    return [(found.code, len(found.names)) for found in report.findings]


@pytest.mark.slow
def test_fifty_thousand_tensors_are_saved_loaded_and_found_to_differ(tcp_store, tmp_path):
    assert ranks.same(ranks.run(2, many_tensors, tmp_path, 50_000, timeout=280)) == [("replicas-differ", 50_000)]


def default_timeouts():
    process_groups = [None, dist.new_group(timeout=timedelta(seconds=77))]
    return [open_ranks("test", one, None).timeout for one in process_groups], open_ranks("test", None, 3).timeout


def test_the_default_timeout_is_the_process_groups():
    assert ranks.same(ranks.run(2, default_timeouts)) == ([60, 77], 3)


def late_twice():
    waiting.NOTICE_SECONDS = 0.2
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        for _ in range(2):  # at the roll call, and in an exchange
            dist.barrier()
            time.sleep(1.6 if dist.get_rank() == 2 else 0)
            Ranks("test", None, 2.4).barrier()
    return printed.getvalue().splitlines()


@pytest.mark.slow
def test_one_rank_says_once_whom_the_others_wait_for():
    lines = [line for its_lines in ranks.run(3, late_twice) for line in its_lines]
    assert len(lines) == 2
    assert all("test has been waiting for rank 2 for" in line for line in lines)


def slowly(function, seconds):
    def delayed(*args):
        time.sleep(seconds)
        return function(*args)

    return delayed


def save_with_a_slow_rank(folder, trouble):
    job = Job("fsdp2")
    dg.verify(job.plan)
    if dist.get_rank() == 1 and trouble == "stuck":
        file_writer.host_memory = slowly(file_writer.host_memory, 1000)
        threading.Timer(3.5, os._exit, [1]).start()
    if dist.get_rank() == 1 and trouble == "slow flushes":
        flushing._FLUSH_BYTES = 1
        os.fsync = slowly(os.fsync, 0.4)
    try:
        dg.save(job.plan, job.model, folder, max_file_bytes=3000, timeout=1)
    except dg.DistgroupsError as error:
        return str(error)
    return "saved"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "expected"),
    [("stuck", "rank 1 made no progress in distgroups.save"), ("slow flushes", "saved")],
)
def test_only_progress_extends_the_wait(trouble, expected, tmp_path):
    results = ranks.run(2, save_with_a_slow_rank, tmp_path, trouble, may_die=[1], env={"RANKS_LEAVE_ALONE": "1"})
    assert expected in results[0]
    assert results[1] == (ranks.DIED if trouble == "stuck" else results[0])


def as_if_over_mpi():
    dist.get_backend = lambda process_group=None: "mpi"  # torch's wheels are built without it
    with pytest.raises(dg.BackendError, match="MPI backend has none"):
        dg.verify(models.plan_of(models.tiny()))


def test_the_mpi_backend_is_refused():
    ranks.run(2, as_if_over_mpi)


def callback_alone():
    callback = dg.lightning_callback(models.plan_of(models.tiny()), timeout=0.3)
    if dist.get_rank() == 0:
        with pytest.raises(dg.VerificationError, match=r"within 0\.3 s"):
            callback.setup(None, None, "fit")


def test_a_callback_waits_as_long_as_it_is_told():
    ranks.run(2, callback_alone)
