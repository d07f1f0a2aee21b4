"""However `adjust_lr_fn` is given, a muP recipe's factor suits it, or the pair is refused."""

import functools

import pytest
import torch
from torch import nn

import distgroups as dg
from distgroups import recipes
from distgroups.integrations.optimizers import build_optimizer
from tests.planning.test_coordinate_checks import BASE, MATCH_RMS, NARROW, Model, UnitScaled
from tests.support import matrices, models

UP = "blocks.0.up.weight"


def plan_of(model, *rules, **options):
    return dg.Plan(dg.Catalog.of(model), *rules, lr=1.0, weight_decay=1.0, **options)


@pytest.mark.parametrize("recipe", [recipes.mup(BASE), recipes.completep(4, 1)], ids=repr)
def test_a_rule_may_give_it_anywhere_in_the_plan(recipe):
    rule = dg.where(UP).set(adjust_lr_fn=MATCH_RMS)
    for rules in ([rule, recipe, recipes.muon()], [recipes.muon(), recipe, rule]):
        plan = plan_of(Model(4 * NARROW), *rules, eps=1.0)
        found = [plan.options(name) for name in (UP, "blocks.0.down.weight")]
        assert [(one["adjust_lr_fn"], one["lr"], one["weight_decay"]) for one in found] == [
            (MATCH_RMS, 0.5, 2),
            ("original", 1, 1),
        ]
    assert f"assumed to be original by {recipe}" in plan.explain("blocks.0.down.weight")


def test_a_matrix_that_is_taken_back_from_muon_gets_adams_factor():
    plan = plan_of(Model(4 * NARROW), recipes.muon(), recipes.mup(BASE), dg.where(UP).set(optimizer="adamw"))
    assert plan.options(UP) == {"lr": 0.25, "weight_decay": 4, "optimizer": "adamw"}


def test_under_umup_muon_takes_the_same_steps_with_either():
    def trained(adjustment):
        torch.manual_seed(0)
        model = UnitScaled(16)
        split = dg.where(UP).set(split_rows=[12, 4])
        plan = dg.Plan(dg.Catalog.of(model), recipes.umup("muon"), split, lr=0.1, adjust_lr_fn=adjustment)
        model(torch.arange(8)).square().mean().backward()
        dg.WholeTensorOptimizer(plan, model, torch.optim.Muon, optimizer="muon").step()
        return model.state_dict()

    torch.testing.assert_close(trained("original"), trained(MATCH_RMS))


def test_verify_reports_a_muon_that_was_given_another_than_assumed():
    model = Model(2 * NARROW)
    plan = plan_of(model, recipes.muon(), recipes.mup(BASE))

    def codes(**options):
        muon = torch.optim.Muon(plan.groups(model, optimizer="muon"), **options)
        adamw = torch.optim.AdamW(plan.groups(model, optimizer="adamw"))
        return [finding.code for finding in dg.verify(plan, model, [muon, adamw], raise_on_error=False).findings]

    assert codes() == codes(adjust_lr_fn="original") == []
    assert len(codes(adjust_lr_fn=MATCH_RMS)) == 1


def whole(make, plan, model):
    return dg.WholeTensorOptimizer(plan, model, make, optimizer="muon")


@pytest.mark.parametrize("build", [whole, functools.partial(build_optimizer, label="muon")])
@pytest.mark.parametrize(
    ("make", "said"),
    [
        (functools.partial(torch.optim.Muon, adjust_lr_fn=MATCH_RMS), r"Plan\(\.\.\., adjust_lr_fn='match_rms_adamw'"),
        (matrices.Whitening, "knows no rule for Whitening"),
    ],
)
def test_an_optimizer_that_scales_otherwise_than_assumed_is_refused_until_the_plan_says_how(build, make, said):
    model = Model(2 * NARROW)
    rules = [recipes.muon(), recipes.mup(BASE)]
    with pytest.raises(dg.ConfigError, match=said):
        build(make, plan_of(model, *rules), model)
    optimizer = build(make, plan_of(model, *rules, adjust_lr_fn=MATCH_RMS), model)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(2**-0.5)


@pytest.mark.parametrize(
    ("model", "rules", "said"),
    [
        (Model(64), [recipes.mup(BASE), dg.where(UP).set(adjust_lr_fn="other")], "adjust_lr_fn='other'.*no rule"),
        (Model(64), [recipes.mup(BASE, "sgd")], "planned for AdamW, and would get SGD's rate"),
        (UnitScaled(8), [recipes.umup("sgd")], "planned for AdamW, and would get SGD's rate"),
        (Model(64, inner=32), [recipes.mup(BASE), dg.where(UP).set(split_rows=[16, 16])], "is split.*no rule"),
        (UnitScaled(8), [recipes.umup(), dg.where("head.*").set(optimizer="muon")], "mup_type output.*no rule"),
        (models.tiny(), [recipes.completep(2, 1), dg.where(ndim=1).set(optimizer="muon")], "shape.*no rule"),
        (
            UnitScaled(8),
            [recipes.umup(), dg.where(UP).set(split_columns=[6, 2], adjust_lr_fn="original")],
            "need different rates",
        ),
    ],
)
def test_what_has_no_known_rule_is_refused(model, rules, said):
    with pytest.raises(dg.PlanError, match=said):
        plan_of(model, recipes.muon(), *rules, eps=1.0)


def llama(width):
    return models.llama(hidden_size=width, intermediate_size=2 * width, head_dim=width // 2)


def mlp(width):
    return nn.Sequential(nn.Linear(3, width), nn.Linear(width, width), nn.Linear(width, 5))


@pytest.mark.parametrize("make", [Model, llama, mlp])
@pytest.mark.parametrize(
    ("optimizer", "others"), [("adam", []), ("adam", [recipes.muon(), recipes.no_decay()]), ("sgd", [])]
)
def test_at_the_base_width_mup_scales_nothing_and_groups_as_at_other_widths(make, optimizer, others):
    base = make(16)
    recipe = recipes.mup(dg.Catalog.of(base), optimizer)
    at_base, wide, without = plan_of(base, recipe, *others), plan_of(make(64), recipe, *others), plan_of(base, *others)
    assert [group.names for group in at_base.planned_groups] == [group.names for group in wide.planned_groups]
    for entry in at_base.catalog:
        assert without.options(entry.name).items() <= at_base.options(entry.name).items()
