"""Where a rank's model sits in the whole one, when ranks hold different experts or pipeline stages.

A view gives the rank's `State` the global names, with pieces that are regions of the global tensors and whose
replicas are the ranks that really hold the same. It holds only names, so it stays good while they do.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from distgroups.backends import LiveModel
from distgroups.backends.libraries.torch_internals import is_dtensor
from distgroups.base.errors import CheckpointError, RankError
from distgroups.base.text import name_list
from distgroups.catalog import Catalog
from distgroups.checkpoint.split.global_names import GlobalNames
from distgroups.checkpoint.split.holders import ModelShare, find_holders, list_holdings
from distgroups.checkpoint.state.job import State, Weight
from distgroups.checkpoint.state.optimizer_state import NamedParam
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.hashes import agree_by_key, short_hash
from distgroups.ranks.sets import Replicas, common_ranks, rank_set
from distgroups.sharding.pieces import Piece


class Holders(NamedTuple):
    """The ranks that hold one global tensor, as this rank sees them."""

    first: int  # the lowest of all. It describes the tensor in a checkpoint, and its stage's copy counts.
    peers: frozenset[int]  # those of this rank's stage that hold the same part
    is_in_whole_stage: bool
    is_in_several_stages: bool
    is_spare: bool  # this stage's copy is not the one that counts


class GlobalView:
    """The view of an ordinary job, in which every rank has the whole model. It changes nothing."""

    has_whole_model = True  # which PEFT needs, to say what an adapter's files hold

    def __init__(self, whole: Catalog, is_speaker: bool) -> None:
        self.whole = whole  # of all ranks together
        self.is_speaker = is_speaker  # for the ranks that have the same share of the model, as the lowest of them

    def rename(self, state: State) -> State:
        return state

    def name(self, own_name: str) -> str:
        return own_name

    def describes(self, name: str) -> bool:
        """Whether this is the lowest rank that has something of this global name."""
        return self.is_speaker

    def is_elsewhere(self, name: str) -> bool:
        """Whether other ranks have something of this global name, and this one has not."""
        return False

    def replicas(self, name: str) -> Replicas:
        """Of something that is not sharded."""
        return None

    def is_spare(self, name: str) -> bool:
        """Whether another stage has it too, and that stage's copy is the one that counts."""
        return False

    def find_replicas(self, new_names: list[str], ranks: Ranks) -> dict[str, Replicas]:
        """Collective. For names that the view was not made with: those of all ranks, each with its replicas."""
        return dict.fromkeys(new_names)

    def collect(self, of_own_share: Any, ranks: Ranks) -> list[Any]:
        """Collective. The JSON value of each share of the model, in the order of the ranks."""
        return [of_own_share]

    def require_same(self, arguments: Any, of_own_share: Any, ranks: Ranks) -> None:
        """Collective. `arguments` must agree on all ranks, and `of_own_share` on those with one share of the model."""
        ranks.require_same([arguments, of_own_share])


