"""Judge what the script has written since the last look, when its model may be gone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from distgroups.base.report import Report
from distgroups.verification.check import Check, Fault
from distgroups.verification.checks.lost_values import AT_END
from distgroups.verification.findings import make_finding
from distgroups.verification.training.causes import with_cause
from distgroups.verification.training.ledger import Ledger
from distgroups.verification.training.recorder import Recorder


def judge_last_writes(
    checks: Collection[Check[Any]], ignored: frozenset[str], recorder: Recorder, ledger: Ledger
) -> Report:
    """On this rank alone. It reads no tensor."""
    faults = defaultdict(list)
    for check, find in AT_END.items():
        (code,) = check.codes
        if check not in checks or code.name in ignored:
            continue
        for found in find(recorder.logs):
            if isinstance(found, Fault):
                faults[code].append(found)
            else:
                ledger.add_at_end(found)
    step = max((history.step for history in recorder.histories), default=recorder.steps)
    return Report(tuple(with_cause(make_finding(code, its_faults), step, {}) for code, its_faults in faults.items()))
