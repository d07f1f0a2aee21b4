"""Building a `WholeTensorOptimizer` grows no faster than its groups."""

import cProfile

import pytest
import torch
from torch import nn

import distgroups as dg


def calls_to_build(count, maker):
    model = nn.ParameterList(torch.zeros(2, 2) for _ in range(count))
    rates = [1 / (2 + index) for index in range(count)]
    plan = dg.Plan(dg.Catalog.of(model), [dg.where(str(index)).set(lr=lr) for index, lr in enumerate(rates)], lr=1.0)
    with cProfile.Profile() as profile:
        optimizer = dg.WholeTensorOptimizer(plan, model, maker)
    expected = maker([{"params": [(str(index), model[index])], "lr": lr} for index, lr in enumerate(rates)])
    for built, group in zip(optimizer.param_groups, expected.param_groups, strict=True):
        assert built["params"][0] is group["params"][0]
        assert built.items() >= group.items()
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("maker", [torch.optim.Muon, torch.optim.Adagrad])
def test_each_further_group_costs_as_many_calls_as_the_one_before(maker):
    add_param_group = torch.optim.Optimizer.add_param_group
    _, few, more, most = (calls_to_build(count, maker) for count in (1, 20, 60, 100))  # the first imports
    assert most - more == pytest.approx(more - few, rel=0.02)
    assert torch.optim.Optimizer.add_param_group is add_param_group
