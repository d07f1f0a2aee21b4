"""Digests of whole tensors, from a live model's pieces or from a checkpoint."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import nn

from distgroups._checksum import checksums, finish
from distgroups._errors import CheckpointError
from distgroups._exchange import TIMEOUT, Ranks
from distgroups._pieces import Piece, as_bytes, dtype_name
from distgroups._text import name_list
from distgroups.backends import LiveModel
from distgroups.catalog import Catalog
from distgroups.catalog.catalog import bind_all, split_buffers
from distgroups.checkpoint.keys import match_keys
from distgroups.checkpoint.sources import Paths, Source, open_checkpoint
from distgroups.checkpoint.tensor_files import Item
from distgroups.planning import Plan, catalog_of


def digest(
    catalog: Catalog | Plan,
    model_or_checkpoint_path: nn.Module | Paths,
    *,
    group: dist.ProcessGroup | None = None,
    timeout: float = TIMEOUT,
) -> dict[str, str]:
    """A hex digest of each parameter and persistent buffer: the same for the same values, however sharded.

    For a model it is collective, and gathers nothing. A checkpoint is read by the caller alone. Digests
    guard against accidents, not against someone who wants two tensors to collide.
    """
    catalog = catalog_of(catalog)
    if not isinstance(model_or_checkpoint_path, nn.Module):
        source = open_checkpoint(model_or_checkpoint_path)
        match = match_keys(catalog, source)
        if match.missing:
            raise CheckpointError(f"{source.title} lacks {name_list(match.missing)}. Is it this catalog's model?")
        found = stored_digests(source, {key for keys in match.keys.values() for key in keys})
        if split := [name for name, keys in match.keys.items() if len({found[key] for key in keys}) > 1]:
            raise CheckpointError(f"{source.title} holds two different values for the tied {name_list(split)}.")
        return {name: found[keys[0]] for name, keys in match.keys.items()}
    ranks, model = Ranks("digest", group, timeout), model_or_checkpoint_path

    def look() -> tuple[LiveModel, list[Item]]:
        live = LiveModel(model)
        return live, live_items(catalog, live, ranks)

    live, items = ranks.together(look, same=lambda seen: describe(seen[1]))
    return digests_of(items, ranks, live.accelerator)


def stored_digests(source: Source, keys: Iterable[str]) -> dict[str, str]:
    """Computed from the bytes, not taken from the manifest."""
    return {
        key: finish(checksums([Piece.whole(tensor)])[0], dtype_name(tensor.dtype), tensor.shape)
        for key, tensor in source.read(keys)
    }


def real_tensors(catalog: Catalog, live: LiveModel) -> dict[str, torch.Tensor]:
    tensors = bind_all(catalog, live)
    if meta := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise CheckpointError(
            f"{name_list(meta)} are on the meta device. Call distgroups.materialize(model, device) first."
        )
    return tensors


def live_items(catalog: Catalog, live: LiveModel, ranks: Ranks) -> list[Item]:
    """Where ranks hold a tensor in common, the lowest speaks for it: so for BatchNorm's statistics."""
    items, copies = [], split_buffers(catalog, live)
    for name, tensor in real_tensors(catalog, live).items():
        if not all(torch.equal(as_bytes(tensor), as_bytes(copy).to(tensor.device)) for copy in copies.get(name, ())):
            raise CheckpointError(
                f"The buffer {name} was shared when it was cataloged, and its copies now differ. Take a new catalog."
            )
        piece = live.piece(tensor)
        items.append(Item(name, live.shape(tensor), piece.data.dtype, piece if ranks.leads(piece.holders) else None))
    return items


def describe(items: Sequence[Item]) -> list[object]:
    return [(item.key, item.shape, dtype_name(item.dtype)) for item in items]


def digests_of(items: Sequence[Item], ranks: Ranks, device: torch.device | None) -> dict[str, str]:
    def measure() -> list[int]:
        sums = iter(checksums(item.piece for item in items if item.piece is not None))
        return [n for item in items for n in ((0, 0) if item.piece is None else (next(sums), item.piece.region.numel))]

    totals = ranks.add(ranks.together(measure, slow=True), device)
    require_coverage([item.key for item, n in zip(items, totals[1::2], strict=True) if n != math.prod(item.shape)])
    return {item.key: finish(n, dtype_name(item.dtype), item.shape) for item, n in zip(items, totals[::2], strict=True)}


def all_agree(told: Mapping[int, Mapping[str, str]]) -> bool:
    """Whether the ranks that gave a hash under the same key gave the same one."""
    pairs = {pair for hashes in told.values() for pair in hashes.items()}
    return len(pairs) == len(dict(pairs))


def require_coverage(uncovered: Sequence[str]) -> None:
    if uncovered:
        raise CheckpointError(
            f"The ranks' pieces of {name_list(uncovered)} do not add up to one tensor each. Either group= leaves "
            "out ranks that hold shards, or ranks keep different tensors under one name, as DeepSpeed's experts do; "
            "for those, use the backend's own checkpoints."
        )
