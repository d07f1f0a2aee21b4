"""One round in a store: each rank leaves a message, and the last to do so leaves the outcome for all to read.

Only `give_up` can block. So a policy may clear a round that others are still in.
"""

from __future__ import annotations

import base64
import bisect
import contextlib
import json
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist

_VALUE_BYTES = 4 << 20  # a TCP store refuses a value over 8 MiB
_SHORT_BYTES = 4096  # anything longer that many ranks read or write is worth compressing
_RANKS_PER_KEY = 128  # so that the last rank reads, and deletes, one key for that many ranks
_INLINE_BYTES = _VALUE_BYTES // _RANKS_PER_KEY * 3 // 4  # what fits in a rank's line, in base 64
_NO_VALUE = b"absent"

_MESSAGES = "messages"  # numbered keys, with a line from each rank
_ARRIVED = "arrived"  # how many ranks have sent theirs
_NOTICED = "noticed"  # how many ranks have offered to say who is late
_TIMED_OUT = "timed_out"  # how many ranks have given up waiting
_OUTCOME = "outcome"
_DEPARTED = "departed"  # how many ranks are done with the outcome
_OTHER_KEYS = "other_keys"  # those of attachments, and of the parts of large values

Reducer = Callable[[dict[int, Any]], Any]


class Outcome(NamedTuple):
    """Either the reply, or the ranks that did not send their message in time."""

    reply: Any
    absent: list[int]


class _Parcel(NamedTuple):
    """JSON data of any size: the data itself, or it compressed, or else the keys of its compressed parts."""

    data: Any
    compressed: str  # in base 64
    part_keys: list[str]


class _AbsentKeyError(Exception):
    """It has not been written yet, or the round has been cleared."""


def store_of(process_group: Any, prefix: str) -> dist.Store:
    return dist.PrefixStore(f"distgroups/{prefix}", process_group.get_group_store())


