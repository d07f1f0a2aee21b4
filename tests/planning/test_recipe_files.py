import json
from pathlib import Path

import pytest
import unit_scaling as uu
import yaml

import distgroups as dg
from distgroups import recipes, where
from tests.support import models

CATALOG = dg.Catalog.of(models.tiny())
HEAD = "version: 1\ndefaults: {lr: 3e-4, weight_decay: 0.1}\n"
FULL = (
    HEAD
    + """\
split_by: [component]
overrides:
  "*.gain": {role: mixer.state, tags: {slow: true}}
recipes:
  - layer_decay: {rate: 0.5}
rules:
  - where: {tag: slow}  # café
    scale: {lr: 1e-1}
  - where: {any: [{role: embedding}, "norm.*"], not: {kind: bias}}
    set: {betas: [0.8, 0.9], weight_decay: 0.3}
  - no_decay
  - where: {name: "*.bias", all: [{layer: [0]}, {module: Mlp}]}
    exclude: true
"""
)


def read(tmp_path, text, name="recipe.yaml", catalog=CATALOG, **defaults):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return dg.Plan.from_file(catalog, tmp_path / name, **defaults)


def in_code(lr=3e-4):
    return dg.Plan(
        dg.Catalog.of(models.tiny(), {"*.gain": {"role": "mixer.state", "tags": {"slow": True}}}),
        recipes.layer_decay(0.5),
        where(tag="slow").scale(lr=0.1),
        ((where(role="embedding") | where("norm.*")) & ~where(kind="bias")).set(betas=(0.8, 0.9), weight_decay=0.3),
        recipes.no_decay(),
        where("*.bias", layer=0, module="Mlp").exclude(),
        split_by=("component",),
        lr=lr,
        weight_decay=0.1,
    )


@pytest.mark.parametrize(
    "text", [FULL, "\ufeff" + FULL, FULL.replace("\n", "\r\n"), FULL.encode("utf-16"), f"---\n{FULL}\n\n"], ids=range(5)
)
def test_a_file_says_what_code_says_however_it_was_saved(text, tmp_path):
    assert read(tmp_path, text).fingerprint() == in_code().fingerprint()


@pytest.mark.parametrize(
    ("written", "value"),
    [("1e-3", 0.001), ("010", 10), ("1_000", 1000), ("no", False), ("off", False), ("n", "n"), ("1:30", "1:30")],
)
def test_a_value_is_read_as_its_writer_meant_it(written, value, tmp_path):
    """Neither version of YAML reads all of these so."""
    found = read(tmp_path, f"version: 1\ndefaults:\n  lr: 1\n  mine: {written}").defaults["mine"]
    assert (found, type(found)) == (value, type(value))


def test_json_and_defaults_from_the_caller(tmp_path):
    data = yaml.safe_load(FULL.replace("3e-4", "0.0003").replace("1e-1", "0.1"))
    assert (
        read(tmp_path, "\ufeff" + json.dumps(data, indent="\t"), "r.json", lr=1.0).fingerprint()
        == in_code(1.0).fingerprint()
    )


def test_mup_reads_its_base_catalog_beside_the_file(tmp_path):
    (tmp_path / "base.json").write_text(dg.Catalog.of(models.llama(hidden_size=8, intermediate_size=10)).to_json())
    plan = read(tmp_path, HEAD + "recipes: [mup: {base_catalog: base.json}]", catalog=dg.Catalog.of(models.llama()))
    assert plan.options("model.layers.0.mlp.up_proj.weight")["lr"] == 1.5e-4


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 20)
)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "empty"),
        ("- a", "expected a mapping"),
        ("defaults: {lr: 1}", "version: 1"),
        ("version: '1'", "without quotes"),
        ("version:\N{NO-BREAK SPACE}1\ndefaults: {lr: 1}", "no-break spaces"),
        ("version: 1\ndefaults:\n\tlr: 1", "Indent with spaces"),
        (f"```yaml\n{HEAD}```", "code fence"),
        ("version: 2", "newer distgroups"),
        (HEAD + "rule: []", "rule: unknown key. Did you mean rules"),
        (HEAD + "rules: [{where: {rol: head}, exclude: true}]", "rules[0].where.rol: unknown key. Did you mean role"),
        (
            HEAD + "rules: [{where: {layer: one}, exclude: true}]",
            "rules[0].where.layer: Input should be a valid integer",
        ),
        (HEAD + "rules: [{where: {role: }, exclude: true}]", "rules[0].where.role: has no value"),
        (
            HEAD + "rules: [{where: {role: hed}, exclude: true}]",
            "rules[0]: where(role='hed').exclude() matches no parameter. Did you mean head",
        ),
        (HEAD + "rules: [{where: {role: head}}]", "rules[0]: a rule needs"),
        (
            HEAD + "rules: [{where: {role: head}, scale: {lr: '2'}}]",
            "rules[0].scale.lr: Input should be a valid number",
        ),
        (
            HEAD + "rules: [{where: {role: head}, set: {lr: -1e-3}}]",
            "rules[0].set: lr must be a finite number, zero or more",
        ),
        (HEAD + "rules:\n- where: *.bias", "needs quotes"),
        (HEAD + "recipes: [no_decy]", "recipes[0]: there is no recipe 'no_decy'. Did you mean no_decay"),
        (HEAD + "recipes: [layer_decay: {rat: 0.9}]", "recipes[0].layer_decay.rat: unknown key. Did you mean rate"),
        (HEAD + "recipes: [layer_decay]", "recipes[0].layer_decay.rate: Field required"),
        (HEAD + "overrides: {nothing: head}", "overrides: The override 'nothing' matches no parameter"),
        ("version: 1\ndefaults: {lr: .nan}", "defaults.lr: lr must be a finite number"),
        ("version: 1\ndefaults: {lr: yes}", "defaults.lr: lr must be a finite number"),
        ("version: 1\ndefaults:\n  lr: 0,001", "not '0,001'"),
        ("version: 1\ndefaults: {learning_rate: 1}", "Write lr"),
        ("version: 1\ndefaults:\n  lr: 1\n  lr: 2", "line 4: the key 'lr' appears twice"),
        (HEAD + "x: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        (HEAD + BOMB, "fewer YAML aliases"),
        (HEAD + "x: &x [*x]", "fewer YAML aliases"),
        ("[" * 5000, "nested"),
        (HEAD + "#" * 300_000, "limit of 256 KiB"),
        (FULL.encode("latin-1"), "UTF-8"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_mistake_names_its_place(text, said, tmp_path):
    with pytest.raises(dg.PlanError, match=r"recipe\.yaml") as caught:
        read(tmp_path, text)
    assert said in str(caught.value)


def test_json_refuses_duplicate_keys_and_comments(tmp_path):
    with pytest.raises(dg.PlanError, match="not valid JSON"):
        read(tmp_path, "// mine\n{}", "r.json")
    with pytest.raises(dg.PlanError, match="twice"):
        read(tmp_path, '{"version": 1, "defaults": {"lr": 1, "lr": 2}}', "r.json")


@pytest.mark.parametrize(
    ("name", "make", "groups"),
    [
        ("pretraining", models.llama, 3),
        ("finetuning", models.llama, 5),
        ("lora_plus", models.lora, 2),
        ("umup", lambda: uu.TransformerDecoder(hidden_size=16, vocab_size=37, layers=2, heads=2), 4),
    ],
)
def test_the_shipped_recipes(name, make, groups):
    assert (
        len(dg.Plan.from_file(dg.Catalog.of(make()), Path("configs/recipes", f"{name}.yaml")).planned_groups) == groups
    )
