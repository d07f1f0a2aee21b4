"""Copy tensors between all pairs of ranks at once, through buffers of a bounded size."""

from __future__ import annotations

import bisect
import itertools
import json
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from distgroups.ranks import heartbeat
from distgroups.ranks.collectives import this_rank
from distgroups.sharding.pieces import Piece, host_memory
from distgroups.sharding.tiles import boxes_of_range

_ALIGNMENT = 16  # bytes. A cut at a multiple of it falls between two elements of any dtype.

# For each other rank, tensors in an order that both ends agree on. The ends agree on shapes and dtypes too.
TensorsByRank = Mapping[int, Sequence[torch.Tensor]]


class AllToAll:
    """The collectives of one process group that moving pieces needs. Ranks are global. A lone process needs none.

    Making one is collective. `model_device` says which GPU is this rank's, where the script never called `set_device`.
    """

    def __init__(self, group: dist.ProcessGroup | None, bucket_bytes: int, model_device: torch.device | None) -> None:
        self.rank = this_rank()
        self.members = [0]  # in the group's own order
        self.bucket_bytes = bucket_bytes
        self.device = model_device or torch.device("cpu")
        self._group: Any = group
        if dist.is_initialized():
            self._group = group or dist.group.WORLD
            self.members = dist.get_process_group_ranks(self._group)
            self.device = _carrier_device(self._group, self.device)

    def largest(self, numbers: Sequence[int]) -> list[int]:
        """Collective. The largest that any rank has at each position."""
        if len(self.members) == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.int64, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._group)
        return tensor.tolist()

    def swap_json(self, messages: Mapping[int, Any]) -> dict[int, Any]:
        """Collective. Send each rank its own message, if it has one, and return those for this rank by sender."""
        encoded = [json.dumps(messages[rank]).encode() if rank in messages else b"" for rank in self.members]
        sent_sizes = [len(text) for text in encoded]
        one_each = [1] * len(self.members)
        received_sizes = self._swap(torch.tensor(sent_sizes, device=self.device), one_each, one_each).tolist()
        sent = torch.tensor(list(b"".join(encoded)), dtype=torch.uint8, device=self.device)
        received = self._swap(sent, sent_sizes, received_sizes).cpu().split(received_sizes)
        texts = zip(self.members, received, strict=True)
        return {rank: json.loads(bytes(text.tolist())) for rank, text in texts if text.numel()}

    def gather_objects(self, value: Any, receiver: int) -> list[Any]:
        """Collective. On `receiver`, the values of all ranks. Elsewhere, an empty list.

        Under NCCL, torch's `gather_object` would hold them all on the current device, which need not be this rank's.
        """
        pickled = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        sizes = self.swap_json({receiver: pickled.numel()})
        outgoing = {receiver: [pickled]}
        incoming = {rank: [pickled.new_empty(size)] for rank, size in sizes.items()}
        (rounds,) = self.largest([self.rounds_needed(outgoing, incoming)])
        self.copy(outgoing, incoming, rounds)
        return [pickle.loads(host_memory(received)) for (received,) in incoming.values()]

    def rounds_needed(self, outgoing: TensorsByRank, incoming: TensorsByRank) -> int:
        """How many rounds this rank needs, to neither send nor receive more than a bucket in one."""
        loads = [
            sum(_aligned(tensor.nbytes) for rank, tensors in side.items() if rank != self.rank for tensor in tensors)
            for side in (outgoing, incoming)
        ]
        return _divide_up(max(loads), self.bucket_bytes)

    @torch.no_grad()
    def copy(self, outgoing: TensorsByRank, incoming: TensorsByRank, rounds: int) -> None:
        """Collective: one all-to-all a round. `rounds` is the largest `rounds_needed` of any rank.

        Each round carries the same fraction of what each pair has to exchange, so no rank waits for its turn.
        """
        for source, target in zip(outgoing.get(self.rank, ()), incoming.get(self.rank, ()), strict=True):
            target.copy_(source)
        sending = [_Lane(() if rank == self.rank else outgoing.get(rank, ()), rounds) for rank in self.members]
        receiving = [_Lane(() if rank == self.rank else incoming.get(rank, ()), rounds) for rank in self.members]
        for number in range(rounds):
            self._run_round(sending, receiving, number)
            heartbeat.beat()

    def _run_round(self, sending: list[_Lane], receiving: list[_Lane], number: int) -> None:
        sent_sizes = [lane.size_in_round(number) for lane in sending]
        received_sizes = [lane.size_in_round(number) for lane in receiving]
        sent = torch.empty(sum(sent_sizes), dtype=torch.uint8, device=self.device)
        for lane, buffer in zip(sending, sent.split(sent_sizes), strict=True):
            for part, place in lane.places(buffer, number):
                place.copy_(part)
        received = self._swap(sent, sent_sizes, received_sizes)
        for lane, buffer in zip(receiving, received.split(received_sizes), strict=True):
            for part, place in lane.places(buffer, number):
                part.copy_(place)

    def _swap(self, sent: torch.Tensor, sent_sizes: list[int], received_sizes: list[int]) -> torch.Tensor:
        if len(self.members) == 1:
            return sent
        received = sent.new_empty(sum(received_sizes))
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group=self._group)
        return received


