import functools
import itertools
from dataclasses import replace

import pytest
import torch
import unit_scaling as uu
from torch import nn

import distgroups as dg
from distgroups import recipes, where
from tests.support import models, ranks
from tests.support.jobs import Job


def plan(model, *rules, **defaults):
    return dg.Plan(dg.Catalog.of(model), *rules, **{"lr": 1.0, "weight_decay": 0.1, **defaults})


def option(made, key):
    return {entry.name: made.options(entry.name).get(key) for entry in made.catalog}


class Declaring(models.Mlp):
    def no_weight_decay(self):
        return {"up.*"}

    def parameter_rules(self):
        return [where("down.*").scale(lr=3), where("up.bias").exclude()]


def declaring():
    model = models.tiny()
    model.blocks[1].mlp = Declaring()
    model.blocks[0].mlp.up.weight._no_weight_decay = True
    model.blocks[0].mlp.down.weight._optim = {"lr": 0.25, "weight_decay": 0.0}
    model.blocks[0].gain = nn.Parameter(torch.ones(1, 1, 10))
    return model


def test_no_decay_exempts_vectors_and_what_the_model_declares():
    def decayed(**kwargs):
        return [
            name
            for name, decay in option(plan(declaring(), recipes.no_decay(**kwargs)), "weight_decay").items()
            if decay
        ]

    assert decayed() == ["embed.weight", "blocks.0.mlp.down.weight", "blocks.1.mlp.down.weight"]
    assert decayed(embeddings=True) == decayed()[1:]
    assert plan(nn.Linear(5, 1), recipes.no_decay()).options("weight")["weight_decay"] == 0.1


def test_from_model_adds_to_the_users_rules_and_survives_json():
    catalog = dg.Catalog.from_json(dg.Catalog.of(declaring()).to_json())
    rates = option(dg.Plan(catalog, recipes.from_model(), where("*.down.*").scale(lr=2), lr=1), "lr")
    assert {name: lr for name, lr in rates.items() if lr != 1} == {
        "blocks.0.mlp.down.weight": 0.5,
        "blocks.0.mlp.down.bias": 2,
        "blocks.1.mlp.up.bias": None,
        "blocks.1.mlp.down.weight": 6,
        "blocks.1.mlp.down.bias": 6,
    }
    assert len(plan(models.tiny(), recipes.from_model()).planned_groups) == 1


def test_from_groups_reproduces_one_list_and_intersects_several():
    model = models.tiny()
    moved = plan(model, recipes.from_groups(model, models.groups_by_hand(model)))
    for key in ("lr", "weight_decay"):
        assert option(moved, key) == option(models.plan_of(model), key)
    first = [{"params": model.blocks.parameters(), "lr": 2.0, "eps": 1.0, "name": "blocks"}]
    second = [{"params": [*model.blocks[1].named_parameters(), ("b", model.norm.bias)], "lr": 3.0}]
    made = plan(model, recipes.from_groups(model, first, second, rest="exclude"))
    assert [(g.options["lr"], g.options.get("eps"), len(g.names)) for g in made.planned_groups] == [
        (2, 1, 7),
        (3, 1, 7),
        (3, None, 1),
    ]
    with pytest.raises(dg.PlanError, match=r'in no group.*rest="exclude"'):
        plan(model, recipes.from_groups(model, second))


def test_layer_decay_counts_down_from_the_head():
    rates = option(plan(models.tiny(), recipes.layer_decay(0.5, min_scale=0.2)), "lr")
    names = ["embed.weight", "blocks.0.gain", "blocks.1.norm.bias", "norm.weight", "head.bias"]
    assert [rates[name] for name in names] == [0.2, 0.25, 0.5, 0.5, 1]


@pytest.mark.parametrize(
    ("optimizer", "oracle", "kwargs"),
    [
        ("adam", uu.optim.AdamW, {}),
        ("sgd", uu.optim.SGD, {}),
        ("sgd", uu.optim.SGD, {"readout_constraint": "to_output_scale"}),
    ],
)
@pytest.mark.parametrize("independent", [True, False])
def test_umup_agrees_with_unit_scaling_in_a_handful_of_groups(optimizer, oracle, kwargs, independent):
    model = uu.TransformerDecoder(hidden_size=16, vocab_size=37, layers=6, heads=2)
    theirs = oracle(
        model.parameters(), lr=0.5, weight_decay=0.01, independent_weight_decay=independent, **kwargs
    ).param_groups
    ours = plan(model, recipes.umup(optimizer, independent, **kwargs), lr=0.5, weight_decay=0.01).groups(model)
    found = {id(param): group for group in ours for param in group["params"]}
    assert len(ours) <= 5 < 30 < len(theirs) == len(found)
    for group in theirs:
        for key in ("lr", "weight_decay"):
            assert found[id(group["params"][0])][key] == pytest.approx(group[key], rel=1e-12)


