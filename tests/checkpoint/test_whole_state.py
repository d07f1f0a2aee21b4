"""A run that is killed and resumed ends bit for bit as one that was never stopped, and never saved."""

import os
import random
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import distgroups as dg
from tests.support import jobs, models, ranks, splits
from tests.support.backends import MAIN, WORLDS
from tests.support.runs import Holder, our_warnings

SAVED_AT, KILLED_AT, STEPS = 4, 5, 8  # an epoch has 3 steps, so the save is inside one, and another begins later


class Noisy(models.Tiny):
    """It draws from all three generators, and has a buffer that differs between ranks."""

    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.3)
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, tokens):
        x = self.drop(self.embed(tokens[:, :-1])) * (1 + random.random() / 9 + np.random.rand() / 9)
        self.seen += tokens[0, 0] / 64
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.norm(x)) * (1 + self.seen / 9)
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def noisy(seed):
    torch.manual_seed(seed)
    return Noisy()


class Training:
    def __init__(self, backend, seed=0, workers=0, **options):
        self.job = job = jobs.Job(backend, make=lambda: noisy(seed), scheduled=True, **options)
        self.ema = getattr(jobs, backend)(noisy(seed)) if backend in ("fsdp1", "fsdp2") else None
        own_seed = 100 * seed + job.share[0]
        for seed_with in (random.seed, np.random.seed, torch.manual_seed):
            seed_with(own_seed)
        with_workers = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
        self.loader = StatefulDataLoader(models.batch(job.share[0])[:6], 2, shuffle=True, **with_workers)
        self.losses = Holder(torch.empty(0))

    def checkpoints(self, root):
        job, state = self.job, {"loader": self.loader, "losses": self.losses}
        state |= {} if self.ema is None else {"ema": self.ema}
        return dg.Checkpoints(root, job.plan, job.model, job.optimizer, scheduler=job.scheduler, state=state)

    def steps(self, done=0):
        while True:
            for tokens in self.loader:
                self.step(tokens)
                done += 1
                yield done
                if done == STEPS:
                    return

    def step(self, tokens):
        job = self.job
        loss = job.model(tokens)
        if job.is_zero:
            job.model.backward(loss)
            job.model.step()
        else:
            loss.backward()
            job.optimizer.step()
            job.optimizer.zero_grad()
        job.scheduler.step()
        self.losses.value = torch.cat([self.losses.value, loss.detach()[None]])
        for average, param in zip(self.ema.parameters(), job.model.parameters(), strict=True) if self.ema else ():
            average.detach().lerp_(param.detach(), 0.1)

    def outcome(self):
        outcome = {"weights": self.job.weights(), "losses": self.losses.value, "seen": self.job.module.seen}
        if self.job.is_zero:
            engine = self.job.model
            outcome["counts"] = [engine.global_steps, engine.skipped_steps, getattr(engine.optimizer, "cur_scale", 1)]
        return outcome | ({} if self.ema is None else {"ema": jobs.whole_weights(self.ema)})


def until_killed(backend, root, saved_at=SAVED_AT, **options):
    training = Training(backend, **options)
    with training.checkpoints(root) as run:
        for step in training.steps(run.resume()):
            if step in (1, saved_at):  # the second save goes by the first one's plan
                run.save(step)
            if step == KILLED_AT:
                run.wait()
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)


def kill_a_run(backend, root, **options):
    world = WORLDS[backend]
    results = ranks.run(world, until_killed, backend, root, may_die=range(world), **options)
    assert results == [ranks.DIED] * world


def resumed_beside_unbroken(backend, root, saved_at=SAVED_AT, **options):
    resumed = Training(backend, seed=1, **options)
    with our_warnings() as said, resumed.checkpoints(root) as run:
        assert list(resumed.steps(run.resume())) == list(range(saved_at + 1, STEPS + 1))
    assert said == []
    unbroken = Training(backend, **options)
    list(unbroken.steps())
    torch.testing.assert_close(resumed.outcome(), unbroken.outcome(), rtol=0, atol=0)
    assert resumed.losses.value.isfinite().all()
    return resumed.outcome().get("counts"), resumed.losses.value.tolist()


