"""Copy tensors between any pairs of ranks at once, or from one to all, through buffers of a bounded size."""

from __future__ import annotations

import bisect
import itertools
import json
import pickle
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from distgroups.ranks import heartbeat
from distgroups.ranks.collectives import this_rank
from distgroups.sharding.pieces import Piece, as_bytes, host_memory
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
        texts = {rank: json.dumps(message) for rank, message in messages.items()}
        longest = self.largest([len(texts.get(rank, "")) for rank in self.members])
        lengths = {rank: length for rank, length in zip(self.members, longest, strict=True) if length}
        senders = self._senders_to_this_rank(list(lengths), messages.keys())
        outgoing = {rank: [text_as_tensor(text.ljust(lengths[rank]))] for rank, text in texts.items()}
        incoming = {rank: [torch.empty(lengths[self.rank], dtype=torch.uint8, device="cpu")] for rank in senders}
        self.copy(outgoing, incoming, rounds=1)
        return {rank: json.loads(bytes(host_memory(text))) for rank, (text,) in incoming.items()}

    def _senders_to_this_rank(self, receivers: list[int], own_receivers: Collection[int]) -> list[int]:
        """Collective. An all-reduce tells them, since it needs no connection between the pairs."""
        if len(self.members) == 1 or not receivers:
            return list(own_receivers)
        sends = torch.zeros(len(receivers), len(self.members), dtype=torch.uint8, device=self.device)
        own_column = torch.tensor([rank in own_receivers for rank in receivers], device=self.device)
        sends[:, self.members.index(self.rank)].copy_(own_column)
        dist.all_reduce(sends, dist.ReduceOp.MAX, group=self._group)
        if self.rank not in receivers:
            return []
        return list(itertools.compress(self.members, sends[receivers.index(self.rank)].tolist()))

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
        if len(self.members) == 1:
            return
        sending, receiving = self._lanes(outgoing, rounds), self._lanes(incoming, rounds)
        for number in range(rounds):
            self._run_round(sending, receiving, number)
            heartbeat.beat()

    @torch.no_grad()
    def broadcast(self, tensors: Sequence[torch.Tensor], sender: int) -> None:
        """Collective: one broadcast for each bucket. It fills the other ranks' tensors with those of `sender`."""
        if len(self.members) == 1:
            return
        rounds = _divide_up(sum(tensor.nbytes for tensor in tensors), self.bucket_bytes)
        lane = _Lane(tensors, rounds)
        for number in range(rounds):
            buffer = torch.empty(lane.size_in_round(number), dtype=torch.uint8, device=self.device)
            places = list(lane.places(buffer, number))
            if len(places) == 1 and _can_stand_in(places[0][0], buffer):
                buffer, places = as_bytes(places[0][0]), []
            if self.rank == sender:
                for part, place in places:
                    place.copy_(part)
            dist.broadcast(buffer, sender, group=self._group)
            if self.rank != sender:
                for part, place in places:
                    part.copy_(place)

    def _lanes(self, tensors: TensorsByRank, rounds: int) -> dict[int, _Lane]:
        """For the other ranks that have any, in the group's order."""
        return {rank: _Lane(tensors[rank], rounds) for rank in self.members if rank in tensors and rank != self.rank}

    def _run_round(self, sending: dict[int, _Lane], receiving: dict[int, _Lane], number: int) -> None:
        sent, received = self._parcels(sending, number), self._parcels(receiving, number)
        for rank, parcel in sent.by_rank.items():
            for part, place in sending[rank].places(parcel, number):
                place.copy_(part)
        if self.device.type == "cpu":
            self._swap_with_all(sent, received)
        else:
            self._swap_in_pairs(sent, received)
        for rank, parcel in received.by_rank.items():
            for part, place in receiving[rank].places(parcel, number):
                part.copy_(place)

    def _parcels(self, lanes: dict[int, _Lane], number: int) -> _Parcels:
        sizes = {rank: size for rank, lane in lanes.items() if (size := lane.size_in_round(number))}
        buffer = torch.empty(sum(sizes.values()), dtype=torch.uint8, device=self.device)
        return _Parcels(buffer, dict(zip(sizes, buffer.split(list(sizes.values())), strict=True)))

    def _swap_with_all(self, sent: _Parcels, received: _Parcels) -> None:
        """gloo has connected all pairs already."""
        received_sizes, sent_sizes = received.sizes(self.members), sent.sizes(self.members)
        dist.all_to_all_single(received.buffer, sent.buffer, received_sizes, sent_sizes, group=self._group)

    def _swap_in_pairs(self, sent: _Parcels, received: _Parcels) -> None:
        """Under NCCL torch's all-to-all sends to every rank, if only 0 bytes, and each connection keeps GPU memory.

        A rank may stay out of a batch of sends unless it is the group's first call. `swap_json` comes earlier.
        """
        calls = [dist.P2POp(dist.isend, parcel, rank, self._group) for rank, parcel in sent.by_rank.items()]
        calls += [dist.P2POp(dist.irecv, parcel, rank, self._group) for rank, parcel in received.by_rank.items()]
        if calls:
            with torch.get_device_module(self.device).device(self.device):
                for work in dist.batch_isend_irecv(calls):
                    work.wait()


class _Parcels(NamedTuple):
    """What a rank sends in one round, or what it receives."""

    buffer: torch.Tensor
    by_rank: dict[int, torch.Tensor]  # its stretches, of which none is empty

    def sizes(self, members: Sequence[int]) -> list[int]:
        return [self.by_rank[rank].numel() if rank in self.by_rank else 0 for rank in members]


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


def text_as_tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def _can_stand_in(tensor: torch.Tensor, buffer: torch.Tensor) -> bool:
    """Whether a collective can take the tensor's own memory in place of the buffer's."""
    return tensor.is_contiguous() and (tensor.nbytes, tensor.device) == (buffer.nbytes, buffer.device)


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
