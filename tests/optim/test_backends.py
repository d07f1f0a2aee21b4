"""`WholeTensorOptimizer` trains as one process does, on every backend."""

import math
from itertools import chain
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor.parallel import SequenceParallel

import distgroups as dg
from distgroups.rehearsal.exact_muon import ExactMuon
from tests.support import jobs, matrices, models, ranks
from tests.support.backends import WORLDS
from tests.support.jobs import Job

HIDDEN = [f"blocks.{layer}.mlp.{side}.weight" for layer in range(2) for side in ("up", "down")]
QUICK = ("fsdp2", "zero3")
# With each, how far it may end from one process. Muon's bfloat16 turns rounding in a gradient into 0.4% of an update.
REAL = {
    "muon": ({"muon": torch.optim.Muon, "adamw": models.adamw}, 1e-3),
    "exact muon": ({"muon": ExactMuon, "adamw": models.adamw}, 1e-5),
    "adafactor": (dict.fromkeys(["muon", "adamw"], torch.optim.Adafactor), 1e-5),
    "shampoo": (dict.fromkeys(["muon", "adamw"], matrices.SHAMPOO), 1e-5),
}


def names_with_sides(job):
    """Whose preconditioners this rank holds, read from the optimizer's state as torch shows it."""
    found = []
    for tensor, state in job.client.state.items():
        found += [name for name in HIDDEN if "sides" in state.get(name, {})]
        if "sides" in state:
            found += [name for name, param in job.catalog.bind(job.model).items() if param is tensor]
    return found


def train(backend):
    job = Job(backend, scheduled=True, accumulation=2, **matrices.whole(bucket_bytes=500))
    assert dg.verify(job.plan, job.model, job.optimizer).findings == ()
    owners = job.client.owners()
    job.train(5)
    assert dg.verify(job.plan, job.model, job.optimizer).findings == ()
    assert job.client.owners() == owners
    assert sorted(names_with_sides(job)) == sorted(name for name in HIDDEN if owners[name] == dist.get_rank())
    weights = {"whitening": job.weights()}
    if backend in ("ddp", "fsdp1", "fsdp2", "hsdp", "fsdp2_tp", "zero0", "zero1", "zero2", "zero3"):
        weights["frozen"] = Job(backend, make=models.frozen, **matrices.whole()).train(5).weights()
        weights |= {
            name: Job(backend, **matrices.whole(makers)).train(5).weights() for name, (makers, _) in REAL.items()
        }
    return owners, weights


@pytest.fixture(scope="module")
def expected():
    found = {name: (matrices.reference(makers), tolerance) for name, (makers, tolerance) in REAL.items()}
    found["whitening"] = (matrices.reference(scheduled=True), 1e-5)
    found["frozen"] = (matrices.reference(make=models.frozen), 1e-5)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend",
    [
        pytest.param(backend, marks=() if backend in QUICK else pytest.mark.slow)
        for backend in WORLDS
        if backend not in ("zero1_fp32_grads", "fsdp1__HYBRID_SHARD_ZERO2")
    ],
)
def test_it_trains_as_one_process_does_and_keeps_each_state_on_one_rank(backend, expected):
    results = ranks.run(WORLDS[backend], train, backend)
    owners = ranks.same([owners for owners, _ in results])
    assert sorted(owners) == sorted(HIDDEN)
    assert set(owners.values()) == set(range(WORLDS[backend]))
    for _, trained in results:
        for name, weights in trained.items():
            reference, tolerance = expected[name]
            assert models.distance(weights, reference) < tolerance, name


