"""Progress of a long save or load, as lines that suit a terminal and a cluster's log alike."""

from __future__ import annotations

import sys
import time

from distgroups.base.text import byte_size
from distgroups.ranks.heartbeat import beat

FIRST_SECONDS, EVERY_SECONDS = 2.0, 5.0


class Progress:
    """Counts this rank's bytes. A short operation prints nothing."""

    def __init__(self, what: str, total: int, shown: bool, whose: str = "this rank's ") -> None:
        self._whose = whose
        self._what, self._total, self._done = what, total, 0
        self._due = time.monotonic() + FIRST_SECONDS if shown else float("inf")

    def advance(self, size: int) -> None:
        beat()
        self._done += size
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + EVERY_SECONDS
            share = f"{self._done / max(self._total, 1):.0%} of {self._whose}{byte_size(self._total)}"
            print(f"distgroups: {self._what}: {share}", file=sys.stderr, flush=True)
