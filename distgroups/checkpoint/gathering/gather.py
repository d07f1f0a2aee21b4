"""`gather`: a bucket at a time, the pieces go to one rank, which broadcasts the whole tensors.

An exchange between all pairs would save that second trip, but NCCL would keep a connection for each pair.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from distgroups.backends import LiveModel
from distgroups.backends.libraries.torch_internals import open_ranks
from distgroups.base.collector import gc_paused
from distgroups.base.errors import ConfigError
from distgroups.catalog import Catalog
from distgroups.checkpoint.gathering.itinerary import Request, Select, find_itinerary
from distgroups.checkpoint.gathering.kept import as_it_is_now
from distgroups.checkpoint.gathering.under_way import Gathering, release_other_ranks
from distgroups.checkpoint.state.exact_values import require_dtype, with_exact_values
from distgroups.checkpoint.state.job import describe_tensors
from distgroups.planning import Plan, catalog_of
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.layout import Layout, resolve_layout


def gather(
    catalog: Catalog | Plan,
    model: nn.Module,
    *,
    select: Select | None = None,
    dtype: torch.dtype | None = None,
    to: int | None = None,
    original_format: bool = False,
    layout: Layout | None = None,
    timeout: float | None = None,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the name and the whole tensor of each parameter and persistent buffer, and each tie once. Collective.

    The tensors are copies on the model's device, and yours to keep. They are the master weights where the backend has
    any. The model is read a bucket at a time as the loop goes on, and one that has changed by then is an error. A
    rank that leaves the loop early waits there until the others have theirs.

    Args:
        select: A selector, or any function of an entry. Only those parameters are gathered, and no buffer.
        dtype: Cast the floating-point tensors to it, before they are sent.
        to: The one rank that gets the tensors. On the others the call returns once it has, and yields nothing.
        original_format: Yield the keys and shapes that `save_pretrained` writes, which inference servers read.
        layout: Which stage and experts this rank holds. Those of all ranks are gathered.

    Example:
        >>> for name, tensor in dg.gather(plan, model, select=dg.where(ndim=2), dtype=torch.bfloat16):
        ...     print(name, list(tensor.shape), tensor.dtype)
        embed.weight [10, 4] torch.bfloat16
        head.weight [10, 4] torch.bfloat16
    """
    release_other_ranks()
    layout = as_it_is_now(resolve_layout(layout))
    ranks = open_ranks("gather", layout.group, timeout)
    with gc_paused():
        with ranks.fail_at_next_collective():
            _check_arguments(select, dtype, to, ranks)
            state = with_exact_values(describe_tensors(catalog_of(catalog), LiveModel(model)), dtype)
        request = Request(dtype, ranks.members[0] if to is None else to, to is None, bool(original_format), layout)
        itinerary, pieces = find_itinerary(state, request, select, ranks)
    gathering = Gathering(itinerary, pieces, ranks, state.live)
    if to is not None and ranks.rank != to:
        gathering.serve_others()
    return gathering


def _check_arguments(select: object, dtype: object, to: object, ranks: Ranks) -> None:
    require_dtype(dtype)
    if select is not None and not callable(select):
        raise ConfigError(f'select is a selector, as in where("*.lora_*"), not {select!r}.')
    if to is not None and (type(to) is not int or to not in ranks.members):
        raise ConfigError(f"to is the global rank of one of the {ranks.size} that take part, not {to!r}.")
