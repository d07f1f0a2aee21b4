"""The region of a shard that has several stretches of a dimension, or is a flat range of another shard."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping, Sequence

from distgroups.sharding.pieces import AnyRegion, Region, Shape, joined
from distgroups.sharding.tiles import boxes_of_range

# The indices that a shard has of one dimension, in the order in which it keeps them.
Stripes = Sequence[range]


def take(stripes: Stripes, start: int, stop: int) -> list[range]:
    """The indices from the `start`th to before the `stop`th."""
    taken = []
    for stripe in stripes:
        taken.append(stripe[max(start, 0) : max(stop, 0)])
        start, stop = start - len(stripe), stop - len(stripe)
    return [stripe for stripe in taken if stripe]


def chunk(stripes: Stripes, number: int, count: int) -> list[range]:
    """One of `count` chunks, as `torch.chunk` cuts them: the last ones may be short or empty."""
    length = math.ceil(sum(map(len, stripes)) / count)
    return take(stripes, number * length, (number + 1) * length)


def striped_region(shape: Shape, stripes_by_dim: Mapping[int, Stripes]) -> AnyRegion | None:
    """Dimensions that are not listed are whole. None if one after the first has irregular stripes."""
    stripes = [_merged(stripes_by_dim.get(dim, [range(size)])) for dim, size in enumerate(shape)]
    factors = list(map(_as_box, shape, stripes))
    if not factors:
        return Region.whole(shape)
    first, *others = factors
    inner = [factor for factor in others if factor is not None]
    if len(inner) < len(others):
        return None
    firsts = [first] if first is not None else [_stripe_box(shape[0], stripe) for stripe in stripes[0]]
    return joined([_product([one, *inner]) for one in firsts])


def flat_range(region: AnyRegion, start: int, length: int) -> AnyRegion:
    """Some elements in a row of a region's data, as when ZeRO partitions a tensor-parallel shard."""
    found = []
    for box in region.boxes:
        for part in boxes_of_range(box.sizes, max(start, 0), min(start + length, box.numel)):
            found.append(Region(box.frame, tuple(map(operator.add, box.offsets, part.offsets)), part.sizes))
        start -= box.numel
    return joined(found) if found else Region.flat(math.prod(region.frame), 0, 0)


def _merged(stripes: Stripes) -> list[range]:
    merged: list[range] = []
    for stripe in filter(None, stripes):
        if merged and merged[-1].stop == stripe.start:
            stripe = range(merged.pop().start, stripe.stop)
        merged.append(stripe)
    return merged


def _as_box(size: int, stripes: Stripes) -> Region | None:
    """Of one dimension. Equal stripes at equal distances are a box once it is folded at that distance."""
    if len(stripes) <= 1:
        return _stripe_box(size, stripes[0] if stripes else range(size, size))
    first = stripes[0]
    period = stripes[1].start - first.start
    pairs = itertools.pairwise(stripes)
    is_regular = all(later.start - earlier.start == period and len(later) == len(first) for earlier, later in pairs)
    if not is_regular or period < 0 or size % period or first.start % period + len(first) > period:
        return None
    return Region((size // period, period), divmod(first.start, period), (len(stripes), len(first)))


def _stripe_box(size: int, stripe: range) -> Region:
    return Region((size,), (stripe.start,), (len(stripe),))


def _product(factors: Sequence[Region]) -> Region:
    frame: Shape = ()
    offsets: Shape = ()
    sizes: Shape = ()
    for factor in factors:
        frame, offsets, sizes = frame + factor.frame, offsets + factor.offsets, sizes + factor.sizes
    return Region(frame, offsets, sizes)
