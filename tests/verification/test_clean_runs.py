"""No false alarms, no side effects, and exact digests and norms, on every backend."""

import json
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import distgroups as dg
from distgroups.ranks.exchange import Exchange
from tests.support import jobs, models, ranks
from tests.support.backends import ALL, MAIN, WORLDS
from tests.support.jobs import Job


def clean(backend, bf16):
    job = Job(backend, bf16=bf16, scheduled=True)
    stats = []
    stop = dg.before_step(job.model, job.optimizer, lambda: stats.append(dg.group_stats(job.plan, job.model)))
    for _ in range(3):
        assert dg.verify(job.plan, job.model, job.optimizer).findings == ()
        assert dg.verify(job.plan, job.model, job.client).findings == ()
        job.train(1)
        stop()
    after = dg.group_stats(job.plan, job.model, job.optimizer)
    digests, weights = dg.digest(job.catalog, job.model, version=2), job.weights()
    assert models.distance(weights, Job(backend, bf16=bf16, scheduled=True).train(3).weights()) == 0
    return stats, after, digests, weights, job.module.temperature


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("backend", ALL)
def test_a_clean_run_passes_is_unchanged_and_is_measured_exactly(backend, bf16):
    results = ranks.run(WORLDS[backend], clean, backend, bf16)
    (stats,), after, digests = ranks.same([result[:3] for result in results])
    weights, temperature = results[0][3:]

    model = models.tiny()
    model(models.batch(0)).backward()
    for group_id, group in zip(["lr_x0.5", "no_decay", "default"], models.groups_by_hand(model), strict=True):
        for kind, tensors in (("weight", group["params"]), ("grad", [param.grad for param in group["params"]])):
            norm = math.hypot(*(tensor.detach().double().norm() for tensor in tensors))
            assert stats[f"{kind}_norm/{group_id}"] == pytest.approx(norm, rel=0.05 if bf16 else 1e-6)
        assert after[f"lr/{group_id}"] == pytest.approx(group["lr"] * 0.8**3)
    assert not any(key.startswith("grad_norm") for key in after)

    for name, param in model.named_parameters():
        param.data = weights[name]
    model.temperature = temperature
    assert digests == dg.digest(dg.Catalog.of(model), model, version=2)


def scaled_gradients():
    config = jobs.zero_config(2) | {"fp16": {"enabled": True, "loss_scale": 64}}
    job = Job("zero2", config=config)
    job.backward()
    return dg.group_stats(job.plan, job.model)["grad_norm/lr_x0.5"]


def test_gradient_norms_are_freed_of_the_fp16_loss_scale():
    model = models.tiny()
    model(models.batch(0)).backward()
    assert ranks.run(2, scaled_gradients)[0] == pytest.approx(float(model.embed.weight.grad.norm()), rel=0.02)


def strong_decay():
    job = Job("zero0", bf16=True, plan=lambda model: models.plan_of(model, lr=0.5))
    return dg.verify(job.plan, job.model, job.optimizer)


def test_the_step_that_stage_0_takes_while_it_starts_is_no_alarm():
    assert "settle at the first step" in str(ranks.same(ranks.run(2, strong_decay)))


def hand_placed():
    model = nn.PReLU(init=3.0 + dist.get_rank())
    return dg.group_stats(dg.Plan(dg.Catalog.of(model), lr=1), model, layout=dg.Layout(local=dg.where()))


def test_norms_count_every_ranks_local_tensors():
    assert ranks.same(ranks.run(2, hand_placed)) == {"weight_norm/default": 5}


def batch_norm():
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5))
    plan = dg.Plan(dg.Catalog.of(model), lr=0.1)
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(plan.groups(wrapped))
    wrapped(torch.randn(4, 3) + dist.get_rank()).square().sum().backward()
    optimizer.step()
    return dg.verify(plan, wrapped, optimizer), model[1].running_mean.tolist()


