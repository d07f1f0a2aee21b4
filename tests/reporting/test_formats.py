"""What each format shows of an outcome."""

import base64
import io
import json
import math
import re
from dataclasses import replace
from html.parser import HTMLParser

import matplotlib.image
import pytest
from markdown_it import MarkdownIt

from distgroups.base.report import Finding, Report
from distgroups.reporting import as_html, as_json, as_markdown, wording
from distgroups.reporting.outcome import Curve, Ending, GroupStatus, Point
from distgroups.reporting.redaction import code_without_secrets, command_without_secrets
from tests.reporting.outcomes import ERROR, ROLES, WARNING, distances, outcome

MARKUP = '<img src=x onerror="alert(1)"> **a** | `b` ``` [c](//example.org) $\\frac$ {{ 7*7 }} &amp; </svg></style>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses.update(value for name, value in attributes if name.endswith(("href", "src")))

    def handle_data(self, data):
        self.text += data


def as_github_would(shown):
    return MarkdownIt("commonmark").enable("table").render(as_markdown.render(shown))


@pytest.mark.parametrize(("render", "times"), [(as_html.render, 13), (as_github_would, 10)])
def test_names_commands_and_source_lines_stay_text(render, times, tmp_path):
    (tmp_path / "train.py").write_text(f"x = 1\n{MARKUP}\n")
    finding = Finding("lr-zero", "error", MARKUP, (MARKUP,), (0,), 1, f"{tmp_path / 'train.py'}:2")
    furthest = replace(distances([0], 0)[0], name=MARKUP, role=MARKUP)
    shown = outcome(
        titles=[MARKUP],
        tool="compare",
        command=["python", MARKUP],
        report=Report((finding,), (MARKUP,)),
        checked=(MARKUP,),
        remarks=(MARKUP,),
        reference=MARKUP,
        distances=(furthest,),
    )
    page = Page(render(shown))
    assert page.text.count(MARKUP) == times
    assert not page.tags & {"img", "a", "strong", "script"}
    assert all(address.startswith(("#", "data:")) for address in page.addresses)


@pytest.mark.parametrize("render", [as_html.render, as_github_would])
def test_the_verdict_leads_and_errors_come_before_warnings_and_groups(render):
    text = Page(render(outcome(WARNING, ERROR, curves=()))).text
    places = [
        text.index(part) for part in ("1 error and 1 warning", "it is wrong", "it may be meant", "default.weight")
    ]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("findings", "fields", "tone", "title"),
    [
        ([], {}, "fine", "No findings"),
        ([WARNING, ERROR], {}, "error", "1 error and 1 warning: lr-zero, lr-bent"),
        ([WARNING], {}, "warning", "1 warning: lr-bent"),
        ([WARNING], {"is_strict": True}, "error", "1 warning: lr-bent"),
        ([ERROR], {"ending": Ending.FAILED}, "error", "The job failed"),
        ([], {"ending": Ending.RUNNING}, "open", "So far, no findings"),
        ([], {"ending": Ending.INTERRUPTED}, "open", "So far, no findings"),
        ([ERROR], {"ending": Ending.RUNNING, "optimizers": ()}, "open", "No result yet"),
        ([], {"tool": "compare"}, "open", "Recorded, and not compared"),
    ],
)
def test_only_a_job_that_has_ended_well_is_shown_as_fine(findings, fields, tone, title):
    assert wording.verdict(outcome(*findings, **fields))[:2] == (tone, title)


def test_a_deep_model_and_a_long_run_give_a_small_page_that_shows_the_faulty_layer():
    titles = [f"layer{layer}_{kind}" for layer in range(126) for kind in ("decay", "no_decay")]
    steps = range(4000, 1_028_000, 4000)
    shown = outcome(ERROR, titles=titles, steps=steps, tool="compare", distances=distances(range(126), wrong_layer=77))
    html = as_html.render(shown)
    assert len(html) < 400_000
    assert len(as_markdown.render(shown)) < 5_000
    assert "8 of 252 groups" in html
    encoded = re.search(r"data:image/png;base64,([^\"]+)", html)[1]
    pixels = matplotlib.image.imread(io.BytesIO(base64.b64decode(encoded)))
    rows, columns = (pixels[..., 0] > pixels[..., 2]).nonzero()  # more red than blue
    assert (pixels.shape[:2], list(rows), list(columns)) == ((len(ROLES), 126), [ROLES.index("attention.qkv")], [77])


def test_values_that_are_missing_zero_or_not_finite_break_no_format():
    shown = outcome(ERROR, curves=(Curve("key", "default", (Point(1, 0.0, None, 0.0),)),), tool="compare")
    optimizer = replace(shown.optimizers[0], groups=(GroupStatus("default", 1, 1, math.nan, math.inf, None, "w"),))
    odd = [replace(one, distance=value, allowed=None) for one, value in zip(distances([None], None), [None, 0.0, 1e9])]  # noqa: B905
    shown = replace(shown, optimizers=(optimizer,), distances=tuple(odd))
    assert "not readable, or not finite" in as_html.render(shown)
    assert "nan of inf" in as_markdown.render(shown)
    assert json.loads(as_json.render(shown), parse_constant=pytest.fail)["groups"][0]["lr"] is None


def test_the_json_keeps_the_keys_of_a_report_and_strict_leaves_ok_alone():
    shown = outcome(WARNING, is_strict=True)
    written = json.loads(as_json.render(shown))
    assert written.items() >= json.loads(shown.report.to_json()).items()
    assert (written["ok"], written["strict"]) == (True, True)


def test_the_stages_of_a_pipeline_are_shown_as_one_model():
    (whole,) = outcome().optimizers
    (joined,) = wording.with_stages_joined([replace(whole, stage=stage) for stage in range(4)])
    assert wording.headline(joined) == "Net in 4 stages, ddp, 2 ranks: 3 steps of AdamW"
    assert [(group.tensors, group.elements) for group in joined.groups] == [(8, 400)]


@pytest.mark.parametrize(
    "command",
    [
        ["train.py", "--hub_token", "s3cret"],
        ["train.py", "--wandb-api-key=s3cret"],
        ["env", "AWS_SECRET_ACCESS_KEY=s3cret", "train.py"],
        ["bash", "-c", "HF_TOKEN='a s3cret' python train.py --password s3cret"],
        ["train.py", "logger.api_key=s3cret", "https://me:s3cret@example.org/data"],
        ["train.py", '{"token": "s3cret"}', "hf_s3cret" + "a" * 30],
    ],
)
def test_no_format_shows_a_secret_of_the_command(command):
    shown = outcome(command=command, curves=())
    for written in (as_json.render(shown), as_markdown.render(shown), as_html.render(shown)):
        assert "s3cret" not in written
        assert "train.py" in written


def test_what_only_looks_like_a_secret_is_kept():
    command = [
        "--tokenizer",
        "gpt2",
        "--max_tokens",
        "9",
        "--eos_token=</s>",
        "--use_auth_token",
        "--lr",
        "1",
        "s3://a/b@c",
    ]
    assert command_without_secrets(command) == command
    assert code_without_secrets('step(token=next_token, api_key="s3cret")') == "step(token=next_token, api_key=***)"