def half_precision(backend):
    """The weights that one process would make of this job's own gradients, and its master weights."""
    job = Job(backend, bf16=True, **matrices.whole())
    model = models.tiny().bfloat16().float()
    by_hand = matrices.ByHand(model)
    for _ in range(3):
        job.backward()
        for param, theirs in zip(model.parameters(), job.module.parameters(), strict=True):
            gradient = theirs.grad if backend == "zero0" else deepspeed.utils.safe_get_full_grad(theirs)
            param.grad = gradient.float().clone()
        for optimizer in by_hand.optimizers:
            optimizer.step()
        job.model.step()
        job.steps += 1
    assert dg.verify(job.plan, job.model, job.optimizer).findings == ()
    if backend == "zero0":
        masters = dict(zip(map(id, chain(*job.optimizer.fp16_groups)), chain(*job.optimizer.fp32_groups), strict=True))
        found = {name: masters[id(param)].detach() for name, param in job.module.named_parameters()}
    else:
        found = {name: deepspeed.utils.safe_get_full_fp32_param(p) for name, p in job.module.named_parameters()}
    assert {param.dtype for param in job.module.parameters()} == {torch.bfloat16}
    return models.distance(found, {name: param.detach() for name, param in model.named_parameters()})


def each_in_half_precision():
    return [half_precision(backend) for backend in ("zero0", "zero1_fp32_grads", "zero2", "zero3")]


@pytest.mark.slow
def test_under_zero_it_steps_the_master_weights():
    for distances in ranks.run(3, each_in_half_precision):
        assert max(distances) < 1e-6, distances


def built_before_wrapping(wrap):
    model = models.tiny()
    plan = matrices.plan_of(model)
    optimizer = dg.WholeTensorOptimizer(plan, model, matrices.MAKERS)
    dg.verify(plan, model, optimizer)
    wrapped = wrap(model)
    for step in range(5):
        wrapped(models.batch(step).chunk(3)[dist.get_rank()]).backward()
        if wrap is jobs.fsdp1:
            wrapped.clip_grad_norm_(0.05)
        else:
            nn.utils.clip_grad_norm_(wrapped.parameters(), 0.05)
        optimizer.step()
        optimizer.zero_grad()
    assert set(optimizer.owners().values()) == {0, 1, 2}
    return jobs.whole_weights(wrapped)


def clipped_under_zero():
    config = jobs.zero_config(2) | {"gradient_clipping": 0.05}
    return Job("zero2", config=config, **matrices.whole()).train(5).weights()


def too_early_for_fsdp2():
    model = models.tiny()
    plan = matrices.plan_of(model)
    optimizer = dg.WholeTensorOptimizer(plan, model, matrices.MAKERS)
    jobs.fsdp2(model)
    assert "optimizer-stale" in [one.code for one in dg.verify(plan, model, optimizer, raise_on_error=False).findings]
    with pytest.raises(dg.BackendError, match="Build it after FSDP2"):
        optimizer.step()


def orders_and_clipping():
    too_early_for_fsdp2()
    return [*map(built_before_wrapping, (jobs.fsdp1, jobs.DistributedDataParallel)), clipped_under_zero()]


@pytest.mark.slow
def test_it_is_built_either_side_of_ddp_and_fsdp1_and_sees_clipped_gradients():
    reference = matrices.ByHand(models.tiny()).train(5, clip=0.05)
    for trained in ranks.run(3, orders_and_clipping):
        assert all(models.distance(weights, reference) < 1e-5 for weights in trained)


def scaled_by_torch(backend):
    """One rank's loss overflows once. All must skip that step, and then take it again."""
    job = Job(backend, **matrices.whole())
    scaler = (ShardedGradScaler if backend == "fsdp1" else torch.amp.GradScaler)("cpu", init_scale=1024.0)
    for step, overflows in [(0, False), (1, True), (1, False), (2, False)]:
        loss = job.model(models.batch(step).chunk(3)[dist.get_rank()])
        scaler.scale(loss * math.inf if overflows and dist.get_rank() == 1 else loss).backward()
        scaler.step(job.optimizer)
        scaler.update()
        job.optimizer.zero_grad()
    assert scaler.get_scale() == 512
    return job.weights()


