"""Hold back the signals that announce the end of a job, until the run has saved."""

from __future__ import annotations

import ctypes
import functools
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterable
from typing import Any

from distgroups.backends.libraries.torch_internals import in_new_workers
from distgroups.base.errors import ConfigError
from distgroups.base.patches import Patches


class HeldSignals:
    def __init__(self, given: int | Iterable[int]) -> None:
        numbers = list(given) if isinstance(given, Iterable) else [given]
        catchable = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
        if not all(isinstance(number, int) and number in catchable for number in numbers):
            raise ConfigError(f"signals takes those that a process can catch, such as signal.SIGTERM, not {given!r}.")
        self.numbers = numbers
        self.is_holding = False
        self.received: int | None = None
        self.is_answered = False  # the run has saved because of one, and is on its way out

    def hold(self, patches: Patches) -> None:
        """Until `patches` are undone. One that the run has not answered by then takes its usual course."""
        if not self.numbers:
            return
        if threading.current_thread() is not threading.main_thread():
            raise ConfigError("Python lets only the main thread catch signals. Enter Checkpoints there.")
        patches.on_undo(self._let_go)
        for number in self.numbers:
            before = signal.signal(number, self._note)
            patches.on_undo(functools.partial(signal.signal, number, signal.SIG_DFL if before is None else before))
        is_held = multiprocessing.RawValue(ctypes.c_bool, True)
        patches.on_undo(functools.partial(setattr, is_held, "value", False))
        in_new_workers(patches, functools.partial(_hold_in_worker, self.numbers, is_held))
        self.is_holding = True

    def _note(self, number: int, frame: Any) -> None:
        self.received = number

    def _let_go(self) -> None:
        unanswered = None if self.is_answered else self.received
        self.is_holding, self.received, self.is_answered = False, None, False
        if unanswered is not None:
            if isinstance(sys.exc_info()[1], Exception):  # the signal may end the process before Python prints it
                traceback.print_exc()
            signal.raise_signal(unanswered)


def _hold_in_worker(numbers: Iterable[int], is_held: ctypes.c_bool) -> None:
    """Launchers signal a loader's workers too, and the run needs their batches until it has saved.

    They cannot ignore it for good, since Python ends them with SIGTERM when it exits.
    """

    def leave_unless_held(number: int, frame: Any) -> None:
        if not is_held.value:
            os._exit(0)  # as torch's own handler does. The loader would take any other status for a crash.

    for number in numbers:
        signal.signal(number, leave_unless_held)
