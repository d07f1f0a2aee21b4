"""For the tests of `gather` and `update`."""

import contextlib
from unittest import mock

import torch

from distgroups.checkpoint.gathering import batches, itinerary, streaming


@contextlib.contextmanager
def small_buckets(nbytes=1000):
    """So that a tiny model takes several, and its largest tensor is larger than one."""
    with (
        mock.patch.multiple(itinerary, BUCKET_BYTES=nbytes, BATCH_BYTES=nbytes),
        mock.patch.object(streaming, "BUCKET_BYTES", nbytes),
        mock.patch.object(batches, "BATCH_BYTES", nbytes),
    ):
        yield


def assert_identical(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)
