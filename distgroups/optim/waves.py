"""One step of a cohort: wave by wave, weights and gradients go to their owners, and the new weights come back."""

from __future__ import annotations

import bisect
import functools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from distgroups.backends.hooks.surroundings import process_group_of
from distgroups.base.errors import CheckpointError
from distgroups.optim.cohorts import Cohort, WholeTensor
from distgroups.optim.owned import State
from distgroups.ranks.collectives import this_rank
from distgroups.ranks.sets import Replicas
from distgroups.sharding.all_to_all import AllToAll
from distgroups.sharding.pieces import Piece
from distgroups.sharding.transfer import Route, Transfer

# Steps a whole weight in place, given its whole gradient if it has one.
StepWhole = Callable[[WholeTensor, torch.Tensor, torch.Tensor | None], None]

_WEIGHT, _GRADIENT = "weight", "gradient"


class Waves:
    """Making it is collective among the cohort's holders, and so is `step`.

    The weights travel too, so that the owner keeps no copy that a load or a clamp of the model would leave behind.
    """

    def __init__(self, cohort: Cohort, bucket_bytes: int, model_device: torch.device | None) -> None:
        self._waves = cohort.waves
        self._holders = cohort.holders
        self.tensors = [member for wave in cohort.waves for member in wave]
        self.is_unsharded = all(map(_is_whole_on_all_holders, self.tensors))
        self._wire: AllToAll | None = None
        self._transfers: list[tuple[Transfer[tuple[str, str]], Transfer[str]]] = []
        if len(cohort.holders) > 1:
            group = process_group_of(cohort.holders)
            self._wire = AllToAll(group, bucket_bytes, model_device)
            for wave in cohort.waves:
                inward, outward = _routes(wave, cohort.holders)
                self._transfers.append(
                    (
                        Transfer(inward, group, bucket_bytes=bucket_bytes, model_device=model_device),
                        Transfer(outward, group, bucket_bytes=bucket_bytes, model_device=model_device),
                    )
                )

    def step(self, step_whole: StepWhole, lacks_state: bool) -> None:
        """`lacks_state` says that this rank owns a tensor whose state has been left on another."""
        with_gradient = self._agree(lacks_state)
        for number, wave in enumerate(self._waves):
            if self._wire is None:
                _step_alone(wave, step_whole, with_gradient)
            else:
                _step_together(wave, *self._transfers[number], step_whole, with_gradient)

    def gather_states(self, state_of: Callable[[WholeTensor], State]) -> Iterator[tuple[WholeTensor, State]]:
        """Collective. On the lowest holder, host copies of the other owners' states. They come a wave at a time."""
        if self._wire is None:
            return
        first = min(self._holders)
        for wave in self._waves:
            sent = [member for member in wave if member.owner == this_rank() and member.owner != first]
            own = {member.name: _on_host(state_of(member)) for member in sent}
            states = ChainMap(*self._wire.gather_objects(own, first))
            yield from ((member, states[member.name]) for member in wave if member.name in states)

    def _agree(self, lacks_state: bool) -> set[str]:
        """The names of those that have a gradient. An owner may hold nothing of a tensor to tell that by."""
        flags = [int(member.held.stepped.grad is not None) for member in self.tensors]
        flags.append(lacks_state)
        *have_gradient, any_lacks_state = flags if self._wire is None else self._wire.largest(flags)
        if any_lacks_state:
            raise CheckpointError(
                "WholeTensorOptimizer was loaded from a state_dict() of another rank or another number of ranks, "
                "which lacks the state of some tensors. "
                "Each rank must load its own, or one that was taken after consolidate_state_dict(). "
                "distgroups.save and distgroups.load move the state by name."
            )
        return {member.name for member, has_one in zip(self.tensors, have_gradient, strict=True) if has_one}


