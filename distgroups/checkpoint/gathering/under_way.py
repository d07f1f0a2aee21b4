"""A gather under way, and how ranks stay in step while the user's code runs between the buckets.

Before each bucket the ranks take a poll, which is one small all-reduce. An `update` that reads a gather takes one
before each of its batches. The two are alike, so that a rank which is in one while another is in the other can tell.
"""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Collection, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn

from distgroups.backends import LiveModel
from distgroups.base.errors import CheckpointError, ConfigError, RankError
from distgroups.checkpoint.gathering.itinerary import Itinerary, Pieces
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.checksum import LATEST

Pair = tuple[str, torch.Tensor]

# With the model that each reads. They are in the order of the calls, which is the same on all ranks.
_UNDER_WAY: WeakKeyDictionary[Gathering, nn.Module] = WeakKeyDictionary()


class Poll(NamedTuple):
    """What a rank says, and then the sums over all ranks."""

    mark: int = 0  # a number that should be the same on all
    gathering: int = 0
    wanting: int = 0  # the next bucket
    wanting_broadcast: int = 0
    having: int = 0  # another batch, for an update
    failed: int = 0

    def taken(self, ranks: Ranks, device: torch.device | None) -> Poll:
        """Collective."""
        return Poll(*ranks.all_reduce_sum(self, device))


def abandon_gathers() -> None:
    """For when the ranks are out of step, and so one more collective call would hang."""
    for gathering in list(_UNDER_WAY):
        gathering.abandon()


def release_other_ranks() -> None:
    """Call before talking to them. They do not return from a gather to this rank alone until it has fetched all."""
    for gathering in list(_UNDER_WAY):
        if gathering.keeps_others_waiting:
            gathering.fetch_rest()


def fetch_before_writing(live: LiveModel, names: Collection[str]) -> None:
    """Collective. A gather of this model must not find the new values in place of those that it was called on."""
    for gathering, model in list(_UNDER_WAY.items()):
        if model is live.root.module and gathering.has_yet_to_read(names):
            gathering.fetch_rest()


class Gathering(Iterator[Pair]):
    """What `gather` returns. The ranks go on sending for as long as any of them is in the loop."""

    def __init__(self, itinerary: Itinerary, pieces: Pieces, ranks: Ranks, live: LiveModel) -> None:
        self._itinerary = itinerary
        self._pieces = pieces
        self._ranks = ranks
        self._device = live.accelerator_device()
        self._buckets = deque(itinerary.buckets)  # that are yet to come
        self._checksums_at_call = self._checksums(itinerary.specs)
        self._fetched: deque[Pair] = deque()
        self._is_closed = False
        _UNDER_WAY[self] = live.root.module

    def __iter__(self) -> Iterator[Pair]:
        """A generator, which ends with its loop even if the caller keeps this object."""
        try:
            while self._has_more():
                yield self._pop()
        finally:
            self.close()

    def __next__(self) -> Pair:
        if not self._has_more():
            raise StopIteration
        return self._pop()

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        """Leave the loop. If the ranks are out of step or the model has changed, those that have stayed raise."""
        self._is_closed = True
        self._fetched.clear()
        # The cyclic collector comes at any moment, even between two other collectives. It clears weak references first.
        is_collected = self not in _UNDER_WAY
        if is_collected or sys.is_finalizing() or not dist.is_initialized():
            self.abandon()
        with contextlib.suppress(RankError, CheckpointError):
            self.serve_others()

    def serve_others(self) -> None:
        while self._buckets:
            self._take_turn(is_wanted=False)

    def abandon(self) -> None:
        if self._buckets:
            self._is_closed = True
            self._buckets.clear()

    @property
    def keeps_others_waiting(self) -> bool:
        return not self._itinerary.request.is_for_all and self._ranks.size > 1

    def has_yet_to_read(self, names: Collection[str]) -> bool:
        next_number = len(self._itinerary.buckets) - len(self._buckets)
        return any(self._itinerary.last_reads.get(name, -1) >= next_number for name in names)

    def fetch_rest(self) -> None:
        """The tensors then wait in host memory."""
        while self._buckets:
            self._fetched.extend((key, tensor.cpu()) for key, tensor in self._take_turn(is_wanted=True))

    def _pop(self) -> Pair:
        key, tensor = self._fetched.popleft()
        return key, tensor.to(self._device or "cpu")

    def _has_more(self) -> bool:
        if self._is_closed:
            raise ConfigError("A gather serves one loop, and that has ended. Call it again, or keep its dict().")
        if not self._fetched and self._buckets:
            self._fetched.extend(self._take_turn(is_wanted=True))
        return bool(self._fetched)

    def _take_turn(self, is_wanted: bool) -> list[Pair]:
        try:
            poll = self._poll(is_wanted)
            if not poll.wanting:
                self._buckets.clear()
                return []
            if poll.failed:
                raise CheckpointError(
                    "The model has changed inside the loop over distgroups.gather, which would give a mix of old and "
                    "new weights. Step or load after the loop, or take dict(gather(...)) first."
                )
            pairs = self._fetch(is_broadcast=poll.wanting_broadcast > 0)
            self._buckets.popleft()
            return pairs
        except BaseException:
            self.abandon()
            raise

    def _poll(self, is_wanted: bool) -> Poll:
        is_receiver = self._ranks.rank == self._itinerary.request.receiver
        mark = self._itinerary.id + len(self._buckets)
        own = Poll(mark, gathering=1, wanting=is_wanted, wanting_broadcast=is_wanted and not is_receiver)
        poll = own._replace(failed=self._has_changed()).taken(self._ranks, self._device)
        if poll.gathering < self._ranks.size or poll.mark != mark * self._ranks.size:
            abandon_gathers()
            raise RankError(
                "The ranks are out of step in distgroups.gather: some are in another gather, or in update. "
                "Where those take turns, every rank must take the same tensors. For one rank alone, pass to=."
            )
        return poll

    def _checksums(self, keys: Collection[str]) -> dict[str, int]:
        """Of this rank's pieces of those tensors."""
        checksums = LATEST.checksums_in_blocks(self._pieces.get(key, ()) for key in keys)
        return dict(zip(keys, checksums, strict=True))

    def _has_changed(self) -> bool:
        """Whether the next bucket's pieces are no longer as they were at the call."""
        now = self._checksums(self._buckets[0])
        return any(checksum != self._checksums_at_call[key] for key, checksum in now.items())

    def _fetch(self, is_broadcast: bool) -> list[Pair]:
        """Each tensor has memory of its own. A view would keep its bucket alive, and be pickled with all of it."""
        itinerary, specs = self._itinerary, self._buckets[0]
        receiver = itinerary.request.receiver
        pieces = {
            key: [piece._replace(data=piece.data.to(spec.dtype)) for piece in self._pieces.get(key, ())]
            for key, spec in specs.items()
        }
        wholes = {}
        if is_broadcast or self._ranks.rank == receiver:
            wholes = {key: spec.empty(self._device or "cpu") for key, spec in specs.items()}
        itinerary.transfer.gather_some(specs, pieces, wholes)
        if is_broadcast:
            itinerary.wire.broadcast(list(wholes.values()), receiver)
        return list(wholes.items())
