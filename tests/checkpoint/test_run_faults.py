"""`Checkpoints` on real ranks loses nothing: not to a kill, a failing storage, or disks that the nodes do not share."""

import gc
import itertools
import os
import shutil
import signal
import threading
import time
import warnings

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

import distgroups as dg
from tests.checkpoint.test_saving import ALONE
from tests.support import jobs, models, ranks
from tests.support.runs import Holder, Marked, our_warnings
from tests.support.storages import ObjectStore, files_in


def sharded(root, **options):
    marked = Marked(root, jobs.fsdp2(models.tiny()), **options)
    assert marked.model.embed.weight.to_local().shape[0] < models.VOCABULARY
    return marked


def before_each_operation(call):
    def preceded(function):
        return lambda *args, **kwargs: (call(), function(*args, **kwargs))[1]

    for name in ("fsync", "replace", "unlink", "rmdir", "mkdir"):
        setattr(os, name, preceded(getattr(os, name)))


def die_at(operations, companions=()):
    counter = itertools.count()

    def count(*args):
        if next(counter) == operations:
            for process in (*companions, os.getpid()):
                os.kill(process, signal.SIGKILL)

    return count


def killed(root, victim, operations):
    """Rank 0 takes the whole job with it, as a launcher would. It outlives rank 1, and must name that."""
    marked = sharded(root, keep=1, timeout=1 if victim else 30)
    with our_warnings():
        marked.resume()
    dist.all_gather_object(processes := [None, None], os.getpid())
    die = die_at(operations, companions=[] if victim else processes[1:])
    if dist.get_rank() == victim and root.startswith("store"):
        ObjectStore.before = lambda operation, path: die() if operation in ("put", "delete") else None
    elif dist.get_rank() == victim:
        before_each_operation(die)
    try:
        marked.save(2)
    except dg.RankError as error:
        return error.ranks


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*resumed by 1", "error:Step . is taken")
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("scheme", ["", "store://"])
def test_a_rank_killed_at_any_change_leaves_the_old_step_or_the_new(scheme, victim, tmp_path):
    steps = []
    for operations in itertools.count():
        folder = tmp_path / str(operations)
        root = f"{scheme}{folder}"
        Marked(root).save(1)
        results = ranks.run(2, killed, root, victim, operations, may_die=[victim, 1], env=ALONE)
        if results[victim] != ranks.DIED:
            break
        assert victim == 0 or results[0] == (1,)
        marked = Marked(root, keep=1)
        steps.append(marked.resume())
        assert marked.save(3).run.steps() == [3]
        assert len(files_in(folder)) == 2  # the next save clears up
    assert steps == sorted(steps)
    assert set(steps) == ({1, 2} if victim == 0 else {1})


def refuse():
    raise PermissionError("403 Forbidden")


def failing(folder):
    """Each fault strikes the save of step 2, and the run goes on."""
    marked, said = sharded(f"store://{folder}", keep=1, signals=signal.SIGUSR1).save(1), []
    before = files_in(folder)
    faults = [(1, "rank-", refuse), (1, "rank-", lambda: 100), (0, "manifest", refuse), (0, "manifest", lambda: 100)]

    def step_until_it_is_known():
        while not marked.run.save_if_signalled(2):
            time.sleep(0.01)

    next_calls = [marked.run.wait, lambda: marked.run.save(3), step_until_it_is_known, marked.run.resume]
    with marked.run:
        for (rank, name, fault), next_call in zip(faults, next_calls, strict=True):

            def strike(operation, path, rank=rank, name=name, fault=fault):
                return fault() if (dist.get_rank(), operation) == (rank, "put") and name in path else None

            ObjectStore.before = strike
            marked.run.save(2)
            with pytest.raises(dg.CheckpointError, match="Older checkpoints are untouched") as caught:
                next_call()
            said.append(str(caught.value))
            dist.barrier()
            assert files_in(folder) == before
            assert marked.resume() == 1
        ObjectStore.before = lambda *args: None
        marked.save(4)
    return said


