"""Each group's rate, gradient norm and ratio of update to weight, over the steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from distgroups.reporting.figures import as_svg, new_figure
from distgroups.reporting.outcome import Curve, Outcome
from distgroups.reporting.wording import short

_QUANTITIES = {
    "lr": "Learning rate",
    "gradient_norm": "Gradient norm, before clipping",
    "update_ratio": "Update over weight",
}
_COLOURS = ("#2f7ed8", "#e8710a", "#1a9e6e", "#d6459b", "#8d63d6", "#c29a00", "#17a5c4", "#d94040")
_STROKES = ("solid", "dashed", "dotted")  # groups often share a rate, and one line would hide another
_MOST_MARKERS = 24  # on one line
_LOGARITHMIC_FROM = 30  # times from the least value to the greatest


class Entry(NamedTuple):
    """Of the legend, which is the page's own text."""

    label: str
    colour: str
    stroke: str


class CurvePlots(NamedTuple):
    figures: dict[str, Markup]  # by title
    legend: list[Entry]
    total: int  # of curves. If the legend has fewer, a band shows the range of all.


def draw(outcome: Outcome) -> CurvePlots | None:
    curves = [curve for curve in outcome.curves if curve.points]
    if not curves:
        return None
    count = min(len(curves), len(_COLOURS))
    drawn = [curves[round(place)] for place in np.linspace(0, len(curves) - 1, count)]
    legend = [
        Entry(_label(curve, curves, outcome), _COLOURS[index], _STROKES[index % len(_STROKES)])
        for index, curve in enumerate(drawn)
    ]
    figures = {title: _figure(quantity, curves, drawn, legend) for quantity, title in _QUANTITIES.items()}
    return CurvePlots(figures, legend, len(curves))


def _label(curve: Curve, curves: Sequence[Curve], outcome: Outcome) -> str:
    """With as much as tells it from the others."""
    parts = [f"group {curve.group}" if curve.group.isdigit() else curve.group]
    classes = {optimizer.key: optimizer.class_name for optimizer in outcome.optimizers}
    if len(classes) > 1:
        class_name = classes.get(curve.optimizer, curve.optimizer)
        parts.append(class_name if list(classes.values()).count(class_name) == 1 else curve.optimizer)
    if curve.stage is not None:
        parts.append(f"stage {curve.stage}")
    elif any(other.first_rank != curve.first_rank for other in curves):
        parts.append(f"rank {curve.first_rank}")
    return ", ".join(parts)


def _figure(quantity: str, curves: Sequence[Curve], drawn: Sequence[Curve], legend: Sequence[Entry]) -> Markup:
    steps = sorted({point.step for curve in curves for point in curve.points})
    values = _values(quantity, curves, steps)
    with new_figure(4.0, 2.9) as figure:
        axes = figure.subplots()
        is_logarithmic = _needs_logarithm(quantity, values)
        if is_logarithmic:
            axes.set_yscale("log", nonpositive="mask")
            values[values <= 0] = np.nan
        if len(drawn) < len(curves):
            lowest, highest = np.fmin.reduce(values), np.fmax.reduce(values)
            axes.fill_between(steps, lowest, highest, color="#8b949e", alpha=0.18, linewidth=0)
        for index, (curve, entry) in enumerate(zip(drawn, legend, strict=True)):
            own_steps = [point.step for point in curve.points]
            axes.plot(
                own_steps,
                _values(quantity, [curve], own_steps)[0],
                color=entry.colour,
                linestyle=entry.stroke,
                linewidth=1.5,
                marker="o" if len(own_steps) <= _MOST_MARKERS else "",
                markersize=2.5,
                gid=f"line-{index}-{quantity}",
            )
        _label_axes(axes, steps, values, is_logarithmic)
        return as_svg(figure)


def _values(quantity: str, curves: Sequence[Curve], steps: Sequence[int]) -> np.ndarray:
    """A row for each curve, with NaN where it has no value."""
    by_step = [{point.step: getattr(point, quantity) for point in curve.points} for curve in curves]
    return np.array([[values.get(step) for step in steps] for values in by_step], dtype=float)


def _needs_logarithm(quantity: str, values: np.ndarray) -> bool:
    """A schedule is known by its shape on a linear axis, so there only the groups' peaks count."""
    compared = np.fmax.reduce(values, axis=1) if quantity == "lr" else values
    positive = compared[compared > 0]
    return positive.size > 0 and positive.max() > _LOGARITHMIC_FROM * positive.min()


def _label_axes(axes: Axes, steps: Sequence[int], values: np.ndarray, is_logarithmic: bool) -> None:
    axes.set_xlabel("step")
    margin = max(0.25, 0.03 * (steps[-1] - steps[0]))
    axes.set_xlim(steps[0] - margin, steps[-1] + margin)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, position: short(value)))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.grid(axis="y")
    if np.isnan(values).all():
        axes.set_yticks([])
        axes.text(0.5, 0.5, "not readable, or not finite", ha="center", transform=axes.transAxes)
    elif not is_logarithmic:
        axes.set_ylim(min(0, 1.08 * np.nanmin(values)), 1.08 * max(0, np.nanmax(values)) or 1)
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        if 0.001 <= axes.get_ylim()[1] < 1e6:  # all in one notation
            axes.yaxis.set_major_formatter("{x:g}")
