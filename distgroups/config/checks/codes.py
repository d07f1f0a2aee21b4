"""The kinds of finding about a config."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from distgroups.base.report import Finding, Severity
from distgroups.base.text import listing
from distgroups.planning import Plan


class ConfigCode(enum.Enum):
    AUTO = "config-auto"
    BATCH = "config-batch"
    CONFLICT = "config-conflict"
    FILE = "config-file"
    FLAT_PARAMS = "config-flat-params"
    FLATTENS_LR = "config-flattens-lr"
    IMPLICIT_CLIPPING = "config-implicit-clipping"
    MUON_CHOICE = "config-muon-choice"
    NO_EFFECT = "config-no-effect"
    OPTIMIZER_BLOCK = "config-optimizer-block"
    OUTRANKED = "config-outranked"
    REJECTED = "config-rejected"
    SPLITS_TIE = "config-splits-tie"
    UNKNOWN_KEY = "config-unknown-key"
    UNKNOWN_TYPE = "config-unknown-type"
    UNSUITED = "config-unsuited"
    VALUE = "config-value"
    WRAP_CLASS = "config-wrap-class"

    def finding(self, severity: Severity, keys: Sequence[str], text: str) -> Finding:
        """`text` continues a sentence that starts with the keys."""
        return Finding(self.value, severity, f"{listing(keys)} {text}", tuple(keys))


def error_if_planned(plan: Plan | None) -> Severity:
    """For a setting that accelerate and DeepSpeed run, though not as it reads."""
    return "warning" if plan is None else "error"
