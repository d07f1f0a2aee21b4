"""The versions of the digest. Both are stored formats, which docs/digests.md specifies."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from distgroups.ranks.heartbeat import beat
from distgroups.sharding.checksum import kernel
from distgroups.sharding.checksum.not_finite import NotFinite, NotFiniteSearch
from distgroups.sharding.checksum.runs import Run, runs_of
from distgroups.sharding.checksum.sums import Sums
from distgroups.sharding.checksum.weights import PrimeWeights, RandomWeights, Weights
from distgroups.sharding.pieces import Piece


@dataclass(frozen=True)
class Algorithm:
    """One version of the digest. The checksums of a tensor's pieces add up to the whole's, modulo `modulus`."""

    version: int
    modulus: int
    weights: Weights
    prefix: str  # of the text that is hashed, so that versions differ even where their checksums agree
    has_kernel: bool

    def checksums(self, pieces: Iterable[Piece]) -> list[int]:
        """The checksum of each piece. One is read before the next is asked for, so they may share a buffer."""
        return self.checksums_in_blocks([piece] for piece in pieces)

    def checksums_in_blocks(self, pieces: Iterable[Iterable[Piece]]) -> list[int]:
        """The same, for pieces that each come as blocks."""
        sums = Sums(self.weights)
        for blocks in pieces:
            sums.begin_piece()
            for block in blocks:
                for run in runs_of(block):
                    self.add_run(run, sums)
        return [total % self.modulus for total in sums.totals()]

    def finish(self, checksum: int, dtype_name: str, shape: Sequence[int]) -> str:
        """The digest of a whole tensor, from the sum of its pieces' checksums, which need not be reduced."""
        sizes = ",".join(map(str, shape))
        text = f"{self.prefix}{dtype_name}|{sizes}|{checksum % self.modulus}"
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def add_run(self, run: Run, sums: Sums) -> None:
        if self.has_kernel and kernel.can_read(run.data):
            sums.add_checksum(kernel.checksum(run))
        else:
            sums.add(run)
        beat()


ALGORITHMS = {
    1: Algorithm(version=1, modulus=2**64, weights=PrimeWeights(), prefix="", has_kernel=False),
    2: Algorithm(version=2, modulus=2**61 - 1, weights=RandomWeights(), prefix="2|", has_kernel=True),
}
LATEST = ALGORITHMS[2]


class Scan(NamedTuple):
    checksum: int
    has_nan: bool
    has_inf: bool


def scan(pieces: Iterable[Piece]) -> list[Scan]:
    """As `LATEST.checksums`, and look for NaN and inf in each block while it is in the cache."""
    sums = Sums(LATEST.weights)
    search = NotFiniteSearch()
    for piece in pieces:
        sums.begin_piece()
        search.begin_tensor()
        for run in runs_of(piece):
            _scan_run(run, sums, search)
    return [
        Scan(total % LATEST.modulus, found.has_nan, found.has_inf)
        for total, found in zip(sums.totals(), search.results(), strict=True)
    ]


def _scan_run(run: Run, sums: Sums, search: NotFiniteSearch) -> None:
    if kernel.can_search(run.data):
        result = kernel.scan(run)
        sums.add_checksum(result.checksum)
        search.record(NotFinite(result.has_nan, result.has_inf))
        beat()
        return
    for block in run.blocks():
        LATEST.add_run(block, sums)
        search.look_at(block.data)
