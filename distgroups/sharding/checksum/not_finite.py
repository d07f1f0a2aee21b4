"""Finding NaN and inf, with bounded scratch memory and no device sync for each tensor."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch

from distgroups.ranks.heartbeat import beat
from distgroups.sharding.checksum import kernel
from distgroups.sharding.checksum.runs import block_length, require_memory
from distgroups.sharding.pieces import Piece

_PENDING_BLOCKS = 1 << 12  # blocks whose answers may wait on one device


class NotFinite(NamedTuple):
    has_nan: bool = False
    has_inf: bool = False


def find_not_finite(tensors: Iterable[torch.Tensor]) -> list[NotFinite]:
    """What each tensor holds. One is read before the next is asked for, so they may share a buffer."""
    search = NotFiniteSearch()
    for tensor in tensors:
        search.begin_tensor()
        if _can_be_not_finite(tensor.dtype):
            _search_values(_stored_values(tensor), search)
        beat()
    return search.results()


def _search_values(values: torch.Tensor, search: NotFiniteSearch) -> None:
    require_memory(values)
    if kernel.can_search(values):
        result = kernel.search(values)
        search.record(NotFinite(result.has_nan, result.has_inf))
        return
    for block in Piece.whole(values).blocks(block_length(values)):
        search.look_at(block.data)


class _Answer(NamedTuple):
    tensor_number: int
    flags: torch.Tensor  # has_nan and has_inf, still on the device


class NotFiniteSearch:
    """Looks through tensors that arrive one after another, each in blocks."""

    def __init__(self) -> None:
        self._results: list[NotFinite] = []
        self._pending: dict[torch.device, list[_Answer]] = defaultdict(list)

    def begin_tensor(self) -> None:
        self._results.append(NotFinite())

    def look_at(self, block: torch.Tensor) -> None:
        """Look at a block of the current tensor."""
        if not _can_be_not_finite(block.dtype):
            return
        values = _as_real_numbers(block.detach())
        # A finite sum clears a block several times as fast, but asking a GPU for it would be a sync.
        if values.is_cpu and math.isfinite(values.sum().item()):
            return
        flags = torch.stack([values.isnan().any(), values.isinf().any()])
        self._pending[block.device].append(_Answer(len(self._results) - 1, flags))
        if len(self._pending[block.device]) >= _PENDING_BLOCKS:
            self._flush(block.device)

    def record(self, found: NotFinite) -> None:
        """Note what the kernel found in a part of the current tensor."""
        self._merge(len(self._results) - 1, found)

    def results(self) -> list[NotFinite]:
        """This waits for the devices."""
        for device in list(self._pending):
            self._flush(device)
        return self._results

    def _flush(self, device: torch.device) -> None:
        answers = self._pending.pop(device)
        flags = torch.stack([answer.flags for answer in answers]).tolist()
        for answer, (has_nan, has_inf) in zip(answers, flags, strict=True):
            self._merge(answer.tensor_number, NotFinite(has_nan, has_inf))

    def _merge(self, tensor_number: int, found: NotFinite) -> None:
        known = self._results[tensor_number]
        self._results[tensor_number] = NotFinite(known.has_nan or found.has_nan, known.has_inf or found.has_inf)


def _can_be_not_finite(dtype: torch.dtype) -> bool:
    if dtype == torch.float4_e2m1fn_x2:  # all sixteen of its values are finite
        return False
    return dtype.is_floating_point or dtype.is_complex


def _stored_values(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout == torch.strided:
        return tensor
    if tensor.layout == torch.sparse_coo:
        return tensor.detach().coalesce().values()
    return tensor.detach().values()


def _as_real_numbers(block: torch.Tensor) -> torch.Tensor:
    """In a dtype that torch can sum and test."""
    if block.is_complex():
        return torch.view_as_real(block.resolve_conj())
    if block.element_size() == 1:
        return block.bfloat16()  # which has the range of every 8-bit float
    return block
