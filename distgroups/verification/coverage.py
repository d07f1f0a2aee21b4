"""What the checks had to look at, and what they had to leave out. A check that says neither has covered nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from distgroups.base.text import name_list

_NAMES_SHOWN = 2


class Checked(NamedTuple):
    """A check had the evidence to find its fault, in these tensors. A watched job lists `what` as checked."""

    what: str
    names: Collection[str] = ()  # none if it is not about tensors


class NotChecked(NamedTuple):
    """What a check had to leave out, and why. It goes into `Report.skipped`."""

    what: str
    why: str
    names: Collection[str] = ()  # none if it left out all of `what`

    def __str__(self) -> str:
        subject = f"{self.what} of {name_list(self.names, _NAMES_SHOWN)}" if self.names else self.what
        return f"{subject} ({self.why})"


def needs_steps(what: str, steps: int) -> NotChecked:
    return NotChecked(what, f"it takes {steps} steps")


class Coverage:
    """The sum of many looks at one optimizer. An omission stands unless some look has made up for it."""

    def __init__(self) -> None:
        self._checked: dict[str, set[str]] = {}  # the tensors' names, by `Checked.what`
        self._reasons: dict[str, str] = {}  # the latest, for each that was left out whole
        self._reasons_by_name: dict[str, dict[str, str]] = defaultdict(dict)  # for each that was left out in part

    def add(self, notes: Iterable[Checked | NotChecked]) -> None:
        for note in notes:
            if isinstance(note, Checked):
                self._checked.setdefault(note.what, set()).update(note.names)
            elif note.names:
                self._reasons_by_name[note.what].update(dict.fromkeys(note.names, note.why))
            else:
                self._reasons[note.what] = note.why

    @property
    def checked(self) -> list[str]:
        return list(self._checked)

    @property
    def not_checked(self) -> list[NotChecked]:
        found = [NotChecked(what, why) for what, why in self._reasons.items() if what not in self._checked]
        for what, reasons in self._reasons_by_name.items():
            covered = self._checked.get(what, set())
            names_by_reason = defaultdict(list)
            for name, why in reasons.items():
                if name not in covered:
                    names_by_reason[why].append(name)
            found += [NotChecked(what, why, names) for why, names in names_by_reason.items()]
        return found
