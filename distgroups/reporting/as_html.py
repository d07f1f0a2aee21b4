"""The outcome as one page, with no script and nothing to fetch. It needs the `report` extra."""

from __future__ import annotations

import functools
from pathlib import Path

import jinja2
from markupsafe import Markup

from distgroups.reporting import curve_plots, distance_plots, wording
from distgroups.reporting.outcome import Outcome, name_backends


def render(outcome: Outcome) -> str:
    return _template().render(
        beginning=Markup(wording.DOCTYPE + wording.MARK),
        outcome=outcome,
        verdict=wording.verdict(outcome),
        findings=wording.shown_findings(outcome),
        optimizers=wording.with_stages_joined(outcome.optimizers),
        backend=name_backends(outcome.backends),
        curves=curve_plots.draw(outcome),
        distances=distance_plots.draw(outcome.distances),
        wording=wording,
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(prose=_prose, group_row=wording.group_row, distance_row=wording.distance_row)
    return environment.get_template("page.html.jinja")


def _prose(plain: str) -> Markup:
    return Markup(wording.OWN_COMMAND.sub(r"<code>\1</code>", str(Markup.escape(plain))))
