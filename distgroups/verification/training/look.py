"""What the training checks look at: one optimizer's tensors just before a step, and its history."""

from __future__ import annotations

from typing import NamedTuple

from distgroups.backends import OptimizerAdapter, OptimizerParam
from distgroups.sharding.pieces import Piece
from distgroups.verification.training.history import History
from distgroups.verification.training.peers import Peers
from distgroups.verification.training.recorder import Recorder


class Trained(NamedTuple):
    """A trainable tensor of which this rank steps some part."""

    held: OptimizerParam
    stepped: Piece
    gradient: Piece | None  # None too if it cannot be read
    is_gradient_hidden: bool  # it is there, and cannot be read
    share: float  # the shares of all peers add up to 1


class Look(NamedTuple):
    optimizer: OptimizerAdapter
    history: History
    recorder: Recorder
    peers: Peers
    trained: dict[str, Trained]  # by name