def scaled_by_deepspeed(backend):
    """How far the first steps in fp16 are from those in fp32, as a share of their length."""
    config = jobs.zero_config(int(backend[4])) | {"fp16": {"enabled": True, "initial_scale_power": 8}}
    job = Job(backend, config=config, **matrices.whole()).train(2)
    before, after = dict(models.tiny().named_parameters()), matrices.reference(steps=2)
    weights = job.weights()
    assert {weight.dtype for weight in weights.values()} == {torch.float16}
    assert job.model.skipped_steps == 0
    return max(float((weights[name] - after[name]).norm() / (after[name] - before[name]).norm()) for name in HIDDEN)


def with_loss_scales():
    by_torch = [scaled_by_torch(backend) for backend in ("ddp", "fsdp1", "fsdp2")]
    # Not stage 0: with any optimizer, DeepSpeed 0.20.3 there divides by a scale that it never multiplied the loss by.
    return by_torch, [scaled_by_deepspeed(backend) for backend in ("zero2", "zero3")]


@pytest.mark.slow
def test_a_loss_scale_is_taken_out_and_an_overflow_skips_the_step():
    for by_torch, by_deepspeed in ranks.run(3, with_loss_scales):
        assert all(models.distance(weights, matrices.reference(steps=3)) < 1e-5 for weights in by_torch)
        assert max(by_deepspeed) < 0.05, by_deepspeed  # a scale that was left in would drown the damping


def with_partial_gradients():
    """Under sequence parallelism a norm's gradient has no value until the ranks' parts are summed."""
    mesh = jobs.init_device_mesh("cpu", (2,))
    tokens = torch.randn(3, 4, 6, generator=torch.Generator().manual_seed(0))
    alone, model = nn.Sequential(nn.LayerNorm(6)), nn.Sequential(nn.LayerNorm(6))
    plan = dg.Plan(dg.Catalog.of(model), lr=0.1)
    jobs.parallelize_module(model, mesh, {"0": SequenceParallel(use_local_output=True)})
    optimizers = [
        torch.optim.Adafactor(alone.parameters(), lr=0.1),
        dg.WholeTensorOptimizer(plan, model, torch.optim.Adafactor),
    ]
    for _ in range(3):
        alone(tokens).sin().sum().backward()
        model(tokens.chunk(2, dim=1)[dist.get_rank()]).sin().sum().backward()
        assert model[0].weight.grad.placements[0].is_partial()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return models.distance(jobs.whole_weights(model), jobs.whole_weights(alone))


@pytest.mark.slow
def test_a_partial_gradient_is_summed_first():
    assert max(ranks.run(2, with_partial_gradients)) < 1e-6


class Branching(models.Tiny):
    """Its second block is used in odd steps only."""

    def forward(self, tokens, step):
        x = self.embed(tokens)
        for block in self.blocks[: 1 + step % 2]:
            x = block(x)
        return self.head(self.norm(x)).square().mean()


def branching():
    torch.manual_seed(0)
    return Branching()


def unused_and_changed(backend):
    job = Job(backend, make=branching, **matrices.whole())
    for step in range(4):
        job.model(models.batch(step).chunk(3)[dist.get_rank()], step).backward()
        job.optimizer.step()
        job.optimizer.zero_grad()
        for param in job.module.parameters():
            param.data.mul_(0.9)
    return job.weights()


def both_fsdps():
    return [unused_and_changed(backend) for backend in ("fsdp1", "fsdp2")]


@pytest.mark.slow
def test_a_tensor_without_a_gradient_rests_and_a_write_between_steps_stays():
    model = branching()
    by_hand = matrices.ByHand(model)
    for step in range(4):
        by_hand.train(1, lambda model, _, step=step: model(models.batch(step), step))
        for param in model.parameters():
            param.data.mul_(0.9)
    for trained in ranks.run(3, both_fsdps):
        assert all(models.distance(weights, jobs.whole_weights(model)) < 1e-5 for weights in trained)


def collectives_in_a_step(layers, makers=matrices.MAKERS, **keywords):
    job = Job("fsdp2", make=lambda: models.tiny(layers=layers), **matrices.whole(makers, **keywords)).train(1)
    job.backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        job.optimizer.step()
    return sum(event.name.startswith("c10d::") for event in profile.events())


