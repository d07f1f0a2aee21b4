"""matplotlib's figures as SVG for the page. It may run inside a training script, whose own plots it leaves alone."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Iterator

import matplotlib.style
from markupsafe import Markup
from matplotlib.figure import Figure

_INK = "#010203"  # it becomes the colour of the page's text, light or dark
_STYLE = {
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "distgroups",
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "figure.facecolor": "none",
    "axes.facecolor": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8b949e",
    "grid.color": "#8b949e",
    "grid.alpha": 0.2,
    "xtick.color": "#8b949e",
    "ytick.color": "#8b949e",
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], _INK),
}
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])


@contextlib.contextmanager
def new_figure(width: float, height: float) -> Iterator[Figure]:
    """In inches. Draw it, and call `as_svg`, inside the block."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of glyphs that its font lacks and the browser's has
        yield Figure((width, height), layout="constrained")


def as_svg(figure: Figure) -> Markup:
    out = io.StringIO()
    figure.savefig(out, format="svg", metadata=_NO_METADATA)
    document = out.getvalue()
    return Markup(document[document.index("<svg") :].replace(_INK, "currentColor"))