def _is_whole_on_all_holders(member: WholeTensor) -> bool:
    piece = member.held.stepped_piece()
    is_on_all = piece.replicas is None or len(_among(piece.replicas, member.holders)) == len(member.holders)
    return piece.region.is_whole and is_on_all


def _on_host(value: Any) -> Any:
    """A pickled tensor would come back on the device that it left, which is another rank's."""
    if isinstance(value, torch.Tensor):
        return value.cpu()
    if type(value) is dict:
        return {key: _on_host(item) for key, item in value.items()}
    return type(value)(map(_on_host, value)) if type(value) in (list, tuple) else value


def _step_alone(wave: list[WholeTensor], step_whole: StepWhole, with_gradient: set[str]) -> None:
    for member in wave:
        weight = member.held.stepped_piece()
        whole = weight.data.reshape(member.shape)
        gradient = _gradient(member, weight).data.reshape(member.shape) if member.name in with_gradient else None
        step_whole(member, whole, None if gradient is None else gradient.clone())


def _step_together(
    wave: list[WholeTensor],
    inward: Transfer[tuple[str, str]],
    outward: Transfer[str],
    step_whole: StepWhole,
    with_gradient: set[str],
) -> None:
    weights = {member.name: member.held.stepped_piece() for member in wave}
    pieces = {}
    wholes = {}
    for member in wave:
        weight = weights[member.name]
        pieces[member.name, _WEIGHT] = [weight]
        pieces[member.name, _GRADIENT] = [_gradient(member, weight)]
        if member.name in outward.owned:
            wholes[member.name, _WEIGHT] = weight.data.new_empty(member.shape)
            wholes[member.name, _GRADIENT] = weight.data.new_empty(member.shape)
    inward.gather(pieces, wholes)
    for member in wave:
        if member.name in outward.owned:
            gradient = wholes.pop((member.name, _GRADIENT))
            step_whole(member, wholes[member.name, _WEIGHT], gradient if member.name in with_gradient else None)
    stepped = {name: wholes[name, _WEIGHT] for name in outward.owned}
    outward.scatter(stepped, {name: [weight] for name, weight in weights.items()})


def _gradient(member: WholeTensor, weight: Piece) -> Piece:
    """This rank's piece of it, in the weight's dtype. Zeros, in no memory, if there is none."""
    gradient = member.held.stepped.grad
    if gradient is None:
        return weight._replace(data=weight.data.new_zeros(()).expand(weight.region.sizes))
    piece = member.held.piece_in(gradient.to_dense() if gradient.is_sparse else gradient)
    return piece._replace(data=piece.data.to(weight.data.dtype))


def _routes(
    wave: list[WholeTensor], holders: frozenset[int]
) -> tuple[Mapping[tuple[str, str], Route], Mapping[str, Route]]:
    """To the owner from one replica of each piece, and back to all."""
    inward = {}
    outward = {}
    for member in wave:
        piece = member.held.stepped_piece()
        route = outward[member.name] = Route.of(member.shape, piece.data.dtype, member.owner, [piece])
        if _sender(piece.replicas, holders, member.owner) != this_rank():
            route = route._replace(regions=())
        inward[member.name, _WEIGHT] = inward[member.name, _GRADIENT] = route
    return inward, outward


def _sender(replicas: Replicas, holders: frozenset[int], owner: int) -> int:
    """The owner itself if it can be. Otherwise the replica in its own copy of the model: under HSDP, on its node."""
    candidates = holders if replicas is None else _among(replicas, holders)
    if owner in candidates:
        return owner
    position = bisect.bisect_left(_in_order(holders), owner)
    return _in_order(candidates)[position * len(candidates) // len(holders)]


@functools.lru_cache(maxsize=64)
def _among(replicas: frozenset[int], holders: frozenset[int]) -> frozenset[int]:
    return replicas & holders


@functools.lru_cache(maxsize=64)
def _in_order(ranks: frozenset[int]) -> list[int]:
    return sorted(ranks)
