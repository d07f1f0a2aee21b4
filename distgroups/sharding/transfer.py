"""Move the pieces of tensors to an owner rank, and back.

Every rank lists the same tensors in the same order, each with its owner and the pieces that this rank holds:

    routes = {key: Route.of(shape, dtype, owner, pieces[key]) for ...}   # no pieces where it takes no part
    transfer = Transfer(routes, group, model_device=live.accelerator_device())

An owner that can hold its tensors gets them whole, and may send them back. One `Transfer` serves any number of calls:

    wholes = {key: torch.empty(route.shape, dtype=route.dtype) for key, route in transfer.owned.items()}
    transfer.gather(pieces, wholes)
    transfer.scatter(wholes, pieces)

`gather_some` does that for a few of the tensors, so that an owner need not hold all at once.

An owner that cannot hold even one, such as the writer of a file, gets their elements in the order of the routes, a
bucket at a time:

    def write(spans):
        for span in spans:
            file.write(host_memory(as_bytes(span.data)))

    with ranks.fail_together(long_running=True):
        transfer.stream(pieces, write, ranks)

For `gather` and `stream` each element must come from one rank, so of several replicas only one gives its pieces.
`scatter` fills every region that was given, so all replicas may give theirs.

These are collectives on the process group itself. Call them on every rank, from the thread that trains, and meet just
before (`ranks.barrier()`), because they cannot name an absent rank. Their number depends on the bytes that the busiest
rank moves. A rank tells its regions to the owners alone, so nobody holds a table of all ranks and all tensors.
"""

from __future__ import annotations

import contextvars
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from distgroups.base.errors import BackendError, ConfigError
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.all_to_all import AllToAll
from distgroups.sharding.pieces import AnyRegion, Piece, Region, Shape
from distgroups.sharding.tiles import boxes_of_range, intersection

BUCKET_BYTES = 64 << 20
_PATIENCE_SECONDS = 5.0  # for which the ranks wait for a slow owner inside a collective

Key = TypeVar("Key", bound=Hashable)
Pieces = Mapping[Key, Sequence[Piece]]  # one for each region of the route


class Route(NamedTuple):
    """A whole tensor, the global rank that it goes to, and this rank's part of it. Only that differs by rank."""

    shape: Shape
    dtype: torch.dtype
    owner: int
    regions: tuple[AnyRegion, ...]

    @classmethod
    def of(cls, shape: Shape, dtype: torch.dtype, owner: int, pieces: Iterable[Piece]) -> Route:
        return cls(shape, dtype, owner, tuple(piece.region for piece in pieces))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class Span(NamedTuple):
    """Elements that lie in a row in a flattened tensor. `data` has one dimension, and is on the host."""

    key: Hashable
    start: int  # in elements
    data: torch.Tensor


class _Range(NamedTuple):
    """A span that has no data yet."""

    number: int  # of its route
    start: int
    stop: int


