"""Run the command line in this process, and launchers in others."""

import os
import socket
import sys
from pathlib import Path

import pytest

from distgroups.cli import main
from distgroups.rehearsal.launching import launch


@pytest.fixture
def cli(capsys, monkeypatch):
    """A function from arguments to the exit status and all that was printed."""
    monkeypatch.setattr("signal.signal", lambda *args: None)

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["distgroups", *map(str, args)])
        with pytest.raises(SystemExit) as caught:
            main()
        printed = capsys.readouterr()
        return caught.value.code, printed.out if "--json" in args else printed.out + printed.err

    return run


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launched(log, *command, **settings):
    """The output of a launcher that succeeded."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{settings.pop('PATH', os.environ['PATH'])}"
    status = launch(list(map(str, command)), log, 200, {"PATH": path, "CUDA_VISIBLE_DEVICES": "", **settings})
    assert status == 0, log.read_text()[-4000:]
    return log.read_text()
