"""A call's timeout, for code deep inside the call that waits for something other than a rank, such as a storage."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

DEFAULT_SECONDS = 60.0  # of a command, and of a call that waits for no rank and is given no timeout

_CURRENT: ContextVar[Patience | None] = ContextVar("patience", default=None)


class Patience:
    """Once one wait has used it up, the rest of the call waits no more. So clearing up adds no further timeouts."""

    def __init__(self, seconds: float | None = None) -> None:
        self.seconds = DEFAULT_SECONDS if seconds is None else seconds
        self.is_spent = False

    @classmethod
    def current(cls) -> Patience:
        return _CURRENT.get() or cls()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)
