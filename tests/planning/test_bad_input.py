"""Any input gives a result or an error of ours."""

import copy
import functools
import json
import operator
import pickle
import random
import re
from pathlib import Path

import pytest
import yaml
from torch import nn

import distgroups as dg
from distgroups import where
from distgroups.base.documents import read_document
from tests.planning.test_recipe_files import CATALOG, FULL, HEAD, read

pytestmark = pytest.mark.filterwarnings("ignore::distgroups.DistgroupsWarning", "ignore::FutureWarning")

ODD_VALUES = [None, True, 0, -1, 2.5, 1e308, 1e-320, 10**400, float("nan"), "", "x", "*", "(", "a\0b", "\ud800"]
ODD_VALUES += [[], [[]], [None], ["x", 1], {}, {"x": 1}, {1: 2}, {"lr": {}}, "head", "weight"]
ODD_KEYS = ["self", "catalog", "cls", "split_by", "params", "name", "regex", "tag", "not", "betas", "optimizer", 1, ""]
ODD_TEXT = ["/*", "'''", '"', "[", "{", "}", ":", ",", "\n", "\t", "&a ", "*a", "<<: ", "? ", "1e999", "\0", "\xff"]
ODD_TEXT += [f"!!{tag} " for tag in ("bool", "int", "float", "timestamp", "binary", "set", "omap", "pairs", "null")]
ODD_TEXT += ['"\\UFFFFFFFF"', "%YAML 9.9\n", "---\n"]
EVERY_RECIPE = """\
version: 1
defaults: {lr: 1, eps: 1, weight_decay: 0.1, betas: [0.9, 0.9]}
overrides:
  "*": {tags: {mup_type: bias, mup_scaling_depth: 2, _optim: {lr: 2}, _parameter_rules: [[scale, {lr: 2}]]}}
  "norm.*": {layer: 1, fan_in: 2, kind: bias, component: input, role: adapter.b}
recipes:
  - from_model
  - muon
  - lora_plus: {ratio: 2}
  - umup: {optimizer: sgd, readout_constraint: to_output_scale}
  - completep: {width_ratio: 2, depth_ratio: 2, alpha: 1}
  - layer_decay: {rate: 2, min_scale: 0.1, num_layers: 2}
rules:
  - {where: "*", set: {optimizer: sgd}}
  - {where: {regex: bias, tag: {mup_type: bias}, tied: false, ndim: 1}, scale: {lr: 2}}
"""


def containers(value):
    if isinstance(value, dict | list) and value:
        yield value
        for child in value.values() if isinstance(value, dict) else value:
            yield from containers(child)


def with_one_change(document, rng):
    document = copy.deepcopy(document)
    container = rng.choice(list(containers(document)))
    key = rng.choice(list(container) if isinstance(container, dict) else range(len(container)))
    change = rng.choice(["remove", "rename", "replace", "replace", "replace"])
    if change == "remove":
        del container[key]
    elif change == "rename" and isinstance(container, dict):
        container[rng.choice(ODD_KEYS)] = container.pop(key)
    else:
        container[key] = rng.choice(ODD_VALUES)
    return document


def with_odd_text(text, rng):
    for _ in range(rng.randint(1, 2)):
        start = rng.randrange(len(text) + 1)
        end = start + rng.choice([0, 0, 1, 5, len(text)])
        text = text[:start] + rng.choice(ODD_TEXT) + text[end:]
    return text


def assert_accepted_or_refused(reader, inputs):
    """Any other exception fails the test. Both outcomes must occur, or the inputs reach too little."""
    outcomes = set()
    for given in inputs:
        try:
            reader(given)
            outcomes.add("accepted")
        except dg.DistgroupsError:
            outcomes.add("refused")
        except Exception as error:
            raise AssertionError(f"{error!r} from {given!r}") from error
    assert outcomes == {"accepted", "refused"}


@pytest.mark.slow
@pytest.mark.parametrize("text", [FULL, EVERY_RECIPE], ids=["rules", "recipes"])
def test_fuzzed_recipes(text, tmp_path, rounds=400):
    rng = random.Random(0)
    document = yaml.safe_load(text.replace("3e-4", "0.0003").replace("1e-1", "0.1"))
    changed = [json.dumps(with_one_change(document, rng)) for _ in range(rounds)]
    assert_accepted_or_refused(lambda given: read(tmp_path, given, "r.json").to_json(), changed)
    mangled = [with_odd_text(text, rng) for _ in range(rounds)]
    assert_accepted_or_refused(lambda given: read(tmp_path, given).to_json(), mangled)


def test_fuzzed_catalogs(rounds=600):
    def use(text):
        catalog = dg.Catalog.from_json(text)
        assert dg.Catalog.from_json(catalog.to_json()).diff(catalog) == []
        assert repr(catalog)
        assert repr(dg.Plan(catalog, dg.recipes.no_decay(), split_by=("role", "layer"), lr=1))

    rng = random.Random(0)
    document = json.loads(Path("tests/samples/v1/catalog.json").read_text())
    texts = [json.dumps(with_one_change(document, rng)) for _ in range(rounds)]
    assert_accepted_or_refused(use, [*texts, "[" * 100_000, "1", b"\xff", None])


