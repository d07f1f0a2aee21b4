"""What a check is: something that each rank observes, and a way to compare the observations.

Most checks are of two kinds, and are made by `local_check` or `agreement_check`. Beside what it observes, a check
yields `Checked` when it had something to look at, and `NotChecked` for what it had to leave out.
"""

from __future__ import annotations

import enum
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

from distgroups.base.call_sites import Line
from distgroups.base.report import Severity
from distgroups.base.text import name_ranks
from distgroups.catalog import changes
from distgroups.verification.coverage import Checked, NotChecked
from distgroups.verification.job import Job, Needs

T = TypeVar("T")
Properties = dict[str, dict[str, Any]]  # for each tensor's name, its properties as JSON data
AGREEMENT = "agreement between ranks"


class Fault(NamedTuple):
    """One thing that is wrong. The faults that have one code make one finding."""

    code: str  # its `Code.key`
    names: tuple[str, ...] = ()
    detail: str = ""
    ranks: tuple[int, ...] = ()
    line: Line | None = None  # of the user's script, where the check has seen the cause itself

    def is_among(self, code_names: frozenset[str]) -> bool:
        name, _, _ = self.code.partition("/")
        return name in code_names


@dataclass(frozen=True)
class Code:
    """A kind of finding: what is wrong, and what to do."""

    name: str
    problem: str
    remedy: str
    severity: Severity = "error"
    case: str = ""  # tells apart the findings that share a name, and differ in their words or severity
    is_tentative: bool = False  # a watched job says it only if the optimizer never steps again

    @property
    def key(self) -> str:
        return f"{self.name}/{self.case}" if self.case else self.name

    def tentatively(self) -> Code:
        """For evidence that a longer job will soon improve on, and that is all that a short one has."""
        return replace(self, case=f"{self.case} so far".strip(), is_tentative=True)

    def fault(self, *names: str, detail: str = "", ranks: Iterable[int] = (), line: Line | None = None) -> Fault:
        return Fault(self.key, names, detail, tuple(ranks), line)


@dataclass(frozen=True)
class Observation(Generic[T]):
    """A value, as JSON data. It is compared with those that other ranks observe under the same `topic`."""

    topic: str
    value: T


@dataclass(frozen=True)
class Variant(Generic[T]):
    """Ranks that observed the same value. Where there are many variants, only some have theirs; the rest have None."""

    ranks: list[int]
    value: T | None


class When(enum.Enum):
    """When a check's observations are compared. Fetching them takes a second exchange, except with ALWAYS."""

    RANKS_DIFFER = enum.auto()
    ANY_OBSERVED = enum.auto()
    ALWAYS = enum.auto()  # only for small values: they travel whole in the first exchange


@dataclass(frozen=True, eq=False, kw_only=True)
class Check(Generic[T]):
    """`observe` runs on every rank, with no collective. `compare` runs on one, once for each topic."""

    codes: tuple[Code, ...]
    needs: Needs
    observe: Callable[[Job], Iterable[Observation[T] | Checked | NotChecked]]
    value_type: Any  # T, by which a value is rebuilt after its trip as JSON
    when: When
    compare: Callable[[str, Sequence[Variant[T]]], Iterable[Fault | NotChecked]]  # the majority comes first
    # If ranks differ in one of these, that explains a difference here, and this check is not compared.
    explained_by: tuple[Check[Any], ...] = ()
    # What is therefore not checked if ranks differ in this one.
    hides: NotChecked | None = None
    # Whether `compare` must have every variant's value, however many there are.
    needs_all_variants: bool = False


def local_check(
    codes: Iterable[Code], needs: Needs, find_faults: Callable[[Job], Iterable[Fault | Checked | NotChecked]]
) -> Check[list[Fault]]:
    """A check of what one rank can see to be wrong by itself."""
    return Check(
        codes=tuple(codes),
        needs=needs,
        observe=functools.partial(_observe_faults, find_faults),
        value_type=list[Fault],
        when=When.ANY_OBSERVED,
        compare=_add_ranks_to_faults,
    )


def _observe_faults(
    find_faults: Callable[[Job], Iterable[Fault | Checked | NotChecked]], job: Job
) -> Iterator[Observation[list[Fault]] | Checked | NotChecked]:
    by_code = defaultdict(list)
    for found in find_faults(job):
        if isinstance(found, Checked | NotChecked):
            yield found
        elif not found.is_among(job.ignored):
            by_code[found.code].append(found)
    for code, faults in by_code.items():
        yield Observation(code, faults)


def _add_ranks_to_faults(code: str, variants: Sequence[Variant[list[Fault]]]) -> Iterator[Fault]:
    for variant in variants:
        yield Fault(code, ranks=tuple(variant.ranks))
        yield from variant.value or ()


def agreement_check(
    code: Code,
    needs: Needs,
    describe: Callable[[Job], Properties],
    *,
    across_stages: bool = False,
    explained_by: tuple[Check[Any], ...] = (),
    hides: NotChecked | None = None,
) -> Check[Properties]:
    """A check that `describe` gives the same on all ranks of a pipeline stage, or `across_stages` on all."""

    def observe(job: Job) -> Iterator[Observation[Properties] | Checked]:
        yield Observation("" if across_stages else job.scope, describe(job))
        if not across_stages:
            yield Checked(AGREEMENT)

    return Check(
        codes=(code,),
        needs=needs,
        observe=observe,
        value_type=Properties,
        when=When.RANKS_DIFFER,
        compare=functools.partial(_differences_from_majority, code),
        explained_by=explained_by,
        hides=hides,
    )


def _differences_from_majority(code: Code, topic: str, variants: Sequence[Variant[Properties]]) -> Iterator[Fault]:
    majority, *minorities = variants
    for minority in minorities:
        yield code.fault(ranks=minority.ranks)
        if majority.value is None or minority.value is None:
            continue
        here = f"on {name_ranks(majority.ranks)}"
        there = f"on {name_ranks(minority.ranks)}"
        for name, difference in changes.between(majority.value, minority.value, here, there):
            names = [name] if name else []
            yield code.fault(*names, detail=difference)
