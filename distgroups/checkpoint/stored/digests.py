"""Checksums and digests of stored tensors, from their bytes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from distgroups.base.errors import DamagedCheckpointError
from distgroups.base.text import name_list
from distgroups.checkpoint.format.tensor_files import TensorSpec
from distgroups.checkpoint.storage.progress import Progress
from distgroups.checkpoint.stored.source import Source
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
    def blocks(stored: StoredRegion) -> Iterator[Piece]:
        yield from stored.source.stream(stored.key, stored.region)
        if progress is not None:
            progress.advance(stored.nbytes)

    return algorithm.checksums_in_blocks(map(blocks, regions))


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
