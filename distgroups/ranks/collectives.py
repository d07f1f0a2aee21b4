"""Collectives on small JSON values, after which every rank has the same result or raises the same error."""

from __future__ import annotations

import base64
import contextlib
import functools
import json
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from distgroups.base.errors import ConfigError, DistgroupsError, RankError, warn
from distgroups.base.text import listing, name_ranks
from distgroups.ranks import heartbeat
from distgroups.ranks.exchange import Exchange
from distgroups.ranks.failures import Failure
from distgroups.ranks.hashes import ranks_by_value, short_hash
from distgroups.ranks.patience import DEFAULT_SECONDS, Patience
from distgroups.ranks.rounds import Reducer
from distgroups.ranks.sets import Replicas, common_ranks, first_replica, rank_set


def require_timeout(timeout: Any) -> None:
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ConfigError(f"timeout is a positive number of seconds, not {timeout!r}.")


def this_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


class _Message(NamedTuple):
    """What a rank sends, and what it gets back: a value, or else the fields of a `Failure`."""

    value: Any = None
    failure: Sequence[Any] | None = None


class Ranks:
    """The ranks that take part in one public call, such as `save`. A lone process is a group of one.

    Each collective here is one exchange through the store, except the all-reduces.
    """

    def __init__(
        self, operation: str, process_group: dist.ProcessGroup | None, timeout: float, is_alone: bool = False
    ) -> None:
        require_timeout(timeout)
        self.operation = operation
        self.timeout = timeout
        self.patience = Patience(timeout)
        self.rank = this_rank()
        self.members = [self.rank]
        self._process_group: Any = process_group
        if dist.is_initialized() and not is_alone:
            if process_group is None:
                self._process_group = dist.group.WORLD
            if dist.get_rank(self._process_group) < 0:
                raise ConfigError(f"Rank {self.rank} is not in the group. Call {operation} on its members only.")
            self.members = sorted(dist.get_process_group_ranks(self._process_group))
        self.size = len(self.members)
        self.is_first = self.rank == self.members[0]
        self._exchange = Exchange(operation, self._process_group, self.members, timeout) if self.size > 1 else None
        self._raised_everywhere: DistgroupsError | None = None
        self._all_have_come = False
        self._member_set = rank_set(self.members)

    @classmethod
    def alone(cls, operation: str) -> Ranks:
        """This process by itself, also within a job."""
        return cls(operation, None, timeout=DEFAULT_SECONDS, is_alone=True)

    def among_members(self, replicas: Replicas) -> frozenset[int]:
        return self._member_set if replicas is None else common_ranks(replicas, self._member_set)

    def is_first_replica(self, replicas: Replicas) -> bool:
        return first_replica(replicas, self._member_set) == self.rank

    @contextlib.contextmanager
    def fail_together(self, long_running: bool = False) -> Iterator[None]:
        """If the block raises on any rank, it raises on all. No rank leaves it before all have finished it.

        With `long_running`, each `heartbeat.beat` inside the block makes the other ranks wait longer.
        """
        with self.fail_at_next_collective(long_running):
            yield
        self.barrier()

    @contextlib.contextmanager
    def fail_at_next_collective(self, long_running: bool = False) -> Iterator[None]:
        """As `fail_together`, without an exchange of its own: the others raise in the collective that follows."""
        listening: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if long_running and self._exchange is not None:
            with self._talking():
                self._require_present(self._exchange.meet())  # or nobody could hear the beats
            listening = heartbeat.heard_by(self._exchange.beat)
        try:
            with listening, self.patience.applied():
                yield
        except Exception as error:
            if error is self._raised_everywhere:
                raise
            # With a failure among the messages, this exchange raises on every rank.
            self._send(_Message(failure=Failure.of(error, [self.rank])), dict, cause=error)

    def reduce(self, value: Any, reducer: Reducer) -> Any:
        """One rank calls `reducer` on the values of all, by rank. Every rank gets its result, or its error."""
        with self.fail_at_next_collective():
            json.dumps(value)  # a rank that cannot send its value must not keep the others waiting
        return self._send(_Message(value), reducer)

    def gather(self, value: Any) -> dict[int, Any]:
        """Every rank gets the values of all, by rank. Use `reduce` where a summary of them will do."""
        return dict(self.reduce(value, lambda values: list(values.items())))

    def broadcast(self, value: Any) -> Any:
        """Every rank gets the first rank's value."""
        return self.reduce(value if self.is_first else None, lambda values: values[self.members[0]])

    def barrier(self) -> None:
        self.reduce(None, lambda values: None)

    def warn(self, message: str) -> None:
        """Warn on the first rank. If warnings are set to raise, all ranks do."""
        with self.fail_together():
            if self.is_first:
                warn(message)

    def require_same(self, arguments: Any) -> None:
        """Raise unless all ranks were called alike. Only a hash of `arguments` is sent."""
        alike = self.reduce(short_hash(arguments), _differing_ranks)
        if alike:
            sides = listing([name_ranks(ranks) for ranks in alike], separator=" and on ")
            self._raised_everywhere = RankError(
                f"{self.operation} was given different arguments or models on {sides}. Pass the same on every rank. "
                "distgroups.verify shows how models differ; for pipeline stages pass layout=Layout(stage=...).",
                tuple(rank for ranks in alike[1:] for rank in ranks),
            )
            raise self._raised_everywhere

    def all_reduce_sum(self, numbers: Sequence[int], model_device: torch.device | None = None) -> list[int]:
        """Sum unsigned 64-bit numbers in one all-reduce. It cannot name absent ranks, so meet just before it.

        NCCL needs this rank's GPU, and a script that never called `set_device` shows it only through its model.
        """
        if self.size == 1 or not numbers:
            return list(numbers)
        device = self._collective_device(model_device)
        halves = torch.tensor([divmod(number, 1 << 32) for number in numbers], dtype=torch.int64, device=device)
        dist.all_reduce(halves, group=self._process_group)
        return [(high << 32) + low for high, low in halves.tolist()]

    def all_reduce_floats(self, numbers: np.ndarray, model_device: torch.device | None = None) -> np.ndarray:
        """As `all_reduce_sum`, for an array of floats, which it may overwrite."""
        if self.size == 1 or not numbers.size:
            return numbers
        total = torch.from_numpy(numbers).to(self._collective_device(model_device))
        dist.all_reduce(total, group=self._process_group)
        return total.cpu().numpy()

    def _collective_device(self, model_device: torch.device | None) -> torch.device | None:
        if "cpu" in dist.get_backend_config(self._process_group):
            return torch.device("cpu")
        return self._process_group.bound_device_id or model_device or torch.accelerator.current_accelerator()

    def sum_in_store(self, numbers: Sequence[int]) -> list[int]:
        """As `all_reduce_sum`, in one exchange, which leaves the process group alone. Zeros are not sent."""
        array = np.array(numbers, dtype="<u8")
        places = np.flatnonzero(array)
        packed = zlib.compress(np.concatenate([np.diff(places, prepend=0).astype("<u8"), array[places]]).tobytes(), 1)
        return self.reduce(base64.b64encode(packed).decode(), functools.partial(_add_packed, len(numbers)))

    def _send(self, message: _Message, reducer: Reducer, cause: Exception | None = None) -> Any:
        with self._talking():
            reply = self._run_exchange(message, functools.partial(self._make_reply, reducer))
            if reply.failure is not None:
                raise Failure(*reply.failure).as_error() from cause
        return reply.value

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        """An error in this block reaches every rank by itself, and must not be sent round again."""
        try:
            yield
        except dist.DistNetworkError as error:
            self._raised_everywhere = RankError(
                f"distgroups.{self.operation} has lost the job's store. Rank 0 or its launcher hosts it; see its log.",
                ranks=(0,),
                absent=True,
            )
            raise self._raised_everywhere from error
        except DistgroupsError as error:
            self._raised_everywhere = error
            raise

    def _run_exchange(self, message: _Message, make_reply: Reducer) -> _Message:
        if self._exchange is None:  # through JSON all the same, so that one process behaves as several do
            return _Message(*_through_json(make_reply({self.rank: _through_json(message)})))
        outcome = self._exchange.run(message, make_reply)
        self._require_present(outcome.absent)
        self._all_have_come = True
        return _Message(*outcome.reply)

    def _require_present(self, absent: list[int]) -> None:
        if not absent:
            return
        if self._all_have_come:
            message = (
                f"{name_ranks(absent)} made no progress in distgroups.{self.operation} for {self.timeout:g} s. "
                "Look in their logs for a crash. If the storage is slow or unavailable, raise timeout=."
            )
        else:
            message = (
                f"{name_ranks(absent)} did not reach distgroups.{self.operation} within {self.timeout:g} s. "
                "It is collective: call it on every rank, not under `if rank == 0`. "
                "If they did call it, look in their logs for a crash, or raise timeout=."
            )
        raise RankError(message, ranks=tuple(absent), absent=True)

    def _make_reply(self, reducer: Reducer, received: dict[int, Any]) -> _Message:
        messages = {rank: _Message(*fields) for rank, fields in received.items()}
        failures = {rank: Failure(*one.failure) for rank, one in messages.items() if one.failure is not None}
        if failures:
            return _Message(failure=Failure.merge(failures, self.size))
        try:
            return _Message(_through_json(reducer({rank: one.value for rank, one in messages.items()})))
        except Exception as error:
            return _Message(failure=Failure.of(error, self.members))


def _add_packed(count: int, received: dict[int, str]) -> list[int]:
    halves = np.zeros((count, 2), dtype=np.int64)  # of 32 bits each, so that their sums cannot overflow
    for text in received.values():
        gaps, numbers = np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype="<u8").reshape(2, -1)
        halves[np.cumsum(gaps)] += numbers.view("<u4").reshape(-1, 2)
    return [(high << 32) + low for low, high in halves.tolist()]


def _differing_ranks(hashes: dict[int, str]) -> list[list[int]]:
    alike = ranks_by_value(hashes)
    return alike if len(alike) > 1 else []


def _through_json(value: Any) -> Any:
    return json.loads(json.dumps(value))
