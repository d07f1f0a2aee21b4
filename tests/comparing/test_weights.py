"""Weights that one layout leaves are read whole by another."""

import itertools

import pytest
import torch

from distgroups.comparing import weights
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.pieces import Piece, Region

WHOLE = torch.arange(7 * 11.0).view(7, 11)
LAYOUTS = {
    "whole": [Region.whole((7, 11))],
    "flat": [Region.flat(77, 0, 30), Region.flat(77, 30, 47), Region.flat(77, 0, 0)],
    "columns": [Region((7, 11), (0, 0), (7, 6)), Region((7, 11), (0, 6), (7, 5))],
}


def leave(folder, regions):
    weights.leave_weights(folder, [("w", Piece(region, region.cut(WHOLE))) for region in regions], Ranks.alone("test"))
    weights.sort_by_tensor(folder)
    return weights.LeftWeights(folder)


@pytest.mark.parametrize(("written", "read"), list(itertools.product(LAYOUTS, repeat=2)))
def test_any_layout_reads_any_other(tmp_path, monkeypatch, written, read):
    monkeypatch.setattr(weights, "_BLOCK", 23)
    left = leave(tmp_path, LAYOUTS[written])
    for region in LAYOUTS[read]:
        piece = Piece(region, torch.empty(region.sizes))
        is_copied = left.copy_into("w", piece)
        assert is_copied
        assert torch.equal(piece.data, region.cut(WHOLE))


@pytest.mark.parametrize("regions", [LAYOUTS["flat"][:1], LAYOUTS["whole"] * 2], ids=["a part", "twice"])
def test_a_tensor_must_be_there_whole_and_once(tmp_path, regions):
    piece = Piece.whole(torch.zeros(7, 11))
    is_copied = leave(tmp_path, regions).copy_into("w", piece)
    assert not is_copied
    assert not piece.data.any()
