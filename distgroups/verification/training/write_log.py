"""The changes to gathered ZeRO-3 tensors that were thrown away."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from types import CodeType
from typing import Any

from distgroups.backends.hooks.gathered_writes import GatheredWrites
from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.base import call_sites
from distgroups.base.call_sites import Line, user_line
from distgroups.ranks.collectives import this_rank
from distgroups.verification.training.samples import sample

_MOMENTS_FOR_EACH_SITE = 3


class WriteLog:
    """A block is looked into in followed steps, and the first few times that its line runs in any others."""

    def __init__(self, hooks: QuietHooks, moment: Callable[[], int]) -> None:
        """`moment` changes with each backward pass."""
        self.has_looked = False
        self.rank = 0  # remembered, since the process group may be gone by the end
        self.lost: dict[Line | None, dict[int, tuple[int, ...]]] = defaultdict(dict)  # the shapes, by parameter id
        self.names: dict[int, str] = {}  # of the trained models' parameters, by id
        self._moment = moment
        self._hooks = hooks
        self._moments: dict[tuple[CodeType, int], set[int]] = defaultdict(set)  # by the site that begins the block
        GatheredWrites(hooks, sample, self._wants_block, self._on_ended)

    def _wants_block(self) -> bool:
        caller = next(frame for frame in call_sites.frames() if call_sites.package_of(frame) != "distgroups")
        moments = self._moments[caller.f_code, caller.f_lasti]
        if len(moments) < _MOMENTS_FOR_EACH_SITE:
            moments.add(self._moment())
        return self._moment() in moments or not self._hooks.is_resting

    def _on_ended(self, params: list[Any]) -> None:
        self.has_looked = True
        self.rank = this_rank()
        if params:
            self.lost[user_line()].update({id(param): tuple(param.shape) for param in params})
