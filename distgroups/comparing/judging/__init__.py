"""Two records to a verdict: the first step that differs and why, or how small a fault would have shown."""

from distgroups.comparing.judging.codes import CODES
from distgroups.comparing.judging.pairs import Kind
from distgroups.comparing.judging.steps import judge
from distgroups.comparing.judging.verdict import Verdict

__all__ = ["CODES", "Kind", "Verdict", "judge"]
