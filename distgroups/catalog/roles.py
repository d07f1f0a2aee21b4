"""Decide what one tensor is for, from its owner's type, its surroundings, its name and its shape."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from distgroups.catalog import vocabulary as words

_TORCH_NORMS = {"_NormBase", "LayerNorm", "RMSNorm", "GroupNorm"}


class Place(NamedTuple):
    """All that matters about where a module sits. Equal places give equal facts, whatever the block."""

    keys: tuple[str, ...] = ()  # lower-case attribute names from the block or the root down, without indices
    modules: tuple[str, ...] = ()
    sublayer: str | None = None
    adapter: str | None = None
    in_block: bool = False
    beside_experts: bool = False
    position: str = "before"  # or "between" or "after" the blocks, by registration; "first" is the model's first layer
    marker: str | None = None  # "input" or "output", where the model itself points at the module
    last: bool = False  # the model's last layer, or one as wide as its vocabulary


class Facts(NamedTuple):
    role: str
    kind: str
    reason: str
    fan_in: int | None = None
    fan_out: int | None = None


def first_match(table: Iterable[tuple[str, re.Pattern[str]]], *keys: str) -> str | None:
    return next((result for key in keys for result, pattern in table if pattern.search(key)), None)


def classify(
    place: Place, owner: Any, cls: type, attribute: str, shape: tuple[int, ...], weight: tuple[int, ...]
) -> Facts:
    """`weight` is the shape of the owner's weight, which a bias needs to share its layer's role."""
    name = attribute.lower()
    kind = "bias" if words.BIAS.search(name) else "weight" if words.WEIGHT.search(name) else "other"
    bases = {base.__name__ for base in cls.__mro__}
    key = place.keys[-1] if place.keys else ""
    fans = _fans(owner, bases, shape if kind == "weight" else weight) if kind != "other" else None

    def facts(role: str, reason: str, own_fans: tuple[int, int] | None = fans, own_kind: str = kind) -> Facts:
        return Facts(role, own_kind, reason, *(own_fans if own_fans and own_kind == "weight" else (None, None)))

    if adapter := place.adapter or first_match(words.ADAPTERS, name):
        matrix = len(shape) >= 2
        own = (math.prod(shape[1:]), shape[0]) if matrix else None
        return facts(adapter, "named as an adapter's", own, "weight" if matrix else kind)
    if why := _norm_evidence(owner, cls, bases, key, name, shape):
        return facts("normalization", why, None, "bias" if kind == "bias" else "weight")
    if place.marker == "output":
        return facts("head", "the model's get_output_embeddings() returns it")
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag) or (
        place.marker == "input" and "_ConvNd" not in bases and not fans
    ):
        table = "embedding.position" if words.POSITION.search(key) and not place.marker else "embedding.input"
        return facts(
            table,
            f"a lookup table named {key or attribute}",
            (shape[0], shape[1]) if len(shape) == 2 else None,
        )
    if isinstance(owner, nn.RNNBase | nn.RNNCellBase):
        return facts("recurrent.input" if "_ih" in name else "recurrent.hidden", f"belongs to a {cls.__name__}")
    if isinstance(owner, nn.MultiheadAttention):
        return facts("attention.qkv", "an input projection of MultiheadAttention")
    if "_ConvNd" in bases:
        return facts("convolution", f"belongs to a {cls.__name__}")
    if place.sublayer == "router":
        experts = getattr(owner, "num_experts", None)
        counted = (math.prod(shape) // experts, experts) if experts and len(shape) == 2 and experts in shape else None
        return facts("router", "belongs to a router of experts", fans or counted)
    if fans:
        return facts(*_matrix_role(place, place.keys[::-1][:2], fans))
    if place.sublayer == "feed_forward" and len(shape) >= 2 and words.PROJECTION.search(name):
        fans = None if kind == "bias" else _expert_fans(owner, name, shape)
        side, reason = _matrix_role(place, (name.removesuffix("_bias"), key), fans)
        return facts(side, f"fused experts, {reason}", fans, "bias" if kind == "bias" else "weight")
    if words.POSITION.search(name) and len(shape) >= 2:
        return facts("embedding.position", f"a table named {attribute}", None, "weight")
    if not place.in_block and len(shape) >= 2 and words.EMBEDDING_NAME.search(key if name == "weight" else name):
        return facts("embedding.input", "named as an embedding", None, "weight" if math.prod(shape[:-1]) > 1 else kind)
    if place.sublayer == "mixer":
        return facts("mixer.state", "held directly by a state-space or recurrent mixer")
    if kind == "bias" and not place.in_block and any(map(words.OUTPUT_SIDE.search, place.keys)):
        return facts("head", "the bias of an output module")
    if kind == "bias" and (role := first_match(words.SIDES.get(place.sublayer or "", ()), name)):
        return facts(role, f"named {attribute}")
    return facts("other", f"{cls.__name__}.{attribute} matches nothing known")


def component(place: Place, attribute: str, role: str, has_blocks: bool) -> str | None:
    keys = (*place.keys, attribute.lower())
    if place.in_block:
        return "backbone"
    if role == "head" or place.marker == "output" or any(map(words.OUTPUT_SIDE.search, place.keys)):
        return "output"
    # Late in a model, a linear layer called class_embed is no input.
    named = any(map(words.INPUT_SIDE.search, keys)) and not (
        place.position == "after" and keys[-2:-1] and keys[-2].endswith("_embed")
    )
    if role.startswith("embedding") or named:
        return "input"
    if place.sublayer or place.position == "between" or any(map(words.FINAL.search, keys)):
        return "backbone"
    if role == "other" or (place.position == "after" and role != "normalization"):
        return None
    return "input" if place.position == "first" or (has_blocks and place.position == "before") else "backbone"


def _norm_evidence(owner: Any, cls: type, bases: set[str], key: str, name: str, shape: tuple[int, ...]) -> str | None:
    if bases & _TORCH_NORMS:
        return f"belongs to a {cls.__name__}"
    if bases & {"Linear", "Conv1D", "_ConvNd", "Embedding"}:
        return None
    if words.NORM_CLASS.search(cls.__name__) and not words.NOT_NORM_CLASS.search(cls.__name__):
        return f"belongs to a {cls.__name__}"
    if sum(size > 1 for size in shape) > 1:
        return None
    leaf = next(owner.children(), None) is None
    if words.NORM_NAME.search(name) or (leaf and words.NORM_NAME.search(key)):
        return "a vector named as a norm"
    if leaf and any(hasattr(owner, epsilon) for epsilon in words.EPSILON_ATTRIBUTES):
        return f"a vector of a {cls.__name__}, which has an epsilon and no sublayers"
    return None


def _fans(owner: Any, bases: set[str], weight: tuple[int, ...]) -> tuple[int, int] | None:
    """Inputs to each output and outputs of each input, where the owner's type fixes the weight's layout."""
    if "_ConvNd" in bases and len(weight) > 2:
        kernel = math.prod(weight[2:])
        fans = weight[1] * kernel, weight[0] // owner.groups * kernel
        return fans[::-1] if owner.transposed else fans
    if len(weight) != 2:
        return None
    if "Conv1D" in bases:
        return weight[0], weight[1]
    linear = any("Linear" in base for base in bases) or hasattr(owner, "in_features")
    if linear or isinstance(owner, nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention):
        return weight[1], weight[0]
    return None


def _expert_fans(owner: Any, name: str, shape: tuple[int, ...]) -> tuple[int, int] | None:
    """Experts are stored as (E, out, in) or (E, in, out); only the module can say which."""
    if len(shape) != 3:
        return None
    _, rows, columns = shape
    if hasattr(owner, "is_transposed"):
        return (rows, columns) if owner.is_transposed else (columns, rows)
    if rows == columns:
        return rows, columns
    sizes = (getattr(owner, size, None) for size in ("hidden_size", "input_size"))
    width = next((size for size in sizes if size in (rows, columns)), None)
    if width is None:
        return None
    other = rows + columns - width
    side = first_match(words.SIDES["feed_forward"] + words.NUMBERED_SIDES, name)
    return (other, width) if side == "feed_forward.output" else (width, other)


def _matrix_role(place: Place, keys: tuple[str, ...], fans: tuple[int, int] | None) -> tuple[str, str]:
    """`keys` are the matrix's own name and then its parent's."""
    key = keys[0] if keys else ""
    if place.beside_experts and words.ROUTER.search(key):
        return "router", f"named {key}, beside the experts"
    if not place.in_block and (words.HEAD.search(key) or (place.last and _may_be_a_head(place))):
        return (
            "head",
            f"named {key}, outside the blocks" if not place.last else "the last layer, or as wide as the vocabulary",
        )
    if place.sublayer in words.SIDES:
        inside = f"inside {place.sublayer}"
        if role := first_match(words.SIDES[place.sublayer], key):
            return role, f"named {key} {inside}"
        if place.sublayer == "feed_forward":
            if role := first_match(words.NUMBERED_SIDES, key):
                return role, f"named {key} {inside}"
            if fans and fans[0] != fans[1]:
                widens = fans[1] > fans[0]
                return (
                    f"feed_forward.{'input' if widens else 'output'}",
                    f"{'widens' if widens else 'narrows'} {inside}",
                )
        if role := first_match(words.SIDES[place.sublayer], *keys[1:]):
            return role, f"under {keys[1]} {inside}"
    elif (place.in_block or "proj" in key) and (role := first_match(words.SELF_EVIDENT, *keys)):
        return role, f"named {'.'.join(keys[::-1])}"
    return "linear", "a linear layer with no clearer purpose"


def _may_be_a_head(place: Place) -> bool:
    if any(map(words.OUTPUT_SIDE.search, place.keys)):
        return "pooler" not in place.keys
    return place.position != "first" and not place.sublayer and not any(map(words.INPUT_SIDE.search, place.keys))
