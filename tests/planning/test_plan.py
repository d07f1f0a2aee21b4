import os
import pickle
import subprocess
import sys

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import distgroups as dg
from distgroups import where
from tests.support import models

CATALOG = dg.Catalog.of(models.tiny())


def plan(*rules, **defaults):
    return dg.Plan(CATALOG, *rules, **{"lr": 1.0, "weight_decay": 0.1, **defaults})


@pytest.mark.parametrize(
    ("selector", "count"),
    [
        (where(), 18),
        (where("*.bias"), 8),
        (where("blocks.*.weight", "norm.*"), 8),
        (where("head.weight"), 1),
        (where(regex=r"\.(up|down)\."), 8),
        (where(role="feed_forward"), 8),
        (where(role="feed"), 0),
        (where(role="feed_forward.input", kind="weight", layer=1), 1),
        (where(component="output"), 2),
        (where(layer=range(2), ndim=1), 10),
        (where(module=nn.LayerNorm), 6),
        (where(module="Mlp"), 8),
        (where(tied=True), 1),
        (where(test=lambda entry: entry.numel == 1), 2),
        (where(role="head") & where(role="embedding"), 1),
        (where(role="head") | where(ndim=2), 6),
        (~where(role="head"), 16),
    ],
    ids=repr,
)
def test_selectors(selector, count):
    assert len(CATALOG.select(selector)) == count


@pytest.mark.parametrize("method", ["reach", "alias_mask"])
def test_a_selector_of_ones_own_may_override_either_name(method):
    members = {method: lambda self, entry: int(entry.name == "norm.bias"), "leaves": lambda self: iter(())}
    mine = type("Mine", (dg.Selector,), members)()
    made = plan((mine | where("norm.weight")).set(lr=2), (~mine).scale(lr=3))
    assert [made.options(name)["lr"] for name in ("norm.bias", "norm.weight", "head.bias")] == [2, 6, 3]
    assert mine.reach(CATALOG["norm.bias"]) == mine.alias_mask(CATALOG["norm.bias"]) == 1
    assert where(role="head").reach(CATALOG["head.weight"]) == 0b10


def test_the_last_set_wins_and_then_every_scale_multiplies():
    made = plan(
        where(ndim=1).scale(lr=2), where("norm.*").set(lr=3), where("*.bias").set(lr=5), where("norm.bias").scale(lr=7)
    )
    assert made.options("norm.bias") == {"lr": 70, "weight_decay": 0.1}
    assert made.options("norm.weight")["lr"] == 6
    assert made.explain("norm.bias").splitlines()[3:] == [
        "  lr = 70",
        "    set to 5 by where('*.bias').set(lr=5.0)",
        "    times 2 by where(ndim=1).scale(lr=2.0)",
        "    times 7 by where('norm.bias').scale(lr=7.0)",
        "  weight_decay = 0.1",
        "    0.1 by default",
    ]


def test_groups_are_fresh_dicts_with_real_values_and_names():
    model = models.tiny()
    made = plan(dg.recipes.no_decay(), where(role="embedding").scale(lr=0.1), where("*.gain").exclude())
    optimizer = torch.optim.SGD(made.groups(model))
    optimizer.param_groups[0]["lr"] = 9
    names = {"param_names": ["embed.weight"], "group_id": "lr_x0.1", "name": "lr_x0.1"}
    assert made.groups(model)[0] == {"params": [model.embed.weight], **names, "lr": 0.1, "weight_decay": 0.1}
    assert made.options("blocks.0.gain") == {}
    assert "excluded by" in made.explain("blocks.0.gain")
    assert [group["param_names"] for group in made.groups(model, where(role="head"))] == [
        ["embed.weight"],
        ["head.bias"],
    ]
    assert pickle.loads(pickle.dumps(made)).fingerprint() == made.fingerprint() != plan().fingerprint()
    with pytest.raises(AttributeError):
        made.planned_groups = ()
    with pytest.raises(AttributeError):
        made.lr = 1.0


def test_a_group_is_split_by_dtype():
    model = models.tiny()
    model.norm.bfloat16()
    assert [group["group_id"] for group in plan().groups(model)] == ["default@float32", "default@bfloat16"]


