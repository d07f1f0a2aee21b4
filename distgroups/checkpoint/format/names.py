"""What a checkpoint's files are called, relative to its folder."""

from __future__ import annotations

import re
import shlex
from typing import Any

from distgroups.checkpoint.format.manifest import SAVE_ID
from distgroups.checkpoint.storage.interface import PARTIAL

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAIN_FILES = (WEIGHTS, INDEX)  # in the order in which `from_pretrained` looks
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
CONFIG_FILES = ("config.json", "generation_config.json")
SAVE_FOLDER_PREFIX = "distgroups-"
SAVE_ID_KEY = "distgroups"  # in the metadata of each tensor file and of the index
# Every name that a save gives a file of tensors, in the checkpoint's folder and in its own.
WEIGHT_FILE = re.compile(r"model(-\d{5,}-of-\d{5,}(-[0-9a-f]{12})?)?\.safetensors")
OPTIMIZER_FILE = re.compile(r"optimizer-\d{5,}\.safetensors")


def convert_advice(path: str) -> str:
    return (
        "If DeepSpeed, torch, accelerate or Trainer wrote it, "
        f"run `distgroups convert {shlex.quote(path)} NEW_FOLDER` and load that."
    )


def weight_files(count: int) -> list[str]:
    if count == 1:
        return [WEIGHTS]
    return [f"model-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]


def with_save_id(weight_files: list[str], save_id: str) -> list[str]:
    """Names for as many files, which no other save's can have."""
    count = len(weight_files)
    return [f"model-{number:05d}-of-{count:05d}-{save_id}.safetensors" for number in range(1, count + 1)]


def optimizer_files(count: int) -> list[str]:
    """These are relative to the save's own folder."""
    return [f"optimizer-{number:05d}.safetensors" for number in range(1, count + 1)]


def save_folder(save_id: str) -> str:
    """The folder that holds what `from_pretrained` does not read."""
    return SAVE_FOLDER_PREFIX + save_id


def staging_folder(save_id: str) -> str:
    return f"{save_folder(save_id)}/staged"


def staged_file(save_id: str, name: str) -> str:
    """Where a file waits for the commit."""
    return f"{staging_folder(save_id)}/{name}{PARTIAL}"


def unfinished_mark(save_id: str) -> str:
    """An empty file. It shows a save's folder, also on an object store, until the manifest is there."""
    return f"{save_folder(save_id)}/unfinished"


def manifest_file(save_id: str) -> str:
    return f"{save_folder(save_id)}/manifest.json"


def save_id_in(metadata: Any) -> str | None:
    """The save that wrote a tensor file or an index, if one of ours did."""
    found = metadata.get(SAVE_ID_KEY) if isinstance(metadata, dict) else None
    return found if isinstance(found, str) and SAVE_ID.fullmatch(found) else None
