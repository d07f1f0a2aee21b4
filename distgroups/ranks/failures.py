"""An exception as plain data, so that every rank can raise what one of them met."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from distgroups.base import errors
from distgroups.base.errors import DistgroupsError, RankError
from distgroups.base.text import listing, name_ranks
from distgroups.ranks.hashes import ranks_by_value


class Failure(NamedTuple):
    error_class: str  # a name in distgroups.base.errors
    message: str
    ranks: Sequence[int]

    @classmethod
    def of(cls, error: Exception, ranks: Sequence[int]) -> Failure:
        """One of our errors keeps its class. Any other becomes a `RankError`."""
        for base in type(error).__mro__:
            if base.__module__ == errors.__name__ and issubclass(base, DistgroupsError):
                return cls(base.__name__, str(error), ranks)
        return cls(RankError.__name__, f"{type(error).__name__}: {error}", ranks)

    @classmethod
    def merge(cls, failures: Mapping[int, Failure], rank_count: int) -> Failure:
        """One failure for all. Unless all `rank_count` ranks failed alike, it says which met what."""
        alike = ranks_by_value({rank: (one.error_class, one.message) for rank, one in failures.items()})
        commonest = failures[alike[0][0]]
        message = commonest.message
        if len(alike[0]) < rank_count:
            lines = [f"On {name_ranks(ranks)}: {failures[ranks[0]].message}" for ranks in alike]
            message = listing(lines, 3, "\n")
        return cls(commonest.error_class, message, list(failures))

    def as_error(self) -> DistgroupsError:
        if self.error_class == RankError.__name__:
            return RankError(self.message, tuple(self.ranks))
        return getattr(errors, self.error_class)(self.message)
