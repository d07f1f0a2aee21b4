"""An optimizer that hands its groups to others, and keeps the state of some tensors whole on one rank."""

from __future__ import annotations

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, MutableMapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from distgroups.backends.libraries.torchao_internals import quantizes_state
from distgroups.backends.optimizers.adapter import OptimizerAdapter, OptimizerParam, empty_piece
from distgroups.base.patches import Patches
from distgroups.ranks.collectives import this_rank
from distgroups.ranks.sets import Replicas, rank_set
from distgroups.sharding.pieces import Piece, Shape

# Beside the fields that its optimizer keeps for it, a whole tensor's state may have these.
GROUP_FIELD = "param_group"  # what the optimizer has written into its group, such as a step count
SHARED_FIELD = "shared_state"  # what the optimizer keeps in its state under a name, and not for a parameter
EXTRA_FIELD = "extra_state"  # what its own `state_dict` adds to torch's
MATRICES_FIELD = "matrices"  # in place of those fields, a list with the fields of each matrix of a fused tensor
# On every other rank the state is this one field. So a state dict shows what it lacks, whatever stores it.
OWNER_FIELD = "kept_on_rank"

_IS_MAKING_DELEGATE = ContextVar("is_making_delegate", default=False)
_KEPT_FROM_DELEGATES: list[RemovableHandle] = []


class Ownership(NamedTuple):
    name: str
    shape: Shape
    owner: int
    holders: frozenset[int]


class Delegating(torch.optim.Optimizer, ABC):
    """What the adapters need to know of `WholeTensorOptimizer`."""

    has_stepped = False  # in this run, or in one that it resumes

    @abstractmethod
    def delegate(self, group_index: int) -> torch.optim.Optimizer:
        """An optimizer of the class, and with the defaults, of the one that steps this group."""

    @abstractmethod
    def is_whole(self, group_index: int) -> bool:
        """Whether the group's tensors are stepped whole."""

    @abstractmethod
    def ownerships(self) -> dict[int, Ownership]:
        """Of the tensors that are stepped whole, by parameter id."""


@contextlib.contextmanager
def making_delegate() -> Iterator[None]:
    """The optimizers that are built inside are a `Delegating` one's own, and no script will step them."""
    token = _IS_MAKING_DELEGATE.set(True)
    try:
        yield
    finally:
        _IS_MAKING_DELEGATE.reset(token)


def keep_from_delegates(patches: Patches, step_hook: RemovableHandle) -> None:
    """Spare one of torch's global hooks a call for each tensor that is stepped whole."""
    patches.append(_KEPT_FROM_DELEGATES, step_hook)


@contextlib.contextmanager
def stepping_delegates() -> Iterator[None]:
    """Inside a `Delegating` optimizer's step."""
    places: list[Any] = [(handle.hooks_dict_ref(), handle.id) for handle in _KEPT_FROM_DELEGATES]
    taken_out = [(hooks, key, hooks.pop(key)) for hooks, key in places if key in hooks]
    try:
        yield
    finally:
        for hooks, key, hook in taken_out:
            hooks[key] = hook


def serves_another(optimizer: torch.optim.Optimizer) -> bool:
    """Whether an optimizer that is being built is only a delegate or a view of the one that trains."""
    return _IS_MAKING_DELEGATE.get() or isinstance(optimizer, LabelPart)


def state_by_name(optimizer: Delegating, held: OptimizerParam, name: str) -> tuple[MutableMapping[Any, Any], Any]:
    """The dict that has a whole tensor's state on its owner, and the key there. Many may share one master copy."""
    if held.has_master:
        return optimizer.state[held.stepped], name
    return optimizer.state, held.stepped


class LabelPart(torch.optim.Optimizer):
    """The groups that have one label, as an optimizer of their own for a loop or a scheduler. DeepSpeed steps them."""

    def __init__(self, whole: Delegating, group_indices: list[int], engine_optimizer: Any) -> None:
        super().__init__([{"params": []}], {})
        self.whole = whole
        self.group_indices = group_indices
        self.param_groups = [whole.param_groups[index] for index in group_indices]
        self.defaults = whole.delegate(group_indices[0]).defaults | {"lr": whole.defaults["lr"]}
        self._engine_optimizer = engine_optimizer
        self._opt_called = True  # or torch's schedulers would warn that it has not been stepped

    @property
    def overflow(self) -> bool:
        """accelerate asks, to hold a scheduler back when a step was skipped."""
        return getattr(self._engine_optimizer, "overflow", False)

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass

    def state_dict(self) -> dict[str, Any]:
        return self._engine_optimizer.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self._engine_optimizer.load_state_dict(state_dict)