def test_batch_norm_statistics_may_differ_and_are_listed_as_skipped():
    reports, means = zip(*ranks.run(2, batch_norm), strict=True)
    assert means[0] != means[1]
    assert ranks.same(reports).findings == ()
    assert any("1.running_mean" in what for what in reports[0].skipped)


def subgroups():
    groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    group = groups[dist.get_rank() // 2]
    model = DistributedDataParallel(models.tiny(layers=1 + dist.get_rank() // 2), process_group=group)
    plan = models.plan_of(model)
    with pytest.raises(dg.ConfigError, match="not in the group"):
        dg.verify(plan, layout=dg.Layout(group=groups[1 - dist.get_rank() // 2]))
    with pytest.raises(dg.ConfigError, match="different models"):
        dg.group_stats(plan, model)
    assert len(dg.group_stats(plan, model, layout=dg.Layout(group=group))) == 3
    staged = dg.verify(plan, model, layout=dg.Layout(stage=dist.get_rank() // 2))
    return dg.verify(plan, model, layout=dg.Layout(group=group)).ok, staged.ok, dg.verify(plan, raise_on_error=False).ok


def test_a_process_group_or_a_stage_limits_who_is_compared():
    assert ranks.same(ranks.run(4, subgroups)) == (True, True, False)


def traffic(backend):
    sizes, run = [], Exchange.run

    def measured_run(self, message, reducer):
        sizes.append(len(json.dumps(message)))
        return run(self, message, reducer)

    Exchange.run = measured_run
    for layers in (2, 20):
        job = Job(backend, make=lambda layers=layers: models.tiny(layers=layers))
        before = dist.group.WORLD._get_sequence_number_for_group()
        dg.verify(job.plan, job.model, job.optimizer)
        assert dist.group.WORLD._get_sequence_number_for_group() == before
    return sizes


@pytest.mark.parametrize("backend", MAIN)
def test_a_clean_check_is_one_small_exchange_whatever_the_number_of_tensors(backend):
    small, large = ranks.run(2, traffic, backend)[1]
    assert small == large < 1000


def many_ranks():
    job = Job("fsdp2").train(2)
    return dg.verify(job.plan, job.model, job.optimizer).ok, job.weights()


@pytest.mark.parametrize("world", [2, 4, 8])
def test_other_world_sizes(world):
    ok, weights = ranks.run(world, many_ranks)[-1]
    assert ok
    assert models.distance(weights, models.reference(steps=2)) < 5e-6


def test_a_single_process_says_what_it_could_not_check():
    model = models.tiny()
    plan = models.plan_of(model)
    report = dg.verify(plan, model, models.adamw(plan.groups(model)))
    assert str(report) == "No findings.\nNot checked: agreement between ranks (there is only one)"
    assert "no model was given" in str(dg.verify(plan))


def on_gpus(folder):
    device = torch.device("cuda", dist.get_rank() % torch.cuda.device_count())
    torch.cuda.set_device(device)
    model = models.tiny().to(device)
    plan = models.plan_of(model)
    if dist.get_backend() == "nccl":
        model = jobs.fsdp2(model, jobs.init_device_mesh("cuda", (2,)))
    else:
        model = DistributedDataParallel(model)
    digests = dg.digest(plan, model, version=2)
    optimizer = torch.optim.AdamW(plan.groups(model), fused=True)
    model(models.batch(0).to(device)).backward()
    assert len(dg.group_stats(plan, model)) == 6
    optimizer.step()
    dg.save(plan, model, folder, optimizer)
    dg.load(plan, model, folder, optimizer)
    assert dg.verify(plan, model, optimizer).findings == ()
    assert dg.digest(plan, model, version=2) == dg.digest(plan, folder, version=2)
    return digests


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_cuda_tensors(backend, tmp_path):
    if backend == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    model = models.tiny()
    assert ranks.same(ranks.run(2, on_gpus, tmp_path, backend=backend)) == dg.digest(
        dg.Catalog.of(model), model, version=2
    )
