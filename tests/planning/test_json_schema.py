"""The JSON Schema accepts the recipe files that the reader does, and refuses their slips."""

import json
from pathlib import Path

import jsonschema
import pytest

import distgroups as dg
from distgroups.base.documents import read_document
from distgroups.planning.json_schema import recipe_schema
from tests.support import models

VALIDATOR = jsonschema.Draft7Validator(recipe_schema())
CATALOG = dg.Catalog.of(models.tiny())
SOUND = [
    {"rules": None, "recipes": [{"no_decay": None}, {"layer_decay": {"rate": 0.5}}]},
    {"rules": ["no_decay", {"where": {"any": ["*.bias", {"not": {"ndim": [1]}}]}, "set": {"eps": 1e-6}}]},
    {"split_by": "role", "overrides": {"*.bias": {"tags": {"slow": True}, "component": None}, "blocks.0.*": "mine"}},
]
SLIPS = [
    {"recipe": ["no_decay"]},
    {"recipes": ["no_decays"]},
    {"recipes": [{"layer_decay": {"rat": 0.5}}]},
    {"recipes": [{"no_decay": None, "muon": None}]},
    {"rules": [{"where": {"all": [{"kind": "biases"}]}, "exclude": True}]},
    {"rules": [{"where": "*.bias", "scale": {"lr": "half"}}]},
    {"rules": [{"set": {"lr": 0.1}}]},
    {"split_by": ["depth"]},
    {"overrides": {"*.bias": {"rol": "head"}}},
    {"version": 2},
]


def read(sections, folder):
    document = {"version": 1, "defaults": {"lr": 0.1}, **sections}
    (folder / "recipe.json").write_text(json.dumps(document))
    return document, lambda: dg.Plan.from_file(CATALOG, folder / "recipe.json")


def test_the_command_prints_a_valid_schema(cli):
    status, output = cli("schema")
    assert status == 0
    assert json.loads(output) == VALIDATOR.schema
    jsonschema.Draft7Validator.check_schema(VALIDATOR.schema)


@pytest.mark.parametrize("path", [*sorted(Path("configs/recipes").iterdir()), "tests/samples/v1/recipe.yaml"], ids=str)
def test_our_own_files_fit(path):
    VALIDATOR.validate(read_document(path, dg.PlanError))


@pytest.mark.parametrize("sections", SOUND)
def test_both_accept(sections, tmp_path):
    document, make_plan = read(sections, tmp_path)
    assert VALIDATOR.is_valid(document)
    assert make_plan().planned_groups


@pytest.mark.parametrize("sections", SLIPS)
def test_both_refuse(sections, tmp_path):
    document, make_plan = read(sections, tmp_path)
    assert not VALIDATOR.is_valid(document)
    with pytest.raises(dg.PlanError):
        make_plan()
