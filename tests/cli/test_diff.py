"""`distgroups diff`: relative changes, the tolerance, and the ties of files without a manifest."""

import json
import math

import pytest
import torch
from safetensors.torch import save_file

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def diff(cli, tmp_path):
    def run(first, second, *options):
        for name, tensors in (("a", first), ("b", second)):
            save_file({key: tensor.clone() for key, tensor in tensors.items()}, tmp_path / f"{name}.safetensors")
        return cli("diff", tmp_path / "a.safetensors", tmp_path / "b.safetensors", *options)

    return run


def test_each_tensor_gets_its_relative_change_and_the_largest_comes_first(diff, monkeypatch):
    monkeypatch.setattr("distgroups.checkpoint.inspecting.diff.BLOCK_ELEMENTS", 2)
    first = {"large": torch.tensor([300.0, 400, 0, 0]), "small": torch.tensor([0.0, 0, 0.5]), "same": torch.ones(2)}
    second = first | {"large": torch.tensor([300.0, 400, 3, 4]), "small": torch.tensor([0.25, 0, 0.5])}
    status, printed = diff(first, second, "--json")
    found = {one["name"]: (one["relative"], one["largest"]) for one in json.loads(printed)["differences"]}
    assert (status, found) == (1, {"large": (0.01, 4), "small": (0.5, 0.25)})
    rows = [line.split() for line in diff(first, second)[1].splitlines()]
    assert rows[1:3] == [["small", "0.5", "0.25"], ["large", "0.01", "4"]]

    status, printed = diff(first, second, "--tolerance", 0.01, "--json")
    names = {kind: [one["name"] for one in json.loads(printed)[kind]] for kind in ("differences", "tolerated")}
    assert (status, names) == (1, {"differences": ["small"], "tolerated": ["large"]})
    status, printed = diff(first, second, "--tolerance", 0.5)
    assert status == 0
    assert "within the tolerance in 2 tensors, most in small: by 0.5" in printed


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([1.0, 2.0], [1.0, math.nan]),
        ([0.0, 0.0], [0.0, 1e-9]),
        ([-math.inf, 1.0], [-math.inf, 9.0]),
        ([1000, 2000], [1000, 2001]),
    ],
)
def test_no_tolerance_passes_nan_a_change_from_zero_or_another_integer(first, second, diff):
    status, printed = diff({"x": torch.tensor(first)}, {"x": torch.tensor(second)}, "--tolerance", 0.5, "--json")
    assert (status, json.loads(printed, parse_constant=pytest.fail)["same"]) == (1, False)


@pytest.mark.parametrize("tolerance", ["-1", "nan", "inf"])
def test_a_tolerance_is_a_share(tolerance, diff):
    status, printed = diff({}, {}, f"--tolerance={tolerance}")
    assert status == 2
    assert "such as 1e-3" in printed


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([EMBEDDING], [EMBEDDING, HEAD]),
        ([EMBEDDING, HEAD], [HEAD]),
        ([EMBEDDING], [HEAD]),
        (["shared.weight"], ["shared.weight", "encoder.embed_tokens.weight", HEAD]),
    ],
)
def test_a_tie_that_is_stored_once_is_no_difference(first, second, diff):
    status, printed = diff(dict.fromkeys(first, random(5, 3)), dict.fromkeys(second, random(5, 3)))
    assert status == 0
    assert "taken as tied to" in printed
    status, printed = diff(dict.fromkeys(first, random(5, 3)), dict.fromkeys(second, random(5, 3, seed=1)))
    assert status == 1
    assert "only in" not in printed


def test_a_head_that_has_come_apart_is_a_difference(diff):
    status, printed = diff({EMBEDDING: random(5, 3)}, {EMBEDDING: random(5, 3), HEAD: random(5, 3, seed=1)})
    assert (status, printed) == (
        1,
        f"{HEAD}: differs from {EMBEDDING} in the second; the first ties them, or lacks it\n",
    )


@pytest.mark.parametrize(
    ("kept", "added", "values"),
    [("layers.0.weight", "layers.1.weight", random(3, 3)), ("norm.weight", "final_norm.weight", torch.ones(3))],
)
def test_a_copied_layer_and_a_fresh_norm_are_not_taken_for_ties(kept, added, values, diff):
    assert diff({kept: values}, {kept: values, added: values}) == (1, f"{added}: only in the second\n")
