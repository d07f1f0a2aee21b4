"""Hold a step's bytes to its digests, without a model. Each file is read once, by one rank, through the store alone."""

from __future__ import annotations

import base64
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from distgroups.base.errors import DamagedCheckpointError
from distgroups.base.text import name_list
from distgroups.checkpoint.format import run_manifest
from distgroups.checkpoint.format.run_manifest import RunManifest, SavedBoxes, SavedRegion, read_ranges
from distgroups.checkpoint.storage.interface import explained
from distgroups.checkpoint.stored.rank_files import RankFiles
from distgroups.checkpoint.stored.steps import StepFolder
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.checksum import LATEST
from distgroups.sharding.pieces import AnyRegion, BoxPiece, Piece, Region
from distgroups.sharding.stripes import flat_range


def read_back(folder: StepFolder, ranks: Ranks) -> None:
    """Collective. Raises `DamagedCheckpointError`. A file on a disk that its rank does not see is left out."""
    checksums = []  # for each region of each file: the numbers of both, and the checksums of its tensors in base64
    with ranks.fail_at_next_collective(long_running=True), explained("read", folder.storage):
        manifest = folder.manifest
        is_on_one_disk = len({file.disk for file in manifest.files}) == 1
        for number in range(ranks.members.index(ranks.rank), len(manifest.files), ranks.size):
            if is_on_one_disk or run_manifest.rank_file(number) in folder.files:
                with RankFiles(folder) as files:
                    own = files.own_file(number)
                    own.check(own.record.digests)
                    for at, region in enumerate(manifest.files[number].regions):
                        checksums.append([number, at, _checksums_of(files, number, region)])
    ranks.reduce(checksums, functools.partial(_require_sums, folder))


def _checksums_of(files: RankFiles, number: int, saved: SavedRegion | SavedBoxes) -> str:
    manifest, file = files.manifest, files.file(number)
    tensors = [
        manifest.tensors[at] for at in read_ranges(manifest.tensor_sets[saved.tensor_set], len(manifest.tensors))
    ]
    region = saved.region
    sizes = region.sizes
    _refuse([one.key for one in tensors if one.key not in file.specs or file.specs[one.key].shape != sizes], file.title)
    owners = []  # for each block, the place of its tensor in `tensors`

    def blocks() -> Iterator[Piece]:
        for place, tensor in enumerate(tensors):
            for block in file.stream(tensor.key, Region.whole(sizes)):
                for box in _in_whole(block, region):
                    owners.append(place)
                    yield box

    block_sums = LATEST.checksums(blocks())
    sums = [0] * len(tensors)
    for place, block_sum in zip(owners, block_sums, strict=True):
        sums[place] = (sums[place] + block_sum) % LATEST.modulus
    return base64.b64encode(np.array(sums, dtype="<u8").tobytes()).decode()


def _in_whole(block: BoxPiece, region: AnyRegion) -> Iterator[BoxPiece]:
    """A block of a file's tensor, which holds `region`, at its place in the whole tensor."""
    in_whole = flat_range(region, block.region.start, block.region.numel)
    return Piece(in_whole, block.data.reshape(in_whole.sizes)).boxes()


def _require_sums(folder: StepFolder, received: Mapping[int, Any]) -> None:
    manifest = folder.manifest
    numbers_of = functools.cache(lambda at: read_ranges(manifest.tensor_sets[at], len(manifest.tensors)))
    by_tensor: dict[int, dict[AnyRegion, int]] = defaultdict(dict)  # each disk may have a copy of a region
    damaged = set()
    for file_number, at, text in (one for of_rank in received.values() for one in of_rank):
        saved = manifest.files[file_number].regions[at]
        region = saved.region
        checksums = np.frombuffer(base64.b64decode(text), dtype="<u8").tolist()
        for number, checksum in zip(numbers_of(saved.tensor_set), checksums, strict=True):
            if by_tensor[number].setdefault(region, checksum) != checksum:
                damaged.add(manifest.tensors[number].key)
    digests = _saved_digests(manifest)
    for number, sums in by_tensor.items():
        tensor = manifest.tensors[number]
        is_covered = sum(region.numel for region in sums) == Region.whole(tuple(tensor.shape)).numel
        found = LATEST.finish(sum(sums.values()) % LATEST.modulus, tensor.dtype, tuple(tensor.shape))
        if is_covered and found != digests[tensor.key]:
            damaged.add(tensor.key)
    _refuse(sorted(damaged), folder.storage.path())


def _saved_digests(manifest: RunManifest) -> dict[str, str]:
    by_prefix = {
        run_manifest.WEIGHTS: manifest.model.digests,
        run_manifest.OPTIMIZER: manifest.model.optimizer_digests,
        **{run_manifest.model_prefix(name): other.digests for name, other in manifest.other_models.items()},
    }
    digests = {prefix + key: digest for prefix, some in by_prefix.items() for key, digest in some.items()}
    return digests | manifest.sharded_digests


def _refuse(damaged: list[str], title: str) -> None:
    if damaged:
        bare = [key.partition("/")[2] for key in damaged]
        raise DamagedCheckpointError(f"{name_list(bare)} in {title} do not match the digests saved with them.")
