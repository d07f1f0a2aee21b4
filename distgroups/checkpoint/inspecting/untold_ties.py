"""The ties of files that have no manifest. transformers and safetensors store a tied tensor under one of its names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from distgroups.base.text import template
from distgroups.catalog import vocabulary
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.checkpoint.stored.tensors import StoredTensor
from distgroups.sharding.pieces import Region, as_bytes

BLOCK_ELEMENTS = 1 << 21


class UntoldTie(NamedTuple):
    """A name that one checkpoint lacks, and the key that may stand for it there."""

    name: str
    key: str
    is_apart_in_other: bool  # the other checkpoint has both, with different values


def untold_ties(checkpoint: Checkpoint, other: Checkpoint) -> Iterator[UntoldTie]:
    """Only outside of numbered layers: there, equal tensors are copies or fresh ones far more often than ties."""
    if checkpoint.manifest is not None and checkpoint.manifest.converted_from is None:
        return
    own, others = checkpoint.weights.specs, other.weights.tensors
    unnumbered = [key for key in own if template(key) == key]
    for name in others:
        if name in own or template(name) != name:
            continue
        alike = [key for key in unnumbered if own[key].shape == others[name].spec.shape]
        twin = next((key for key in alike if key in others and _are_twins(others[name], others[key])), None)
        usual = [key for key in alike if _are_head_and_embedding(name, key) or _are_head_and_embedding(key, name)]
        if twin is not None:
            yield UntoldTie(name, twin, is_apart_in_other=False)
        elif len(usual) == 1:
            yield UntoldTie(name, usual[0], is_apart_in_other=usual[0] in others)


def _are_twins(first: StoredTensor, second: StoredTensor) -> bool:
    """Whether they are the same bit for bit. Two that hold one number throughout, as fresh norms do, are not."""
    is_varied = False
    for block in Region.whole([first.spec.numel]).blocks(BLOCK_ELEMENTS):
        values = first.read(block)
        if not torch.equal(as_bytes(values), as_bytes(second.read(block))):
            return False
        elements = as_bytes(values).view(values.numel(), -1)
        is_varied = is_varied or bool((elements != elements[0]).any())
    return is_varied


def _are_head_and_embedding(head: str, embedding: str) -> bool:
    is_head = vocabulary.HEAD.search(_module_of(head)) is not None
    return is_head and vocabulary.EMBEDDING_NAME.search(_module_of(embedding)) is not None


def _module_of(name: str) -> str:
    return name.removesuffix(".weight").rpartition(".")[2].lower()
