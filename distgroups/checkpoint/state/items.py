"""A tensor of a checkpoint, as one rank has it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from distgroups.checkpoint.format.tensor_files import TensorSpec
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.pieces import Piece


class ShardedItem(NamedTuple):
    key: str
    spec: TensorSpec  # of the whole tensor
    piece: Piece | None  # None if this rank holds nothing of it

    def owned_piece(self, ranks: Ranks) -> Piece | None:
        """The piece, if this rank's copy is the one that counts: the lowest rank's, where several have the same."""
        if self.piece is not None and self.piece.region.numel and ranks.is_first_replica(self.piece.replicas):
            return self.piece
        return None


def held_pieces(items: Iterable[ShardedItem]) -> dict[str, Piece]:
    return {item.key: item.piece for item in items if item.piece is not None}


def owned_pieces(items: Iterable[ShardedItem], ranks: Ranks) -> dict[str, Piece]:
    pieces = {item.key: item.owned_piece(ranks) for item in items}
    return {key: piece for key, piece in pieces.items() if piece is not None}
