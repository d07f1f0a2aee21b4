"""Optimizer state that ranks should share, and gradients that nobody reduces."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import distgroups as dg
from tests.support import jobs, models, ranks
from tests.support.jobs import Job
from tests.verification.faults import codes_of


def summary(*args, **kwargs):
    report = dg.verify(*args, **kwargs, raise_on_error=False)
    return [(finding.code, finding.ranks) for finding in report.findings]


def damaged_state(backend):
    job = Job(backend).train(2)
    found = [summary(job.plan, job.model, job.optimizer)]
    if dist.get_rank() == 2:
        for state in job.client.state.values():
            state["step"] -= 1
    found.append(summary(job.plan, job.model, job.optimizer))

    job = Job(backend, optimizer=lambda groups: torch.optim.SGD(groups, momentum=0.9)).train(1)
    if dist.get_rank() == 0:
        job.client.state.clear()
    found.append(summary(job.plan, job.model, job.optimizer))
    return found, dg.verify(job.plan, job.model, job.optimizer, raise_on_error=False).findings[0].names


@pytest.mark.parametrize("backend", ["ddp", "fsdp1", "fsdp2", "zero2", "zero3"])
def test_state_that_one_rank_has_lost_or_stepped_less(backend):
    found, names = ranks.same(ranks.run(3, damaged_state, backend))
    assert found == [[], [("state-differs", (2,))], [("state-differs", (0,))]]
    assert "embed.weight" in names


def with_an_unused_layer():
    model = models.tiny()
    model.unused = nn.Linear(3, 3)
    return model


def rightly_without_state():
    found = []
    for wrap in (lambda model: DistributedDataParallel(model, find_unused_parameters=True), jobs.fsdp1, jobs.fsdp2):
        model = with_an_unused_layer()
        plan = models.plan_of(model)
        model = wrap(model)
        optimizer = models.adamw(plan.groups(model))
        model(models.batch(0)).backward()
        optimizer.step()
        found += summary(plan, model, optimizer)

    job = Job("ddp").train(1)
    if dist.get_rank() == 1:
        del job.optimizer.state[job.module.norm.bias]
    return found + summary(job.plan, job.model, job.optimizer, layout=dg.Layout(local=dg.where("norm.bias")))


def test_unused_and_local_tensors_need_no_state():
    assert ranks.same(ranks.run(3, rightly_without_state)) == []


def a_whole_tensor_each():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    plan = dg.Plan(dg.Catalog.of(model), lr=0.1)
    model = jobs.fsdp1(model, auto_wrap_policy=None)
    assert sorted(param.numel() for param in model.parameters()) == [0, 64]
    optimizer = models.adamw(plan.groups(model))
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    assert summary(plan, model, optimizer) == []
    if dist.get_rank() == 0:
        optimizer.state.clear()
    return summary(plan, model, optimizer)


def test_lost_state_where_ranks_have_no_tensor_in_common():
    assert ranks.same(ranks.run(2, a_whole_tensor_each)) == [("state-uneven", (0,))]


def leaving_out_the_norm(backend, model):
    if backend == "ddp":
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["norm.weight", "norm.bias"])
        return DistributedDataParallel(model)
    if backend == "fsdp1":
        return jobs.fsdp1(model, ignored_states=[model.norm])
    mesh = jobs.init_device_mesh("cpu", (2,))
    return jobs.fully_shard(model, mesh=mesh, ignored_params=set(model.norm.parameters()))


def left_out():
    found = []
    for backend in ("ddp", "fsdp1", "fsdp2"):
        model = models.tiny()
        model.norm.bias.requires_grad_(False)
        plan = models.plan_of(model)
        model = leaving_out_the_norm(backend, model)
        assert codes_of(plan, model, layout=dg.Layout(local=dg.where("norm.*"))) == []
        report = dg.verify(plan, model, raise_on_error=False)
        found += [(finding.code, finding.severity, finding.names) for finding in report.findings]
    return found


def test_trainable_tensors_that_a_wrapper_leaves_out():
    assert ranks.same(ranks.run(2, left_out)) == [("gradient-unreduced", "warning", ("norm.weight",))] * 3