@ranks.on_both_stores
def test_a_failed_or_partial_write_is_raised_on_every_rank_at_the_next_call(tmp_path):
    said = ranks.same(ranks.run(2, failing, tmp_path))
    assert [message[:9] for message in said] == ["On rank 1"] * 2 + ["On rank 0"] * 2
    assert all("403" in message for message in said[::2])
    assert all("only 100 of" in message for message in said[1::2])
    assert Marked(tmp_path).run.steps() == [4]


def slow(folder):
    """Rank 1's write waits for training, which must use the process group alone meanwhile."""
    job, has_trained = jobs.Job("fsdp2").train(1), threading.Event()
    ObjectStore.before = lambda _, path: None if "rank-00001" not in path or has_trained.wait(30) else 0
    expected, group = dg.digest(job.plan, job.model, version=2), dist.group.WORLD
    with dg.Checkpoints(f"store://{folder}", job.plan, job.model, job.optimizer) as run:
        run.save(1)
        job.train(2)
        assert run.steps() == []
        assert dg.verify(job.plan, job.model, job.optimizer).ok
        collectives = group._get_sequence_number_for_group()
        has_trained.set()
    assert group._get_sequence_number_for_group() == collectives > 0
    assert dg.digest(job.plan, folder, version=2) == expected
    return job.weights()


@ranks.on_both_stores
def test_training_goes_on_during_a_slow_write_which_uses_no_collective(tmp_path):
    assert models.distance(ranks.run(2, slow, tmp_path)[0], models.reference(steps=3)) < 5e-6


def stuck(folder):
    marked = sharded(f"store://{folder}", keep=1, timeout=1).save(1)
    ObjectStore.before = lambda operation, path: time.sleep(3) if "rank-00001" in path and operation == "put" else None
    with pytest.raises(dg.RankError, match="rank 1 made no progress"):
        marked.save(2)
    dist.barrier()
    ObjectStore.before = lambda *args: None
    return marked.run.steps(), marked.save(3).resume()


@pytest.mark.slow
def test_a_write_that_outlasts_the_timeout_names_its_rank_and_the_run_can_go_on(tmp_path):
    assert ranks.same(ranks.run(2, stuck, tmp_path)) == ([1], 3)


def many_saves(folder):
    model = nn.Sequential(nn.Linear(256, 256, bias=False))
    marked, process, store = (
        Marked(folder, jobs.fsdp2(model), keep=2),
        psutil.Process(),
        dist.group.WORLD.get_group_store(),
    )

    def usage():
        dist.barrier()
        gc.collect()
        found = process.memory_info().rss, len(gc.get_objects()), process.num_fds(), threading.active_count()
        found += (store.num_keys(), marked.run._snapshots.buffers["weights/"]._memory.data_ptr())
        dist.barrier()
        return found

    marked.save(*range(1, 21))
    (memory, objects, *others) = usage()
    marked.save(*range(21, 121))
    (halfway_memory, *_) = usage()
    marked.save(*range(121, 221))
    (later_memory, later_objects, *later_others) = usage()
    assert later_others == others
    assert later_objects - objects < 100
    # Each save copies 400 kB, so a leak shows in both halves. In one, Python may enlarge its table of interned strings.
    assert min(halfway_memory - memory, later_memory - halfway_memory) < 2_000_000
    return marked.run.steps()


@pytest.mark.slow
def test_200_saves_use_no_more_memory_descriptors_threads_or_keys(tmp_path):
    assert ranks.same(ranks.run(2, many_saves, tmp_path, store="tcp")) == [219, 220]


def signalled(folder):
    marked = sharded(folder, signals=signal.SIGTERM)
    with marked.run as run:
        for step in range(1, 10):
            marked.mark(step)
            if (step, dist.get_rank()) == (3, 1):
                os.kill(os.getpid(), signal.SIGTERM)
            if run.save_if_signalled(step):
                break
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return step, run.steps(), sharded(folder).resume()


