"""The questions that every backend answers, without a collective."""

from __future__ import annotations

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from importlib import metadata
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from distgroups._errors import BackendError
from distgroups._pieces import Piece, Shape

P = ParamSpec("P")
T = TypeVar("T")
# By module id and attribute: the real parameters, where a module may be showing temporary stand-ins.
Originals = defaultdict[int, dict[str, torch.Tensor]]


def reads(library: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Mark a function that reads a library's internals, so that a moved attribute names the library."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return function(*args, **kwargs)
            except AttributeError as error:
                raise BackendError(
                    f"distgroups cannot read the internals of {library} {metadata.version(library)} ({error}). "
                    "Install a version that is listed in docs/backends.md, or a newer distgroups."
                ) from error

        return guarded

    return decorate


def loaded(module: str, name: str) -> Any:
    """A class for `isinstance`, without importing it: nothing is an instance of a class not yet loaded."""
    if sys.modules.get(module) is None:
        return ()
    try:
        return getattr(sys.modules[module], name)
    except AttributeError:
        return reads(module.partition(".")[0])(getattr)(sys.modules[module], name)


class Slot(NamedTuple):
    """A parameter's place in an optimizer.

    `key` is the tensor that the optimizer steps and files state under: the parameter, or a master copy
    that may be shared with others. `locate` finds the parameter's piece in a tensor laid out like `key`.
    """

    param: torch.Tensor
    group: int
    key: torch.Tensor
    locate: Callable[[torch.Tensor], Piece]

    @property
    def master(self) -> Piece | None:
        return None if self.key is self.param else self.locate(self.key)


@dataclass(frozen=True)
class LiveOptimizer:
    """An optimizer as the backend really runs it."""

    inner: torch.optim.Optimizer
    slots: list[Slot]
    flat: bool = False  # it steps flattened partitions, whatever the parameters look like
    unreachable: str | None = None  # why its state and master copies cannot be read
    masters_ahead: bool = False  # the master copies rightly differ from the weights until the first step

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.inner.param_groups

    def options(self, group: int) -> dict[str, Any]:
        """A group's current options as plain data. Its members, and anything that is not data, are left out."""
        values = ((key, _plain(value)) for key, value in self.groups[group].items() if key not in _MEMBERS)
        return {key: value for key, value in values if value is not NotImplemented}


_MEMBERS = ("params", "param_names")


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else NotImplemented
    if isinstance(value, list | tuple):
        parts = tuple(map(_plain, value))
        return NotImplemented if NotImplemented in parts else parts
    return value if isinstance(value, bool | int | float | str | None) else NotImplemented


class Adapter:
    """What one backend knows about one model. The defaults describe a whole, replicated tensor."""

    def __init__(self) -> None:
        self._ranks: dict[Any, frozenset[int]] = {}

    @staticmethod
    def module_types() -> tuple[Any, ...]:
        """The classes of the modules that `visit` wants to see."""
        raise NotImplementedError

    def visit(self, module: nn.Module) -> nn.Module | None:
        """Take note of one of this backend's modules; if it is a wrapper, return the module behind it."""
        raise NotImplementedError

    def name(self, tensor: torch.Tensor) -> str:
        """The backend that manages the tensor, as the command line spells it."""
        raise NotImplementedError

    def owns(self, tensor: torch.Tensor) -> bool:
        raise NotImplementedError

    def shape(self, tensor: torch.Tensor) -> Shape:
        return tuple(tensor.shape)

    def piece(self, tensor: torch.Tensor) -> Piece:
        raise NotImplementedError

    def piece_like(self, tensor: torch.Tensor, other: torch.Tensor) -> Piece:
        """The piece of a gradient or an optimizer moment of `tensor`."""
        return self.piece(tensor)._replace(data=other.detach())

    def gradient(self, tensor: torch.Tensor) -> Piece | None:
        return None if tensor.grad is None else self.piece_like(tensor, tensor.grad)

    def family(self, tensor: torch.Tensor) -> tuple[str, Hashable]:
        """A label and a key. Tensors with different keys cannot share an optimizer group."""
        return "tensor", None

    def release(self) -> None:
        """Drop gathered copies of the weights, which would outlive a write to the shards."""

    def ranks_of(self, group: Any) -> frozenset[int]:
        if group not in self._ranks:
            self._ranks[group] = frozenset(dist.get_process_group_ranks(group or dist.group.WORLD))
        return self._ranks[group]