class Transfer(Generic[Key]):
    """Making one is collective. Beside what the caller holds, a rank needs a bucket to send and one to receive."""

    def __init__(
        self,
        routes: Mapping[Key, Route],
        group: dist.ProcessGroup | None = None,
        *,
        bucket_bytes: int = BUCKET_BYTES,
        model_device: torch.device | None = None,
    ) -> None:
        if not isinstance(bucket_bytes, int) or bucket_bytes < 1:
            raise ConfigError(f"bucket_bytes is a positive number of bytes, not {bucket_bytes!r}.")
        self._wire = AllToAll(group, bucket_bytes, model_device)
        if not {route.owner for route in routes.values()} <= set(self._wire.members):
            raise ValueError("an owner is not in the group")
        self._keys = list(routes)
        self._numbers = {key: number for number, key in enumerate(routes)}
        self._routes = list(routes.values())
        self.owned = {key: route for key, route in routes.items() if route.owner == self._wire.rank}
        self._holders = self._tell_owners()  # by the number of an owned route: each holder's regions, by rank
        self._badly_covered = self._find_badly_covered()
        self._rounds: int | None = None

    def gather(self, pieces: Pieces[Key], wholes: Mapping[Key, torch.Tensor]) -> None:
        """Copy the pieces into their owners' `wholes`, which are contiguous. Collective."""
        self._require_covered()
        ranges = self._ranges(self._keys)
        held, owned = self._held_views(pieces, ranges), self._views_of_wholes(wholes, ranges)
        self._wire.copy(held, owned, self._rounds_for_all(held, owned))

    def gather_some(self, keys: Iterable[Key], pieces: Pieces[Key], wholes: Mapping[Key, torch.Tensor]) -> None:
        """As `gather`, for some of the tensors. It is meant for those of one owner."""
        self._require_covered()
        ranges = self._ranges(keys)
        nbytes = sum(one.stop * self._routes[one.number].dtype.itemsize for one in ranges)
        rounds = math.ceil(nbytes / self._wire.bucket_bytes)
        self._wire.copy(self._held_views(pieces, ranges), self._views_of_wholes(wholes, ranges), rounds)

    def scatter(self, wholes: Mapping[Key, torch.Tensor], pieces: Pieces[Key]) -> None:
        """Copy the owners' `wholes` into the pieces. Collective."""
        ranges = self._ranges(self._keys)
        held, owned = self._held_views(pieces, ranges), self._views_of_wholes(wholes, ranges)
        self._wire.copy(owned, held, self._rounds_for_all(held, owned))

    def stream(self, pieces: Pieces[Key], consume: Callable[[list[Span]], None], ranks: Ranks) -> None:
        """Call `consume` on each owner with each bucket of its tensors, which it may keep. Collective.

        A tensor may be spread over several buckets, and an empty one is in none. If `consume` raises, all ranks
        stop at the next bucket. Only its own rank raises the error, so call this inside `fail_together`.

        `consume` runs in a thread, so that its rank can say when it is slow. Only then do the ranks wait for it at a
        barrier of `ranks`, which hears its heartbeat and can name it. That costs too much to do for every bucket.
        """
        self._require_covered()
        patience = min(_PATIENCE_SECONDS, ranks.timeout / 10)
        consuming = _finished()
        with futures.ThreadPoolExecutor(1, "distgroups-stream") as thread:
            for ranges in _buckets(self._routes, self._wire.bucket_bytes):
                is_slow = bool(futures.wait([consuming], patience).not_done)
                has_failed = not is_slow and consuming.exception() is not None
                flat = {one: self._empty(one) for one in ranges if self._routes[one.number].owner == self._wire.rank}
                held, owned = self._held_views(pieces, ranges), self._owned_views(flat)
                own = [self._wire.rounds_needed(held, owned), is_slow, has_failed]
                rounds, any_is_slow, any_has_failed = self._wire.largest(own)
                if any_has_failed:
                    break
                if any_is_slow:
                    consuming.result()
                    ranks.barrier()
                self._wire.copy(held, owned, rounds)
                spans = [Span(self._keys[one.number], one.start, data.cpu()) for one, data in flat.items()]
                if spans:
                    consuming = _start(thread, functools.partial(consume, spans))
                del flat, owned, spans  # before the next bucket is allocated
        consuming.result()

    def _tell_owners(self) -> dict[int, dict[int, list[Region]]]:
        messages = defaultdict(list)
        for number, route in enumerate(self._routes):
            for box in (box for region in route.regions for box in region.boxes):
                if box.numel:
                    messages[route.owner].append([number, *box])
        holders: dict[int, dict[int, list[Region]]] = defaultdict(dict)
        for rank, regions in self._wire.swap_json(messages).items():
            for number, *fields in regions:
                holders[number].setdefault(rank, []).append(Region(*map(tuple, fields)))
        return holders

    def _find_badly_covered(self) -> int | None:
        """The number of a route whose regions, over all ranks, have more or fewer elements than its tensor."""
        found = -1
        for number, route in enumerate(self._routes):
            held = sum(region.numel for regions in self._holders.get(number, {}).values() for region in regions)
            if route.owner == self._wire.rank and held != route.numel:
                found = number
        (found,) = self._wire.largest([found])
        return None if found < 0 else found

    def _require_covered(self) -> None:
        if self._badly_covered is not None:
            raise BackendError(
                f"The ranks' pieces of {self._keys[self._badly_covered]} do not make up the tensor once. "
                "The group must hold all the ranks that it is sharded over."
            )

    def _rounds_for_all(self, held: dict[int, list[torch.Tensor]], owned: dict[int, list[torch.Tensor]]) -> int:
        """It is the same at every call and in both directions, and to agree on it makes the host wait for the GPU."""
        if self._rounds is None:
            (self._rounds,) = self._wire.largest([self._wire.rounds_needed(held, owned)])
        return self._rounds

    def _ranges(self, keys: Iterable[Key]) -> list[_Range]:
        numbers = (self._numbers[key] for key in keys)
        return [_Range(number, 0, self._routes[number].numel) for number in numbers]

    def _empty(self, one: _Range) -> torch.Tensor:
        return torch.empty(one.stop - one.start, dtype=self._routes[one.number].dtype, device=self._wire.device)

    def _held_views(self, pieces: Pieces[Key], ranges: Iterable[_Range]) -> dict[int, list[torch.Tensor]]:
        """What this rank's pieces have of the ranges, by owner."""
        views: dict[int, list[torch.Tensor]] = defaultdict(list)
        for one in ranges:
            key, route = self._keys[one.number], self._routes[one.number]
            if not any(region.numel for region in route.regions):
                continue
            for piece, region in zip(pieces[key], route.regions, strict=True):
                if (piece.region, piece.data.shape, piece.data.dtype) != (region, region.sizes, route.dtype):
                    raise ValueError(f"the piece of {key} does not have the region and the dtype of its route")
                if region.numel:
                    parts = (part for box in region.boxes for part in _boxes_in_range(box, one))
                    views[route.owner] += [piece.part(part).data for part in parts]
        return views

    def _views_of_wholes(
        self, wholes: Mapping[Key, torch.Tensor], ranges: Iterable[_Range]
    ) -> dict[int, list[torch.Tensor]]:
        flat = {}
        for one in ranges:
            key, route = self._keys[one.number], self._routes[one.number]
            if route.owner == self._wire.rank:
                if (wholes[key].numel(), wholes[key].dtype) != (route.numel, route.dtype):
                    raise ValueError(f"the whole of {key} does not have the size and the dtype of its route")
                flat[one] = wholes[key].detach().view(-1)
        return self._owned_views(flat)

    def _owned_views(self, flat: Mapping[_Range, torch.Tensor]) -> dict[int, list[torch.Tensor]]:
        """Where each holder's elements lie in the owner's memory for the ranges, by holder."""
        views: dict[int, list[torch.Tensor]] = defaultdict(list)
        for one, data in flat.items():
            for rank, regions in self._holders.get(one.number, {}).items():
                for box in (box for region in regions for box in _boxes_in_range(region, one)):
                    start, strides = _start_and_strides(box)
                    offset = int(data.storage_offset()) + start - one.start
                    views[rank].append(data.as_strided(box.sizes, strides, offset))
        return views


