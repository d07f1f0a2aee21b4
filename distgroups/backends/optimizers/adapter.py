"""The questions that every optimizer answers, without a collective."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from distgroups.backends.libraries.torch_internals import local_tensor
from distgroups.backends.libraries.torchao_internals import quantizes_state
from distgroups.base.patches import Patches
from distgroups.ranks.collectives import this_rank
from distgroups.sharding.pieces import Piece, Region

MEMBER_KEYS = ("params", "param_names")


class OptimizerParam(NamedTuple):
    """A model's parameter, as an optimizer holds it."""

    param: torch.Tensor
    group_index: int
    # The tensor that the optimizer steps and files state under: the parameter itself, or a master copy,
    # which may be one flat tensor for many parameters.
    stepped: torch.Tensor
    # Finds this parameter's piece in a tensor that is laid out like `stepped`, such as one of Adam's moments.
    piece_in: Callable[[torch.Tensor], Piece]
    # Another rank steps all of it and has its state. This rank's piece is then empty.
    is_stepped_elsewhere: bool = False

    @property
    def keeps_state(self) -> bool:
        """Whether this rank has state for `stepped`, if any has. An empty shard gets none."""
        return self.stepped.numel() > 0 and not self.is_stepped_elsewhere

    @property
    def has_master(self) -> bool:
        return self.stepped is not self.param

    def stepped_piece(self) -> Piece:
        return self.piece_in(self.stepped)


def empty_piece(tensor: torch.Tensor) -> Piece:
    """The `piece_in` of a parameter that is stepped elsewhere."""
    return Piece(Region.flat(tensor.numel(), 0, 0), tensor.new_empty(0), frozenset({this_rank()}))


class OptimizerAdapter(ABC):
    """An optimizer as the backend really runs it. `inner` is the torch optimizer that has the groups and the state."""

    steps_flat_tensors = False  # it steps flattened partitions, whatever the parameters look like

    def __init__(self, inner: torch.optim.Optimizer) -> None:
        self.inner = inner

    @abstractmethod
    def _find_params(self) -> Iterator[OptimizerParam]:
        """In the order of the groups."""

    @abstractmethod
    def add_step_pre_hook(self, patches: Patches, hook: Callable[[], Any]) -> None:
        """Call `hook` before each step, until `patches` are undone."""

    def why_params_unknown(self) -> str | None:
        """Why it cannot be told which parameters it steps. `params` is then empty."""
        return None

    def why_state_unreadable(self) -> str | None:
        """Why its state and master copies cannot be read or written."""
        return self.why_params_unknown()

    def why_moments_unreadable(self) -> str | None:
        """Why its state cannot be read or written, even if its master copies can."""
        if quantizes_state(self.inner):
            return f"torchao's {self.class_name} keeps it quantized, in blocks that depend on the sharding"
        return self.why_state_unreadable()

    def why_state_incomparable(self) -> str | None:
        """Why ranks that step one tensor together need not all have state for it."""
        if not self._is_torchs_or_like_adam():
            return f"{self.class_name} may keep a tensor's state on one rank alone"
        return self.why_state_unreadable()

    @functools.cached_property
    def step_counts(self) -> dict[int, int]:
        """By the id of each stepped tensor whose state has one. Reading them waits once for each device."""
        counts = {}
        on_device: dict[torch.device, dict[int, torch.Tensor]] = defaultdict(dict)
        for stepped, state in self.inner.state.items():
            count = state.get("step") if isinstance(state, dict) else None
            if isinstance(count, torch.Tensor) and count.numel() == 1 and not count.is_meta:
                on_device[count.device][id(stepped)] = local_tensor(count).reshape(())
            elif isinstance(count, int | float):
                counts[id(stepped)] = int(count)
        for tensors in on_device.values():
            counts.update(zip(tensors, torch.stack(list(tensors.values())).long().tolist(), strict=True))
        return counts

    @functools.cached_property
    def has_stepped(self) -> bool | None:
        """Whether it has taken a step, in this run or one that it resumes. None if that cannot be told."""
        if self.step_counts:
            return any(self.step_counts.values())
        if any(self.state_of(held) for held in self.params):
            return True
        if self.why_state_incomparable() is not None or not any(held.stepped.numel() for held in self.params):
            return None
        if isinstance(self.inner, torch.optim.SGD) and not any(one["momentum"] for one in self.param_groups):
            return None
        return False

    def pending_loss_scale(self) -> float:
        """The factor that a fused step, now under way, has yet to divide the gradients by. GradScaler sets it."""
        scale = getattr(self.inner, "grad_scale", None)
        return 1.0 if scale is None else float(scale)

    def unapplied_loss_scale(self) -> float | None:
        """The factor that it divides the gradients by, if its backend never multiplies the loss by that."""
        return None

    def _is_torchs_or_like_adam(self) -> bool:
        modules = [cls.__module__ for cls in type(self.inner).__mro__ if cls is not torch.optim.Optimizer]
        return "betas" in self.inner.defaults or any(module.startswith("torch.optim.") for module in modules)

    def norms_summed_over_stages(self) -> int | None:
        """In the backend's own pipeline: how many collectives a step makes for the gradient norm, if one a group."""
        return None

    def masters_match_weights(self) -> bool:
        """Whether its master copies, if it has any, should at this moment round to the model's weights."""
        return True

    @functools.cached_property
    def params(self) -> list[OptimizerParam]:
        return list(self._find_params())

    @property
    def class_name(self) -> str:
        return type(self.inner).__name__

    @property
    def group_owner(self) -> Any:
        """The torch optimizer that the user built, whose groups these are."""
        return self.inner

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.inner.param_groups

    def delegate(self, group_index: int) -> torch.optim.Optimizer:
        """The optimizer whose class and defaults say how the group is stepped."""
        return self.inner

    def makes_whole(self, group_index: int) -> bool:
        """Whether it brings the group's tensors together before they are stepped."""
        return False

    def for_state(self, held: OptimizerParam) -> OptimizerParam:
        """The parameter as its state is laid out. If it is made whole, `stepped` only has the whole one's shape."""
        return held

    def set_whole_state(self, held: OptimizerParam, state: dict[str, Any], has_stepped: bool) -> None:
        """Only for a parameter that it makes whole. `state` is empty on all ranks but the owner."""
        raise NotImplementedError

    def state_of(self, held: OptimizerParam) -> dict[str, Any]:
        """Empty if there is none yet. Asking does not create any."""
        return self.inner.state.get(held.stepped, {})

    def group_title(self, group_index: int) -> str:
        """Its id in the plan, or a `name` that the script has given it alone, or else its position."""
        param_group = self.param_groups[group_index]
        name = param_group.get("name")
        is_named = isinstance(name, str) and self._groups_by_name[name] == 1
        return str(param_group.get("group_id", name if is_named else group_index))

    @functools.cached_property
    def _groups_by_name(self) -> Counter[str]:
        return Counter(str(param_group.get("name")) for param_group in self.param_groups)

    def options(self, group_index: int) -> dict[str, Any]:
        """A group's current options as plain data. Its members, and anything that is not data, are left out."""
        param_group = self.param_groups[group_index]
        options = {key: as_numbers(value) for key, value in param_group.items() if key not in MEMBER_KEYS}
        return {key: value for key, value in options.items() if _is_plain(value)}


def as_numbers(value: Any) -> Any:
    """For comparing: NumPy's values and tensors of one element become Python's, and lists become tuples."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item()
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(map(as_numbers, value)) if isinstance(value, list | tuple) else value


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, bool | int | float | str | None)
    )
