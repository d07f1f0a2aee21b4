"""Stop a job just before one of its changes to a storage, on a disk or on the tests' object store."""

import contextlib
import functools
import itertools
import os

import pytest

from distgroups.checkpoint.storage.flushing import FlushedFile
from tests.support.storages import ObjectStore


@contextlib.contextmanager
def before_each_change(scheme, call):
    """`call` gets the number of each change, from 0. What it changes itself is not counted."""
    counter, is_inside = itertools.count(), []

    def count():
        if not is_inside:
            is_inside.append(True)
            try:
                call(next(counter))
            finally:
                is_inside.clear()

    def preceded(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            count()
            return function(*args, **kwargs)

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        if scheme == "store://":
            patch.setattr(ObjectStore, "before", lambda kind, path: count() if kind in ("put", "delete") else None)
        else:
            for name in ("mkdir", "unlink", "rmdir", "replace"):
                patch.setattr(os, name, preceded(getattr(os, name)))
            for name in ("__init__", "append"):
                patch.setattr(FlushedFile, name, preceded(getattr(FlushedFile, name)))
        yield


@pytest.fixture
def without_flushes(monkeypatch):
    """For tests with hundreds of saves, in which the power stays on."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
