"""DeepSpeed stores its experts' weights under global numbers, and their optimizer state under each rank's own."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from distgroups.checkpoint.foreign.contents import Group, without_wrappers

_EXPERT = re.compile(r"(?P<list>.*deepspeed_moe\.experts\.deepspeed_experts)\.(?P<number>\d+)\.(?P<rest>.+)")


class Experts:
    def __init__(self, keys: Iterable[str], config: Mapping[str, Any]) -> None:
        self._is_data_first = bool(config.get("use_data_before_expert_parallelism"))
        self._counts: dict[str, int] = defaultdict(int)  # by the name of each list of experts
        for found in filter(None, map(_EXPERT.fullmatch, map(without_wrappers, keys))):
            self._counts[found["list"]] = max(self._counts[found["list"]], int(found["number"]) + 1)

    def sharers(self, rank_count: int, ep_size: int) -> list[range]:
        """For each place in an expert-parallel group, the ranks that hold its experts."""
        copies = rank_count // ep_size
        if self._is_data_first:
            return [range(place * copies, (place + 1) * copies) for place in range(ep_size)]
        return [range(place, rank_count, ep_size) for place in range(ep_size)]

    def join(self, parts: Sequence[Group]) -> Group:
        """One group, from what each place in an expert-parallel group has of it."""
        if len(parts) == 1:
            return parts[0]
        members = {}
        for place, part in enumerate(parts):
            for name, member in part.members.items():
                members[self._global_name(name, place, len(parts))] = member
        return Group(parts[0].options, members)

    def join_unsharded(self, by_rank: Sequence[Group]) -> Group:
        """At stage 0, each rank of the largest expert-parallel group saves all its groups."""
        options = by_rank[0].options
        ep_size = int(options["name"].removeprefix("ep_size_")) if options.get("moe") else 1
        return self.join([by_rank[ranks[0]] for ranks in self.sharers(len(by_rank), ep_size)])

    def _global_name(self, name: str, place: int, ep_size: int) -> str:
        found = _EXPERT.fullmatch(without_wrappers(name))
        if found is None or found["list"] not in self._counts:
            raise ValueError(f"{name} is in a group of experts, and no expert's file holds it")
        first = place * self._counts[found["list"]] // ep_size
        return f"{found['list']}.{first + int(found['number'])}.{found['rest']}"