class _Lane:
    """The tensors that go from one rank to another, as one row of bytes that is cut into a stretch for each round."""

    def __init__(self, tensors: Sequence[torch.Tensor], rounds: int) -> None:
        self._tensors = tensors
        self._starts = list(itertools.accumulate((_aligned(tensor.nbytes) for tensor in tensors), initial=0))
        self._length = self._starts[-1]
        self._stretch = _aligned(_divide_up(self._length, max(rounds, 1)))

    def size_in_round(self, number: int) -> int:
        return max(0, min(self._stretch, self._length - number * self._stretch))

    def places(self, buffer: torch.Tensor, number: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each part of a tensor that travels in this round, and its place in the round's buffer."""
        begin = number * self._stretch
        end = begin + buffer.numel()
        for index in range(bisect.bisect_right(self._starts, begin) - 1, len(self._tensors)):
            tensor, start = self._tensors[index], self._starts[index]
            if start >= end:
                return
            first = max(0, begin - start) // tensor.itemsize
            stop = min(tensor.numel(), (end - start) // tensor.itemsize)
            position = start + first * tensor.itemsize - begin
            for part in _elements(tensor, first, stop):
                yield part, buffer.narrow(0, position, part.nbytes).view(part.dtype).view(part.shape)
                position += part.nbytes


def _elements(tensor: torch.Tensor, start: int, stop: int) -> list[torch.Tensor]:
    """Views of a range of the elements in row-major order, whatever the tensor's strides."""
    if stop - start == tensor.numel():
        return [tensor]
    whole = Piece.whole(tensor)
    return [whole.part(box).data for box in boxes_of_range(tuple(tensor.shape), start, stop)]


def _carrier_device(group: Any, model_device: torch.device) -> torch.device:
    """NCCL carries only CUDA tensors. gloo carries all through the host."""
    backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))
    can_use_device = backends.get(model_device.type, "gloo") != "gloo"
    if "cpu" in backends and len(set(backends.values())) > 1:
        # The device chooses the backend, so all must choose alike. A stage may be offloaded, or have no parameters.
        everywhere = torch.tensor(int(can_use_device), device="cpu")
        dist.all_reduce(everywhere, dist.ReduceOp.MIN, group=group)
        can_use_device = bool(everywhere)
    if can_use_device:
        return model_device
    if "cpu" in backends:
        return torch.device("cpu")
    return group.bound_device_id or torch.device(next(iter(backends)), torch.accelerator.current_device_index())


def _divide_up(number: int, divisor: int) -> int:
    return -(-number // divisor)


def _aligned(nbytes: int) -> int:
    return _divide_up(nbytes, _ALIGNMENT) * _ALIGNMENT
