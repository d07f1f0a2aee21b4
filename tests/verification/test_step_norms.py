"""A gradient norm is that from before clipping, and an update norm is the step's, on every backend."""

import gc
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, parameters_to_vector

import distgroups as dg
from distgroups.sharding.pieces import Piece
from distgroups.verification.norms import WeightSample
from tests.support import jobs, models, ranks

CLIP = 0.05
STEPS = 2
GROUP_IDS = ["lr_x0.5", "no_decay", "default"]


def by_hand(steps=STEPS):
    """What one process has in each step."""
    model = models.tiny()
    optimizer = models.adamw(models.groups_by_hand(model))
    groups = dict(zip(GROUP_IDS, optimizer.param_groups, strict=True))
    rows = []
    for step in range(steps):
        model(models.batch(step)).backward()
        before = {title: parameters_to_vector(one["params"]) for title, one in groups.items()}
        row = {}
        for title, one in groups.items():
            row[f"lr/{title}"] = one["lr"]
            row[f"weight_norm/{title}"] = before[title].norm().item()
            row[f"grad_norm/{title}"] = parameters_to_vector([param.grad for param in one["params"]]).norm().item()
        assert clip_grad_norm_(model.parameters(), CLIP) > 2 * CLIP
        optimizer.step()
        optimizer.zero_grad()
        for title, one in groups.items():
            row[f"update_norm/{title}"] = (parameters_to_vector(one["params"]) - before[title]).norm().item()
        rows.append(row)
    return rows


def clipping_job(backend):
    config = jobs.zero_config(int(backend[4])) | {"gradient_clipping": CLIP} if backend.startswith("zero") else None
    return jobs.Job(backend, config=config)


def clipped_step(job):
    job.backward()
    job.steps += 1
    if job.is_zero:
        job.model.step()
        return
    if job.backend.startswith("fsdp1"):
        job.model.clip_grad_norm_(CLIP)
    else:
        clip_grad_norm_(job.model.parameters(), CLIP)
    job.optimizer.step()
    job.optimizer.zero_grad()


def measure(backend):
    job = clipping_job(backend)
    hooked = []
    stop = dg.before_step(job.model, job.optimizer, lambda: hooked.append(dg.group_stats(job.plan, job.model)))
    rows = [dg.group_stats(job.plan, job.model, job.optimizer, step=lambda: clipped_step(job)) for _ in range(STEPS)]
    stop()
    dist.barrier()
    return rows, hooked


def measure_each(backends):
    return {backend: measure(backend) for backend in backends}


@pytest.mark.slow
def test_every_backend_gives_the_norms_of_one_process():
    expected = by_hand()
    backends = ["ddp", "fsdp1", "fsdp1_NO_SHARD", "fsdp2", "zero0", "zero2", "zero3"]
    for backend, (rows, hooked) in ranks.same(ranks.run(2, measure_each, backends, timeout=200)).items():
        for row, in_hook, expected_row in zip(rows, hooked, expected, strict=True):
            assert row == pytest.approx(expected_row, rel=1e-4), backend
            assert in_hook == pytest.approx({key: row[key] for key in row if key.startswith(("grad", "weight"))})


def line():
    """Its gradient is its input."""
    model = nn.Linear(2, 1, bias=False)
    plan = dg.Plan(dg.Catalog.of(model), lr=0.1)
    return model, plan, torch.optim.SGD(plan.groups(model))


def twice(model):
    clip_grad_norm_(model.parameters(), 2)
    clip_grad_norm_(model.weight, 1)


@pytest.mark.parametrize(
    ("clip", "clipped_norm"),
    [
        (twice, 1),
        (lambda model: nn.utils.clip_grad_value_(model.parameters(), 1), math.sqrt(2)),
        (lambda model: clip_grad_value_(parameters=model.parameters(), clip_value=1), math.sqrt(2)),
        (lambda model: clip_grads_with_norm_(model.parameters(), 1, torch.tensor(5.0)), 1),
        (lambda model: nn.utils.clip_grads_with_norm_(model.parameters(), 1, torch.tensor(10.0)), 0.5),
        (lambda model: clip_grad_norm_(model.parameters(), math.inf), 5),
    ],
)
def test_each_way_of_clipping_shows_in_the_update_and_not_in_the_gradient(clip, clipped_norm):
    model, plan, optimizer = line()
    model(torch.tensor([3.0, 4.0])).backward()
    stats = dg.group_stats(plan, model, optimizer, step=lambda: (clip(model), optimizer.step()))
    assert stats["grad_norm/default"] == pytest.approx(5)
    assert stats["update_norm/default"] == pytest.approx(0.1 * clipped_norm, rel=1e-5)


def test_the_clip_of_a_skipped_step_is_not_held_against_the_next():
    model, plan, optimizer = line()
    norms = []
    stop = dg.before_step(model, optimizer, lambda: norms.append(dg.group_stats(plan, model)["grad_norm/default"]))
    scaler = torch.amp.GradScaler("cpu")
    for size in (math.inf, 1.0, 0.0, 10.0):
        optimizer.zero_grad()
        scaler.scale(model(size * torch.tensor([3.0, 4.0]))).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
    stop()
    assert norms == pytest.approx([5, 0, 50])


def test_a_function_that_takes_no_step_gives_no_gradient_and_no_update():
    model, plan, optimizer = line()
    stats = dg.group_stats(plan, model, optimizer, step=lambda: model(torch.ones(2)).backward())
    assert list(stats) == ["lr/default", "weight_norm/default"]


def test_a_step_needs_a_function_and_its_optimizer():
    model, plan, optimizer = line()
    with pytest.raises(dg.ConfigError, match="needs the optimizer"):
        dg.group_stats(plan, model, step=optimizer.step)
    with pytest.raises(dg.ConfigError, match="takes a function"):
        dg.group_stats(plan, model, optimizer, step=100)


def test_a_hook_that_is_never_stopped_leaves_torch_alone_once_its_optimizer_is_gone():
    gc.collect()
    original = nn.utils.clip_grad_value_
    for _ in range(3):
        model, _, optimizer = line()
        dg.before_step(model, optimizer, print)
    del optimizer
    gc.collect()
    assert nn.utils.clip_grad_value_ is original


@pytest.mark.parametrize("moved_rows", [slice(None), slice(990, 1000)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_sample_estimates_a_large_update_even_of_a_few_rows(moved_rows, is_transposed):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(1000, 2048, generator=generator)
    before = weight.clone()
    sample = WeightSample({"weight": lambda: Piece.whole(weight.T if is_transposed else weight)}, 200_000)
    weight[moved_rows] += 0.01 * torch.randn(weight[moved_rows].shape, generator=generator)
    assert sample.moved()["weight"] == pytest.approx((before.norm().item(), (weight - before).norm().item()), rel=0.05)
