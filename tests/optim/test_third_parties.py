"""Optimizers that keep state in odd places resume, and those that cannot take one tensor at a time are refused."""

import pytest
import pytorch_optimizer
import torch
import torch.distributed as dist
from torch import nn

import distgroups as dg
from tests.support import ranks


def build(make):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 9, bias=False), nn.Linear(9, 5, bias=False))
    plan = dg.Plan(dg.Catalog.of(model), lr=1e-2)
    return plan, model, dg.WholeTensorOptimizer(plan, model, make)


def train(model, optimizer, steps):
    for step in steps:
        model(torch.randn(16, 6, generator=torch.Generator().manual_seed(step))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("make", [pytorch_optimizer.MADGRAD, pytorch_optimizer.StableSPAM])
def test_state_that_belongs_to_no_parameter_is_resumed(make, tmp_path):
    plan, model, optimizer = build(make)
    train(model, optimizer, range(4))
    dg.save(plan, model, tmp_path, optimizer)
    train(model, optimizer, range(4, 8))
    plan, resumed, optimizer = build(make)
    dg.load(plan, resumed, tmp_path, optimizer)
    train(resumed, optimizer, range(4, 8))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("make", [pytorch_optimizer.LoRARite, pytorch_optimizer.Adai, pytorch_optimizer.AvaGrad])
def test_one_whose_tensors_depend_on_each_other_is_refused(make):
    with pytest.raises(dg.ConfigError, match="depends on the others"):
        build(make)


class Noisy(torch.optim.SGD):
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.data += torch.randn_like(param)


def test_the_trial_passes_a_random_one_and_leaves_the_random_state_alone():
    build(torch.optim.SGD)
    expected = torch.get_rng_state()
    with dg.watch() as watcher:
        build(Noisy)
    assert torch.equal(torch.get_rng_state(), expected)
    assert [finding.code for finding in watcher.report.findings] == ["nothing-watched"]


class Talking(torch.optim.SGD):
    def step(self):
        dist.all_reduce(self.param_groups[0]["params"][0].grad)


def refuse_talking():
    with pytest.raises(dg.ConfigError, match="exchanges tensors between ranks"):
        build(Talking)
    dist.all_reduce(total := torch.ones(1))
    return total.item()


def test_one_that_makes_its_own_collectives_is_refused():
    assert ranks.run(2, refuse_talking) == [2.0, 2.0]
