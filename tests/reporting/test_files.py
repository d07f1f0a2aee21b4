"""Which files a report may replace, and the commands' part in that."""

import json
import sys

import pytest
import torch

import distgroups as dg
from distgroups.base.report import Report
from distgroups.reporting.files import ReportFiles, checked_paths
from distgroups.reporting.outcome import Ending
from distgroups.watching.command import finish
from tests.reporting.outcomes import ERROR, WARNING, outcome


@pytest.mark.parametrize("tool", ["watch", "compare"])
def test_the_suffix_chooses_the_format_and_any_report_is_replaced(tool, cli, tmp_path):
    beginnings = {
        "a.html": "<!doctype",
        "a.MD": "<!--",
        "a.json": '{\n  "ok"',
        "a.txt": '{\n  "ok"',
        "new/a": '{\n  "ok"',
    }
    (tmp_path / "a.MD").write_text(Report().to_json())  # as every name once gave
    (tmp_path / "a.txt").touch()
    (tmp_path / "a.json").symlink_to("target")
    options = [word for name in beginnings for word in ("--report", tmp_path / name)]
    for _ in range(2):
        assert cli(tool, *options, "--", "false")[0] == 1
    assert {name: (tmp_path / name).read_text()[: len(start)] for name, start in beginnings.items()} == beginnings
    assert "<h1>The job failed</h1>" in (tmp_path / "a.html").read_text()
    written = json.loads((tmp_path / "target").read_text())
    assert [written[key] for key in ("tool", "command", "finished", "exit_status")] == [tool, ["false"], False, 1]


@pytest.mark.parametrize("tool", ["watch", "compare"])
@pytest.mark.parametrize(
    ("name", "content"),
    [("README.md", "# Mine"), ("index.html", "<!doctype html>\n<html>"), ("results.json", '{"ok": true, "loss": 1}')],
)
def test_another_file_is_refused_before_anything_is_run_or_written(tool, name, content, cli, tmp_path):
    (tmp_path / name).write_text(content)
    options = ["--report", tmp_path / "first.json", "--report", tmp_path / name]
    status, printed = cli(tool, *options, "--", "touch", tmp_path / "ran")
    assert status == 2
    assert "replaces only a report" in printed
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: content}


def test_a_file_that_the_job_writes_under_the_reports_name_is_kept(cli, tmp_path):
    taken = tmp_path / "results.json"
    _, printed = cli("watch", "--report", taken, "--report", tmp_path / "a.md", "--", "sh", "-c", f"echo 7 > {taken}")
    assert taken.read_text() == "7\n"
    assert "replaces only a report" in printed
    assert "nothing-watched" in (tmp_path / "a.md").read_text()


@pytest.mark.parametrize("tool", ["watch", "compare"])
def test_a_missing_extra_is_named_before_the_job_starts(tool, cli, tmp_path, monkeypatch):
    monkeypatch.delattr("distgroups.reporting.as_html", raising=False)
    monkeypatch.delitem(sys.modules, "distgroups.reporting.as_html", raising=False)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    status, printed = cli(tool, "--report", tmp_path / "a.html", "--", "touch", tmp_path / "ran")
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert "pip install 'distgroups[report]'" in printed


@pytest.mark.parametrize(
    ("findings", "is_strict", "status"),
    [([], True, 0), ([WARNING], False, 0), ([WARNING], True, 1), ([ERROR], False, 1)],
)
def test_strict_fails_on_warnings_too(findings, is_strict, status):
    assert finish(outcome(*findings, is_strict=is_strict), ReportFiles()) == status


def test_a_running_job_rewrites_a_slow_file_for_a_finding_and_not_for_each_step(tmp_path, monkeypatch):
    clock = iter(range(1000))  # each write seems to take a second
    monkeypatch.setattr("distgroups.reporting.files.time.monotonic", lambda: next(clock))
    files = ReportFiles()
    files.add(checked_paths(tmp_path / "a.json"), outcome(steps=[1], ending=Ending.RUNNING))

    def written_after(*findings, **fields):
        files.update(outcome(*findings, **{"ending": Ending.RUNNING} | fields))
        return json.loads((tmp_path / "a.json").read_text())["steps"]

    assert written_after(steps=[2]) == 1
    assert written_after(ERROR, steps=[3]) == 3
    assert written_after(ERROR, steps=[4], ending=Ending.FINISHED) == 4


def test_watch_in_a_script_writes_each_format_and_says_that_its_block_failed(tmp_path):
    paths = [tmp_path / f"a.{suffix}" for suffix in ("json", "md", "html")]

    def train():
        with dg.watch(report=paths):
            model = torch.nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(2):
                model(torch.ones(2)).backward()
                optimizer.step()
                optimizer.zero_grad()
            raise MemoryError("no room")

    with pytest.raises(MemoryError):
        train()
    assert json.loads(paths[0].read_text())["ok"] is False
    for path in paths:
        assert "the job failed after step 2." in path.read_text()
    assert paths[2].read_text().count("<svg") == 3


@pytest.mark.parametrize(("report", "message"), [("notes.md", "replaces only a report"), (True, "a file's name")])
def test_watch_refuses_a_bad_report_before_it_hooks_anything(report, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.md").write_text("mine")
    backward = torch.autograd.backward
    with pytest.raises(dg.ConfigError, match=message):
        dg.watch(report=report)
    assert torch.autograd.backward is backward


@pytest.mark.parametrize("tool", ["watch", "compare"])
def test_strict_reaches_the_outcome_from_the_command_line(tool, cli, tmp_path):
    cli(tool, "--strict", "--report", tmp_path / "a.json", "--", "true")
    assert json.loads((tmp_path / "a.json").read_text())["strict"] is True
