"""What `WholeTensorOptimizer` does for the user's optimizer, and what it refuses."""

import copy
import functools
from collections import Counter

import pytest
import pytorch_optimizer
import torch

import distgroups as dg
from distgroups.optim.owners import Load, Owners, work_of
from tests.support import matrices, models


def trained(makers, steps=5, **keywords):
    model = models.tiny()
    optimizer = dg.WholeTensorOptimizer(matrices.plan_of(model), model, makers, **keywords)
    return model, train(model, optimizer, range(steps))


def train(model, optimizer, steps):
    for step in steps:
        optimizer.step(lambda step=step: model(models.batch(step)).backward())
        optimizer.zero_grad()
    return optimizer


def weights(model):
    return {name: param.detach() for name, param in model.named_parameters()}


class Rebinding(torch.optim.Optimizer):
    """It copies the weights when it is made, keeps views of them, and assigns `.data`."""

    def __init__(self, groups):
        super().__init__(groups, {})
        self.first = {param: param.detach().clone() for group in self.param_groups for param in group["params"]}

    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                self.state[param]["last"] = param.data - group["lr"] * (param.grad + param.data - self.first[param])
                param.data = self.state[param]["last"]


class Viewing(torch.optim.Optimizer):
    def __init__(self, groups):
        super().__init__(groups, {})
        self.views = {param: param.detach().view(-1) for group in self.param_groups for param in group["params"]}

    def step(self):
        for param, view in self.views.items():
            view -= 0.1 * param.grad.view(-1)


@pytest.mark.parametrize("make", [torch.optim.Muon, torch.optim.Adafactor, matrices.SOAP, Rebinding, Viewing])
def test_it_steps_bit_for_bit_as_the_optimizer_itself(make):
    makers = {"muon": make, "adamw": models.adamw}
    assert models.distance(weights(trained(makers)[0]), matrices.reference(makers)) == 0


def test_each_group_has_its_own_optimizers_defaults():
    _, optimizer = trained({"muon": torch.optim.Muon, "adamw": torch.optim.AdamW}, steps=0)
    by_label = {param_group["optimizer"]: param_group for param_group in optimizer.param_groups}
    assert (by_label["muon"]["eps"], by_label["adamw"]["eps"]) == (1e-7, 1e-8)
    assert "betas" not in by_label["muon"]
    assert "momentum" not in by_label["adamw"]
    assert optimizer.defaults["lr"] == 1e-2
    assert not {"betas", "momentum"} & optimizer.defaults.keys()


def test_whole_weights_take_no_memory_between_steps():
    given = []

    def make(groups):
        given.extend(groups[0]["params"])
        return matrices.Whitening(groups)

    trained({"muon": make, "adamw": models.adamw}, steps=2)
    stepped = given[7:]  # after the sample, and the trial's three pairs
    sizes = [param.untyped_storage().nbytes() for param in stepped]
    assert sizes == [0] * 4
    assert all(param.grad is None for param in stepped)


def test_its_state_dict_resumes_it():
    model, optimizer = trained(matrices.MAKERS, steps=3)
    saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    for model, optimizer in (trained(matrices.MAKERS, steps=0), trained(matrices.MAKERS, steps=1)):
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(copy.deepcopy(saved[1]))
        train(model, optimizer, range(3, 5))
        assert models.distance(weights(model), matrices.reference()) == 0


class ScheduleFree(torch.optim.SGD):
    def eval(self):
        pass


@pytest.mark.parametrize(
    ("makers", "keywords", "said"),
    [
        ({"muon": torch.optim.Muon}, {}, "optimizer='adamw', and there are makers only for 'muon'"),
        ({"muon": "Muon", "adamw": models.adamw}, {}, "class or a function"),
        (lambda groups: None, {}, "must return a torch.optim.Optimizer"),
        (lambda groups: torch.optim.SGD([p for one in groups for p in one["params"]]), {}, "groups of its own"),
        (torch.optim.LBFGS, {"optimizer": "muon"}, "all tensors together"),
        (ScheduleFree, {}, "between steps"),
        (matrices.MAKERS, {"elementwise": "adamw"}, "True, False or a dict"),
        (matrices.MAKERS, {"bucket_bytes": 0}, "bucket_bytes"),
    ],
)
def test_what_cannot_work_is_refused_when_it_is_built(makers, keywords, said):
    with pytest.raises(dg.ConfigError, match=said):
        trained(makers, steps=0, **keywords)


def test_the_optimizers_own_refusal_comes_when_it_is_built():
    with pytest.raises(ValueError, match="only supports 2D"):
        trained(torch.optim.Muon, steps=0)


def test_its_groups_stay_the_plans():
    _, optimizer = trained(matrices.MAKERS, steps=0)
    with pytest.raises(dg.ConfigError, match="plan's"):
        optimizer.add_param_group({"params": [torch.zeros(1, requires_grad=True)]})


def test_a_norm_over_all_gradients_is_refused_only_where_it_is_used():
    with pytest.raises(dg.ConfigError, match="max_grad_norm bounds the norm of all gradients"):
        trained(functools.partial(pytorch_optimizer.Lamb, pre_norm=True), steps=0)
    makers = {"muon": pytorch_optimizer.Lamb, "adamw": models.adamw}
    assert models.distance(weights(trained(makers)[0]), matrices.reference(makers)) == 0


def test_owners_share_work_and_state_and_hold_little_at_once():
    layer = [(64, 64), (8, 64), (8, 64), (64, 64), (224, 64), (224, 64), (64, 224)]
    loads = {f"{n}": Load(f"{n}", work_of(shape), 4 * shape[0] * shape[1]) for n, shape in enumerate(layer * 80)}
    waves = Owners(range(10, 74), bucket_bytes=4096).deal(list(loads.values()))
    assert sorted(name for wave in waves for name in wave) == sorted(loads)

    def by_owner(some_waves, field):
        totals = Counter()
        for wave in some_waves:
            for name, owner in wave.items():
                totals[owner] += getattr(loads[name], field)
        return totals.values()

    time_taken = sum(max(by_owner([wave], "work")) for wave in waves)
    assert time_taken < 1.15 * sum(load.work for load in loads.values()) / 64
    assert max(by_owner(waves, "nbytes")) < 1.15 * sum(load.nbytes for load in loads.values()) / 64
    assert max(max(by_owner([wave], "nbytes")) for wave in waves) == 4 * 224 * 64
