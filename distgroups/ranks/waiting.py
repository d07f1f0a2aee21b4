"""How a rank waits in a round, be it an exchange or a roll call."""

from __future__ import annotations

import sys
import time

from distgroups.base.text import name_ranks
from distgroups.ranks.rounds import Outcome, Round

NOTICE_SECONDS = 30.0  # after which one rank says whom the others are waiting for

_LONGEST_PAUSE_SECONDS = 1.0
_STORE_SECONDS_PER_REQUEST = 50e-6


class Wait:
    """One rank's wait in one operation, from when it is made."""

    def __init__(self, operation: str) -> None:
        self.is_notice_settled = False
        self._operation = operation
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def pause(self, this_round: Round) -> None:
        """Sleep before the next look: briefly at first, and never so briefly that many ranks swamp the store.

        `Store.wait` will not do. Each one that runs out is logged, and it locks other threads out of the store.
        """
        shortest = _STORE_SECONDS_PER_REQUEST * len(this_round.members)
        time.sleep(min(shortest + self.seconds / 10, _LONGEST_PAUSE_SECONDS))

    def give_notice_if_due(self, this_round: Round) -> None:
        """One of the waiting ranks says, once, who is late."""
        if self.is_notice_settled or self.seconds <= NOTICE_SECONDS:
            return
        self.is_notice_settled = True
        late = this_round.absent() if this_round.claim_notice() else []
        if late:
            notice = f"distgroups: {self._operation} has been waiting for {name_ranks(late)} for {self.seconds:.0f} s."
            print(notice, file=sys.stderr, flush=True)


def leave(this_round: Round, outcome: Outcome, timeout: float) -> None:
    """The first rank may host the store, so it stays until all have read the outcome, and then clears up."""
    if this_round.rank != this_round.members[0]:
        this_round.depart()
        return
    others = len(this_round.members) - len(outcome.absent) - 1
    started = time.monotonic()
    while this_round.count_departed() < others:
        waited = time.monotonic() - started
        if waited > timeout:
            return
        time.sleep(min(_STORE_SECONDS_PER_REQUEST + waited / 10, _LONGEST_PAUSE_SECONDS))
    if not outcome.absent:  # otherwise a late rank must still find the outcome
        this_round.clear()
