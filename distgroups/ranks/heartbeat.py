"""Signs of progress, which keep the ranks that wait for this one from giving up.

Long work calls `beat` each time that it has got further. No thread does it, so a rank that is stuck falls silent.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_LISTENER: ContextVar[Callable[[], None] | None] = ContextVar("heartbeat_listener", default=None)


def beat() -> None:
    """Cheap enough to call for every block. It does nothing unless other ranks may be waiting."""
    listener = _LISTENER.get()
    if listener is not None:
        listener()


@contextlib.contextmanager
def heard_by(listener: Callable[[], None]) -> Iterator[None]:
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)