def _start(thread: futures.Executor, work: Callable[[], None]) -> futures.Future[None]:
    try:
        return thread.submit(contextvars.copy_context().run, work)  # the context says who hears its heartbeat
    except RuntimeError:  # in an `atexit` handler a pool takes no more work
        work()
        return _finished()


def _finished() -> futures.Future[None]:
    future: futures.Future[None] = futures.Future()
    future.set_result(None)
    return future


@functools.lru_cache(maxsize=1 << 14)  # a model's layers repeat a few shapes, and a loop gathers at every step
def _start_and_strides(box: Region) -> tuple[int, Shape]:
    return box.start, box.strides


def _boxes_in_range(region: Region, one: _Range) -> Iterator[Region]:
    """The parts of a region that lie in a range of the flattened whole."""
    if one.stop - one.start == math.prod(region.frame):
        yield region
        return
    start, stop = region.start, region.start + region.span
    if one.start <= start and stop <= one.stop:
        yield region
        return
    for box in boxes_of_range(region.frame, max(start, one.start), min(stop, one.stop)):
        overlap = intersection(box, region)
        if overlap is not None:
            yield overlap


def _buckets(routes: list[Route], bucket_bytes: int) -> Iterator[list[_Range]]:
    """The first bucket of every owner, then the second of every owner that has one, and so on."""
    by_owner: dict[int, list[list[_Range]]] = defaultdict(list)
    room: dict[int, int] = defaultdict(int)  # in each owner's last bucket
    for number, route in enumerate(routes):
        start = 0
        while start < route.numel:
            if room[route.owner] < route.dtype.itemsize:
                by_owner[route.owner].append([])
                room[route.owner] = max(bucket_bytes, route.dtype.itemsize)
            length = min(route.numel - start, room[route.owner] // route.dtype.itemsize)
            by_owner[route.owner][-1].append(_Range(number, start, start + length))
            room[route.owner] -= length * route.dtype.itemsize
            start += length
    for one_of_each in itertools.zip_longest(*by_owner.values(), fillvalue=()):
        yield list(itertools.chain(*one_of_each))
