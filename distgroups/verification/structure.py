"""What one rank can see wrong with the model's structure and its ties."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from distgroups.backends import LiveModel, conventions
from distgroups.catalog import Catalog, changes
from distgroups.verification.codes import Fault


def check_structure(catalog: Catalog, live: LiveModel) -> Iterator[Fault]:
    for change in changes.since(catalog.entries, catalog.buffers, live):
        if not change.untied:
            yield Fault("catalog-stale", (change.name,), change.what)
    for tie in catalog.ties:
        sites = [live.parameters[name] for name in tie if name in live.parameters]
        apart = len({id(site.tensor) for site in sites}) > 1
        sharded = any(live.backend(site.tensor) in ("fsdp2", "hsdp", "tp") for site in sites)
        in_units = len({site.unit for site in sites}) > 1 and live.backend(sites[0].tensor) == "fsdp1"
        if in_units or apart:
            yield Fault("tie-split" if in_units or sharded else "tie-broken", tie)
    names = {id(site.tensor): name for name, site in reversed(live.parameters.items())}
    for first, second in conventions.declared_ties(live):
        pair = names.get(id(second)), names.get(id(first))
        if first is not second and pair[0] and pair[1] and not any({*pair} <= {*tie} for tie in catalog.ties):
            yield Fault("tie-declared", (pair[0], pair[1]))


def check_memory(data: dict[str, torch.Tensor]) -> Iterator[Fault]:
    """Find parameters whose local memory overlaps, in one sweep over their addresses."""
    extents = sorted((str(t.device), t.data_ptr(), _end(t), name) for name, t in data.items() if t.numel())
    open_extents: list[tuple[str, int, int, str]] = []
    for extent in extents:
        device, start, _, name = extent
        open_extents = [other for other in open_extents if other[0] == device and other[2] > start]
        if other := next((other[3] for other in open_extents if _overlap(data[other[3]], data[name])), None):
            yield Fault("memory-shared", (other, name))
        open_extents.append(extent)


def _end(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Given that their extents overlap. Columns of one buffer interleave without touching."""
    size = first.element_size()
    if (first.is_contiguous() and second.is_contiguous()) or size != second.element_size():
        return True
    touched = torch.zeros((max(_end(first), _end(second)) - first.data_ptr()) // size, dtype=torch.bool)
    touched.as_strided(first.shape, first.stride()).fill_(True)
    return bool(touched.as_strided(second.shape, second.stride(), (second.data_ptr() - first.data_ptr()) // size).any())
