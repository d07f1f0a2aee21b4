"""Host memory that one save after another is copied into, and that a resume reads into."""

from __future__ import annotations

import contextlib
import itertools
import math
import mmap
import os
import sys
import weakref
from collections.abc import Sequence

import torch

from distgroups.base.errors import warn

_ALIGNMENT = 64  # bytes
_BUFFERS: weakref.WeakSet[HostBuffer] = weakref.WeakSet()
_OF_PARENT: list[torch.Tensor] = []  # in a forked child, where other memory may come to have their addresses


class HostBuffer:
    """One allocation, which is kept while the tensors fit. It is pinned if any comes from a CUDA device."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._unpin: weakref.finalize | None = None
        self._may_pin = True
        self._specs: list[tuple[Sequence[int], torch.dtype]] = []
        self._views: list[torch.Tensor] = []
        _BUFFERS.add(self)

    def copy(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Contiguous copies, which are valid until the next call. The tensors must be detached."""
        cards = {tensor.device for tensor in tensors if tensor.is_cuda}
        views = self.allocate([(tensor.shape, tensor.dtype) for tensor in tensors], next(iter(cards), None))
        for view, tensor in zip(views, tensors, strict=True):
            view.copy_(tensor, non_blocking=tensor.is_cuda)
        for card in cards:
            torch.cuda.current_stream(card).synchronize()
        return views

    def allocate(
        self, specs: Sequence[tuple[Sequence[int], torch.dtype]], device: torch.device | None
    ) -> list[torch.Tensor]:
        """Tensors of these shapes and dtypes, which are valid until the next call. `device` is where they travel."""
        if specs != self._specs:
            self._arrange(specs, device if device is not None and device.type == "cuda" else None)
            self._specs = list(specs)
        return self._views

    def release(self) -> None:
        if self._unpin is not None:
            self._unpin()
        self._unpin = None
        self._specs, self._views = [], []
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def leave_to_parent(self) -> None:
        """In a forked child, which lacks the memory, and must neither touch nor free it."""
        _OF_PARENT.append(self._memory)
        if self._unpin is not None:
            self._unpin.detach()
        self.release()

    @torch.inference_mode(False)  # or a later save outside that mode could not write to the views
    def _arrange(self, specs: Sequence[tuple[Sequence[int], torch.dtype]], card: torch.device | None) -> None:
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in specs]
        *starts, size = itertools.accumulate((nbytes + -nbytes % _ALIGNMENT for nbytes in sizes), initial=0)
        if size > self._memory.numel():
            self.release()  # first, so that there are never two
            self._memory = _map(size)
        if size and card is not None and self._may_pin and self._unpin is None:
            self._pin(card)
        self._views = [
            self._memory.narrow(0, start, nbytes).view(dtype).view(shape)
            for start, nbytes, (shape, dtype) in zip(starts, sizes, specs, strict=True)
        ]

    def _pin(self, card: torch.device) -> None:
        """`pin_memory=True` would round up to a power of two."""
        size = self._memory.numel()
        portable = 1
        with torch.cuda.device(card):  # or every rank that never called `set_device` would take memory on card 0
            status = int(torch.cuda.cudart().cudaHostRegister(self._memory.data_ptr(), size, portable))
        if status == 0:
            self._unpin = weakref.finalize(self, _unpin, self._memory, card)
            self._unpin.atexit = False  # a save may still be reading it
            return
        with contextlib.suppress(RuntimeError):  # CUDA keeps the error for the next kernel, which must not be the job's
            torch.ones(1, device=card)
        self._may_pin = False
        warn(
            f"CUDA cannot pin {size / 2**20:.0f} MiB of host memory (error {status}), so each save will hold up "
            "training for longer. Free some memory, or raise the limit on locked memory (ulimit -l)."
        )


def _map(size: int) -> torch.Tensor:
    """Pages that are shared with nothing else, since CUDA pins whole ones."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        memory.madvise(mmap.MADV_DONTFORK)  # or each of a loader's workers would get a copy of what is pinned
        with contextlib.suppress(OSError):  # a kernel may have none
            memory.madvise(mmap.MADV_HUGEPAGE)  # these fill several times as fast when they are new
    return torch.frombuffer(memory, dtype=torch.uint8)


def _leave_all_to_parent() -> None:
    for buffer in _BUFFERS:
        buffer.leave_to_parent()


def _unpin(memory: torch.Tensor, card: torch.device) -> None:
    with torch.cuda.device(card):  # the garbage collector may call this in any thread
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


os.register_at_fork(after_in_child=_leave_all_to_parent)
