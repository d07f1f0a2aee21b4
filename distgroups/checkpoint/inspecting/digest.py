"""`digest`."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from distgroups.backends import LiveModel
from distgroups.backends.libraries.torch_internals import open_ranks
from distgroups.base.arguments import require_choice
from distgroups.base.collector import gc_paused
from distgroups.base.errors import CheckpointError
from distgroups.base.text import name_list
from distgroups.catalog import Catalog, changes
from distgroups.checkpoint.format import values
from distgroups.checkpoint.gathering.kept import Kept, as_it_is_now
from distgroups.checkpoint.gathering.under_way import Gathering, release_other_ranks
from distgroups.checkpoint.huggingface import peft_format
from distgroups.checkpoint.huggingface.keys import KeyMatch, match_keys
from distgroups.checkpoint.split.agreement import Agreement, WholeState, agree, owned
from distgroups.checkpoint.split.totals import Summand, add_up
from distgroups.checkpoint.state.exact_values import cast_dtype, require_dtype, with_exact_values
from distgroups.checkpoint.state.job import State, describe_tensors
from distgroups.checkpoint.stored.checkpoint import Checkpoint, Paths
from distgroups.checkpoint.stored.digests import stored_digests
from distgroups.checkpoint.stored.source import Source
from distgroups.planning import Plan, catalog_of
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.patience import Patience
from distgroups.sharding.checksum import ALGORITHMS, Algorithm
from distgroups.sharding.layout import Layout, resolve_layout
from distgroups.sharding.pieces import Piece

_BLOCK_ELEMENTS = 1 << 22
_KEPT = Kept[tuple[list[Any], Agreement]]()  # each with what else it was made for


def digest(
    catalog: Catalog | Plan,
    model_or_checkpoint_path: nn.Module | Mapping[str, torch.Tensor] | Paths,
    *,
    dtype: torch.dtype | None = None,
    version: int = 2,
    layout: Layout | None = None,
    timeout: float | None = None,
) -> dict[str, str]:
    """A hex digest of each parameter and persistent buffer: the same for the same values, however sharded.

    For a model it is collective, and gathers nothing. A checkpoint is read by the caller alone, and so is a mapping
    of whole tensors, which may hold only some of them. Digests guard against accidents, not against someone who wants
    two tensors to collide.

    Args:
        dtype: As if the floating-point tensors were cast to it. For a model they are those that `gather` would yield.
        version: Pass 1 only to compare with stored digests of that version. It cannot tell some simple tensors apart.

    Example:
        >>> dg.save(plan, model, "ckpt")
        >>> dg.digest(plan, model) == dg.digest(plan, "ckpt")
        True
        >>> dg.digest(plan, model, dtype=torch.bfloat16) == dg.digest(plan, model.bfloat16().state_dict())
        True
    """
    catalog = catalog_of(catalog)
    require_choice("version", version, ALGORITHMS)
    require_dtype(dtype)
    algorithm = ALGORITHMS[version]
    layout = resolve_layout(layout)
    subject = model_or_checkpoint_path
    if isinstance(subject, nn.Module):
        release_other_ranks()
        return _digest_model(catalog, subject, dtype, algorithm, layout, open_ranks("digest", layout.group, timeout))
    if isinstance(subject, Mapping):
        return _digest_checkpoint(catalog, _of_mapping(subject), dtype, algorithm)
    if isinstance(subject, Gathering):
        raise CheckpointError("Pass digest the model itself, which needs no gather, or else dict(gather(...)).")
    with Patience(timeout).applied(), Checkpoint.open(subject) as checkpoint:
        return _digest_checkpoint(catalog, checkpoint, dtype, algorithm)


@gc_paused()
def _digest_model(
    catalog: Catalog, model: nn.Module, dtype: torch.dtype | None, algorithm: Algorithm, layout: Layout, ranks: Ranks
) -> dict[str, str]:
    with ranks.fail_at_next_collective():
        live = LiveModel(model)
        state = describe_tensors(catalog, live)
        changes.refuse(list(changes.of_buffers(catalog.buffers, live)))  # a checkpoint's digests go by the catalog
        if dtype is not None:
            state = with_exact_values(state, dtype)
    whole = _agree(state, layout, [algorithm.version, str(dtype)], ranks)
    specs = whole.agreement.weights
    if dtype is not None:
        specs = {key: spec._replace(dtype=cast_dtype(spec.dtype, dtype)) for key, spec in specs.items()}
    with ranks.fail_together(long_running=True):
        pieces = owned(whole.pieces(), ranks)
        checksums = algorithm.checksums_in_blocks(_cast(piece, specs[key].dtype) for key, piece in pieces.items())
        own = {key: Summand(pieces[key].region.numel, total) for key, total in zip(pieces, checksums, strict=True)}
    all_reduce = functools.partial(ranks.all_reduce_sum, model_device=live.accelerator_device())
    return {key: total.digest for key, total in add_up(specs, own, algorithm, all_reduce).items()}


def _agree(state: State, layout: Layout, arguments: list[Any], ranks: Ranks) -> WholeState:
    """As `agree`, in one exchange if the model has changed only in its values since an earlier digest."""
    model, given = state.live.root.module, [dist.group.WORLD, state.catalog, as_it_is_now(layout), arguments]

    def apply(earlier: tuple[list[Any], Agreement]) -> WholeState | None:
        made_for, agreement = earlier
        return agreement.apply(state, ranks) if made_for == given else None

    whole = _KEPT.reuse(model, apply, ranks)
    if whole is None:
        whole = agree(state, layout, ranks, arguments=arguments)
        _KEPT.add(model, (given, whole.agreement), ranks)
    return whole


def _of_mapping(tensors: Mapping[str, torch.Tensor]) -> Checkpoint:
    return Checkpoint(Source("The mapping", Source.given(tensors, targets=()).tensors, is_in_memory=True))


def _cast(piece: Piece, dtype: torch.dtype) -> Iterable[Piece]:
    """A block at a time, since a piece may be a whole embedding."""
    if piece.data.dtype == dtype:
        return [piece]
    return (block._replace(data=block.data.to(dtype)) for block in piece.blocks(_BLOCK_ELEMENTS))


def _require_fit(match: KeyMatch, catalog: Catalog, checkpoint: Checkpoint) -> None:
    """A mapping may leave tensors out. But a key that means nothing may be one of those, and must not pass unseen."""
    title, weights = checkpoint.title, checkpoint.weights
    if match.missing and not weights.is_in_memory:
        raise CheckpointError(f"{title} lacks {name_list(match.missing)}. Is it this catalog's model?")
    if match.missing and match.unexpected:
        raise CheckpointError(
            f"{title} has {name_list(match.unexpected)}, which the catalog does not know. "
            "A digest goes by the model's own names and shapes, and not by transformers' original format."
        )
    stored = [(catalog[name], key) for name, keys in match.keys.items() if name in catalog for key in keys]
    if weights.is_in_memory:  # under a layout it may rightly be larger than this rank's catalog says
        misfits = [key for entry, key in stored if weights.specs[key].numel < entry.numel]
    else:
        misfits = [key for entry, key in stored if weights.specs[key].shape != entry.shape]
    if misfits and checkpoint.manifest is None:
        raise CheckpointError(
            f"{title} has other shapes of {name_list(misfits)} than the catalog. If those are shards or ZeRO-3's "
            "placeholders, use distgroups.save or distgroups.gather."
        )


def _digest_checkpoint(
    catalog: Catalog, checkpoint: Checkpoint, dtype: torch.dtype | None, algorithm: Algorithm
) -> dict[str, str]:
    if checkpoint.catalog is not None and checkpoint.manifest is not None and checkpoint.manifest.is_joined:
        catalog = checkpoint.catalog  # the caller's is that of one rank
    if checkpoint.is_adapter:
        checkpoint = peft_format.as_cataloged_adapter(checkpoint, catalog)
    match = match_keys(catalog, checkpoint)
    if catalog.stage is not None:  # what this catalog does not know is another stage's
        match = match._replace(keys=match.keys | {key: [key] for key in match.unexpected}, unexpected=[])
    _require_fit(match, catalog, checkpoint)
    sparse_parts = values.tensor_keys([checkpoint.module_values.get(buffer.name) for buffer in catalog.buffers])
    keys_by_name = match.keys | {key: [key] for key in sparse_parts}
    keys = dict.fromkeys(key for its_keys in keys_by_name.values() for key in its_keys)
    stored = checkpoint.weights.tensors
    cast = {key: stored[key].to(cast_dtype(stored[key].spec.dtype, dtype)) for key in keys}
    found = stored_digests(Source(checkpoint.title, cast), keys, algorithm)
    split = [name for name, its_keys in keys_by_name.items() if len({found[key] for key in its_keys}) > 1]
    if split:
        raise CheckpointError(f"{checkpoint.title} holds two different values for the tied {name_list(split)}.")
    return {name: found[its_keys[0]] for name, its_keys in keys_by_name.items()}