def test_mup_scales_by_which_dimensions_are_widths():
    from transformers.pytorch_utils import Conv1D

    def make(a, b):
        return nn.Sequential(nn.Linear(3, a), nn.Linear(a, b), Conv1D(a, b), nn.Linear(a, 5))

    def rates(*args, **kwargs):
        made = plan(make(8, 32), recipes.mup(dg.Catalog.of(make(4, 4)), *args, **kwargs), weight_decay=1.0)
        return [tuple(made.options(name).values()) for name in ("0.weight", "1.weight", "1.bias", "2.weight", "3.bias")]

    assert rates() == [(1, 1), (1 / 2, 2), (1, 1), (1 / 8, 8), (1, 1)]
    assert rates("sgd") == [(2, 1 / 2), (4, 1 / 4), (8, 1 / 8), (1 / 4, 4), (1, 1)]
    assert rates(scale_decay=False)[1] == (1 / 2, 1)


def test_completep_follows_its_table():
    made = plan(models.tiny(), recipes.completep(2, 16, alpha=0.5), eps=1.0)
    assert made.options("blocks.0.mlp.up.weight") == {"lr": 1 / 8, "weight_decay": 0.2, "eps": 1 / 8}
    assert made.options("blocks.0.norm.weight") == {"lr": 1 / 4, "weight_decay": 0.1, "eps": 1 / 8}
    assert made.options("embed.weight") == made.options("norm.bias") == {"lr": 1, "weight_decay": 0.1, "eps": 1}


def test_completep_takes_a_padded_gain_for_a_vector():
    assert plan(declaring(), recipes.completep(4, 1), eps=1.0).options("blocks.0.gain")["lr"] == 1


def test_lora_plus_with_ratio_1_is_plain_lora():
    assert plan(models.lora(), recipes.lora_plus(1)).fingerprint() == plan(models.lora()).fingerprint()


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: plan(models.tiny(), recipes.lora_plus(2)), "after applying PEFT"),
        (lambda: plan(models.tiny(), recipes.umup()), r"embed\.weight.*no mup_type"),
        (lambda: plan(models.tiny(), recipes.umup(allow_untagged=True)), "no trainable tensors with"),
        (lambda: plan(models.Mlp(), recipes.layer_decay(0.9)), "no repeated blocks"),
        (lambda: plan(models.Mlp(), recipes.completep(2, 2), eps=1.0), "no trainable repeated blocks"),
        (lambda: plan(nn.LayerNorm(3), recipes.muon()), "no trainable hidden"),
        (lambda: plan(models.tiny(), recipes.mup(dg.Catalog.of(models.tiny(layers=1)))), r"blocks\.1.*no counterpart"),
        (lambda: recipes.from_groups(models.tiny(), [{"params": [torch.ones(1)]}]), "not parameters of this model"),
        (lambda: recipes.layer_decay(0), "above zero"),
    ],
)
def test_a_recipe_that_cannot_act_says_why(make, said):
    with pytest.raises(dg.PlanError, match=said):
        make()


def with_mup_tags(model):
    for name, param in model.named_parameters():
        param.mup_type = "weight" if param.ndim == 2 else "bias"
        param.mup_scaling_depth = 4 if "blocks" in name else None
    return model


