"""Pass on to the job each signal that was sent to this process alone.

The job shares our process group, so that it can read the terminal, and so that Ctrl-Z and a kill of the group reach
it. A signal to the group has then arrived already, and a second one could cut the job's own save short. Nothing in a
signal says whom else it was sent to. So a third process in the group, the witness, tells us which ones it got too.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from distgroups.base.patches import Patches

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")

# It starts with all signals blocked. For each line that it reads, it prints those that have come since the last.
_WITNESS = """
import signal, sys
for line in sys.stdin:
    print(*(int(signal.sigwait([number])) for number in signal.sigpending()), flush=True)
"""


class Witness:
    """It ends when it is closed, or when this process dies."""

    def __init__(self, command: Sequence[str]) -> None:
        # With the job's command among its arguments, whoever finds the job by that command finds the witness too.
        arguments = [sys.executable, "-I", "-S", "-c", _WITNESS, *command]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._process = subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def new_signals(self) -> set[int]:
        """There are none once it has been killed."""
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")
        return set(map(int, self._process.stdout.readline().split()))

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


class Relay:
    """It catches this process's signals until `patches` are undone. Call `pass_on` a few times a second."""

    def __init__(self, job: subprocess.Popen[bytes], witness: Witness, patches: Patches) -> None:
        self._job = job
        self._witness = witness
        self.received: list[int] = []  # all that `pass_on` has dealt with
        self._caught: list[int] = []
        self._held_back: list[int] = []
        self._witnessed_last_time: set[int] = set()
        for name in _PASSED_ON:
            number = getattr(signal, name)
            earlier_handler = signal.signal(number, lambda number, frame: self._caught.append(number))
            patches.on_undo(functools.partial(signal.signal, number, earlier_handler))

    def pass_on(self) -> None:
        """A scheduler signals a job's processes one by one, so the witness may get its own a call earlier or later."""
        witnessed = self._witness.new_signals() if self._shares_our_group() else set()
        for number in self._held_back:
            if number not in witnessed:
                self._job.send_signal(number)
        caught, self._caught = self._caught, []
        self.received += caught
        self._held_back = [number for number in caught if number not in witnessed | self._witnessed_last_time]
        self._witnessed_last_time = witnessed

    def _shares_our_group(self) -> bool:
        """A job may leave it, as `timeout` does."""
        return self._job.returncode is None and os.getpgid(self._job.pid) == os.getpgrp()