def test_sigterm_on_one_rank_makes_all_save_at_the_same_step(tmp_path):
    assert ranks.same(ranks.run(3, signalled, tmp_path)) == (3, [3], 3)


def ranks_that_disagree(folder):
    marked = sharded(folder, timeout=1)
    with pytest.raises(dg.RankError, match="step 1 on rank 0, step 2 on rank 1"):
        marked.save(1 + dist.get_rank())
    marked.holder.state_dict = lambda: {"value": object() if dist.get_rank() else torch.tensor(1)}
    with pytest.raises(dg.CheckpointError, match=r"On rank 1: .* without pickle"):
        marked.save(1)
    del marked.holder.state_dict
    return marked.save(1).resume()


def test_one_ranks_mistake_is_raised_on_all_and_the_run_can_go_on(tmp_path):
    assert ranks.same(ranks.run(2, ranks_that_disagree, tmp_path)) == 1


def on_own_disks(backend, folder, nodes):
    """Three steps more. `nodes` has the node of each rank."""
    job = jobs.Job(backend)
    with dg.Checkpoints(folder / nodes[dist.get_rank()], job.plan, job.model, job.optimizer, keep=1) as run:
        job.steps = run.resume()
        for _ in range(3):
            run.save(job.train(1).steps)
    return job.weights()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "nodes"), [("ddp", "aab"), ("fsdp1", "abc"), ("hsdp", "aabb"), ("zero2", "abb"), ("zero3", "aab")]
)
def test_each_node_resumes_from_its_own_disk_and_their_files_together_are_one_checkpoint(backend, nodes, tmp_path):
    for _ in range(2):
        weights = ranks.run(len(nodes), on_own_disks, backend, tmp_path, nodes)[-1]
    assert models.distance(weights, models.reference(steps=6)) < 5e-6
    for node in set(nodes):
        assert len(files_in(tmp_path / node)) == nodes.count(node) + 1
        shutil.copytree(tmp_path / node, tmp_path / "together", dirs_exist_ok=True)
    model = models.tiny(seed=1)
    plan = models.plan_of(model)
    dg.load(plan, model, tmp_path / "together", models.adamw(plan.groups(model)))
    assert models.distance(jobs.whole_weights(model), weights) == 0


def on_the_wrong_nodes(folder):
    rank = dist.get_rank()
    sharded(folder / "ab"[rank]).save(1)
    for nodes, message in (("ba", "this one lacks"), ("cb", "Other nodes have"), ("ac", "cannot be resumed")):
        with pytest.raises(dg.CheckpointError, match=message):
            sharded(folder / nodes[rank]).resume()
    return sharded(folder / "ab"[rank]).resume()


def test_ranks_on_other_nodes_are_refused_and_do_not_start_from_0(tmp_path):
    assert ranks.same(ranks.run(2, on_the_wrong_nodes, tmp_path)) == 1


def differing_replicas(folder):
    marked = Marked(folder / str(dist.get_rank()), models.tiny(seed=dist.get_rank()))
    warnings.simplefilter("ignore")
    with pytest.raises(dg.CheckpointError, match="The nodes do not share"):
        marked.run.save(1)


def test_own_disks_that_could_not_be_resumed_from_are_refused_by_the_first_save(tmp_path):
    ranks.run(2, differing_replicas, tmp_path)
    assert files_in(tmp_path) == []


def sharded_average(folder, value):
    """An EMA that is a dict of DTensors."""
    model = jobs.fsdp2(models.tiny())
    average = Holder({name: param.detach() * value for name, param in model.named_parameters()})
    with our_warnings(), dg.Checkpoints(folder, dg.Catalog.of(model), model, state={"ema": average}) as run:
        if not run.resume():
            run.save(1)
    return {name: tensor.full_tensor() / 2 for name, tensor in average.value.items()}


def test_the_dtensors_in_an_objects_state_move_to_another_rank_count(tmp_path):
    ranks.run(3, sharded_average, tmp_path, 2)
    assert models.distance(ranks.run(2, sharded_average, tmp_path, 0)[1], jobs.whole_weights(models.tiny())) == 0
