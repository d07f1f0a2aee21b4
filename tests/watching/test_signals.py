"""Each signal reaches a watched job once, however it was sent."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import time

import psutil
import pytest

JOB = """
import os, signal, sys, time
log = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND)
def note(line):
    os.write(log, f"{line}\\n".encode())  # one handler may interrupt another, which a buffered file does not allow
if sys.argv[2] == "own group":
    os.setpgid(0, 0)
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1):
    signal.signal(number, lambda number, frame: note(signal.Signals(number).name))
signal.signal(signal.SIGUSR2, lambda *args: sys.exit(7))
note("ready")
if sys.argv[2] == "reads":
    note(input())
time.sleep(100)
"""
# Makes a descriptor the controlling terminal, and then becomes the command.
WITH_TERMINAL = """
import fcntl, os, sys, termios
fcntl.ioctl(int(sys.argv[1]), termios.TIOCSCTTY, 0)
os.execv(sys.argv[2], sys.argv[2:])
"""


class Watched:
    """The command, in a session of its own, whose terminal is ours to type on."""

    def __init__(self, folder, stdin, mode):
        self.log = folder / "log"
        self.log.touch()
        self.keyboard, terminal = pty.openpty()
        job = [sys.executable, "-c", JOB, self.log, mode]
        starter = [sys.executable, "-c", WITH_TERMINAL, str(terminal)]
        self.process = subprocess.Popen(
            [*starter, sys.executable, "-m", "distgroups", "watch", "--", *job],
            stdin=terminal if stdin == "terminal" else subprocess.DEVNULL,
            pass_fds=[terminal],
            start_new_session=True,
        )
        os.close(terminal)
        self.children = []

    def wait_for(self, line):
        deadline = time.monotonic() + 60
        while line not in self.lines():
            assert time.monotonic() < deadline, f"no {line} in {self.lines()}"
            time.sleep(0.02)

    def lines(self):
        return self.log.read_text().splitlines()

    def end(self):
        """Signals are passed on in order, so this one comes after any that is wrongly repeated."""
        time.sleep(0.5)
        self.process.send_signal(signal.SIGUSR2)
        assert self.process.wait(60) == 7
        return self.lines()[1:]


@contextlib.contextmanager
def watched(folder, stdin="no terminal", mode="sleeps"):
    command = Watched(folder, stdin, mode)
    try:
        command.wait_for("ready")
        command.children = psutil.Process(command.process.pid).children()
        time.sleep(0.2)  # for the command's own handlers, which it sets once the job has started
        yield command
    finally:
        for process in [command.process, *command.children]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        command.process.wait()
        os.close(command.keyboard)


@pytest.mark.parametrize(
    ("stdin", "mode"), [("no terminal", "sleeps"), ("terminal", "sleeps"), ("no terminal", "own group")]
)
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the command", "to its group"])
def test_each_signal_arrives_once(send, stdin, mode, tmp_path):
    names = ["SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1"]
    with watched(tmp_path, stdin, mode) as command:
        for name in names:
            send(command.process.pid, getattr(signal, name))
        assert sorted(command.end()) == names


@pytest.mark.parametrize("stdin", ["terminal", "no terminal"])
def test_ctrl_c_arrives_once_and_does_not_hide_a_later_interrupt(stdin, tmp_path):
    with watched(tmp_path, stdin) as command:
        os.write(command.keyboard, b"\x03")
        command.wait_for("SIGINT")
        time.sleep(1.5)
        assert command.lines() == ["ready", "SIGINT"]
        command.process.send_signal(signal.SIGINT)
        assert command.end() == ["SIGINT", "SIGINT"]


def test_a_scheduler_that_signals_each_process_is_not_repeated(tmp_path):
    with watched(tmp_path) as command:
        for process in [command.process, *command.children]:
            process.send_signal(signal.SIGTERM)
        assert command.end() == ["SIGTERM"]


def test_the_job_reads_the_terminal(tmp_path):
    with watched(tmp_path, "terminal", "reads") as command:
        os.write(command.keyboard, b"typed\n")
        command.wait_for("typed")
        assert command.end() == ["typed"]
        assert not [child for child in command.children if child.is_running()]


def test_signals_still_arrive_when_the_witness_has_been_killed(tmp_path):
    with watched(tmp_path) as command:
        (witness,) = [child for child in command.children if "-I" in child.cmdline()]
        witness.kill()
        command.process.send_signal(signal.SIGTERM)
        assert command.end() == ["SIGTERM"]
