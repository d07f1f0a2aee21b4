"""Talk between ranks so that every rank ends the same way.

Small messages go through the process group's store, not its backend. That needs no device, can name the
ranks that never came, and leaves the job's own groups usable after a timeout.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import threading
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from distgroups import _errors
from distgroups._errors import ConfigError, DistgroupsError, RankError
from distgroups._text import listing, name_ranks

TIMEOUT = 120.0
T = TypeVar("T")

# Rounds are counted for each operation, so a `save` that one rank called alone does not upset `verify`.
_ROUNDS: WeakKeyDictionary[Any, Counter[str]] = WeakKeyDictionary()


def this_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def short_hash(data: Any) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()[:24]


def classes(by_rank: dict[int, Any]) -> list[list[int]]:
    """Ranks grouped by equal value: the largest class first, and of equal ones that with the lowest rank."""
    found = defaultdict(list)
    for rank in sorted(by_rank):
        found[by_rank[rank]].append(rank)
    return sorted(found.values(), key=len, reverse=True)


class Ranks:
    """The ranks that take part in one collective call. A lone process is a group of one."""

    def __init__(self, operation: str, group: dist.ProcessGroup | None, timeout: float) -> None:
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise ConfigError(f"timeout is a positive number of seconds, not {timeout!r}.")
        self.operation, self.timeout = operation, timeout
        self.rank = this_rank()
        self.members = [0]
        if dist.is_initialized():
            self.group: Any = dist.group.WORLD if group is None else group
            if dist.get_rank(self.group) < 0:
                raise ConfigError(f"Rank {self.rank} is not in the group. Call {operation} on its members only.")
            self.members = sorted(dist.get_process_group_ranks(self.group))
        self.is_first = self.rank == self.members[0]
        self._leaders: dict[frozenset[int] | None, bool] = {None: self.is_first}

    def leads(self, holders: frozenset[int] | None) -> bool:
        """Whether this rank speaks for a piece that several hold."""
        if holders not in self._leaders:
            self._leaders[holders] = min(holders.intersection(self.members)) == self.rank  # type: ignore[union-attr]
        return self._leaders[holders]

    def combine(self, work: Callable[[], Any], reduce: Callable[[dict[int, Any]], Any], slow: bool = False) -> Any:
        """Run `work` everywhere and `reduce` once, on the JSON results; every rank gets what it returns.

        If either raises, or a rank is absent, every rank raises the same error. With `slow`, the timeout
        does not run while any rank is still inside `work`.
        """
        cause = None
        try:
            with self._pulsing() if slow and len(self.members) > 1 else contextlib.nullcontext():
                message = json.dumps([self.rank, None, work()])
        except Exception as error:
            cause, message = error, json.dumps([self.rank, _describe(error), None])
        try:
            alone = len(self.members) == 1
            outcome = json.loads(self._conclude(message, reduce)) if alone else self._meet(message, reduce)
        except dist.DistNetworkError as error:
            lost = (
                f"distgroups.{self.operation} has lost the job's store. Rank 0 or its launcher hosts it; see its log."
            )
            raise RankError(lost, (0,), absent=True) from error
        if "value" in outcome:
            return outcome["value"]
        if outcome["kind"] == "RankError":
            raise RankError(outcome["message"], tuple(outcome["ranks"]), outcome["absent"]) from cause
        raise getattr(_errors, outcome["kind"])(outcome["message"]) from cause

    def together(self, work: Callable[[], T], same: Callable[[T], Any] | None = None, slow: bool = False) -> T:
        """Run `work` everywhere and return the local result. `same` picks what all ranks must agree on."""
        results = []

        def run() -> str:
            results.append(work())
            return short_hash(same and same(results[0]))

        def compare(hashes: dict[int, str]) -> None:
            if len(found := classes(hashes)) > 1:
                raise RankError(
                    f"{self.operation} was given different arguments or models on "
                    f"{listing([name_ranks(ranks) for ranks in found], joint=' and on ')}. Pass the same on every "
                    "rank. distgroups.verify shows how models differ; for pipeline stages pass each stage's group=.",
                    tuple(rank for ranks in found[1:] for rank in ranks),
                )

        self.combine(run, compare, slow)
        return results[0]

    def from_first(self, work: Callable[[], Any], slow: bool = False) -> Any:
        return self.combine(lambda: self.is_first and work(), lambda results: results[self.members[0]], slow)

    def add(self, numbers: Sequence[int], model_device: torch.device | None = None) -> list[int]:
        """Sum unsigned 64-bit numbers over the ranks, in one all-reduce. Meet first: this has no timeout.

        NCCL needs this rank's GPU, and a script that never called `set_device` shows it only through its model.
        """
        if len(self.members) == 1 or not numbers:
            return list(numbers)
        device = self.group.bound_device_id or model_device or torch.accelerator.current_accelerator()
        device = "cpu" if "cpu" in dist.get_backend_config(self.group) else device
        halves = torch.tensor([divmod(number, 1 << 32) for number in numbers], dtype=torch.int64, device=device)
        dist.all_reduce(halves, group=self.group)
        return [(high << 32) + low for high, low in halves.tolist()]

    @property
    def _store(self) -> dist.Store:
        return dist.PrefixStore(f"distgroups/{self.operation}", self.group.get_group_store())

    def _meet(self, message: str, reduce: Callable[[dict[int, Any]], Any]) -> dict[str, Any]:
        rounds = _ROUNDS.setdefault(self.group, Counter())
        missed = None
        while True:
            store = dist.PrefixStore(str(rounds[self.operation]), self._store)
            rounds[self.operation] += 1
            if not store.check(["outcome"]):
                break
            # The others gave up on this rank. Either it is late or they will try again: wait and see.
            missed = json.loads(zlib.decompress(store.get("outcome")))
        store.append("messages", message + "\n")  # type: ignore[attr-defined]
        if store.add("arrived", 1) == len(self.members) or (not self._wait(store) and store.add("judge", 1) == 1):
            # The last to arrive, or the first to time out, decides for all.
            decided = zlib.compress(self._conclude(store.get("messages").decode(), reduce).encode())
            store.compare_set("outcome", "", decided)  # type: ignore[arg-type]
        outcome = json.loads(zlib.decompress(store.get("outcome")))
        self._leave(store, outcome)
        return missed if missed and outcome.get("absent") else outcome

    def _wait(self, store: dist.Store) -> bool:
        pulse, before = self._store.add("pulse", 0), None
        while pulse != before:
            with contextlib.suppress(RuntimeError):  # how every store reports a timeout
                store.wait(["outcome"], timedelta(seconds=self.timeout))
                return True
            pulse, before = self._store.add("pulse", 0), pulse
        return False

    def _leave(self, store: dist.Store, outcome: dict[str, Any]) -> None:
        """The first rank may host the store, so it stays until all have read. Then it removes the round."""
        absent = len(outcome["ranks"]) if outcome.get("absent") else 0
        if not self.is_first:
            store.add("left", 1)
            return
        deadline = time.monotonic() + self.timeout
        while store.add("left", 0) < len(self.members) - absent - 1:
            if time.monotonic() > deadline:
                return
            time.sleep(0.001)
        if not absent:
            for key in ("messages", "arrived", "judge", "outcome", "left"):
                store.delete_key(key)

    def _conclude(self, messages: str, reduce: Callable[[dict[int, Any]], Any]) -> str:
        rows = sorted(map(json.loads, messages.splitlines()), key=lambda row: row[0])
        if absent := sorted(set(self.members) - {rank for rank, _, _ in rows}):
            message = (
                f"{name_ranks(absent)} did not reach distgroups.{self.operation} within {self.timeout:g} s. "
                "It is collective: call it on every rank, not under `if rank == 0`. If they did call it, "
                "look in their logs for a crash, or raise timeout=."
            )
            return json.dumps({"kind": "RankError", "message": message, "ranks": absent, "absent": True})
        failures = {rank: tuple(failure) for rank, failure, _ in rows if failure}
        if not failures:
            try:
                return json.dumps({"value": reduce({rank: result for rank, _, result in rows})})
            except Exception as error:
                failures = dict.fromkeys(self.members, _describe(error))
        found = classes(failures)
        kind, message = failures[found[0][0]]
        if len(found[0]) < len(self.members):
            message = listing([f"On {name_ranks(ranks)}: {failures[ranks[0]][1]}" for ranks in found], 3, "\n")
        return json.dumps({"kind": kind, "message": message, "ranks": list(failures), "absent": False})

    @contextlib.contextmanager
    def _pulsing(self) -> Iterator[None]:
        done, store = threading.Event(), self._store

        def pulse() -> None:
            while not done.wait(self.timeout / 4):
                store.add("pulse", 1)

        thread = threading.Thread(target=pulse, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def _describe(error: Exception) -> tuple[str, str]:
    name = type(error).__name__
    if isinstance(error, DistgroupsError) and hasattr(_errors, name):
        return name, str(error)
    return "RankError", f"{name}: {error}"
