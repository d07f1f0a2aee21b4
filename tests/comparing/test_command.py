"""The command's arguments, and real launches. The README's example is one more."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest

from tests.support.commands import cli  # noqa: F401

# ruff: noqa: F811

SCRIPT = """
import pathlib, sys, time
from safetensors.torch import save_file  # before torch, which it imports
import torch

torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
try:
    for step, batch in enumerate(torch.utils.data.DataLoader(torch.randn(64, 4), 4)):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        save_file(model.state_dict(), "last.safetensors")
        open("saved", "a").close()
        time.sleep(100)
finally:
    torch.save(model.state_dict(), "interrupted.pt")
"""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--against", "true", "--record", "a.rec"], "only one of --against and --record"),
        (["--ignore", "not-compared"], "cannot be ignored"),
        (["--ignore", "clip-differ"], "clip-differs"),
        (["--against", "no-such-program train.py"], "Cannot run"),
        (["--resumed", "python 'train.py"], "Cannot read the command"),
        (["--resumed", "true", "--steps", "1"], "Raise --steps"),
        (["--record", "train.py"], "replaces only a record"),
        (["--record", "train.py/a.rec"], "its folder cannot be made"),
        (["--record", "a.rec", "--report", "a.rec"], "would replace the record"),
        (["--report", "train.py"], "replaces only a report"),
        (["--against-record", "train.py"], "train.py"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("print()")
    status, printed = cli("compare", *arguments, "--", "touch", "ran")
    assert status == 2
    assert message in printed
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.parametrize(("command", "reason"), [("true", "No optimizer step was seen"), ("false", "with status 1")])
def test_a_command_that_does_not_train_does_not_pass(cli, tmp_path, command, reason):
    status, printed = cli("compare", "--report", tmp_path / "report.json", "--", command)
    (finding,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert (status, finding["code"]) == (1, "not-compared")
    assert reason in finding["message"]
    assert printed.startswith(f"distgroups compare will run 3 steps of\n  {command}\n")


def test_a_python_whose_path_a_shell_has_replaced_is_stopped_before_it_saves(cli, tmp_path):
    saves = f"import time; time.sleep(60); open('{tmp_path}/saved', 'w')"
    script = f'export PYTHONPATH=src; {sys.executable} -c "{saves}"; touch {tmp_path}/went-on'
    status, printed = cli("compare", "--", "bash", "-c", script)
    assert status == 1
    assert "not-compared: The command replaces PYTHONPATH" in printed
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "command",
    ["{python} -I t.py", "env A=1 {python} -uE t.py", "{python} -W ignore -S t.py", "sh -c 'true;{python} -I t.py'"],
)
def test_a_python_that_would_ignore_our_path_is_not_started(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.py").write_text("open('saved', 'w')")
    status, printed = cli("compare", "--", *shlex.split(command.format(python=sys.executable)))
    assert status == 1
    assert "so nothing was run" in printed
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize(
    "arguments", ["t.py -I", "-m t -E", "-Wignore::ImportWarning t.py", "-X I t.py", "-uc pass -S"]
)
def test_the_scripts_own_options_are_not_taken_for_pythons(cli, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.py").touch()
    _, printed = cli("compare", "--", sys.executable, *arguments.split())
    assert "No optimizer step was seen" in printed


def test_such_a_python_in_a_shell_script_is_stopped(cli, tmp_path):
    (tmp_path / "run.sh").write_text(f"{sys.executable} -I -c 'import time; time.sleep(60)'; touch {tmp_path}/went-on")
    status, printed = cli("compare", "--", "bash", tmp_path / "run.sh")
    assert status == 1
    assert "not-compared: Under -I" in printed
    assert not (tmp_path / "went-on").exists()


@pytest.mark.launch
def test_ctrl_c_leaves_no_checkpoint_and_no_scratch(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "last.safetensors").write_text("the real one")
    command = [
        sys.executable,
        "-m",
        "distgroups",
        "compare",
        "--report",
        "report.json",
        "--",
        sys.executable,
        "train.py",
    ]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 (a shell ignores it in the background)
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True, preexec_fn=restore) as process:
        deadline = time.monotonic() + 120
        while not (tmp_path / "saved").exists() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
    assert sorted(path.name for path in tmp_path.iterdir()) == ["last.safetensors", "report.json", "saved", "train.py"]
    assert (tmp_path / "last.safetensors").read_text() == "the real one"
    assert not json.loads((tmp_path / "report.json").read_text())["ok"]


CHAINED = """
from shutil import rmtree
rmtree("early")
import tarfile, torch

rmtree("late")
tarfile.open("old.tar", "w").close()
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.randn(8, 4):
    model(batch).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.launch
def test_files_are_guarded_from_the_first_line_and_a_shell_does_not_go_on(tmp_path):
    (tmp_path / "train.py").write_text(CHAINED)
    files = [tmp_path / name for name in ("early/model.pt", "late/model.pt", "old.tar", "stage0.pt")]
    for path in files:
        path.parent.mkdir(exist_ok=True)
        path.write_text("the real one")
    job = ["bash", "-c", f"{sys.executable} train.py; rm stage0.pt"]
    command = [sys.executable, "-m", "distgroups", "compare", "--record", "new/a.rec", "--", *job]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=200)
    assert [path.read_text() for path in files] == ["the real one"] * 4