class WholeTensorAdapter(OptimizerAdapter):
    """`backend` is the adapter that any optimizer in its place would have. With a `part`, only that is shown."""

    def __init__(self, backend: OptimizerAdapter, part: LabelPart | None = None) -> None:
        super().__init__(backend.inner)
        assert isinstance(backend.inner, Delegating)
        self._whole = backend.inner
        self._backend = backend
        self._part = part
        self._group_indices = list(range(len(backend.param_groups))) if part is None else part.group_indices
        self.steps_flat_tensors = backend.steps_flat_tensors

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return (self._part or self._whole).param_groups

    def _find_params(self) -> Iterator[OptimizerParam]:
        shown_at = {group_index: position for position, group_index in enumerate(self._group_indices)}
        for held in self._backend.params:
            if held.group_index in shown_at:
                yield held._replace(group_index=shown_at[held.group_index])

    def delegate(self, group_index: int) -> torch.optim.Optimizer:
        return self._whole.delegate(self._group_indices[group_index])

    def makes_whole(self, group_index: int) -> bool:
        return self._whole.is_whole(self._group_indices[group_index])

    def for_state(self, held: OptimizerParam) -> OptimizerParam:
        if not self.makes_whole(held.group_index):
            return held
        ownership = self._ownerships.get(id(held.param))  # none on a rank that is outside the tensor's mesh
        shape = held.param.shape if ownership is None else ownership.shape
        piece = held.stepped_piece()
        whole = piece.data.new_zeros(()).expand(shape)
        if ownership is None or ownership.owner != this_rank():
            return held._replace(stepped=whole, piece_in=empty_piece, is_stepped_elsewhere=True)
        replicas = _fellow_owners(piece.replicas, ownership.holders, ownership.owner)
        return held._replace(stepped=whole, piece_in=functools.partial(Piece.whole, replicas=replicas))

    def state_of(self, held: OptimizerParam) -> dict[str, Any]:
        state = super().state_of(held)
        ownership = self._ownerships.get(id(held.param))
        if ownership is None:
            return state
        if ownership.owner != this_rank():
            return {}
        return state.get(ownership.name, {}) if held.has_master else state

    def set_whole_state(self, held: OptimizerParam, state: dict[str, Any], has_stepped: bool) -> None:
        ownership = self._ownerships.get(id(held.param))
        if ownership is not None:
            states, key = state_by_name(self._whole, held, ownership.name)
            is_elsewhere = has_stepped and ownership.owner != this_rank()
            states[key] = {OWNER_FIELD: ownership.owner} if is_elsewhere else state
        self._whole.has_stepped |= has_stepped

    def add_step_pre_hook(self, patches: Patches, hook: Callable[[], Any]) -> None:
        self._backend.add_step_pre_hook(patches, hook)

    def why_params_unknown(self) -> str | None:
        return self._backend.why_params_unknown()

    def why_state_unreadable(self) -> str | None:
        return self._backend.why_state_unreadable()

    def why_moments_unreadable(self) -> str | None:
        for delegate in map(self.delegate, range(len(self.param_groups))):
            if quantizes_state(delegate):
                return f"torchao's {type(delegate).__name__} keeps it quantized"
        return self.why_state_unreadable()

    def why_state_incomparable(self) -> str | None:
        return self.why_state_unreadable()

    def masters_match_weights(self) -> bool:
        return self._backend.masters_match_weights()

    @functools.cached_property
    def has_stepped(self) -> bool | None:
        return self._whole.has_stepped or bool(self._backend.has_stepped)

    @functools.cached_property
    def _ownerships(self) -> dict[int, Ownership]:
        return self._whole.ownerships()


@functools.lru_cache(maxsize=32)
def _fellow_owners(replicas: Replicas, holders: frozenset[int], owner: int) -> Replicas:
    """The ranks that have the same state as this owner, given the replicas of its piece.

    Copies that no wrapper keeps equal are each stepped by their own holders, which choose the same place among them.
    """
    if replicas is None:
        return None if len(holders) == 1 else frozenset({owner})
    own_copy = replicas & holders
    first = min(own_copy)
    uncovered = set(replicas)
    owners = []
    for origin in sorted(replicas):
        if origin in uncovered:
            uncovered -= {origin + rank - first for rank in own_copy}
            owners.append(origin + owner - first)
    return rank_set(owners)
