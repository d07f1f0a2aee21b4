"""`digest`."""

from __future__ import annotations

import functools

from torch import nn

from distgroups.backends import LiveModel
from distgroups.backends.libraries.torch_internals import open_ranks
from distgroups.base.arguments import require_choice
from distgroups.base.errors import CheckpointError
from distgroups.base.text import name_list
from distgroups.catalog import Catalog, changes
from distgroups.checkpoint.format import values
from distgroups.checkpoint.huggingface import peft_format
from distgroups.checkpoint.huggingface.keys import match_keys
from distgroups.checkpoint.split.agreement import agree, owned
from distgroups.checkpoint.split.totals import Summand, add_up
from distgroups.checkpoint.state.job import describe_tensors
from distgroups.checkpoint.stored.checkpoint import Checkpoint, Paths
from distgroups.checkpoint.stored.digests import stored_digests
from distgroups.planning import Plan, catalog_of
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.checksum import ALGORITHMS, Algorithm
from distgroups.sharding.layout import Layout, resolve_layout


def digest(
    catalog: Catalog | Plan,
    model_or_checkpoint_path: nn.Module | Paths,
    *,
    version: int = 2,
    layout: Layout | None = None,
    timeout: float | None = None,
) -> dict[str, str]:
    """A hex digest of each parameter and persistent buffer: the same for the same values, however sharded.

    For a model it is collective, and gathers nothing. A checkpoint is read by the caller alone. Digests
    guard against accidents, not against someone who wants two tensors to collide.

    Args:
        version: Pass 1 only to compare with stored digests of that version. It cannot tell some simple tensors apart.

    Example:
        >>> dg.save(plan, model, "ckpt")
        >>> dg.digest(plan, model) == dg.digest(plan, "ckpt")
        True
    """
    catalog = catalog_of(catalog)
    require_choice("version", version, ALGORITHMS)
    algorithm = ALGORITHMS[version]
    layout = resolve_layout(layout)
    if isinstance(model_or_checkpoint_path, nn.Module):
        ranks = open_ranks("digest", layout.group, timeout)
        return _digest_model(catalog, model_or_checkpoint_path, algorithm, layout, ranks)
    with Checkpoint.open(model_or_checkpoint_path) as checkpoint:
        return _digest_checkpoint(catalog, checkpoint, algorithm)


def _digest_model(
    catalog: Catalog, model: nn.Module, algorithm: Algorithm, layout: Layout, ranks: Ranks
) -> dict[str, str]:
    with ranks.fail_at_next_collective():
        live = LiveModel(model)
        state = describe_tensors(catalog, live)
        changes.refuse(list(changes.of_buffers(catalog.buffers, live)))  # a checkpoint's digests go by the catalog
    whole = agree(state, layout, ranks, arguments=algorithm.version)
    with ranks.fail_together(long_running=True):
        pieces = owned(whole.pieces(), ranks)
        checksums = zip(pieces.items(), algorithm.checksums(pieces.values()), strict=True)
        own = {key: Summand(piece.region.numel, checksum) for (key, piece), checksum in checksums}
    all_reduce = functools.partial(ranks.all_reduce_sum, model_device=live.accelerator_device())
    return {key: total.digest for key, total in add_up(whole.agreement.weights, own, algorithm, all_reduce).items()}


def _digest_checkpoint(catalog: Catalog, checkpoint: Checkpoint, algorithm: Algorithm) -> dict[str, str]:
    if checkpoint.catalog is not None and checkpoint.manifest is not None and checkpoint.manifest.is_joined:
        catalog = checkpoint.catalog  # the caller's is that of one rank
    if checkpoint.is_adapter:
        checkpoint = peft_format.as_cataloged_adapter(checkpoint, catalog)
    match = match_keys(catalog, checkpoint)
    if match.missing:
        raise CheckpointError(f"{checkpoint.title} lacks {name_list(match.missing)}. Is it this catalog's model?")
    sparse_parts = values.tensor_keys([checkpoint.module_values.get(buffer.name) for buffer in catalog.buffers])
    keys_by_name = match.keys | {key: [key] for key in sparse_parts}
    keys = dict.fromkeys(key for its_keys in keys_by_name.values() for key in its_keys)
    found = stored_digests(checkpoint.weights, keys, algorithm)
    split = [name for name, its_keys in keys_by_name.items() if len({found[key] for key in its_keys}) > 1]
    if split:
        raise CheckpointError(f"{checkpoint.title} holds two different values for the tied {name_list(split)}.")
    return {name: found[its_keys[0]] for name, its_keys in keys_by_name.items()}
