"""The distance from the reference as a map, with a column for each layer and a row for each role."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_hex
from matplotlib.ticker import MaxNLocator

from distgroups.reporting.figures import as_svg, new_figure
from distgroups.reporting.outcome import Distance
from distgroups.reporting.wording import share

_WITHIN = LinearSegmentedColormap.from_list("within", ["#e3f0fb", "#7db4e6", "#2f7ed8"])
_OUTSIDE = LinearSegmentedColormap.from_list("outside", ["#fdc38a", "#ef6a3c", "#a3121f"])
_LEAST_EXPONENT, _MIDDLE_EXPONENT = -8, -4  # where each scale begins. Both end at a distance of 100%.
_MOST_WRITTEN = 12  # columns, whose cells still have room for their numbers
_WIDTH = 12.0


class Scale(NamedTuple):
    title: str
    colours: list[str]
    least: str


class DistancePlots(NamedTuple):
    figures: dict[str, Markup]  # by title
    scales: list[Scale]


def draw(distances: Sequence[Distance]) -> DistancePlots | None:
    if not distances:
        return None
    figures = {}
    for quantity, title in (("gradient", "Gradients"), ("update", "Updates")):
        chosen = [distance for distance in distances if distance.quantity == quantity]
        if chosen:
            figures[title] = _figure(chosen)
    scales = [
        Scale(title, [to_hex(colours(place)) for place in (0.0, 0.5, 1.0)], share(10.0**exponent))
        for title, colours, exponent in (
            ("rounding explains it", _WITHIN, _LEAST_EXPONENT),
            ("more than rounding", _OUTSIDE, _MIDDLE_EXPONENT),
        )
    ]
    return DistancePlots(figures, scales)


def _figure(distances: Sequence[Distance]) -> Markup:
    """What lies in no layer, as an embedding does, has a column of its own, which stays wide beside many layers."""
    roles = list(dict.fromkeys(distance.role for distance in distances))
    in_layers = {(one.role, one.layer): one for one in distances if one.layer is not None}
    in_none = {(one.role, 0): one for one in distances if one.layer is None}
    maps = [cells for cells in (in_none, in_layers) if cells]
    widths = [min(len(_columns(cells)), _MOST_WRITTEN) for cells in maps]
    with new_figure(min(_WIDTH, 2.0 + 0.9 * sum(widths)), 0.65 + 0.27 * len(roles)) as figure:
        all_axes = figure.subplots(1, len(maps), sharey=True, squeeze=False, width_ratios=widths)[0]
        for axes, cells in zip(all_axes, maps, strict=True):
            _fill(axes, roles, cells)
            if cells is in_none:
                axes.set_xticks([])
                axes.set_xlabel("in no layer")
            else:
                axes.xaxis.set_major_locator(MaxNLocator(14, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
                axes.set_xlabel("layer")
        all_axes[0].set_yticks(range(len(roles)), roles)
        return as_svg(figure)


def _columns(cells: dict[tuple[str, int], Distance]) -> range:
    layers = [layer for _, layer in cells]
    return range(min(layers), max(layers) + 1)


def _fill(axes: Axes, roles: Sequence[str], cells: dict[tuple[str, int], Distance]) -> None:
    """As one small image: a shape for each cell would make the page ten times as large."""
    columns = _columns(cells)
    pixels = np.zeros((len(roles), len(columns), 4))
    for (role, layer), distance in cells.items():
        row = roles.index(role)
        depth = _depth(distance)
        pixels[row, columns.index(layer)] = (_OUTSIDE if distance.is_outside else _WITHIN)(depth)
        if len(columns) <= _MOST_WRITTEN:
            ink = "white" if depth > 0.7 else "black"
            axes.text(layer, row, share(distance.distance), ha="center", va="center", color=ink)
    extent = (columns[0] - 0.5, columns[-1] + 0.5, len(roles) - 0.5, -0.5)
    axes.imshow(pixels, extent=extent, aspect="auto", interpolation="none")
    axes.hlines(np.arange(len(roles) + 1) - 0.5, extent[0], extent[1], color="#8b949e", linewidth=0.4, alpha=0.5)
    axes.spines[:].set_visible(False)
    axes.tick_params(axis="y", length=0)


def _depth(distance: Distance) -> float:
    """Its place on its scale, from 0 to 1."""
    _, size = distance.badness
    least = _MIDDLE_EXPONENT if distance.is_outside else _LEAST_EXPONENT
    return float(np.clip(1 - math.log10(size) / least, 0, 1)) if size > 0 else 0.0