def assert_resumes_exactly(backend, root, **options):
    kill_a_run(backend, root, **options)
    counts, losses = zip(*ranks.run(WORLDS[backend], resumed_beside_unbroken, backend, root, **options), strict=True)
    assert backend == "tp" or losses[0] != losses[-1]  # so each rank did need its own state
    return ranks.same(counts)


@pytest.mark.slow
@pytest.mark.parametrize("backend", WORLDS if os.environ.get("ALL_BACKENDS") else [*MAIN, "zero0", "hsdp", "fsdp2_tp"])
def test_killed_and_resumed_is_unbroken(backend, tmp_path):
    assert_resumes_exactly(backend, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("saved_at", "workers"), [(1, 0), (2, 1), (3, 0)])
def test_before_ddp_has_sorted_its_buckets_with_workers_and_at_the_end_of_an_epoch(saved_at, workers, tmp_path):
    assert_resumes_exactly("ddp", tmp_path, saved_at=saved_at, workers=workers)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["zero2", "zero3"])
def test_with_master_weights_and_a_loss_scale_that_moves(backend, tmp_path):
    fp16 = {"enabled": True, "initial_scale_power": 15, "loss_scale_window": 3, "hysteresis": 1}
    config = jobs.zero_config(int(backend[4])) | {"fp16": fp16}
    steps, skipped, scale = assert_resumes_exactly(backend, tmp_path, config=config)
    assert steps == STEPS > skipped > 0
    assert scale < 2**15


def resumed_on_other_ranks(backend, root):
    training = Training(backend, seed=1)
    random_before = torch.get_rng_state()
    with our_warnings() as said, training.checkpoints(root) as run:
        assert run.resume() == SAVED_AT
    assert torch.equal(torch.get_rng_state(), random_before)
    assert len(training.losses.value) == 0
    job = training.job
    assert dg.digest(job.plan, job.model, version=2) == dg.digest(job.plan, root, version=2)
    assert job.scheduler.last_epoch == SAVED_AT
    assert dg.verify(job.plan, job.model, job.optimizer).ok
    return said


@pytest.mark.slow
@pytest.mark.parametrize(("source", "target"), [("fsdp2", "fsdp2"), ("zero3", "zero2")])
def test_on_another_rank_count_it_says_what_could_not_carry_over(source, target, tmp_path):
    kill_a_run(source, tmp_path)
    (of_buffers, said), unsaid = ranks.run(2, resumed_on_other_ranks, target, tmp_path)
    assert unsaid == []
    assert "each of the 3 ranks had its own buffers" in of_buffers
    assert "saved by 3 ranks and is resumed by 2" in said
    assert all(lost in said for lost in ("state['loader']", "state['losses']", "the random state"))
    assert "ema" not in said
    assert "DeepSpeed" not in said


def halfway(backend, folder):
    job = jobs.Job(backend, scheduled=True)
    with dg.Checkpoints(folder, job.plan, job.model, job.optimizer, scheduler=job.scheduler) as run:
        job.steps = run.resume()
        for _ in range(3):
            run.save(job.train(1).steps)
    return job.weights()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "target"), [("ddp", "zero3"), ("zero2", "fsdp2_tp"), ("fsdp2_tp", "fsdp1"), ("hsdp", "zero1")]
)
def test_three_steps_here_and_three_there_match_six_in_one_process(source, target, tmp_path):
    ranks.run(WORLDS[source], halfway, source, tmp_path)
    for weights in ranks.run(4 if WORLDS[target] == 4 else 2, halfway, target, tmp_path):
        assert models.distance(weights, models.reference(steps=6, scheduled=True)) < 5e-6


def two_steps_under_each_split(folder):
    for stages, parts, wrap in [(2, 2, None), (1, 2, "fsdp2"), (4, 1, None), (1, 2, "ddp")]:
        job = splits.Split(stages, parts, wrap, seed=1)
        with dg.Checkpoints(
            folder, job.plan, job.model, job.optimizer, scheduler=job.scheduler, layout=job.layout
        ) as run:
            for step in range(done := run.resume(), done + 2):
                job.train(1)
                run.save(step + 1)


def test_a_run_of_experts_and_stages_may_change_its_split_at_each_resume(tmp_path):
    ranks.run(4, two_steps_under_each_split, tmp_path)
    found = splits.Split(seed=2)
    assert found.load(tmp_path).extra == {"step": 8}
    splits.assert_same_state(found, splits.Split(seed=1).train(8))
