"""The questions that every backend answers about a model, without a collective."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from distgroups.backends.libraries.torchao_internals import unwrapped
from distgroups.backends.models.spread import Spread
from distgroups.ranks.sets import rank_set
from distgroups.sharding.pieces import Piece, Shape

if TYPE_CHECKING:
    from distgroups.backends.optimizers.adapter import OptimizerAdapter

# By module id and attribute: the real parameters, where a module may be showing temporary stand-ins.
HiddenParameters = defaultdict[int, dict[str, torch.Tensor]]


class TensorRef(NamedTuple):
    """One name of a parameter or buffer. A tied tensor has several."""

    name: str
    attribute: str  # the last segment of the name
    tensor: torch.Tensor
    module: nn.Module
    persistent: bool = True


@dataclass(slots=True, eq=False)
class ModuleNode:
    """A module that holds parameters, itself or further down. A shared module has a node for each name."""

    name: str
    attribute: str  # the last segment of the name
    module: Any
    cls: Any  # as it was before any backend subclassed it
    parameters: list[TensorRef]
    children: list[ModuleNode]

    def walk(self) -> Iterator[ModuleNode]:
        yield self
        for child in self.children:
            yield from child.walk()


class TensorKind(NamedTuple):
    """Parameters of different kinds cannot share an optimizer group."""

    label: str  # for the group's id
    mesh: Hashable = None  # a foreach or fused kernel takes only tensors of one
    options: tuple[tuple[str, Any], ...] = ()  # what the backend needs to find in their group


class Handling(NamedTuple):
    """What a backend does to a parameter that torch's own code would not expect."""

    is_wrapped: bool = True  # it has taken the parameter over, so that it is too late to replace it
    is_flat: bool = False  # an optimizer would be handed it without its whole shape
    is_merged: bool = False  # it was made out of several of the model's, which then share their options
    hides_sharding: bool = False  # `.grad` is only this rank's shard, and torch's functions take it for the whole
    fills_missing_gradients: bool = False  # it may get a gradient of zeros from a backward pass that did not reach it


class StageTie(NamedTuple):
    """This rank's copy of a weight that several pipeline stages hold."""

    tensor: torch.Tensor
    is_first_copy: bool


class Stage(NamedTuple):
    """This rank's place in a pipeline."""

    number: int
    ties: dict[str, StageTie]  # by a label that all stages share


class Adapter(ABC):
    """What one backend knows about one model. The defaults describe a whole, replicated tensor."""

    def __init__(self, hidden_parameters: HiddenParameters) -> None:
        self._hidden_parameters = hidden_parameters  # for `visit` to fill
        self._ranks: dict[Any, frozenset[int]] = {}

    # Finding the backend in a model.

    @abstractmethod
    def module_types(self) -> tuple[type, ...]:
        """The classes of the modules that `visit` wants to see."""

    @abstractmethod
    def visit(self, module: Any) -> nn.Module | None:
        """Take note of one of this backend's modules. If it is a wrapper, return the module behind it."""

    @abstractmethod
    def owns(self, tensor: torch.Tensor) -> bool:
        """Whether this adapter answers the questions about the tensor."""

    # Questions about one tensor.

    @abstractmethod
    def name(self, tensor: torch.Tensor) -> str:
        """The backend as the command line spells it. It is for showing to people, not for deciding anything."""

    @abstractmethod
    def piece(self, tensor: torch.Tensor) -> Piece:
        """This rank's part of the tensor."""

    @abstractmethod
    def spread(self, tensor: torch.Tensor) -> Spread:
        """Which ranks go together for the tensor."""

    def shape(self, tensor: torch.Tensor) -> Shape:
        """The shape of the whole tensor."""
        return tuple(tensor.shape)

    def piece_like(self, tensor: torch.Tensor, other: torch.Tensor) -> Piece:
        """This rank's part of `other`, which is a gradient or an optimizer moment of `tensor`."""
        return self.piece(tensor)._replace(data=unwrapped(other).detach())

    def gradient(self, tensor: torch.Tensor) -> Piece | None:
        """This rank's part of the reduced gradient, still multiplied by `gradient_scale`."""
        return None if tensor.grad is None else self.piece_like(tensor, tensor.grad)

    def gradient_needs_collective(self, tensor: torch.Tensor) -> bool:
        """Whether `gradient` would have to talk to other ranks."""
        return False

    def gradient_scale(self, tensor: torch.Tensor) -> float:
        """The backend's own loss scale."""
        return 1.0

    def kind(self, tensor: torch.Tensor) -> TensorKind:
        return TensorKind("tensor")

    def handling(self, tensor: torch.Tensor) -> Handling:
        return Handling()

    def reduces_gradient(self, tensor: torch.Tensor) -> bool:
        """Whether this backend sums the parameter's gradient over the ranks that see other batches."""
        return True

    def splits_tie(self, tie: Sequence[TensorRef]) -> bool:
        """Whether this backend's own sharding keeps the names of one parameter apart."""
        return False

    # Questions about the whole model.

    def splits_batch(self) -> bool:
        """Whether this backend has wrapped some of the model for ranks that see different batches."""
        return False

    def broadcast_buffers(self) -> list[torch.Tensor]:
        """Those that it copies from the lowest rank to all others at each forward pass."""
        return []

    def stage(self) -> Stage | None:
        """This rank's pipeline stage, where the backend has such a thing."""
        return None

    def own_optimizer(self) -> OptimizerAdapter | None:
        """The optimizer that the wrapper runs itself, around the one that the user gave it."""
        return None

    def require_wrapper(self, root: nn.Module, params: Sequence[torch.Tensor]) -> None:  # noqa: B027 (optional)
        """Raise if a wrapper that the caller did not pass keeps master copies of these parameters."""

    def free_gathered(self) -> None:  # noqa: B027 (optional)
        """Drop gathered copies of the weights, which would outlive a write to the shards."""

    def gather_again(self, ranks: frozenset[int]) -> None:  # noqa: B027 (optional)
        """After `ranks` have written to their shards, gather what the backend keeps whole between steps. Collective."""

    def _ranks_of(self, process_group: Any) -> frozenset[int]:
        if process_group not in self._ranks:
            ranks = dist.get_process_group_ranks(process_group or dist.group.WORLD)
            self._ranks[process_group] = rank_set(ranks)
        return self._ranks[process_group]
