"""Regions of striped shards and of their flat ranges, against the same elements picked by index."""

import random

import torch

from distgroups.sharding.checksum import LATEST
from distgroups.sharding.pieces import Boxes, Piece, Region, region_from_lists, region_to_lists
from distgroups.sharding.stripes import chunk, flat_range, striped_region


def picked(whole, stripes_by_dim):
    for dim, stripes in stripes_by_dim.items():
        whole = whole.index_select(
            dim, torch.tensor([index for stripe in stripes for index in stripe], dtype=torch.long)
        )
    return whole


def test_a_share_of_both_halves_is_one_box_in_a_finer_frame():
    assert striped_region((3, 8), {1: [range(2, 4), range(6, 8)]}) == Region((3, 2, 4), (0, 0, 2), (3, 2, 2))


def test_unequal_stripes_are_boxes_along_the_first_dimension_and_nothing_along_another():
    stripes = [range(4), range(8, 10), range(12, 14)]  # a fused query, key and value with shared heads
    whole = torch.arange(16 * 3).view(16, 3)
    region = striped_region((16, 3), {0: stripes})
    assert isinstance(region, Boxes)
    assert torch.equal(region.cut(whole), picked(whole, {0: stripes}).flatten())
    assert striped_region((3, 16), {1: stripes}) is None


def test_the_flat_ranges_of_all_shards_hold_their_elements_and_add_up_to_the_whole():
    generator = random.Random(0)
    kinds = set()
    for _ in range(150):
        groups, ranks, partitions = (generator.randint(1, 3) for _ in range(3))
        shape = [generator.randint(1, 5) for _ in range(generator.randint(1, 3))]
        dim = generator.randrange(len(shape))
        shape[dim] = shape[dim] * groups + (generator.randrange(2) if dim == 0 else 0)
        whole = torch.arange(1, torch.Size(shape).numel() + 1, dtype=torch.int16).view(shape)
        pieces = []
        for rank in range(ranks):
            in_groups = [chunk([range(shape[dim])], group, groups) for group in range(groups)]
            stripes = [stripe for group in in_groups for stripe in chunk(group, rank, ranks)]
            shard, region = picked(whole, {dim: stripes}).flatten(), striped_region(tuple(shape), {dim: stripes})
            start = 0
            for data in shard.tensor_split(partitions):
                part = flat_range(region, start, len(data))
                assert torch.equal(part.cut(whole).flatten(), data)
                assert region_from_lists(region_to_lists(part)) == part
                pieces.append(Piece(part, data.view(part.sizes)))
                kinds.add(type(part))
                start += len(data)
        assert [sum(LATEST.checksums(pieces)) % LATEST.modulus] == LATEST.checksums([Piece.whole(whole)])
    assert kinds == {Region, Boxes}
