"""Checksums and digests of stored tensors, from their bytes."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from distgroups.base.errors import DamagedCheckpointError
from distgroups.base.text import name_list
from distgroups.checkpoint.format.tensor_files import TensorSpec
from distgroups.checkpoint.storage.progress import Progress
from distgroups.checkpoint.stored.source import Source
from distgroups.checkpoint.stored.streaming import stream
from distgroups.checkpoint.stored.tensors import StoredTensor
from distgroups.sharding.checksum import Algorithm
from distgroups.sharding.pieces import AnyRegion, Piece, Region, dtype_name


class StoredRegion(NamedTuple):
    source: Source
    key: str
    region: AnyRegion

    @classmethod
    def whole(cls, source: Source, key: str) -> StoredRegion:
        return cls(source, key, Region.whole(source.specs[key].shape))

    @property
    def tensor(self) -> StoredTensor:
        return self.source.tensors[self.key]

    @property
    def spec(self) -> TensorSpec:
        return self.source.specs[self.key]

    @property
    def nbytes(self) -> int:
        return self.region.numel * self.spec.dtype.itemsize


def stored_digests(
    source: Source, keys: Iterable[str], algorithm: Algorithm, progress: Progress | None = None
) -> dict[str, str]:
    """Computed from the bytes, not taken from the manifest."""
    regions = [StoredRegion.whole(source, key) for key in keys]
    sums = stored_checksums(regions, algorithm, progress)
    return {one.key: digest_of(total, one.spec, algorithm) for one, total in zip(regions, sums, strict=True)}


def stored_checksums(
    regions: Sequence[StoredRegion], algorithm: Algorithm, progress: Progress | None = None
) -> list[int]:
    not_empty = [number for number, stored in enumerate(regions) if stored.region.numel]

    def blocks_by_region() -> Iterator[Iterator[Piece]]:
        blocks = stream((stored.tensor, stored.region) for stored in regions)
        for number, its_blocks in itertools.groupby(blocks, key=operator.itemgetter(0)):
            yield (block for _, block in its_blocks)
            if progress is not None:
                progress.advance(regions[number].nbytes)

    checksums = dict(zip(not_empty, algorithm.checksums_in_blocks(blocks_by_region()), strict=True))
    return [checksums.get(number, 0) for number in range(len(regions))]


def digest_of(checksum: int, spec: TensorSpec, algorithm: Algorithm) -> str:
    return algorithm.finish(checksum, dtype_name(spec.dtype), spec.shape)


def require_digests(found: Mapping[str, str], saved: Mapping[str, str | None], title: str) -> None:
    """A tensor that was saved with no digest passes."""
    damaged = [key for key, digest in saved.items() if digest is not None and found.get(key) != digest]
    if damaged:
        raise DamagedCheckpointError(
            f"{name_list(damaged)} in {title} do not match the digests that were saved with them. "
            "The files were damaged or edited; use another copy or an earlier step."
        )
