"""Under each muP recipe, training moves a hidden layer's output alike at every width. Without it, it does not."""

import copy
import functools
import math

import pytest
import torch
import unit_scaling as uu
from torch import nn
from transformers.pytorch_utils import Conv1D

import distgroups as dg
from distgroups import recipes

NARROW, WIDE = 32, 256
TOKENS = torch.arange(8)
ORIGINAL, MATCH_RMS = "original", "match_rms_adamw"


class Block(nn.Module):
    def __init__(self, width, inner, linear):
        super().__init__()
        self.up, self.down = linear(width, inner), linear(inner, width)

    def forward(self, hidden):
        return self.down(self.up(hidden).tanh())


def plain_linear(fan_in, fan_out):
    layer = nn.Linear(fan_in, fan_out, bias=False)
    nn.init.normal_(layer.weight, std=fan_in**-0.5)
    return layer


def transposed_linear(fan_in, fan_out):
    layer = Conv1D(fan_out, fan_in)
    nn.init.normal_(layer.weight, std=fan_in**-0.5)
    return layer


class Model(nn.Module):
    """It does the model's half of muP, and with `branch_scale` of CompleteP."""

    def __init__(self, width, depth=2, inner=None, linear=plain_linear, branch_scale=1):
        super().__init__()
        self.embed = nn.Embedding(37, width)
        self.blocks = nn.ModuleList(Block(width, inner or width, linear) for _ in range(depth))
        self.head = nn.Linear(width, 37, bias=False)
        nn.init.normal_(self.head.weight, std=NARROW**-0.5)
        self.multiplier, self.branch_scale = NARROW / width, branch_scale

    def features(self, hidden):
        for block in self.blocks:
            hidden = hidden + self.branch_scale * block(hidden)
        return hidden

    def forward(self, tokens):
        return self.head(self.features(self.embed(tokens))) * self.multiplier


class UnitScaled(Model):
    def __init__(self, width):
        super().__init__(width, linear=uu.Linear)
        self.embed, self.head, self.multiplier = uu.Embedding(37, width), uu.LinearReadout(width, 37), 1


def first_layer(model, inputs):
    return model.blocks[0].up(inputs)


def change(make, rules, makers, measure=first_layer, lr=1e-3, **options):
    """The RMS of what two steps do to an output, for inputs that it has learned from."""
    torch.manual_seed(0)
    model = make()
    before = copy.deepcopy(model)
    plan = dg.Plan(dg.Catalog.of(model), *rules, lr=lr, weight_decay=0.0, **options)
    optimizers = [maker(plan.groups(model, optimizer=label)) for label, maker in makers.items()]
    for _ in range(2):
        model.zero_grad()
        nn.functional.cross_entropy(model(TOKENS), TOKENS + 1).backward()
        for optimizer in optimizers:
            optimizer.step()
    with torch.no_grad():
        inputs = before.embed(TOKENS)
        return (measure(model, inputs) - measure(before, inputs)).square().mean().sqrt().item()


def growth(make, rules_at, makers, **keywords):
    narrow, wide = (
        change(functools.partial(make, width), rules_at(width), makers, **keywords) for width in (NARROW, WIDE)
    )
    return wide / narrow


def is_flat(ratio):
    """The controls are off by 2.8, the root of the widths' ratio, or more."""
    return abs(math.log(ratio)) < math.log(1.35)


def is_far_from_flat(ratio):
    return abs(math.log(ratio)) > math.log(2)


def embedding(model, inputs):
    return model.embed(TOKENS)


ADAM, SGD = {None: torch.optim.AdamW}, {None: torch.optim.SGD}
MUON = {"muon": torch.optim.Muon, "adamw": torch.optim.AdamW}
BASE = dg.Catalog.of(Model(NARROW))
FAMILY = {
    "mup": (Model, lambda width: recipes.mup(BASE)),
    "completep": (Model, lambda width: recipes.completep(width / NARROW, 1)),
    "umup": (UnitScaled, lambda width: recipes.umup()),
}


@pytest.mark.parametrize("name", FAMILY)
def test_with_adam(name):
    make, recipe_at = FAMILY[name]
    assert is_flat(growth(make, lambda width: [recipe_at(width)], ADAM, eps=1e-12))
    assert is_far_from_flat(growth(make, lambda width: [], ADAM, eps=1e-12))


@pytest.mark.parametrize("measure", [first_layer, embedding])
def test_mup_with_sgd(measure):
    """SGD moves the hidden matrices rightly by itself, and the embedding too little."""
    assert is_flat(growth(Model, lambda width: [recipes.mup(BASE, "sgd")], SGD, measure=measure))
    assert is_far_from_flat(growth(Model, lambda width: [], SGD, measure=embedding))


@pytest.mark.parametrize("name", FAMILY)
@pytest.mark.parametrize("order", [1, -1], ids=["muon first", "muon last"])
@pytest.mark.parametrize("adjustment", [None, ORIGINAL, MATCH_RMS])
def test_with_muon(name, order, adjustment):
    make, recipe_at = FAMILY[name]
    options = {} if adjustment is None else {"adjust_lr_fn": adjustment}
    assert is_flat(growth(make, lambda width: [recipes.muon(), recipe_at(width)][::order], MUON, eps=1e-12, **options))


@pytest.mark.parametrize(("make", "adjustment"), [(Model, MATCH_RMS), (UnitScaled, ORIGINAL)])
def test_muon_without_a_recipe_is_not_flat(make, adjustment):
    assert is_far_from_flat(growth(make, lambda width: [recipes.muon()], MUON, adjust_lr_fn=adjustment))


def test_muon_with_adams_factor_is_not_flat():
    def rules_at(width):
        return [recipes.muon(), dg.where("blocks.*").scale(lr=NARROW / width)]

    assert is_far_from_flat(growth(Model, rules_at, MUON))


@pytest.mark.parametrize("adjustment", [ORIGINAL, MATCH_RMS])
@pytest.mark.parametrize("linear", [plain_linear, transposed_linear])
def test_mup_with_muon_where_only_the_fan_in_grows(linear, adjustment):
    make = functools.partial(Model, inner=NARROW, linear=linear)
    rules = [recipes.muon(), recipes.mup(dg.Catalog.of(make(NARROW)))]
    assert is_flat(growth(make, lambda width: rules, MUON, adjust_lr_fn=adjustment))
    assert is_far_from_flat(growth(make, lambda width: rules[:1], MUON, adjust_lr_fn=adjustment))


@pytest.mark.parametrize("makers", [ADAM, MUON], ids=["adam", "muon"])
def test_completep_moves_the_residual_stream_alike_at_every_depth(makers):
    labels = [recipes.muon()] if makers is MUON else []

    def growth_with_depth(rules_at):
        def at(depth):
            make = functools.partial(Model, NARROW, depth, branch_scale=0.5 * (depth / 2) ** -0.5)
            return change(make, [*labels, *rules_at(depth)], makers, Model.features, eps=1e-12)

        return at(32) / at(2)

    assert is_flat(growth_with_depth(lambda depth: [recipes.completep(1, depth / 2, alpha=0.5)]))
    assert is_far_from_flat(growth_with_depth(lambda depth: []))
