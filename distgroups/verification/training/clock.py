"""A name for this point of the job, which the ranks that train a model together find without a message.

It is the number of collectives that their wrapper's process groups have run. Ranks agree on that also when they have
taken different numbers of steps, as after DDP's `join`.
"""

from __future__ import annotations

from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from distgroups.backends.hooks.process_groups import hear_sends
from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.backends.libraries.torch_internals import collectives_so_far, has_several_backends
from distgroups.verification.training.history import History
from distgroups.verification.training.peers import Peers


class Clock:
    """What a rank sends and receives is left out: gloo counts that too, and the other ranks have no part in it."""

    def __init__(self, hooks: QuietHooks) -> None:
        self._sends: WeakKeyDictionary[dist.ProcessGroup, int] = WeakKeyDictionary()  # that the backend has counted
        self._count_before_send = 0
        hear_sends(hooks, self._before_send, self._after_send)

    def name_look(self, history: History, peers: Peers) -> str | None:
        """None if the count cannot be trusted. Ranks that were compared at different points would seem to differ."""
        if not peers.process_groups:
            return f"step {history.step}"
        count = 0
        for process_group in peers.process_groups:
            its_count = collectives_so_far(process_group)
            if its_count is None:
                return None
            count += its_count - self._sends.get(process_group, 0)
        looks = history.looks_at_clock[count] + 1
        history.looks_at_clock = Counter({count: looks})
        # The count stands still if the script goes round the wrapper, but also if the model's collectives go through
        # another backend than the one that is asked.
        may_count_others = looks > 1 and any(map(has_several_backends, peers.process_groups))
        return None if may_count_others else f"{count}/{looks}"

    def _before_send(self, process_group: Any) -> None:
        self._count_before_send = collectives_so_far(process_group) or 0

    def _after_send(self, process_group: Any) -> None:
        counted = (collectives_so_far(process_group) or 0) - self._count_before_send
        self._sends[process_group] = self._sends.get(process_group, 0) + counted
