"""For the tests of `gather` and `update`."""

import contextlib
from unittest import mock

import torch

from distgroups.checkpoint.gathering import batches, itinerary, streaming


@contextlib.contextmanager
def small_buckets(nbytes=1000):
    """So that a tiny model takes several, and its largest tensor is larger than one."""
    with contextlib.ExitStack() as patches:
        for module in (batches, itinerary, streaming):
            patches.enter_context(mock.patch.object(module, "BUCKET_BYTES", nbytes))
        yield


def assert_identical(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)
