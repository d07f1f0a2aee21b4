"""Fill tensors from where their elements lie. Neighbours at a URL share one request, and several are under way."""

from __future__ import annotations

import contextvars
import operator
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch

from distgroups.checkpoint.storage.locations import FileLocation
from distgroups.checkpoint.storage.progress import Progress
from distgroups.checkpoint.stored.files import File, Holder, elements_in
from distgroups.ranks.heartbeat import beat
from distgroups.sharding.pieces import Shape

_REQUEST_BYTES = 16 << 20
_REQUESTS_AT_ONCE = 8
_GAP_BYTES = 1 << 20  # to read past so much takes less time than another request
UNDER_WAY_BYTES = _REQUEST_BYTES * _REQUESTS_AT_ONCE


class Extent(NamedTuple):
    """Where the elements of a box lie."""

    holder: Holder
    start: int  # the first element's byte
    dtype: torch.dtype
    strides: Shape

    def at(self, offsets: Shape) -> Extent:
        """That of a box which begins at these offsets inside this one."""
        skipped = sum(map(operator.mul, offsets, self.strides))
        return Extent(self.holder, self.start + skipped * self.dtype.itemsize, self.dtype, self.strides)

    def span(self, sizes: Shape) -> int:
        """How many elements lie from the first to the last of a box that is not empty, both included."""
        return 1 + sum(map(operator.mul, sizes, self.strides)) - sum(self.strides)

    def is_one_run(self, sizes: Shape) -> bool:
        """Whether a box lies in row-major order, without gaps."""
        length = 1
        for size, stride in zip(sizes[::-1], self.strides[::-1], strict=True):
            if size > 1 and stride != length:
                return False
            length *= size
        return True


class Block(NamedTuple):
    """A few megabytes of a stored tensor, and the memory that is to get them."""

    extent: Extent
    dtype: torch.dtype  # the stored tensor's, to which they are cast first
    data: torch.Tensor

    @property
    def span(self) -> int:
        return self.extent.span(self.data.shape)

    @property
    def end(self) -> int:
        return self.extent.start + self.span * self.extent.dtype.itemsize

    @property
    def is_at_url(self) -> bool:
        return isinstance(self.extent.holder, File) and not self.extent.holder.location.is_local

    def take(self, elements: torch.Tensor) -> None:
        """`elements` are its whole span, with any gaps between its runs."""
        self.data.copy_(elements.as_strided(self.data.shape, self.extent.strides).to(self.dtype))

    def fill(self) -> None:
        holder, start, dtype, _ = self.extent
        data = self.data
        is_plain = type(data) is torch.Tensor and data.is_cpu and data.is_contiguous() and not data.is_conj()
        is_uncast = dtype == self.dtype == data.dtype
        if isinstance(holder, File) and is_plain and is_uncast and self.extent.is_one_run(data.shape):
            holder.fill(start, data)
        else:
            self.take(holder.elements(start, self.span, dtype))


class _Request(NamedTuple):
    """One range of a file, and the blocks in it."""

    file: File
    start: int
    end: int
    blocks: list[Block]


def fill_blocks(blocks: Iterable[Block], progress: Progress | None = None) -> None:
    """In any order, so no two may have the same memory."""
    at_urls: dict[FileLocation, list[Block]] = defaultdict(list)
    for block in blocks:
        if block.is_at_url:
            at_urls[_file_of(block).location].append(block)
        else:
            block.fill()
            _advance(progress, block)
    requests = [request for in_one_file in at_urls.values() for request in _merged(in_one_file)]
    for request, content in _answered(requests):
        for block in request.blocks:
            _file_of(block).require_sound(request.start, content)
            its_bytes = content[block.extent.start - request.start : block.end - request.start]
            block.take(elements_in(its_bytes, block.extent.dtype))
            _advance(progress, block)


def _file_of(block: Block) -> File:
    assert isinstance(block.extent.holder, File)
    return block.extent.holder


def _advance(progress: Progress | None, block: Block) -> None:
    beat()
    if progress is not None:
        progress.advance(block.data.nbytes)


def _merged(blocks: Sequence[Block]) -> list[_Request]:
    requests: list[_Request] = []
    for block in sorted(blocks, key=lambda block: block.extent.start):
        start, end = block.extent.start, block.end
        if requests and start - requests[-1].end <= _GAP_BYTES and end - requests[-1].start <= _REQUEST_BYTES:
            requests[-1] = requests[-1]._replace(end=max(end, requests[-1].end))
            requests[-1].blocks.append(block)
        else:
            requests.append(_Request(_file_of(block), start, end, [block]))
    return requests


def _answered(requests: Sequence[_Request]) -> Iterator[tuple[_Request, memoryview]]:
    """The threads only wait for bytes. The caller's thread copies, since it has the device and its stream."""
    if not requests:
        return
    under_way: deque[tuple[_Request, Future[memoryview]]] = deque()
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "distgroups-read") as pool:
        for number, request in enumerate(requests, start=1):
            context = contextvars.copy_context()
            under_way.append((request, pool.submit(context.run, request.file.view, request.start, request.end)))
            while under_way and (len(under_way) == _REQUESTS_AT_ONCE or number == len(requests)):
                oldest, answer = under_way.popleft()
                yield oldest, answer.result()
