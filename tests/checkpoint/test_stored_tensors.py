"""Any region of a stored tensor reads as the same region of the tensor in memory, however it is cut and stored."""

import itertools
import random

import pytest
import torch

import distgroups as dg
from distgroups.checkpoint.format.tensor_files import TensorSpec
from distgroups.checkpoint.storage.locations import file_at
from distgroups.checkpoint.stored import tensors
from distgroups.checkpoint.stored.blocks import Extent
from distgroups.checkpoint.stored.files import File
from distgroups.checkpoint.stored.streaming import stream
from distgroups.checkpoint.stored.tensors import StoredTensor
from distgroups.sharding.pieces import Piece, Region
from distgroups.sharding.tiles import Cut, Tile, Tiling
from tests.support import storages  # noqa: F401 (it registers store://)

WHOLE = torch.arange(120.0).view(12, 10) / 7
SPEC = TensorSpec((12, 10), torch.float32)
FRAMES = [(12, 10), (120,), (2, 6, 10)]


def random_cut(frame, rng):
    edges = [itertools.pairwise([0, *sorted(rng.sample(range(1, size), rng.randrange(2))), size]) for size in frame]
    boxes = itertools.product(*edges)
    return [Region(frame, tuple(a for a, _ in box), tuple(b - a for a, b in box)) for box in boxes]


def stored_in(scheme, path, regions, rng):
    """Each tile has its dimensions in a random order, and the first starts at an odd byte."""
    content, extents, location = b"?", [], file_at(f"{scheme}{path}")
    for region in regions:
        order = rng.sample(range(len(region.sizes)), len(region.sizes))
        data = region.cut(WHOLE).permute(order).contiguous()
        strides = tuple(data.stride(order.index(dim)) for dim in range(len(order)))
        extents.append(Extent(File(location), len(content), torch.float32, strides))
        content += data.numpy().tobytes()
    path.write_bytes(content)
    return StoredTensor(SPEC, Cut(regions), extents.__getitem__)


@pytest.mark.parametrize("scheme", ["", "store://"])
def test_any_region_of_any_cut_in_any_frame(scheme, tmp_path, monkeypatch):
    rng = random.Random(0)
    transposing = Tiling((10, 12), [Tile("it", Region.whole((12, 10)), Region.whole((10, 12)), (1, 0))])
    for block_bytes, frame, _ in itertools.product((20, 1000), FRAMES, range(8)):
        monkeypatch.setattr(tensors, "BLOCK_BYTES", block_bytes)
        stored = stored_in(scheme, tmp_path / "file", random_cut(frame, rng), rng)
        cases = [
            (stored, WHOLE),
            (stored.to(torch.bfloat16), WHOLE.bfloat16()),
            (StoredTensor.made_of(transposing, {"it": stored}), WHOLE.T),
            (StoredTensor.in_memory(WHOLE.T), WHOLE.T),
        ]
        for tensor, expected in cases:
            for its_frame in (tuple(expected.shape), *FRAMES[1:]):
                region = rng.choice(random_cut(its_frame, rng))
                target = Piece(region, torch.zeros(region.sizes))
                tensor.read_into(target)
                assert torch.equal(target.data, region.cut(expected).float())
                streamed = torch.cat([block.data.flatten().clone() for _, block in stream([(tensor, region)])])
                assert torch.equal(streamed, region.cut(expected).flatten())


def test_only_the_tiles_that_a_region_touches_are_looked_for():
    columns = [Region((12, 10), (0, column), (12, 1)) for column in range(10)]
    located = []

    def locate(number):
        located.append(number)
        return StoredTensor.in_memory(WHOLE[:, number : number + 1]).locate(0)

    found = StoredTensor(SPEC, Cut(columns), locate).read(Region((12, 10), (2, 3), (4, 2)))
    assert torch.equal(found, WHOLE[2:6, 3:5])
    assert located == [3, 4]


def test_a_gap_between_the_tiles_is_an_error(tmp_path):
    stored = stored_in("", tmp_path / "file", [Region.flat(120, 0, 50), Region.flat(120, 51, 69)], random.Random(0))
    with pytest.raises(dg.CheckpointError, match="does not list all parts"):
        stored.read()