class Round:
    """This rank's side of a round. `store` has a prefix that no other round has, and `members` are sorted."""

    def __init__(self, store: dist.Store, members: list[int], rank: int) -> None:
        self.members = members
        self.rank = rank
        self._store: Any = store

    def send(self, message: Any, reducer: Reducer) -> None:
        """The last rank to send calls `reducer` on all messages, by rank. If that raises, there is no outcome."""
        room = max(_SHORT_BYTES, _VALUE_BYTES // len(self.members))
        parcel = self._pack(message, f"message/{self.rank}", room)
        number = bisect.bisect_left(self.members, self.rank) // _RANKS_PER_KEY
        self._store.append(f"{_MESSAGES}/{number}", json.dumps([self.rank, parcel]) + "\n")
        arrived_last = self._store.add(_ARRIVED, 1) == len(self.members)
        if arrived_last:
            self._publish_outcome(reducer)

    def attach(self, values: Mapping[str, Any]) -> None:
        """Leave values that the reducer may ask for. Ranks that give the same name share one copy."""
        by_key = {f"attachment/{name}": value for name, value in values.items()}
        if not by_key or self._store.check(list(by_key)):
            return
        texts = [json.dumps(self._pack(value, key, room=_SHORT_BYTES)) for key, value in by_key.items()]
        self._store.multi_set(list(by_key), texts)
        self._remember_keys(list(by_key))

    def attachment(self, name: str) -> Any:
        """None if there is none."""
        return self._read_data(f"attachment/{name}")

    def has_outcome(self) -> bool:
        return bool(self._store.check([_OUTCOME]))

    def outcome(self) -> Outcome | None:
        fields = self._read_data(_OUTCOME)
        return None if fields is None else Outcome(*fields)

    def absent(self) -> list[int]:
        """The ranks that have not sent their message."""
        return self._absent_from(self._parcels())

    def claim_notice(self) -> bool:
        """True for the first rank that asks."""
        return self._store.add(_NOTICED, 1) == 1

    def give_up(self, reducer: Reducer) -> Outcome:
        """The first rank to give up makes it the outcome that some are absent. Any other waits for it to do so."""
        gave_up_first = self._store.add(_TIMED_OUT, 1) == 1
        if gave_up_first:
            self._publish_outcome(reducer)
        return Outcome(*self._unpack(_Parcel(*json.loads(self._store.get(_OUTCOME)))))

    def depart(self) -> int:
        """Say that this rank is done with the outcome. Returns how many are."""
        return self._store.add(_DEPARTED, 1)

    def count_departed(self) -> int:
        return self._store.add(_DEPARTED, 0)

    def clear(self) -> None:
        keys = {*self._message_keys(), _ARRIVED, _NOTICED, _TIMED_OUT, _OUTCOME, _DEPARTED}
        with contextlib.suppress(_AbsentKeyError):
            keys.update(self._read(_OTHER_KEYS).decode().split(), [_OTHER_KEYS])
        for key in keys:
            self._store.delete_key(key)

    def _publish_outcome(self, reducer: Reducer) -> None:
        parcels = self._parcels()
        absent = self._absent_from(parcels)
        reply = None
        if not absent:
            try:
                messages = {rank: self._unpack(parcels[rank]) for rank in self.members}
            except _AbsentKeyError:
                return
            reply = reducer(messages)
        parcel = self._pack(Outcome(reply, absent), f"outcome/{self.rank}", room=_SHORT_BYTES)
        # A rank may arrive just as another gives up. Whichever publishes first decides for all.
        self._store.compare_set(_OUTCOME, "", json.dumps(parcel))

    def _parcels(self) -> dict[int, _Parcel]:
        lines = []
        for key in self._message_keys():
            with contextlib.suppress(_AbsentKeyError):
                lines += self._read(key).splitlines()
        return {rank: _Parcel(*fields) for rank, fields in map(json.loads, lines)}

    def _message_keys(self) -> list[str]:
        return [f"{_MESSAGES}/{number}" for number in range(math.ceil(len(self.members) / _RANKS_PER_KEY))]

    def _absent_from(self, parcels: dict[int, _Parcel]) -> list[int]:
        return [rank for rank in self.members if rank not in parcels]

    def _pack(self, data: Any, name: str, room: int) -> _Parcel:
        """Data of more than `room` bytes is compressed. If still long, it goes into keys that begin with `name`."""
        text = json.dumps(data)
        if len(text) <= room:
            return _Parcel(data, "", [])
        compressed = zlib.compress(text.encode(), level=1)
        if len(compressed) <= _INLINE_BYTES:
            return _Parcel(None, base64.b64encode(compressed).decode(), [])
        part_keys = []
        for start in range(0, len(compressed), _VALUE_BYTES):
            key = f"{name}/{start}"
            self._store.set(key, compressed[start : start + _VALUE_BYTES])
            part_keys.append(key)
        self._remember_keys(part_keys)
        return _Parcel(None, "", part_keys)

    def _unpack(self, parcel: _Parcel) -> Any:
        if parcel.compressed:
            return json.loads(zlib.decompress(base64.b64decode(parcel.compressed)))
        if not parcel.part_keys:
            return parcel.data
        return json.loads(zlib.decompress(b"".join(map(self._read, parcel.part_keys))))

    def _remember_keys(self, keys: list[str]) -> None:
        self._store.append(_OTHER_KEYS, " ".join(keys) + " ")

    def _read_data(self, key: str) -> Any:
        try:
            return self._unpack(_Parcel(*json.loads(self._read(key))))
        except _AbsentKeyError:
            return None

    def _read(self, key: str) -> bytes:
        """`get` would wait for an absent key. A failed `compare_set` returns the value, or what it expected."""
        value = self._store.compare_set(key, _NO_VALUE, "")
        if value == _NO_VALUE:
            raise _AbsentKeyError(key)
        return value
