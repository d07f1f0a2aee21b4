"""`digest`."""

from __future__ import annotations

from torch import nn

from distgroups.backends import LiveModel
from distgroups.backends.process_groups import open_ranks
from distgroups.base.arguments import require_choice
from distgroups.base.errors import CheckpointError
from distgroups.base.text import name_list
from distgroups.catalog import Catalog
from distgroups.checkpoint import adapters, model_state, module_entries, nested_values
from distgroups.checkpoint.digests import add_up, contributions_of, stored_digests
from distgroups.checkpoint.keys import match_keys
from distgroups.checkpoint.placing import place
from distgroups.checkpoint.save_records import Records, join_records
from distgroups.checkpoint.stored.checkpoint import Checkpoint, Paths
from distgroups.planning import Plan, catalog_of
from distgroups.sharding.checksum import ALGORITHMS, Algorithm, Scan
from distgroups.sharding.layout import Layout, resolve_layout
from distgroups.sharding.ranks import Ranks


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
        catalog = model_state.dense_catalog(catalog, live)
        sparse_buffers = module_entries.sparse_buffers(live)
    global_view = place(catalog, live, sparse_buffers, layout, ranks)
    with ranks.fail_at_next_collective():
        items = model_state.model_items(global_view.rename(catalog), global_view.live)
        sparse = module_entries.encode_entries(global_view.entries(sparse_buffers))
    global_view.require_same(algorithm.version, [model_state.describe(items), list(sparse.values)], ranks)
    if sparse.values or global_view.is_split:
        items = join_records(
            Records(items, sparse.values, [], [], []), sparse.tensors, None, global_view, ranks
        ).weights
    with ranks.fail_together(long_running=True):
        pieces = model_state.owned_pieces(items, ranks)
        sums = zip(pieces, algorithm.checksums(pieces.values()), strict=True)
        scans = {key: Scan(checksum, has_nan=False, has_inf=False) for key, checksum in sums}
    totals = add_up(contributions_of(items, scans, ranks), algorithm, ranks, live.accelerator_device())
    return {total.key: total.digest for total in totals}


def _digest_checkpoint(catalog: Catalog, checkpoint: Checkpoint, algorithm: Algorithm) -> dict[str, str]:
    if checkpoint.catalog is not None and checkpoint.manifest is not None and checkpoint.manifest.is_joined:
        catalog = checkpoint.catalog  # the caller's is that of one rank
    if checkpoint.is_adapter:
        checkpoint = adapters.as_cataloged_adapter(checkpoint, catalog)
    match = match_keys(catalog, checkpoint)
    missing = [name for name in match.missing if name not in checkpoint.entries]
    if missing:
        raise CheckpointError(f"{checkpoint.title} lacks {name_list(missing)}. Is it this catalog's model?")
    sparse_parts = nested_values.tensor_keys([checkpoint.entries[name] for name in match.missing])
    keys_by_name = match.keys | {key: [key] for key in sparse_parts}
    keys = dict.fromkeys(key for its_keys in keys_by_name.values() for key in its_keys)
    found = stored_digests(checkpoint.weights, keys, algorithm)
    split = [name for name, its_keys in keys_by_name.items() if len({found[key] for key in its_keys}) > 1]
    if split:
        raise CheckpointError(f"{checkpoint.title} holds two different values for the tied {name_list(split)}.")
    return {name: found[its_keys[0]] for name, its_keys in keys_by_name.items()}
