"""Tell a store's outage from its refusal, and wait an outage out."""

from __future__ import annotations

import contextlib
import errno
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from distgroups.ranks import patience
from distgroups.ranks.heartbeat import beat

_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# The base classes for a request that got no whole answer. They go by name, since no store's client need be installed.
_NO_ANSWER = {
    *("ConnectionError", "TimeoutError"),  # Python's; botocore and requests each have a ConnectionError too
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore's
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp's
    *("ServiceRequestError", "ServiceResponseError"),  # Azure's
}
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.2, 10.0
_NOTICE_SECONDS = 5.0
_JITTER = random.SystemRandom()  # ranks seed the global generator alike, and its state is a part of the run's
_Answer = TypeVar("_Answer")


class OutageError(OSError):
    """The same request may succeed later."""

    def __init__(self, message: str, has_answered: bool) -> None:
        super().__init__(message)
        self.has_answered = has_answered


@contextlib.contextmanager
def as_os_error() -> Iterator[None]:
    """Each store's client has errors of its own, such as botocore's for a refused connection."""
    try:
        yield
    except OutageError:
        raise
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
        for cause in _with_causes(error):
            has_answered = _status_of(cause) in _PASSING_STATUSES
            if has_answered or any(base.__name__ in _NO_ANSWER for base in type(cause).__mro__):
                raise OutageError(f"{type(cause).__name__}: {cause}", has_answered) from error
        if isinstance(error, OSError):
            raise
        raise OSError(message) from error


def patiently(attempt: Callable[[], _Answer]) -> _Answer:
    """Repeat it through an outage, until the call's timeout. The pauses are random, so that the ranks spread out.

    An address that gives no answer at all may be misspelt, so it gets no more than the default timeout.
    """
    allowed = patience.Patience.current()
    start = time.monotonic()
    first_failure: float | None = None  # the limit counts from here, since a sound upload may have taken long
    pause, has_given_notice = _FIRST_PAUSE_SECONDS, False
    while True:
        try:
            return attempt()
        except OutageError as error:
            outage = error
        if first_failure is None:
            first_failure = time.monotonic()
        waited = time.monotonic() - first_failure
        limit = allowed.seconds if outage.has_answered else min(allowed.seconds, patience.DEFAULT_SECONDS)
        if waited >= limit or allowed.is_spent:
            allowed.is_spent = True
            advice = "Try again later" if outage.has_answered else "Check its address, or try again later"
            message = f"the store is unavailable ({outage}), after {time.monotonic() - start:.0f} s of trying. {advice}"
            raise OSError(errno.EIO, message)  # without a cause, so that no caller takes it for an outage to wait for
        if time.monotonic() - start > _NOTICE_SECONDS and not has_given_notice:
            has_given_notice = True
            notice = f"distgroups: the store is unavailable ({outage}). Trying for up to {limit:g} s."
            print(notice, file=sys.stderr, flush=True)
        beat()  # this wait has its own end, and then the other ranks learn the cause
        time.sleep(min(_JITTER.uniform(0, pause), allowed.seconds / 4, limit - waited))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status_of(error: BaseException) -> object:
    """botocore has it in a dict. Azure's client, gcsfs and aiohttp each have an attribute."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(error, "status_code", None) or getattr(error, "status", None) or getattr(error, "code", None)
