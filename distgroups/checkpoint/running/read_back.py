"""Hold a step's bytes to its digests, without a model. Each file is read once, by one rank, through the store alone."""

from __future__ import annotations

import base64
import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from distgroups.base.errors import DamagedCheckpointError
from distgroups.base.text import name_list
from distgroups.checkpoint.format import run_manifest
from distgroups.checkpoint.format.run_manifest import RunManifest
from distgroups.checkpoint.storage.interface import explained
from distgroups.checkpoint.stored.digests import StoredRegion, stored_checksums
from distgroups.checkpoint.stored.rank_files import RankFiles
from distgroups.checkpoint.stored.steps import StepFolder
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.checksum import LATEST
from distgroups.sharding.pieces import AnyRegion, Region


def read_back(folder: StepFolder, ranks: Ranks) -> None:
    """Collective. Raises `DamagedCheckpointError`. A file on a disk that its rank does not see is left out."""
    checksums = []  # for each region of each file: the numbers of both, and the checksums of its tensors in base64
    with ranks.fail_at_next_collective(long_running=True), explained("read", folder.storage):
        manifest = folder.manifest
        is_on_one_disk = len({file.disk for file in manifest.files}) == 1
        for number in range(ranks.members.index(ranks.rank), len(manifest.files), ranks.size):
            if is_on_one_disk or run_manifest.rank_file(number) in folder.files:
                with RankFiles(folder) as files:
                    checksums += [[number, at, text] for at, text in enumerate(_checksums_of(files, number))]
    ranks.reduce(checksums, functools.partial(_require_sums, folder))


def _checksums_of(files: RankFiles, number: int) -> list[str]:
    """For each region of one file. It is read from start to end."""
    manifest, whole, own = files.manifest, files.source(""), files.own_file(number)
    own.check(own.record.digests)
    by_region = [
        [StoredRegion(whole, manifest.tensors[at].key, saved.region) for at in manifest.tensors_in(saved.tensor_set)]
        for saved in manifest.files[number].regions
    ]
    starts = {key: tensor.locate(0).start for key, tensor in own.source.tensors.items()}
    in_order = sorted(itertools.chain(*by_region), key=lambda stored: starts.get(stored.key, 0))
    checksums = dict(zip(in_order, stored_checksums(in_order, LATEST), strict=True))
    arrays = (np.array([checksums[stored] for stored in some], dtype="<u8") for some in by_region)
    return [base64.b64encode(array.data).decode() for array in arrays]


def _require_sums(folder: StepFolder, received: Mapping[int, Any]) -> None:
    manifest = folder.manifest
    numbers_of = functools.cache(manifest.tensors_in)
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
    if damaged:
        names = name_list(key.partition("/")[2] for key in sorted(damaged))
        raise DamagedCheckpointError(f"{names} in {folder.storage.path()} do not match the digests saved with them.")


def _saved_digests(manifest: RunManifest) -> dict[str, str]:
    by_prefix = {
        run_manifest.WEIGHTS: manifest.model.digests,
        run_manifest.OPTIMIZER: manifest.model.optimizer_digests,
        **{run_manifest.model_prefix(name): other.digests for name, other in manifest.other_models.items()},
    }
    digests = {prefix + key: digest for prefix, some in by_prefix.items() for key, digest in some.items()}
    return digests | manifest.sharded_digests
