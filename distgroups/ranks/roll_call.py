"""How the ranks of one attempt at a job agree on a number that no earlier attempt had.

A launcher's store outlives a restart, with all that the dead ranks left in it. So each rank that arrives opens a
new roll, numbered by a counter in the store, and those that are waiting sign it. A roll is no older than any rank
that looks at it, so only the living are on it. The number of the roll that all have signed is the attempt's.
"""

from __future__ import annotations

import json
import time
from typing import Any, NamedTuple

import psutil
import torch.distributed as dist

from distgroups.ranks.rounds import Outcome, Reducer, Round
from distgroups.ranks.waiting import Wait, leave

_ROLLS = "rolls"  # how many have been opened, in all attempts
_LAST_FAILURE = "last_failure"
_SIGNING_SECONDS = 5.0  # several times the longest pause of a waiting rank


class _Failure(NamedTuple):
    absent: list[int]
    unix_time: float


class RollCall:
    """This rank's part in one roll call."""

    def __init__(self, operation: str, store: dist.Store, members: list[int], rank: int, timeout: float) -> None:
        self._operation = operation
        self._store = store
        self._members = members
        self._rank = rank
        self._timeout = timeout

    def run(self) -> Outcome:
        """The reply is the attempt's number."""
        missed = self._failure_without_this_rank()
        roll, outcome = self._sign_until_decided()
        if outcome.absent:
            self._store.set(_LAST_FAILURE, json.dumps(_Failure(outcome.absent, time.time())))
        leave(roll, outcome, self._timeout)
        if outcome.absent and missed is not None:
            return Outcome(None, missed.absent)  # The others gave up on this rank, so it ends as they did.
        return outcome

    def _sign_until_decided(self) -> tuple[Round, Outcome]:
        number = self._store.add(_ROLLS, 1)
        roll = self._sign(number)
        wait = Wait(self._operation)
        signed_at = time.monotonic()
        while True:
            newest = self._store.add(_ROLLS, 0)  # read first: a rank may leave a decided roll and open another
            outcome = roll.outcome()
            if outcome is not None:
                return roll, outcome
            if newest != number:
                number = newest
                roll = self._sign(number)
                signed_at = time.monotonic()
                if wait.is_notice_settled:
                    roll.claim_notice()  # so that the newcomer does not repeat it
                continue
            all_had_time_to_sign = time.monotonic() - signed_at > min(_SIGNING_SECONDS, self._timeout / 2)
            if all_had_time_to_sign:
                if wait.seconds > self._timeout:
                    return roll, roll.give_up(_replying(number))
                wait.give_notice_if_due(roll)
            wait.pause(roll)

    def _sign(self, number: int) -> Round:
        roll = Round(dist.PrefixStore(str(number), self._store), self._members, self._rank)
        roll.send(None, _replying(number))
        return roll

    def _failure_without_this_rank(self) -> _Failure | None:
        """The clocks tell whether it was this attempt's. They only decide whom an error names."""
        if not self._store.check([_LAST_FAILURE]):
            return None
        failure = _Failure(*json.loads(self._store.get(_LAST_FAILURE)))
        is_of_this_attempt = failure.unix_time > psutil.Process().create_time()
        return failure if is_of_this_attempt and self._rank in failure.absent else None


def _replying(reply: Any) -> Reducer:
    return lambda messages: reply
