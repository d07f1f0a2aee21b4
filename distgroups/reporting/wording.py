"""The phrases that the terminal, Markdown and the page have in common."""

from __future__ import annotations

from distgroups.base import text
from distgroups.reporting.outcome import GroupStatus, OptimizerStatus, name_backends

GROUP_COLUMNS = ("group", "tensors", "elements", "lr", "decay", "such as")


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def headline(optimizer: OptimizerStatus) -> str:
    ranks = counted(optimizer.ranks, "rank")
    steps = counted(optimizer.steps, "step")
    since = "" if optimizer.latest_look == optimizer.steps else f", last checked at step {optimizer.latest_look}"
    return f"{optimizer.model}, {name_backends(optimizer.backends)}, {ranks}: {steps} of {optimizer.class_name}{since}"


def group_row(group: GroupStatus) -> list[str]:
    """Under `GROUP_COLUMNS`."""
    lr = text.format_value(group.lr)
    if group.initial_lr not in (None, group.lr):
        lr += f" of {text.format_value(group.initial_lr)}"
    sizes = [str(group.tensors), text.format_count(group.elements)]
    return [group.title, *sizes, lr, text.format_value(group.weight_decay), group.example]
