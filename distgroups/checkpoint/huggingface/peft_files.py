"""PEFT's two files in a checkpoint's folder.

They cannot change in the same step as the main file. So the old save's go before the switch and the new one's come
after it, with the config first to go and last to come. Whenever PEFT finds a config, it opens the current save.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

from distgroups.checkpoint.format.manifest import Manifest
from distgroups.checkpoint.format.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from distgroups.checkpoint.format.saved_folder import writer_of
from distgroups.checkpoint.storage.interface import Storage

_PICKLED_WEIGHTS = "adapter_model.bin"


class FoundFiles(NamedTuple):
    own: list[str]  # in the order in which to remove them
    foreign: list[str]


def find_adapter_files(storage: Storage, saves: Mapping[str, Manifest | None]) -> FoundFiles:
    """The adapter files in the folder. Those that one of `saves` wrote are our own."""
    files = storage.list_files()
    present = [name for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS, _PICKLED_WEIGHTS) if name in files]
    own = []
    writer = writer_of(storage, ADAPTER_WEIGHTS) if ADAPTER_WEIGHTS in present else None
    if writer is not None and writer in saves:
        # Beside another program's weights the config is that program's, even if it is the same as ours.
        if _PICKLED_WEIGHTS not in present and _has_config_of(storage, saves[writer]):
            own.append(ADAPTER_CONFIG)
        own.append(ADAPTER_WEIGHTS)
    return FoundFiles(own, [name for name in present if name not in own])


def _has_config_of(storage: Storage, manifest: Manifest | None) -> bool:
    if manifest is None or not storage.exists(ADAPTER_CONFIG):
        return False
    return hashlib.sha256(storage.read_bytes(ADAPTER_CONFIG)).hexdigest() == manifest.adapter_config
