"""The sketch: its definition, its independence of the layout, and its error."""

import itertools
import math

import numpy as np
import pytest
import torch

from distgroups.base.errors import BackendError
from distgroups.sharding import sketch as sketching
from distgroups.sharding.pieces import Piece, Region
from distgroups.sharding.sketch import ERROR, MAGNITUDES, SIZE, best_factor, length, magnitudes, seed_of, sketch
from tests.support.devices import CARD, fake_card

SEED = seed_of("head.weight")


def values(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def of(tensor, seed=SEED):
    return sketch(Piece.whole(tensor), seed)


def by_definition(elements, seed):
    """From (place, value) pairs, in Python's integers."""

    def output(position):
        state = (seed + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        return state ^ state >> 31

    total = np.zeros(241)
    for place, value in elements:
        row, column = divmod(place, 241)
        is_negated, rotation = divmod(output(241 + row) % 482, 241)
        total[(column + rotation) % 241] += value * (-1) ** (is_negated + (output(column) >> 63))
    return total


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12 * length(expected))


@pytest.mark.parametrize("start", [0, 1000, 5 * 2**32 + 7])
def test_it_is_the_specified_function_of_each_elements_place(start):
    data = values(700)
    expected = by_definition(enumerate(data.tolist(), start), SEED)
    assert_same(sketch(Piece(Region.flat(2**40, start, 700), data), SEED), expected)


def test_four_sketches_and_the_magnitudes_take_at_most_8_kb():
    assert 4 * of(values(3)).nbytes + magnitudes(Piece.whole(values(3))).nbytes <= 8000


@pytest.mark.parametrize("shape", [(7, 9, 5), (90, 70, 50)])
def test_flat_shards_and_boxes_add_up_to_the_whole(shape):
    whole = values(*shape)
    numel = whole.numel()
    cuts = [0, 1, 1, 240, numel // 3 + 240, numel]
    flat = [Region.flat(numel, start, end - start) for start, end in itertools.pairwise(cuts)]
    halves = [[(0, 3), (3, size - 3)] for size in shape]
    boxes = [Region(shape, *zip(*box, strict=True)) for box in itertools.product(*halves)]
    for regions in (flat, boxes):
        pieces = [Piece(region, region.cut(whole)) for region in regions]
        assert_same(sum(sketch(piece, SEED) for piece in pieces), of(whole))
        assert sum(map(magnitudes, pieces)).tolist() == magnitudes(Piece.whole(whole)).tolist()


def test_it_goes_by_values_and_not_by_how_they_are_stored():
    whole = values(400, 300).mul(20).round().clamp(-100, 100)
    for other in (whole.bfloat16(), whole.to(torch.int8), whole.T.contiguous().T, whole.clone().requires_grad_()):
        assert_same(sketch(Piece(Region.whole(whole.shape), other), SEED), of(whole))
    assert_same(of(torch.view_as_complex(whole.view(-1, 2))), of(whole))
    assert length(of(torch.tensor(-3.0))) == 3
    assert not of(torch.zeros(0, 4)).any()


def test_a_sparse_gradient_is_sketched_as_its_dense_form():
    table = torch.nn.Embedding(1000, 30, sparse=True)
    table(torch.tensor([3, 999, 3])).mul(values(3, 30)).sum().backward()
    dense = table.weight.grad.to_dense()
    for sparse in (table.weight.grad, dense.to_sparse()):
        assert_same(of(sparse), of(dense))
        assert magnitudes(Piece.whole(sparse)).sum() == 60


def test_a_small_update_is_not_lost_in_the_weights():
    before = values(500, 500)
    after = before + 1e-7 * values(500, 500, seed=1)
    update = of(after.double() - before.double())
    assert length(of(after) - of(before) - update) < 1e-6 * length(update)


def few_elements():
    tensor = torch.zeros(40, SIZE)
    tensor[::8, 5] = 1
    return tensor


HARD_CASES = {
    "dense": values(50, 200),
    "constant": torch.ones(40, SIZE),
    "rank one": values(50, 1) * values(1, 256, seed=1),
    "rank one, as wide as the sketch": values(40, 1) * values(1, SIZE, seed=1),
    "two rows": torch.zeros(30, 300).index_fill(0, torch.tensor([2, 17]), 1.0),
    "one column": few_elements(),
}


@pytest.mark.parametrize("name", HARD_CASES)
def test_the_errors_of_a_length_and_of_a_factor_are_as_stated(name):
    tensor = HARD_CASES[name]
    other = values(*tensor.shape, seed=5) * (tensor != 0)
    other -= tensor * (other * tensor).sum() / tensor.square().sum()
    other *= tensor.norm() / other.norm()
    seeds = [seed_of(str(number)) for number in range(300)]
    sketches = [of(tensor, seed) for seed in seeds]
    lengths = np.array([length(one) for one in sketches]) / float(tensor.norm())
    factors = [best_factor(3 * one + 0.1 * of(other, seed), one) for one, seed in zip(sketches, seeds, strict=True)]
    sampling = 3 / math.sqrt(len(seeds))  # three standard errors
    assert abs(np.mean(lengths**2) - 1) < 2 * ERROR * sampling
    assert np.std(lengths) < ERROR * (1 + sampling)
    assert math.dist(factors, [3] * len(seeds)) / math.sqrt(len(seeds)) < 0.1 * 2 * ERROR


def test_magnitudes_count_the_elements_of_each_size():
    tensor = torch.tensor([0.0, 1.0, -3.9, 4.0, 0.3, 1e-30, -1e30, math.nan])
    counts = magnitudes(Piece.whole(tensor * 1024), scale=1 / 1024)
    found = {size: count for size, count in zip(MAGNITUDES, counts, strict=True) if count}
    assert found == {MAGNITUDES[0]: 1, 0.25: 1, 1: 2, 4: 1, MAGNITUDES[-1]: 1}


@pytest.mark.parametrize("rows", [3, 900])
def test_on_a_card_only_results_come_to_the_host(rows, monkeypatch):
    monkeypatch.setattr(sketching, "_GPU_ROWS", 100)
    region = Region((rows, 300), (0, 10), (rows, 200))
    piece = Piece(region, values(rows, 200))
    with fake_card():
        on_card = Piece(region, piece.data.to(CARD))
        results = sketch(on_card, SEED), magnitudes(on_card)
    assert_same(results[0], sketch(piece, SEED))
    assert results[1].tolist() == magnitudes(piece).tolist()


def test_freed_memory_is_refused():
    tensor = values(10)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(BackendError, match="freed"):
        of(tensor)