def traffic():
    class Unknown(torch.optim.SGD):
        pass

    counts = [collectives_in_a_step(2), collectives_in_a_step(12)]
    counts.append(collectives_in_a_step(2, torch.optim.AdamW))
    counts += [collectives_in_a_step(2, Unknown), collectives_in_a_step(2, Unknown, elementwise=True)]
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        job = Job("fsdp2", make=lambda: models.tiny(layers=12), **matrices.whole(bucket_bytes=512)).train(1)
        spy.reset_mock()
        job.train(1)
    return counts, max(buffer.nbytes for call in spy.call_args_list for buffer in call.args[:2])


@pytest.mark.slow
def test_collectives_follow_the_bytes_and_an_elementwise_optimizer_needs_none():
    for counts, largest_buffer in ranks.run(2, traffic):
        assert counts == [3, 3, 0, 3, 0]  # which have gradients, there, and back
        assert 0 < largest_buffer <= 512


def two_jobs_side_by_side():
    """Like pipeline stages: each pair of ranks has its own model, with the same names, and its own number of steps."""
    pair = dist.get_rank() // 2
    mesh = jobs.init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "shard"))["shard"]
    model = models.tiny(seed=pair, layers=2 + pair)
    plan = matrices.plan_of(model)
    optimizer = dg.WholeTensorOptimizer(plan, jobs.fsdp2(model, mesh), matrices.MAKERS)
    for step in range(2 + pair):
        model(models.batch(step).chunk(2)[dist.get_rank() % 2]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert set(optimizer.owners().values()) == {2 * pair, 2 * pair + 1}
    reference = matrices.reference(make=lambda: models.tiny(seed=pair, layers=2 + pair), steps=2 + pair)
    return models.distance(jobs.whole_weights(model), reference), unwrapped_and_different()


def unwrapped_and_different():
    """No wrapper says that these are copies, as with hand-placed experts."""
    model = models.tiny(seed=dist.get_rank())
    optimizer = dg.WholeTensorOptimizer(matrices.plan_of(model), model, matrices.MAKERS)
    model(models.batch(0)).backward()
    optimizer.step()
    reference = matrices.reference(make=lambda: models.tiny(seed=dist.get_rank()), steps=1)
    return models.distance(jobs.whole_weights(model), reference)


@pytest.mark.slow
def test_tensors_that_share_only_a_name_are_stepped_apart():
    assert all(max(distances) < 1e-5 for distances in ranks.run(4, two_jobs_side_by_side))


def watched(backend):
    job = Job(backend, **matrices.whole()).train(1)
    seen = []
    dg.before_step(job.model, job.optimizer, lambda: seen.append(dg.group_stats(job.plan, job.model, job.optimizer)))
    job.train(1)
    for state in job.client.state.values():
        if "sides" in (fields := state.get(HIDDEN[0], state)):
            fields["sides"][1][0, 0] = math.nan
    report = dg.verify(job.plan, job.model, job.optimizer, raise_on_error=False)
    unsuited = Job(backend, **matrices.whole(torch.optim.Adafactor, elementwise=True))
    codes = [
        one.code for one in dg.verify(job.catalog, unsuited.model, unsuited.optimizer, raise_on_error=False).findings
    ]
    return seen, [(one.code, HIDDEN[0] in one.names, "sides/1" in one.message) for one in report.findings], codes


def watched_on_flat_shards():
    return [watched(backend) for backend in ("fsdp1", "zero2")]


@pytest.mark.slow
def test_group_stats_and_verify_see_through_it():
    model = models.tiny()
    matrices.ByHand(model).train(1)
    model(models.batch(1)).backward()
    norm = math.hypot(*(float(model.get_parameter(name).grad.norm()) for name in HIDDEN))
    for (stats,), findings, codes in ranks.same(ranks.run(3, watched_on_flat_shards)):
        assert stats["grad_norm/muon"] == pytest.approx(norm, rel=1e-4)
        assert stats["lr/muon"] == 1e-2
        assert findings == [("not-finite", True, True)]
        assert codes == ["optimizer-unsuited"]
