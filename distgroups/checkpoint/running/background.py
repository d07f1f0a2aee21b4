"""The thread of a save. A program that ends without waiting still finishes it, and fails if it has failed."""

from __future__ import annotations

import atexit
import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Sequence

from distgroups.backends.libraries.python_internals import before_threads_end

_UNAWAITED: set[BackgroundSave] = set()


class BackgroundSave:
    def __init__(self, tasks: Sequence[Callable[[], None]]) -> None:
        self.error: Exception | None = None
        self._tasks = tasks  # they may hold the last reference to a process group, which must not end in the thread
        self._thread = threading.Thread(target=self._run, name="distgroups-save", daemon=False)
        self._thread.start()
        _UNAWAITED.difference_update([save for save in _UNAWAITED if save.has_succeeded])
        _UNAWAITED.add(self)

    @property
    def has_succeeded(self) -> bool:
        return not self._thread.is_alive() and self.error is None

    def join(self) -> None:
        """Whoever calls this reports `error`."""
        self._thread.join()
        _UNAWAITED.discard(self)

    def _run(self) -> None:
        try:
            for task in self._tasks:
                task()
        except Exception as error:
            self.error = error


class _ProgramEnd:
    def __init__(self) -> None:
        self._has_lost_save = False

    def finish_saves(self) -> None:
        for save in list(_UNAWAITED):
            save.join()
            if save.error is not None:
                self._has_lost_save = True
                logging.getLogger("distgroups").error("The last save has failed: %s", save.error)
        if multiprocessing.parent_process() is not None:  # such a process ends without `atexit`
            self.set_status()

    def set_status(self) -> None:
        """Python has chosen its exit status by now, and ignores an exception."""
        if self._has_lost_save:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)


_END = _ProgramEnd()
before_threads_end(_END.finish_saves)
atexit.register(_END.set_status)  # at import, so that the handlers that the program adds later run first
os.register_at_fork(after_in_child=_UNAWAITED.clear)