def test_semantic_ids_do_not_depend_on_the_width():
    def ids(*split_by, **sizes):
        catalog = dg.Catalog.of(models.llama(**sizes))
        by_width = where(ndim=2).scale(lr=lambda entry: 1 / entry.fan_in)
        return [
            group.id
            for group in dg.Plan(catalog, dg.recipes.no_decay(), by_width, split_by=split_by, lr=1).planned_groups
        ]

    assert (
        ids("role")
        == ids("role", hidden_size=32)
        == [
            "input.embedding.input",
            "backbone.attention.qkv",
            "backbone.attention.output",
            "backbone.feed_forward.input",
            "backbone.feed_forward.output",
            "backbone.normalization",
        ]
    )
    assert [group.id for group in plan(split_by=("component",)).planned_groups] == ["input", "backbone", "output"]
    assert [group.id for group in plan(split_by=("layer",)).planned_groups] == ["outside_layers", "layer0", "layer1"]


def test_sets_that_reach_a_tie_through_different_names_must_agree():
    embed, head = where(role="embedding").set(lr=1), where("head.*").set(lr=2)
    with pytest.raises(dg.PlanError, match=r"embed\.weight and head\.weight are one tensor"):
        plan(embed, head)
    assert plan(embed, head, where(tied=True).set(lr=3)).options("head.weight")["lr"] == 3
    assert plan(where().set(lr=1), head).options("embed.weight")["lr"] == 2
    assert plan(where(role=("embedding", "head")).scale(lr=2)).options("embed.weight")["lr"] == 2


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: plan(where("*.mpl.*").set(lr=1)), "Did you mean mlp"),
        (lambda: plan(where("bias").set(lr=1)), r"did you mean \*bias\*"),
        (lambda: plan(where(role="embeding").set(lr=1)), "Did you mean embedding"),
        (lambda: plan(where(layer=5).exclude()), "layers are: 0-1"),
        (lambda: plan(where(role="head", layer=0).exclude()), "nothing meets them all"),
        (lambda: plan(where().exclude()), "Nothing is left"),
        (lambda: plan(where(ndim=1)), "does nothing"),
        (lambda: plan(dg.recipes.no_decay), "Call the recipe"),
        (lambda: plan(where(ndim=1) and where(ndim=2)), "Combine selectors with &"),
        (lambda: plan(where().scale(eps=2)), "default: eps="),
        (lambda: plan(where().scale(betas=2), betas=(0.9, 0.9)), "cannot be scaled"),
        (lambda: plan(where().set(lr_scale=2)), "scale"),
        (lambda: plan(weight_deacy=0.1), "Did you mean weight_decay"),
        (lambda: plan(lr="3e-4"), "finite number"),
        (lambda: plan(lr=float("nan")), "finite number"),
        (lambda: plan(where().scale(lr=-1)), "zero or more"),
        (lambda: plan(split_by=("roles",)), "Did you mean role"),
        (lambda: ~where(role=("head", "normalisation")), "Did you mean normalization"),
        (lambda: where(tag=["a"]), "one name"),
        (lambda: where(regex="("), "not a regular expression"),
        (lambda: dg.Plan(CATALOG), "needs an lr"),
        (lambda: dg.Plan(models.tiny(), lr=1), "starts from a catalog"),
        (lambda: plan().groups(models.tiny(), optimizer="muon"), "labels are: none"),
    ],
)
def test_mistakes_name_their_cause(make, said):
    with pytest.raises(dg.PlanError, match=said):
        make()


@pytest.mark.filterwarnings("error::distgroups.DistgroupsWarning")
@pytest.mark.parametrize("option", ["eta", "eps1", "eps_2", "beta0", "damping", "momentum2", "weight_decouple"])
def test_another_optimizers_option_is_planned_quietly(option):
    made = plan(where("norm.*").scale(**{option: 2}), **{option: 0.25})
    assert (made.options("norm.bias")[option], made.options("head.bias")[option]) == (0.5, 0.25)


@pytest.mark.parametrize(
    ("option", "meant"), [("wd", "weight_decay"), ("epsilon", "eps"), ("momentun", "momentum"), ("LR", "lr")]
)
def test_an_option_that_may_be_a_slip_is_planned_with_a_warning(option, meant):
    with pytest.warns(dg.DistgroupsWarning, match=f"{option}.* {meant}"):
        assert plan(**{option: 0.25}).options("norm.bias")[option] == 0.25
    with pytest.warns(dg.DistgroupsWarning, match=f"{option}.* {meant}"):
        assert plan(where().set(**{option: 0.25})).options("norm.bias")[option] == 0.25


