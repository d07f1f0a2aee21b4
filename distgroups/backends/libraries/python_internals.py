"""What Python offers only privately."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401 (it registers the pools' end, which must come after ours)
import contextlib
import threading
from collections.abc import Callable


def before_threads_end(function: Callable[[], None]) -> None:
    """Call it when the program ends, while thread pools still take work. `atexit` is too late for that."""
    with contextlib.suppress(RuntimeError):  # the program is ending already
        threading._register_atexit(function)  # type: ignore[attr-defined]