def test_recipes_compose_in_any_combination():
    """`muon()` changes what the muP family does, and has tests of its own."""
    model = with_mup_tags(models.lora())
    for name, param in model.named_parameters():
        param.requires_grad_(True)
        if name.endswith("gain"):
            param._optim = {"eps": 0.5}
    base = dg.Catalog.of(model)
    base = dg.Catalog(tuple(e if "lora_A" not in e.name else replace(e, shape=(1, 5), fan_in=5) for e in base))
    everything = [
        recipes.no_decay(),
        recipes.from_model(),
        recipes.layer_decay(0.5),
        recipes.umup(),
        recipes.mup(base),
        recipes.completep(2, 3, 0.5),
        recipes.lora_plus(4),
    ]
    alone = {recipe: option(plan(model, recipe, eps=1.0), "lr") for recipe in everything}
    for some in [*itertools.permutations(everything, 2), everything]:
        expected = {
            name: torch.tensor([alone[recipe][name] for recipe in some]).prod().item() for name in alone[some[0]]
        }
        assert option(plan(model, *some, eps=1.0), "lr") == pytest.approx(expected, rel=1e-5)
    decays = plan(model, recipes.umup(), recipes.layer_decay(0.5)).planned_groups
    assert [group.options["lr"] * group.options["weight_decay"] for group in decays] == pytest.approx(
        [0.1] * len(decays)
    )


def mup_model():
    return with_mup_tags(models.tiny())


def by_hand(recipe, model):
    if recipe == "umup":
        return uu.optim.scaled_parameters(model.parameters(), uu.optim.lr_scale_func_adam, lr=1e-2, weight_decay=1e-2)
    depths = {"embed.": 3, "blocks.0": 2, "blocks.1": 1, "norm.": 1, "head.": 0}

    def factor(name):
        if recipe == "lora_plus":
            return 4 if "lora_B" in name else 1
        return 0.5 ** next(depth for start, depth in depths.items() if name.startswith(start))

    return [
        {"params": [p], "lr": 1e-2 * factor(n), "weight_decay": 1e-2}
        for n, p in model.named_parameters()
        if p.requires_grad
    ]


CASES = {"umup": (mup_model, ()), "layer_decay": (models.tiny, (0.5,)), "lora_plus": (models.lora, (4,))}


def train(backend, recipe):
    make, args = CASES[recipe]
    made = functools.partial(plan, lr=1e-2, weight_decay=1e-2)
    return Job(backend, make=make, plan=lambda model: made(model, getattr(recipes, recipe)(*args))).train(5).weights()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2", "zero3"])
@pytest.mark.parametrize("recipe", CASES)
def test_recipes_match_one_process(recipe, backend):
    expected = models.reference(CASES[recipe][0], groups=functools.partial(by_hand, recipe))
    assert models.distance(ranks.run(3, train, backend, recipe)[0], expected) < 5e-6


def muon_steps(model, made, share=(0, 1)):
    optimizers = {
        "muon": torch.optim.Muon(made.groups(model, optimizer="muon")),
        "adamw": models.adamw(made.groups(model, optimizer="adamw")),
    }
    for step in range(3):
        model(models.batch(step).chunk(share[1])[share[0]]).backward()
        for optimizer in optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
    return optimizers


def muon_plan(model):
    return plan(model, recipes.muon(), lr=1e-2)


def train_muon(backend, folder):
    job = Job(backend, plan=muon_plan)
    assert [
        finding.code for finding in dg.verify(job.plan, job.model, job.optimizer, raise_on_error=False).findings
    ] == ["wrong-group"]
    optimizers = muon_steps(job.model, job.plan, job.share)
    assert dg.verify(job.plan, job.model, optimizers).findings == ()
    dg.save(job.plan, job.model, folder, optimizers)
    assert dg.load(job.plan, job.model, folder, list(optimizers.values())).fresh == ()
    return job.weights()


@pytest.mark.parametrize("backend", ["ddp", "fsdp2"])
def test_muon_trains_beside_adamw(backend, tmp_path):
    model = models.tiny()
    optimizers = muon_steps(model, muon_plan(model))
    assert optimizers["muon"].param_groups[0]["param_names"] == [
        f"blocks.{i}.mlp.{m}.weight" for i in "01" for m in ("up", "down")
    ]
    # Muon works in bfloat16, so rounding in the gradients shows.
    assert models.distance(ranks.run(2, train_muon, backend, tmp_path)[0], dict(model.named_parameters())) < 2e-3
    assert models.distance(dict(models.tiny().named_parameters()), dict(model.named_parameters())) > 1e-2


def refuse_muon(backend):
    with pytest.raises(dg.BackendError) as caught:
        Job(backend, plan=muon_plan)
    return str(caught.value)


@pytest.mark.parametrize("backend", ["fsdp1", "zero_init"])
def test_muon_is_refused_on_flat_shards(backend):
    assert "Use distgroups.WholeTensorOptimizer" in ranks.same(ranks.run(2, refuse_muon, backend))
