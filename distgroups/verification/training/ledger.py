"""What the looks at a job have covered, over all of its optimizers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from distgroups.verification.check import Check, When
from distgroups.verification.comparison import Observed
from distgroups.verification.coverage import Checked, Coverage, NotChecked
from distgroups.verification.training.history import History

_MOST_FAILURES = 16
_MOST_CLAIMS = 16
_NOT_COMPARED = "no other rank was seen to have the same at the same step"


class _Claim(NamedTuple):
    """What a look has covered, if its round is completed."""

    coverage: Coverage
    checked: Mapping[int, list[Checked]]  # by the check's number


class Ledger:
    def __init__(self, checks: Sequence[Check[Any]]) -> None:
        self._checks = checks
        self._by_optimizer: dict[str, Coverage] = defaultdict(Coverage)  # by `_title`
        self._claims: dict[str, _Claim] = {}  # by the name of their round
        self._failures: dict[str, None] = {}

    def cannot_check(self, what: str) -> None:
        """No later look makes up for it."""
        if len(self._failures) < _MOST_FAILURES:
            self._failures[what] = None

    def add_look(self, history: History, observed: Observed, peers: int, round_name: str | None) -> None:
        """What takes several ranks to see counts only once they have been compared. `peers` counts this rank too."""
        coverage = self._by_optimizer[_title(history)]
        claimed = {}
        for number, checked in observed.checked.items():
            check = self._checks[number]
            if check.when is When.ANY_OBSERVED and (peers == 1 or not check.needs_all_variants):
                coverage.add(checked)
            else:
                coverage.add(NotChecked(one.what, _NOT_COMPARED, one.names) for one in checked)
                claimed[number] = checked
        coverage.add(observed.not_checked)
        if round_name is not None:
            self._claims[round_name] = _Claim(coverage, claimed)
            self._claims = dict(list(self._claims.items())[-_MOST_CLAIMS:])

    def add_at_end(self, checked: Checked) -> None:
        """What is about no optimizer."""
        self._by_optimizer[""].add([checked])

    def complete_round(self, round_name: str, compared: Collection[int]) -> None:
        claim = self._claims.pop(round_name, None)
        if claim is None:
            return
        for number, checked in claim.checked.items():
            if number in compared or self._checks[number].when is When.ANY_OBSERVED:
                claim.coverage.add(checked)

    @property
    def checked(self) -> list[str]:
        return list(dict.fromkeys(what for coverage in self._by_optimizer.values() for what in coverage.checked))

    @property
    def not_checked(self) -> list[str]:
        """What was checked for one optimizer and not for another names the other."""
        checked = set(self.checked)
        left_out = list(self._failures)
        for title, coverage in self._by_optimizer.items():
            for omission in coverage.not_checked:
                is_ambiguous = omission.what in checked and not omission.names
                what = f"{omission.what} for {title}" if is_ambiguous else omission.what
                left_out.append(str(omission._replace(what=what)))
        return list(dict.fromkeys(left_out))


def _title(history: History) -> str:
    """Optimizers that one line builds, one after another or side by side, count as one."""
    kind = type(history.optimizer()).__name__
    return kind if history.built_at is None else f"the {kind} of line {history.built_at.number}"