def test_rules_may_come_from_a_module_that_is_named_like_ours():
    def rules(catalog):
        return [where("norm.*").set(lr=2)]

    rules.__module__ = "distgroups_rules"
    assert plan(rules).options("norm.bias")["lr"] == 2


def test_a_dead_glob_in_a_live_rule_warns():
    with pytest.warns(dg.DistgroupsWarning, match=r"nothing matches \*\.bais"):
        plan((~where("*.gain", "*.bais")).scale(lr=2))


def test_a_rule_that_matches_only_frozen_parameters_warns():
    with pytest.warns(dg.DistgroupsWarning, match="only frozen"):
        dg.Plan(dg.Catalog.of(models.frozen()), where(layer=0).scale(lr=2), lr=1)


FROZEN = models.frozen()
leaves = st.sampled_from(
    [
        where(),
        where("*.bias"),
        where(role="head"),
        where(role="embedding"),
        where(ndim=2),
        where(layer=1),
        where(tied=True),
    ]
)
selectors = st.recursive(
    leaves,
    lambda s: st.builds(lambda a, b: a & b, s, s) | st.builds(lambda a, b: a | b, s, s) | s.map(lambda a: ~a),
    max_leaves=3,
)
values = st.dictionaries(st.sampled_from(["lr", "weight_decay"]), st.sampled_from([0.0, 0.1, 1.0, 2.0]), min_size=1)
actions = st.tuples(st.sampled_from(["set", "scale"]), values) | st.just(("exclude", {}))


@pytest.mark.filterwarnings("ignore::distgroups.DistgroupsWarning")
@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(selectors, actions), max_size=4),
    st.sets(st.sampled_from(["role", "layer"])),
    st.sampled_from([0.0, 0.1, 2.0]),
)
def test_under_any_rules_each_tensor_is_in_one_group_with_the_right_options(written, split_by, lr):
    catalog = dg.Catalog.of(FROZEN)
    written = [(selector, action) for selector, action in written if catalog.select(selector)]
    rules = [getattr(selector, action)(**options) for selector, (action, options) in written]
    try:
        made = dg.Plan(catalog, *rules, split_by=split_by, lr=1.0, weight_decay=0.1)
    except dg.PlanError as error:
        assert "one tensor" in str(error) or "Nothing is left" in str(error)
        assume(False)
    expected = {}
    for entry in catalog:
        steps = [action for selector, action in written if selector(entry)]
        if entry.trainable and all(action != "exclude" for action, _ in steps):
            expected[entry.name] = options = {"lr": 1.0, "weight_decay": 0.1}
            for action, given_options in sorted(steps, key=lambda step: step[0] == "scale"):
                options.update({k: v * (options[k] if action == "scale" else 1) for k, v in given_options.items()})
    groups = made.groups(FROZEN)
    assert sorted(name for group in groups for name in group["param_names"]) == sorted(expected)
    assert all(group["params"] for group in groups)
    assert len({group["group_id"] for group in groups}) == len(groups)
    for group in groups:
        for name in group["param_names"]:
            assert {key: group[key] for key in expected[name]} == pytest.approx(expected[name])
    swept = dg.Plan(catalog, *rules, split_by=split_by, lr=lr, weight_decay=lr)
    assert [(group.id, group.names) for group in swept.planned_groups] == [
        (group.id, group.names) for group in made.planned_groups
    ]


def seed_sensitive():
    rules = [dg.recipes.layer_decay(0.5), where(role={"head", "normalization"}).set(eps=1.0, betas=(0.1, 0.2))]
    return plan(dg.recipes.no_decay(), dg.recipes.muon(), *rules, split_by={"role", "layer"}).to_json()


@pytest.mark.slow
def test_the_plan_is_the_same_under_any_hash_seed():
    code = "from tests.planning.test_plan import seed_sensitive; print(seed_sensitive())"
    for seed in "12":
        env = {**os.environ, "PYTHONHASHSEED": seed}
        assert (
            subprocess.check_output([sys.executable, "-c", code], env=env, text=True, timeout=100).strip()
            == seed_sensitive()
        )
