"""The policy of not waiting: a rank posts its message and goes on, and looks for the outcome later.

There can be no roll call here, so an attempt at the job is known by tickets. Each process takes one as it starts. Once
the living have theirs, the count is the same for all of them, and higher than any that the dead have seen.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from weakref import WeakSet

import torch.distributed as dist

from distgroups.ranks.rounds import Round, store_of
from distgroups.ranks.waiting import Wait

_TICKETS = "tickets"  # how many have been taken, in all attempts
_KEPT_SECONDS = 60.0
_KEPT_ROUNDS = 2

_JOINED: WeakSet[dist.ProcessGroup] = WeakSet()

# From the messages by rank, and a function from an attachment's name to its value or None.
Reducer = Callable[[dict[int, Any], Callable[[str], Any]], Any]


def join() -> None:
    """Call as early as may be: after a restart, a round completes only if all had joined before any posted."""
    world = dist.group.WORLD
    if world is not None and world not in _JOINED:
        _store().add(_TICKETS, 1)
        _JOINED.add(world)


def is_first_to_claim(name: str) -> bool:
    """True for one rank of the job."""
    return not dist.is_initialized() or _store().add(f"claims/{name}", 1) == 1


class _Posted(NamedTuple):
    """A round that this rank has posted to. It holds no store, which must not outlive its process group."""

    prefix: str
    members: list[int]
    posted_at: float

    def open(self) -> Round:
        return Round(dist.PrefixStore(self.prefix, _store()), self.members, dist.get_rank())


class Board:
    """The rounds that this rank has posted to, and does not yet know the outcome of."""

    def __init__(self) -> None:
        self.completed = 0
        self.abandoned = 0
        self._pending: list[_Posted] = []
        self._has_lost_store = False  # its host has ended, or died

    @property
    def has_pending_rounds(self) -> bool:
        return bool(self._pending)

    def post(
        self, name: str, members: list[int], message: Any, attachments: Mapping[str, Any], reducer: Reducer
    ) -> None:
        """The last of `members` to post under `name` calls `reducer`."""
        if self._has_lost_store:
            return
        try:
            posted = _Posted(f"{_attempt()}/{name}", members, time.monotonic())
            self._pending.append(posted)
            this_round = posted.open()
            this_round.attach(attachments)
            this_round.send(message, lambda messages: reducer(messages, this_round.attachment))
        except dist.DistError:
            self._has_lost_store = True

    def collect(self, patience: float = 0.0) -> list[Any]:
        """The replies that have come. It waits up to `patience` seconds for that of the latest round."""
        if self._has_lost_store or not self._pending or not dist.is_initialized():
            return []
        latest = self._pending[-1]
        wait = Wait("a board")
        try:
            replies = self._take_replies()
            while latest in self._pending and wait.seconds < patience:
                wait.pause(latest.open())
                if latest.open().has_outcome():
                    replies += self._take_replies()
            self._abandon_old_rounds()
        except dist.DistError:
            self._has_lost_store = True
            return []
        return replies

    def _take_replies(self) -> list[Any]:
        """The last rank to take a reply clears its round."""
        replies = []
        for posted in list(self._pending):
            this_round = posted.open()
            outcome = this_round.outcome()
            if outcome is None or outcome.absent:
                continue
            if this_round.depart() == len(posted.members):
                this_round.clear()
            self._pending.remove(posted)
            self.completed += 1
            replies.append(outcome.reply)
        return replies

    def _abandon_old_rounds(self) -> None:
        for posted in self._pending[:-_KEPT_ROUNDS]:
            if time.monotonic() - posted.posted_at > _KEPT_SECONDS:
                posted.open().clear()
                self._pending.remove(posted)
                self.abandoned += 1


def _attempt() -> int:
    """In the first attempt there are no dead, so it does not matter that some have yet to join."""
    join()
    return max(_store().add(_TICKETS, 0), dist.get_world_size())


def _store() -> dist.Store:
    return store_of(dist.group.WORLD, "board")