def test_fuzzed_deepspeed_files(tmp_path, rounds=1000):
    hjson = pytest.importorskip("hjson")

    def use(text):
        (tmp_path / "ds.json").write_text(text, encoding="utf-8")
        read_document(tmp_path / "ds.json", dg.ConfigError, hjson)

    rng = random.Random(0)
    text = Path("configs/zero3/deepspeed.json").read_text()
    assert_accepted_or_refused(use, [with_odd_text(text, rng) for _ in range(rounds)])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"a": 1 /* b}', "not closed"),
        ("{\na: '''", "not closed"),
        ("[" + "1" * 100_000 + "x" + "," * 100_000, "line is longer"),
        ("[\n" + "'''a'''," * 2000, "triple quotes"),
        ('{"a": 1e999}', "large"),
        ("[" * 9999, "nested"),
    ],
    ids=range(6),
)
def test_what_hjson_trips_over_is_named(text, said, tmp_path):
    hjson = pytest.importorskip("hjson")
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(dg.ConfigError, match=said):
        read_document(tmp_path / "ds.json", dg.ConfigError, hjson)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("version: 1\ndefaults: {catalog: 1}", "defaults.catalog: catalog is not an optimizer's option"),
        ("version: 1\ndefaults: {lr: 1, split_by: role}", "defaults.split_by"),
        (HEAD + "x: !!bool x", "line 3: the value does not fit its tag !!bool"),
        (HEAD + "rules: [{where: {regex: 'a{99999999}'}, exclude: true}]", "repeats multiply"),
        (HEAD + "rules: [{where: '" + "[" * 200_000 + "', exclude: true}]", "at most 1000 characters"),
        (HEAD + "rules: [{where: '" + "*a" * 400 + "', exclude: true}]", "matches no parameter"),
        (HEAD + "x: " + "1" * 200_000 + "x", "x: unknown key"),
        (HEAD + "recipes: [layer_decay: {rate: 1e300}]", "too large"),
        (HEAD + "rules: [&a {where: '*', scale: {lr: 1e300}}, *a]", "take lr to inf"),
    ],
    ids=range(9),
)
def test_a_bad_recipe_is_refused_by_name(text, said, tmp_path):
    with pytest.raises(dg.PlanError, match=re.escape(said)):
        read(tmp_path, text)


LONG_NAME = "model_language_model_encoder_layers_self_attention_query_key_value_projection"
LONG_NAMES = dg.Catalog.of(nn.ModuleDict({LONG_NAME: nn.Linear(1, 1)}))


def test_a_regex_that_re_never_finishes_gives_its_answer(tmp_path):
    plan = read(tmp_path, HEAD + r"rules: [{where: {regex: '^(\w+\.?)+\.bias$'}, exclude: true}]", catalog=LONG_NAMES)
    assert plan.planned_groups[0].names == (f"{LONG_NAME}.weight",)


def test_a_regex_that_cannot_finish_is_refused():
    with pytest.raises(dg.PlanError, match="takes too long"):
        LONG_NAMES.select(where(regex=r"^(\w|\w\w)+\d"))


@pytest.mark.parametrize(
    "pattern",
    [r"a[[:digit:]]", r"(?:ab){e}", r"a{1}b{,2}$", r"a\{e}", r"[:a]b", r"(?i)A\N{DIGIT ONE}", r"a{}", r"^(?!a)\w+\Z|1"],
)
def test_a_regex_means_what_it_does_to_re(pattern):
    keys = ["a1", "ad]", "ab", "ab{e}", "a{e}", ":b", "a{}", "b"]
    catalog = dg.Catalog.of(nn.ParameterDict({key: nn.Linear(1, 1).bias for key in keys}))
    expected = {key for key in keys if re.search(pattern, key)}
    assert {entry.name for entry in catalog.select(where(regex=pattern))} == expected


def long_selectors():
    biases = [where("*.bias", f"absent{index}") for index in range(2000)]
    return {
        "or": functools.reduce(operator.or_, biases),
        "and": functools.reduce(operator.and_, biases),
        "or from the right": functools.reduce(lambda joined, one: one | joined, biases),
        "and from the right": functools.reduce(lambda joined, one: one & joined, biases),
        "not": functools.reduce(lambda joined, _: ~joined, biases, biases[0]),
        "mixed": functools.reduce(lambda joined, one: (joined & ~where(ndim=2)) | one, biases),
    }


def test_thousands_of_selectors_can_be_joined_shown_and_pickled():
    for name, selector in long_selectors().items():
        copied = pickle.loads(pickle.dumps(selector))
        plan = dg.Plan(CATALOG, copied.set(lr=2), lr=1)
        assert plan.group_of("norm.bias").names == tuple(e.name for e in CATALOG if e.name.endswith(".bias")), name
        assert repr(copied) == repr(selector)
        assert "*.bias" in repr(plan)


def test_nesting_past_the_limit_is_refused():
    with pytest.raises(dg.PlanError, match="nested over 100 deep"):
        functools.reduce(lambda joined, _: where() & ~joined, range(2000), where())


def test_a_selector_that_the_first_release_pickled():
    stored = Path("tests/samples/v1/pickles/selector.pickle").read_bytes()
    selector = pickle.loads(stored)
    assert repr(selector) == "((where(ndim=1) | where(ndim=0)) & ~where('*.bias'))"
    assert CATALOG.select(selector) == CATALOG.select(lambda e: e.ndim < 2 and not e.name.endswith(".bias"))
