"""All that a run keeps besides its model and optimizer: what `state=` names, loss scales and random state."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from distgroups.backends import LiveModel
from distgroups.backends.libraries.torch_internals import is_dtensor
from distgroups.backends.models.ddp_buckets import bucket_orders
from distgroups.backends.optimizers.loss_scales import loss_scales
from distgroups.base.errors import CheckpointError, ConfigError, warn
from distgroups.base.random_state import GeneratorState, RandomState
from distgroups.catalog import Catalog
from distgroups.checkpoint.format import values
from distgroups.checkpoint.format.run_manifest import OWN, SHARDED
from distgroups.checkpoint.state.job import Job
from distgroups.sharding.pieces import AnyRegion, Piece

RANDOM = "the random state"


class Kept(NamedTuple):
    """An object with `state_dict` and `load_state_dict`."""

    target: Any
    is_users: bool = False
    is_bound_to_ranks: bool = False  # its state means something else on another number of ranks, even if all agree


class OwnValue(NamedTuple):
    """Something that a rank stores for itself: an object's state, or its copy of a part of a model."""

    data: Any  # encoded
    tensors: dict[str, torch.Tensor]  # those that it refers to, by their keys in the rank's file
    region: AnyRegion | None = None  # for a piece of a weight or of its state
    on_device: Sequence[str] = ()  # the keys of the tensors that are on an accelerator


class RunObjects:
    """An object's name is what messages call it, and is stored."""

    def __init__(self, state: Mapping[str, Any] | None, model: nn.Module, optimizer: Any) -> None:
        if not isinstance(state, Mapping | None) or not all(isinstance(name, str) for name in state or ()):
            raise ConfigError(f'state maps names to objects, as in {{"loader": loader}}, not {state!r}.')
        self.device = LiveModel(model).accelerator_device() or _device_in_use()
        self.random = RandomState(self.device)
        self.models: dict[str, Job] = {}
        backends_own = bucket_orders(model) | loss_scales(model, optimizer)
        self.by_name = {name: Kept(target) for name, target in backends_own.items()}
        for name, given in (state or {}).items():
            self._add(name, given)
        self.by_name[RANDOM] = Kept(self.random, is_bound_to_ranks=True)  # last, since the others may draw from it

    def _add(self, name: str, given: Any) -> None:
        title = title_of(name)
        if isinstance(given, Kept):  # from an integration
            self.by_name[title] = given
        elif isinstance(given, nn.Module) and LiveModel(given).parameters and not _loads_itself(title, given):
            self.models[name] = Job(Catalog.of(given), given)
        elif isinstance(given, torch.Generator):
            self.by_name[title] = Kept(GeneratorState(given), is_users=True)
        elif isinstance(given, torch.optim.Optimizer):
            raise ConfigError(f"{title} is an optimizer. Pass it as optimizer=, which takes a list of several.")
        elif callable(getattr(given, "state_dict", None)) and callable(getattr(given, "load_state_dict", None)):
            is_data = isinstance(given, Iterable | torch.utils.data.Dataset)
            self.by_name[title] = Kept(given, is_users=True, is_bound_to_ranks=is_data)
            generator = getattr(given, "generator", None)
            if is_data and isinstance(generator, torch.Generator):  # a loader's state leaves it out
                self.by_name[f"{title}.generator"] = Kept(GeneratorState(generator), is_bound_to_ranks=True)
        else:
            raise ConfigError(
                f"{title} is a {type(given).__name__}, which lacks state_dict() or load_state_dict(). Wrap it in an "
                "object that has both. For a DataLoader, use torchdata's StatefulDataLoader."
            )

    @property
    def generators(self) -> list[torch.Generator]:
        return [kept.target.generator for kept in self.by_name.values() if isinstance(kept.target, GeneratorState)]

    def encode(self) -> tuple[dict[str, OwnValue], dict[str, torch.Tensor]]:
        """Each object's state, and the DTensors in all. The tensors are the live ones."""
        encoded, all_sharded = {}, {}
        for name, kept in self.by_name.items():
            state = kept.target.state_dict()
            sharded = sharded_tensors(name, state)
            encoded[name] = _encode(name, state, sharded)
            all_sharded.update(sharded)
        return encoded, all_sharded


def title_of(name: str) -> str:
    return f"state[{name!r}]"


def _loads_itself(title: str, module: nn.Module) -> bool:
    """Whether to go through the module's own `load_state_dict`, which may restore more than its tensors."""
    if not _is_users_method(module, "load_state_dict"):
        return False
    live = LiveModel(module)
    if all(live.shape(ref.tensor) == tuple(ref.tensor.shape) for ref in live.parameters.values()):
        return True
    if _is_users_method(module, "state_dict"):
        raise ConfigError(
            f"{title} is sharded by FSDP1 or ZeRO-3, so what its own state_dict() adds cannot be saved. Keep that in "
            "get_extra_state() instead, or pass the sharded module and an object with the rest under two names."
        )
    warn(
        f"{title} is sharded by FSDP1 or ZeRO-3, so it is kept as a model and its own load_state_dict is not called. "
        "Keep anything else that it needs in a buffer, or in get_extra_state."
    )
    return False


def _is_users_method(module: nn.Module, method: str) -> bool:
    library = getattr(getattr(type(module), method), "__module__", "").partition(".")[0]
    return library not in ("torch", "deepspeed")


def _device_in_use() -> torch.device | None:
    """For a model whose parameters are offloaded to the host."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None


def _encode(name: str, state: Any, sharded: Mapping[str, torch.Tensor]) -> OwnValue:
    tensors: dict[str, torch.Tensor] = {}
    try:
        value = values.encode(state, OWN + name, tensors, {id(tensor): key for key, tensor in sharded.items()})
    except values.UnstorableError as error:
        raise CheckpointError(
            f"The state_dict() of {name} cannot be stored without pickle: {error}. "
            "Return tensors, arrays, numbers, text and bytes, in lists, tuples and dicts."
        ) from error
    return OwnValue(value, tensors, on_device=[key for key in tensors if not tensors[key].is_cpu])


def sharded_tensors(name: str, state: Any) -> dict[str, torch.Tensor]:
    """The DTensors in an object's state, by key. Each is one tensor that all ranks share."""
    return dict(_find_sharded(SHARDED + name, state))


def _find_sharded(key: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        if is_dtensor(value):
            yield key, value
    elif isinstance(value, Mapping | list | tuple):
        for step, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _find_sharded(f"{key}[{step!r}]", inner)


def pieces_of(sharded: Mapping[str, torch.Tensor]) -> dict[str, Piece]:
    if not sharded:
        return {}
    live = LiveModel(nn.Module())  # a DTensor says itself how it is sharded
    return {key: live.piece(tensor) for key, tensor in sharded.items()}
