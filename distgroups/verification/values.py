"""Read the weights and their master copies once, for all the checks that want to know about them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from distgroups.ranks.heartbeat import beat
from distgroups.sharding.checksum import NotFinite, find_not_finite, scan
from distgroups.sharding.pieces import Piece, as_bytes

_BLOCK_ELEMENTS = 1 << 21


class WeightScans(NamedTuple):
    """By name."""

    checksums: dict[str, int]  # of the pieces that are compared between ranks
    not_finite: dict[str, NotFinite]  # of all


class Masters(NamedTuple):
    """How the master copies stand to the model's weights."""

    compared: list[str]
    differing: list[str]
    unconfirmed: dict[str, Piece]  # those that differ, and those that could not be compared
    why_not_compared: list[str]


def scan_weights(pieces: Mapping[str, Piece], compared: Collection[str]) -> WeightScans:
    scans = dict(zip(compared, scan(pieces[name] for name in compared), strict=True))
    others = [name for name in pieces if name not in scans]
    found = dict(zip(others, find_not_finite(pieces[name].data for name in others), strict=True))
    found.update({name: NotFinite(one.has_nan, one.has_inf) for name, one in scans.items()})
    return WeightScans({name: one.checksum for name, one in scans.items()}, {name: found[name] for name in pieces})


def rounds_to(master: Piece, weight: Piece) -> bool:
    """The weight has all of the master copy's part. If their frames differ, it is whole."""
    if weight.region.frame != master.region.frame and master.region.numel:
        weight = Piece.whole(weight.data.reshape(master.region.frame))
    for master_block in master.blocks(_BLOCK_ELEMENTS):
        beat()
        weight_block = weight.part(master_block.region)
        rounded = master_block.data.to(weight_block.data)
        if torch.equal(as_bytes(rounded), as_bytes(weight_block.data)):
            continue
        if not torch.allclose(rounded, weight_block.data, rtol=0, atol=0, equal_nan=True):  # a cast changes NaN's bits
            return False
    return True
