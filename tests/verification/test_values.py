import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import distgroups as dg
from tests.support import jobs, models, ranks
from tests.support.backends import WORLDS
from tests.support.jobs import Job
from tests.verification.faults import codes_of, only_finding, raised


def flip_a_bit(param):
    local = param._local_tensor if isinstance(param, DTensor) else param.data
    local.view(-1).view(torch.uint8)[0] ^= 1


def one_bit(backend, name, odd):
    job = Job(backend).train(1)
    if dist.get_rank() == odd:
        flip_a_bit(job.catalog.bind(job.model)[name])
    return raised(job.plan, job.model, job.optimizer)


@pytest.mark.parametrize(
    ("backend", "name", "odd"),
    [
        ("ddp", "embed.weight", 0),
        ("fsdp1_NO_SHARD", "norm.bias", 1),
        ("fsdp1_HYBRID_SHARD", "embed.weight", 2),
        ("hsdp", "embed.weight", 3),
        ("tp", "blocks.0.mlp.down.bias", 1),
        ("tp", "norm.weight", 1),
        ("fsdp2_tp", "norm.weight", 1),
        ("zero0", "embed.weight", 2),
        ("zero1", "embed.weight", 2),
        ("zero2", "embed.weight", 1),
    ],
)
def test_one_flipped_bit_names_the_tensor_and_the_minority(backend, name, odd):
    found = only_finding(WORLDS[backend], one_bit, backend, name, odd)
    assert (found.code, found.names, found.ranks) == ("replicas-differ", (name,), (odd,))


def each_wrong_elsewhere():
    job = Job("ddp")
    if dist.get_rank() < 2:
        flip_a_bit([job.module.norm.weight, job.module.norm.bias][dist.get_rank()])
    assert dg.verify(job.plan, job.model, layout=dg.Layout(local=dg.where("norm.*"))).ok
    return raised(job.plan, job.model)


def test_the_vote_is_taken_for_each_tensor():
    found = only_finding(3, each_wrong_elsewhere)
    assert found.ranks == (0, 1)
    assert "norm.weight: rank 0 against ranks 1-2" in found.message


def ignored(backend):
    model = models.tiny()
    plan, norm = models.plan_of(model), model.norm
    if backend == "fsdp1":
        model = jobs.fsdp1(model, ignored_states=[norm])
    else:
        jobs.fully_shard(model, mesh=jobs.init_device_mesh("cpu", (3,)), ignored_params=set(norm.parameters()))
    assert sum(getattr(p, "_local_tensor", p).numel() for p in model.parameters()) < 600
    assert codes_of(plan, model) == ["gradient-unreduced"]
    if dist.get_rank() == 1:
        flip_a_bit(norm.weight)
    return raised(plan, model, ignore="gradient-unreduced")


@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2"])
def test_modules_that_fsdp_ignores_are_replicas(backend):
    found = only_finding(3, ignored, backend)
    assert (found.code, found.names, found.ranks) == ("replicas-differ", ("norm.weight",), (1,))


def before_and_after_ddp():
    model = models.tiny(seed=dist.get_rank())
    plan = models.plan_of(model)
    before = dg.verify(plan, model, raise_on_error=False)
    return [(one.code, one.severity) for one in before.findings], codes_of(plan, DistributedDataParallel(model))


def test_a_model_that_ddp_has_yet_to_broadcast_is_no_error():
    assert ranks.same(ranks.run(2, before_and_after_ddp)) == ([("replicas-differ", "warning")], [])


def stepped_without_a_wrapper():
    model = models.tiny(seed=dist.get_rank())
    plan = models.plan_of(model)
    optimizer = models.adamw(plan.groups(model))
    model(models.batch(0)).backward()
    optimizer.step()
    report = dg.verify(plan, model, optimizer, raise_on_error=False)
    return {one.severity for one in report.findings if one.code == "replicas-differ"}


def test_once_it_has_been_stepped_a_model_without_a_wrapper_must_be_equal_too():
    assert ranks.same(ranks.run(2, stepped_without_a_wrapper)) == {"error"}


def on_meta():
    with torch.device("meta"):
        model = models.tiny()
    plan = models.plan_of(model)
    jobs.fsdp2(model)
    assert dg.verify(plan, model, values=False).ok
    return raised(plan, model)


def test_parameters_still_on_meta():
    found = only_finding(2, on_meta)
    assert (found.code, found.ranks) == ("on-meta", (0, 1))
    assert {"embed.weight", "temperature"} < set(found.names)


def stale_masters(backend, bf16):
    job = Job(backend, bf16=bf16).train(1)
    weight = job.module.embed.weight
    getattr(weight, "ds_tensor", weight).data.add_(1)
    assert raised(job.plan, job.model).findings[0].code == "master-differs"  # found through the engine too
    return raised(job.plan, job.model, job.optimizer)


@pytest.mark.parametrize(
    ("backend", "bf16"),
    [("zero0", True), ("zero1", False), ("zero1_fp32_grads", True), ("zero2_robin", True), ("zero3", True)],
)
def test_weights_written_behind_deepspeeds_back(backend, bf16):
    found = only_finding(3, stale_masters, backend, bf16)
    assert (found.code, found.names, found.ranks) == ("master-differs", ("embed.weight",), (0, 1, 2))
