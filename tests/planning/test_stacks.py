"""In a model with two towers, each counts its own layers."""

import json
import pickle
import warnings

import pytest
import torch
import transformers

import distgroups as dg
from distgroups import recipes, where

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
LLAVA = transformers.LlavaConfig(
    vision_config=transformers.CLIPVisionConfig(num_hidden_layers=2, **SIZES),
    text_config=transformers.LlamaConfig(num_hidden_layers=3, vocab_size=64, **SIZES),
    architectures=["LlavaForConditionalGeneration"],
)


@pytest.fixture(scope="module")
def catalog():
    with torch.device("meta"):
        return dg.Catalog.of(transformers.LlavaForConditionalGeneration(LLAVA))


def names(catalog, selector):
    return {entry.name for entry in catalog.select(selector)}


def test_layer_counts_within_the_stack_that_is_named(catalog):
    assert [stack.layers for stack in catalog.stacks] == [range(2), range(2, 5)]
    for copy in (catalog, dg.Catalog.from_json(catalog.to_json()), pickle.loads(pickle.dumps(catalog))):
        assert copy == catalog
        first = names(copy, where(stack="language_model", layer=0))
        assert len(first) == 9
        assert first == names(copy, where("*.language_model.layers.0.*"))
        assert names(copy, where(stack="vision_tower", layer=1)) == names(copy, where(layer=1))
    assert names(catalog, where(stack="model.language_model")) == names(catalog, where("*.language_model.*"))
    assert "stack_start" not in catalog.to_json()
    assert json.loads(catalog.to_json())["version"] == 1


def test_layer_decay_for_each_tower_and_from_a_file(catalog, tmp_path):
    plan = dg.Plan(
        catalog, recipes.layer_decay(0.5, stack="language_model"), recipes.layer_decay(0.1, stack="vision_tower"), lr=1
    )
    expected = {
        "*language_model.embed_tokens*": 0.5**4,
        "*language_model.layers.0.*": 0.5**3,
        "*language_model.layers.2.*": 0.5,
        "*language_model.norm*": 0.5,
        "lm_head*": 1,
        "*projector*": 1,
        "*vision_tower*embeddings*": 0.1**3,
        "*vision_tower*layers.1.*": 0.1,
    }
    for glob, lr in expected.items():
        (found,) = {plan.options(name)["lr"] for name in names(catalog, where(glob))}
        assert found == pytest.approx(lr), glob
    (path := tmp_path / "recipe.yaml").write_text(
        "version: 1\nrecipes: [layer_decay: {rate: 0.5, stack: language_model}]\n"
        "rules: [{where: {stack: language_model, layer: 2}, scale: {lr: 3}}]"
    )
    assert dg.Plan.from_file(catalog, path, lr=1).options("model.language_model.layers.2.mlp.up_proj.weight") == {
        "lr": 1.5
    }


def test_counting_through_towers_is_a_warning_and_through_a_decoder_is_not(catalog):
    placed = dg.Catalog.from_json(catalog.to_json().replace('"component": null', '"component": "input"'))
    with pytest.warns(dg.DistgroupsWarning, match="once for each, with stack="):
        dg.Plan(placed, recipes.layer_decay(0.5), lr=1)
    with torch.device("meta"):
        t5 = dg.Catalog.of(transformers.T5ForConditionalGeneration(transformers.T5Config(num_layers=2)))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dg.Plan(t5, recipes.layer_decay(0.5), lr=1)
    assert names(t5, where(stack="decoder", layer=0)) == names(t5, where("decoder.block.0.*"))


@pytest.mark.parametrize(
    "rule",
    [
        where(stack="langauge_model").scale(lr=2),
        where(stack="language_model", layer=3).scale(lr=2),
        recipes.layer_decay(0.5, stack="llm"),
    ],
    ids=repr,
)
def test_a_stack_or_a_layer_that_is_not_there_lists_the_stacks(catalog, rule):
    with pytest.raises(dg.PlanError, match=r"model.language_model.layers \(3 layers\)"):
        dg.Plan(catalog, rule, lr=1)


def test_inspect_shows_the_stacks(cli, tmp_path):
    LLAVA.save_pretrained(tmp_path)
    status, said = cli("inspect", tmp_path)
    assert status == 0
    assert "encoder.layers (layers 0-1)" in said
    assert "model.language_model.layers (layers 2-4)" in said