class SplitView(GlobalView):
    """Making one is collective."""

    has_whole_model = False

    def __init__(self, state: State, names: GlobalNames, shares: Sequence[ModelShare], ranks: Ranks) -> None:
        self.names = names
        self._rank = ranks.rank
        self._shares = shares
        self._share = next(share for share in shares if ranks.rank in share.ranks)
        self.stage = self._share.stage
        is_speaker = ranks.rank == self._share.ranks[0]
        with ranks.fail_at_next_collective():
            names.require_distinct()
            _refuse_module_values_of_parts(state, names)
            holdings = list_holdings(state, names) if is_speaker else None
        found = ranks.reduce(holdings, functools.partial(find_holders, shares))
        self._all_names = {name for _, its_names in found for name in its_names}
        self.holders = self._own_holders(found)
        with ranks.fail_at_next_collective():
            self._own_catalog = names.rename(state.catalog)
            entries = tuple(entry for entry in self._own_catalog if self.describes(entry.name))
            buffers = tuple(buffer for buffer in self._own_catalog.buffers if self.describes(buffer.name))
            described = Catalog(entries, buffers).to_json() if entries or buffers else None
        super().__init__(_join_catalogs(tuple(ranks.reduce(described, in_rank_order))), is_speaker)

    def rename(self, state: State) -> State:
        return replace(
            state,
            catalog=self._own_catalog,
            weights={self.name(name): self._weight(name, state) for name in state.weights},
            module_values={self.name(key): value for key, value in state.module_values.items()},
            params=[self._param(param, state) for param in state.params],
            masters=[self._param(param, state) for param in state.masters],
            schedulers=[
                scheduler._replace(members=[list(map(self.name, names)) for names in scheduler.members])
                for scheduler in state.schedulers
            ],
        )

    def name(self, own_name: str) -> str:
        return self.names.of(own_name)

    def describes(self, name: str) -> bool:
        return self.holders[name].first == self._rank

    def is_elsewhere(self, name: str) -> bool:
        return name in self._all_names and name not in self.holders

    def replicas(self, name: str) -> Replicas:
        return self._counted(self.holders[name], self.holders[name].peers)

    def is_spare(self, name: str) -> bool:
        return self.holders[name].is_spare

    def find_replicas(self, new_names: list[str], ranks: Ranks) -> dict[str, Replicas]:
        holders: dict[str, list[int]] = defaultdict(list)
        for share, names in zip(self._shares, self.collect(new_names, ranks), strict=True):
            for name in names:
                holders[name] += share.ranks
        return {name: rank_set(its_ranks) for name, its_ranks in holders.items()}

    def collect(self, of_own_share: Any, ranks: Ranks) -> list[Any]:
        return ranks.reduce(of_own_share if self.is_speaker else None, in_rank_order)

    def require_same(self, arguments: Any, of_own_share: Any, ranks: Ranks) -> None:
        ranks.require_same(arguments)
        if not ranks.reduce({str(self._share.ranks[0]): short_hash(of_own_share)}, agree_by_key):
            raise RankError(
                f"{ranks.operation} was given different arguments on ranks that hold the same tensors: they have "
                "frozen other ones, or their optimizers have other members. distgroups.verify shows which."
            )

    def replicas_in_stage(self, weight: Weight, piece: Piece, live: LiveModel) -> frozenset[int]:
        """Of a piece of the weight or of its state, as the backend gives that.

        A wrapper knows nothing of the copies of an expert that it has been told to leave alone.
        """
        own_name = weight.refs[0].name
        peers = self.holders[self.name(own_name)].peers
        if piece.replicas is None or (self.names.is_placed(own_name) and _is_plain(weight, piece, live)):
            return peers
        return common_ranks(piece.replicas, peers)

    def _weight(self, own_name: str, state: State) -> Weight:
        weight = state.weights[own_name]
        piece = self._piece(own_name, weight.piece, state)
        return weight._replace(shape=self.names.shape(own_name, weight.shape), piece=piece)

    def _param(self, param: NamedParam, state: State) -> NamedParam:
        def global_pieces(piece_in: Callable[[torch.Tensor], Piece]) -> Callable[[torch.Tensor], Piece]:
            return lambda tensor: self._piece(param.own_name, piece_in(tensor), state)

        return param._replace(
            name=self.name(param.own_name),
            held=param.held._replace(piece_in=global_pieces(param.held.piece_in)),
            for_state=param.for_state._replace(piece_in=global_pieces(param.for_state.piece_in)),
        )

    def _piece(self, own_name: str, piece: Piece, state: State) -> Piece:
        in_stage = self.replicas_in_stage(state.weights[own_name], piece, state.live)
        replicas = self._counted(self.holders[self.name(own_name)], in_stage)
        return self.names.piece(own_name, piece)._replace(replicas=replicas)

    def _counted(self, holders: Holders, replicas: frozenset[int]) -> frozenset[int]:
        """Another stage may shard its copy otherwise, so a spare one only needs never to come first."""
        return rank_set({holders.first, self._rank}) if holders.is_spare else replicas

    def _own_holders(self, found: Iterable[tuple[list[int], list[str]]]) -> dict[str, Holders]:
        own_number = self._shares.index(self._share)
        stage_size = sum(share.stage == self.stage for share in self._shares)
        parts = {self.name(name) for name in self.names.parts}
        holders = {}
        for numbers, names in found:
            if own_number not in numbers:
                continue
            shares = [self._shares[number] for number in numbers]
            in_stage = [share for share in shares if share.stage == self.stage]
            of_whole_tensor = Holders(
                first=shares[0].ranks[0],
                peers=rank_set(rank for share in in_stage for rank in share.ranks),
                is_in_whole_stage=len(in_stage) == stage_size,
                is_in_several_stages=len(in_stage) < len(shares),
                is_spare=shares[0].stage != self.stage,
            )
            same_part = [share for share in in_stage if share.part == self._share.part]
            of_part = of_whole_tensor._replace(
                peers=rank_set(rank for share in same_part for rank in share.ranks),
                is_in_whole_stage=len(same_part) == stage_size,
            )
            holders.update({name: of_part if name in parts else of_whole_tensor for name in names})
        return holders


def in_rank_order(messages: Mapping[int, Any]) -> list[Any]:
    """A reducer: what those ranks sent that sent anything."""
    return [messages[rank] for rank in sorted(messages) if messages[rank] is not None]


def _is_plain(weight: Weight, piece: Piece, live: LiveModel) -> bool:
    """Whether no backend has sharded the parameter or its state. A small shard may happen to be whole."""
    tensor = weight.tensor
    if not weight.is_parameter or is_dtensor(tensor) or live.handling(tensor).is_flat:
        return False
    return piece.region.is_whole and piece.replicas == live.piece(tensor).replicas


@functools.lru_cache(maxsize=2)  # a job saves the same model again and again
def _join_catalogs(texts: tuple[str, ...]) -> Catalog:
    catalogs = [Catalog.from_json(text) for text in texts]
    entries = tuple(entry for catalog in catalogs for entry in catalog)
    return Catalog(entries, tuple(buffer for catalog in catalogs for buffer in catalog.buffers))


def _refuse_module_values_of_parts(state: State, names: GlobalNames) -> None:
    if not names.parts:
        return
    refused = [key for key, value in state.module_values.items() if names.is_local(key) and not value.is_extra_state]
    if refused:
        raise CheckpointError(
            f"{name_list(refused)} belong to local tensors but are no parameters or dense buffers, so part= cannot "
            "join them. Leave out part=, and each rank's are stored apart."
        )
