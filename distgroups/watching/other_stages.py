"""Bring rank 0 the status of the ranks that train other parts of the model, where no command collects it."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from distgroups.ranks.rounds import store_of
from distgroups.watching.status import STATUS_JSON, Status

_SENDERS = "senders"


class OtherStages:
    """The first rank of each other stage keeps its latest status in the store. Nobody waits for anybody."""

    def __init__(self, name: str) -> None:
        """`name` is the same on every rank."""
        self.statuses: list[Status] = []  # on rank 0, in the order of their ranks
        self._prefix = f"{name}/statuses"
        self._has_sent = False

    def send(self, status: Status) -> None:
        if not dist.is_initialized():
            return
        with contextlib.suppress(dist.DistError):
            store: Any = store_of(dist.group.WORLD, self._prefix)  # torch's stubs lack `append`
            store.set(str(status.rank), STATUS_JSON.dump_json(replace(status, curves=())).decode())
            if not self._has_sent:
                store.append(_SENDERS, f"{status.rank} ")
                self._has_sent = True

    def receive(self) -> None:
        if not dist.is_initialized():
            return
        with contextlib.suppress(dist.DistError):
            store = store_of(dist.group.WORLD, self._prefix)
            if store.check([_SENDERS]):
                senders = sorted(set(map(int, store.get(_SENDERS).split())))
                self.statuses = [STATUS_JSON.validate_json(store.get(str(rank))) for rank in senders]
