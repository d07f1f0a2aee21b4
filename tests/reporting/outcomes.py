"""Outcomes made by hand."""

import itertools
import math

from distgroups.base.report import Finding, Report
from distgroups.reporting.outcome import Curve, Distance, Ending, GroupStatus, OptimizerStatus, Outcome, Point

WARNING = Finding("lr-bent", "warning", "it may be meant", step=3)
ERROR = Finding("lr-zero", "error", "it is wrong", step=5)
ROLES = ["normalization", "attention.qkv", "attention.output", "feed_forward.input", "feed_forward.output"]


def outcome(*findings, titles=("default",), steps=(1, 2, 3), **fields):
    groups = tuple(GroupStatus(title, 2, 100, 0.1, 0.1, 0.0, f"{title}.weight") for title in titles)
    points = tuple(Point(step, 0.1, 2 + math.sin(step), 0.01 / step) for step in steps)
    usual = {
        "tool": "watch",
        "command": ["python", "train.py"],
        "ending": Ending.FINISHED,
        "report": Report(findings),
        "ranks": 2,
        "optimizers": (OptimizerStatus("key", "AdamW", "Net", ("ddp",), 2, steps[-1], steps[-1], groups),),
        "curves": tuple(Curve("key", title, points) for title in titles),
    }
    return Outcome(**usual | fields)


def distances(layers, wrong_layer):
    found = []
    for quantity, layer, role in itertools.product(("gradient", "update"), layers, ROLES):
        is_wrong = (layer, role) == (wrong_layer, "attention.qkv")
        name = f"layers.{layer}.{role}"
        found.append(Distance(quantity, layer, role, name, 1, 0.3 if is_wrong else 1e-7, 1e-4, is_wrong))
    return tuple(found)
