"""What we read of torch's internals, besides its wrappers and optimizers."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.constants import default_pg_timeout
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from distgroups.backends.libraries.torchao_internals import unwrapped
from distgroups.backends.upstream import imported_class, reads
from distgroups.base.errors import BackendError
from distgroups.base.patches import PROCESS_WIDE, Patches
from distgroups.ranks.collectives import Ranks

# What can be told of a DTensor, or of a module that FSDP2 has sharded, without the model around it.


def is_dtensor(tensor: Any) -> bool:
    return isinstance(tensor, imported_class("torch.distributed.tensor", "DTensor"))


def local_tensor(tensor: Any) -> torch.Tensor:
    """What this rank stores of a DTensor, whatever its placements. Of any other tensor, all of it."""
    return unwrapped(tensor._local_tensor if is_dtensor(tensor) else tensor)


def is_sharded_unlike(value: Any, param: torch.Tensor) -> bool:
    """Whether `value` is a DTensor that is sharded in another way than `param`, as a Partial one is."""
    if not is_dtensor(value) or value._spec is getattr(param, "_spec", None):
        return False
    return value.placements != getattr(param, "placements", None)


def unsharded_class(cls: type) -> type:
    """The class of a module before `fully_shard` gave it a made-up subclass."""
    fsdp_module = imported_class("torch.distributed.fsdp", "FSDPModule")
    while len(cls.__bases__) == 2 and issubclass(cls.__bases__[0], fsdp_module):
        cls = cls.__bases__[1]
    return cls


# torch shows the parts of a sparse tensor publicly only once it is coalesced.


def indices_and_values(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Those of a COO tensor as they are, even where entries share an index."""
    return tensor._indices(), tensor._values()


# What other libraries write on a parameter, and what torch needs to know of a Parameter subclass.


# unit-scaling's, S4's and Mamba's attributes on a tensor.
_TAG_ATTRIBUTES = frozenset({"mup_type", "mup_scaling_depth", "_optim", "_no_weight_decay"})


def attribute_tags(tensor: torch.Tensor) -> dict[str, Any]:
    return {key: value for key, value in tensor.__dict__.items() if key in _TAG_ATTRIBUTES}


@reads("torch")
def allow_foreach_kernels(cls: type) -> None:
    """torch picks its foreach kernels by exact type, so a Parameter subclass would silently get the slow loop."""
    for module_name in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        supported = importlib.import_module(module_name)._foreach_supported_types
        if cls not in supported:
            PROCESS_WIDE.append(supported, cls)


# A model for tensors that an optimizer steps and no module holds, such as master weights that are kept by hand.


class LooseTensors(nn.Module):
    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__()
        # `register_parameter` would refuse a tensor that is no Parameter.
        self._parameters.update({f"tensor_{number}": one for number, one in enumerate(tensors)})  # type: ignore[misc]


# The ranks of a public call, with what only the process group's backend can tell about them.


def open_ranks(operation: str, process_group: dist.ProcessGroup | None, timeout: float | None) -> Ranks:
    """Without a `timeout`, the ranks wait for each other as long as the process group's own collectives do."""
    default_timeout = default_pg_timeout.total_seconds()
    if dist.is_initialized() and dist.get_rank(process_group) >= 0:
        _require_store(operation, process_group)
        default_timeout = _timeout_of(process_group or dist.group.WORLD)
    return Ranks(operation, process_group, default_timeout if timeout is None else timeout)


def collectives_so_far(process_group: Any) -> int | None:
    """As its default backend counts them. None if that does not, as "nccl-lazy", or if a release drops the method.

    "nccl" counts collectives alone, in its old form and in that of torch 2.15. gloo also counts what a rank sends and
    receives. From any other backend, a count of 0 may mean that it never counts.
    """
    try:
        count = process_group._get_sequence_number_for_group()
    except (AttributeError, RuntimeError):
        return None
    return count if count > 0 or dist.get_backend(process_group) in ("gloo", "nccl") else None


def has_several_backends(process_group: Any) -> bool:
    """As one of "cpu:gloo,cuda:nccl" has."""
    return len({entry.partition(":")[2] for entry in dist.get_backend_config(process_group).split(",")}) > 1


def _require_store(operation: str, process_group: dist.ProcessGroup | None) -> None:
    # Other process groups get their store from the default one.
    if dist.get_backend() == dist.Backend.MPI and dist.get_world_size(process_group) > 1:
        raise BackendError(
            f"distgroups.{operation} talks through the process group's store, and torch's MPI backend has none. "
            'Call init_process_group with "nccl" or "gloo". mpirun can still start the ranks.'
        )


@reads("torch")
def _timeout_of(process_group: Any) -> float:
    """The longest of its backends' timeouts. A backend from outside torch need not show one."""
    backends = [process_group._get_backend(device) for device in process_group._device_types]
    options = [getattr(backend, "options", None) for backend in backends]
    timeouts = [one._timeout for one in options if one is not None]
    return max(timeouts, default=default_pg_timeout).total_seconds()


# Run another library's code, and stop it before it reaches other ranks.


class CollectiveCalled(Exception):
    pass


class NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in operator.namespace:
            raise CollectiveCalled(str(operator))
        return operator(*args, **(kwargs or {}))


# The moment at which a data loader makes its iterator: it starts its workers, and takes up its saved state.


_MODULE = "torchdata.stateful_dataloader"
# One wrapper serves all callers. A process may resume hundreds of times, and so many would exhaust the stack.
_RESUME_PATCHES = Patches()
_RESUME_CONTEXTS: list[Callable[[], contextlib.AbstractContextManager[None]]] = []


@reads("torchdata")
def around_resumed_iterators(patches: Patches, context: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """Until `patches` are undone, any such loader makes an iterator from saved state inside `context()`."""
    if _MODULE not in sys.modules:
        return
    if not _RESUME_CONTEXTS:
        _RESUME_PATCHES.wrap(imported_class(_MODULE, "StatefulDataLoader"), "_get_iterator", _get_resumed_iterator)
    _RESUME_CONTEXTS.append(context)

    def undo() -> None:
        _RESUME_CONTEXTS.remove(context)
        if not _RESUME_CONTEXTS:
            _RESUME_PATCHES.undo()

    patches.on_undo(undo)


@reads("torchdata")
def _get_resumed_iterator(original: Callable[[Any], Any], loader: Any) -> Any:
    with contextlib.ExitStack() as entered:
        if loader.next_iter_state is not None:
            for context in _RESUME_CONTEXTS:
                entered.enter_context(context())
        return original(loader)


def in_new_workers(patches: Patches, prepare: Callable[[], None]) -> None:
    """Until `patches` are undone, each worker that a loader starts calls `prepare`, which must be picklable."""

    def get_iterator(original: Callable[[Any], Any], loader: Any) -> Any:
        its_own = loader.worker_init_fn
        loader.worker_init_fn = functools.partial(_start_worker, prepare, its_own)
        try:
            return original(loader)
        finally:
            loader.worker_init_fn = its_own

    patches.wrap(DataLoader, "_get_iterator", get_iterator)
    if _MODULE in sys.modules:
        patches.wrap(imported_class(_MODULE, "StatefulDataLoader"), "_get_iterator", get_iterator)


def _start_worker(prepare: Callable[[], None], its_own: Callable[[int], None] | None, worker_id: int) -> None:
    prepare()
    if its_own is not None:
        its_own(worker_id)
