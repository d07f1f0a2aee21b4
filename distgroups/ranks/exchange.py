"""The policy of waiting: each rank sends a message, and stays until all have received one reply.

The store needs no device, can tell which ranks never came, and leaves the job's own process groups
usable after a timeout. The backend's collectives do none of that.
"""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from distgroups.ranks.roll_call import RollCall
from distgroups.ranks.rounds import Outcome, Reducer, Round, store_of
from distgroups.ranks.waiting import Wait, leave

_HEARTBEATS = "heartbeats"  # a key of the operation, not of one round


@dataclass
class _Attempt:
    """What the ranks of a process group have in common since they were last started."""

    number: int
    # Rounds are counted for each operation, so a `save` that one rank called alone does not upset `verify`.
    round_counts: Counter[str] = field(default_factory=Counter)


_ATTEMPTS: WeakKeyDictionary[dist.ProcessGroup, _Attempt] = WeakKeyDictionary()


class Exchange:
    """The rounds of one operation, such as "verify". Messages and replies are JSON data of any size."""

    def __init__(self, operation: str, process_group: dist.ProcessGroup, members: list[int], timeout: float) -> None:
        self._operation = operation
        self._process_group = process_group
        self._members = members
        self._rank = dist.get_rank()  # a background save goes on after the script has destroyed its process group
        self._timeout = timeout
        self._last_beat = time.monotonic()

    def run(self, message: Any, reducer: Reducer) -> Outcome:
        """The last rank to arrive calls `reducer` on all messages, by rank. It must not raise."""
        absent = self.meet()
        if absent:
            return Outcome(None, absent)
        this_round, missed = self._next_open_round()
        this_round.send(message, reducer)
        outcome = self._wait_for_outcome(this_round, reducer)
        leave(this_round, outcome, self._timeout)
        if outcome.absent and missed is not None:
            return missed  # The others gave up on this rank and have moved on, so it ends as they did.
        return outcome

    def meet(self) -> list[int]:
        """Hold a roll call, unless this process group has had one that all came to. Returns the absent ranks."""
        if self._process_group in _ATTEMPTS:
            return []
        store = store_of(self._process_group, "roll_call")
        outcome = RollCall(self._operation, store, self._members, self._rank, self._timeout).run()
        if not outcome.absent:
            _ATTEMPTS[self._process_group] = _Attempt(number=outcome.reply)
        return outcome.absent

    def beat(self) -> None:
        """Tell the waiting ranks that this one has made progress. The ranks must have met."""
        if time.monotonic() - self._last_beat > self._timeout / 10:
            self._operation_store().add(_HEARTBEATS, 1)
            self._last_beat = time.monotonic()

    def _operation_store(self) -> dist.Store:
        return store_of(self._process_group, f"{_ATTEMPTS[self._process_group].number}/{self._operation}")

    def _next_open_round(self) -> tuple[Round, Outcome | None]:
        """The next round, and the outcome of the last one that ended without this rank, if any."""
        counts = _ATTEMPTS[self._process_group].round_counts
        missed = None
        while True:
            store = dist.PrefixStore(str(counts[self._operation]), self._operation_store())
            candidate = Round(store, self._members, self._rank)
            counts[self._operation] += 1
            outcome = candidate.outcome()
            if outcome is None:
                return candidate, missed
            missed = outcome

    def _wait_for_outcome(self, this_round: Round, reducer: Reducer) -> Outcome:
        """Give up once a whole timeout has passed in which no rank made progress."""
        wait = Wait(self._operation)
        deadline = time.monotonic() + self._timeout
        heartbeats = self._operation_store().add(_HEARTBEATS, 0)
        while (outcome := this_round.outcome()) is None:
            wait.give_notice_if_due(this_round)
            if time.monotonic() > deadline:
                heartbeats_before = heartbeats
                heartbeats = self._operation_store().add(_HEARTBEATS, 0)
                if heartbeats == heartbeats_before:
                    return this_round.give_up(reducer)
                deadline = time.monotonic() + self._timeout
            wait.pause(this_round)
        return outcome
