"""Tell, with no model at hand, that another tool's file holds placeholders or one rank's shards as whole tensors."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from distgroups.backends import placeholders
from distgroups.base import text
from distgroups.checkpoint.storage.locations import Location, file_at, storage_at
from distgroups.checkpoint.stored.checkpoint import Checkpoint

_MOST_REASONS = 6
_CONFIG = "config.json"
_TOKEN_TABLE = re.compile(r"(^|\.)(embed_tokens|word_embeddings|wte|embed_in)\.weight$")
_MATRIX = re.compile(r"(_proj|(^|\.)(lora_[AB](\.\w+)?|lm_head|c_attn|c_fc|dense|fc\d?|linear\d?))\.weight$")

Shapes = Mapping[str, tuple[int, ...]]  # by key


def why_incomplete(checkpoint: Checkpoint, path: Location) -> str | None:
    """A message for the user. None if nothing shows it, as for a shard that looks like a smaller model's tensor."""
    if checkpoint.manifest is not None:  # it is held to that
        return None
    specs = checkpoint.weights.specs
    if not specs:
        return f"save-incomplete: {checkpoint.title} holds no tensor.\n{placeholders.HOW_TO_GATHER}"
    # A quantized weight may be packed into any shape.
    shapes = {key: spec.shape for key, spec in specs.items() if spec.dtype.is_floating_point or 0 in spec.shape}
    reasons = text.by_reason(_incomplete_tensors(shapes, _config_beside(path)))
    if not reasons:
        return None
    problem = f"{checkpoint.title} lacks the model's values"
    return f"save-incomplete: {problem}:{text.bullets(reasons, _MOST_REASONS)}{placeholders.HOW_TO_GATHER}"


def _incomplete_tensors(shapes: Shapes, config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    tables = [key for key in shapes if _TOKEN_TABLE.search(key)]
    for key, shape in shapes.items():
        if placeholders.is_placeholder(key, shape):
            yield key, "a placeholder"
        elif placeholders.is_flat_parameter(key) or _is_flattened(key, shapes):
            yield key, "a flattened shard"
        elif _has_fewer_rows_than_its_rank(key, shapes):
            yield key, "fewer rows than lora_B has columns, so it is one rank's shard"
        elif [key] == tables and _is_half_table_at_most(shape, config):
            yield key, f"{shape[0]} rows, where {_CONFIG} has a vocabulary of {config['vocab_size']}"


def _is_flattened(key: str, shapes: Shapes) -> bool:
    """A norm's weight has one dimension too, and is as long as its bias."""
    if len(shapes[key]) != 1 or not key.endswith(".weight") or "norm" in key.lower():
        return False
    bias = shapes.get(key.removesuffix("weight") + "bias", ())
    outgrows_bias = len(bias) == 1 and shapes[key][0] > bias[0] > 1
    return outgrows_bias or bool(_MATRIX.search(key) or _TOKEN_TABLE.search(key))


def _has_fewer_rows_than_its_rank(key: str, shapes: Shapes) -> bool:
    if ".lora_A." not in key:
        return False
    first, second = shapes[key], shapes.get(key.replace(".lora_A.", ".lora_B."), ())
    return len(first) == len(second) == 2 and first[0] < second[1]


def _is_half_table_at_most(shape: tuple[int, ...], config: Mapping[str, Any]) -> bool:
    rows, width = config.get("vocab_size"), config.get("hidden_size", config.get("n_embd"))
    return isinstance(rows, int) and shape[1:] == (width,) and shape[0] <= (rows + 1) // 2 < rows


def _config_beside(path: Location) -> Mapping[str, Any]:
    """Empty if there is none that can be read."""
    try:
        storage = storage_at(path)
        folder = storage if storage.is_folder() else file_at(path).storage
        return dict(json.loads(folder.read_bytes(_CONFIG)))
    except (OSError, ValueError, TypeError, RecursionError):
        return {}
