"""From whatever the user passes as `optimizer` to the adapters of what really steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from distgroups.backends.models.plain import FABRIC
from distgroups.backends.optimizers.adapter import OptimizerAdapter
from distgroups.backends.optimizers.deepspeed import adapt_deepspeed_optimizer
from distgroups.backends.optimizers.plain import TorchOptimizer, contained_optimizers, is_optimizer
from distgroups.backends.optimizers.whole import Delegating, LabelPart, WholeTensorAdapter
from distgroups.backends.optimizers.zero_redundancy import adapt_zero_redundancy
from distgroups.backends.upstream import imported_class
from distgroups.base.errors import ConfigError

if TYPE_CHECKING:
    from distgroups.backends.models.live import LiveModel


def as_list(given: Any) -> list[Any]:
    """Users pass one optimizer or scheduler, a list or a dict of several, or None."""
    if given is None:
        return []
    if isinstance(given, Mapping):
        return list(given.values())
    return list(given) if isinstance(given, list | tuple) else [given]


def open_optimizers(live: LiveModel, optimizer: Any) -> list[OptimizerAdapter]:
    return [_open(live, one) for given in as_list(optimizer) for one in contained_optimizers(given) or [given]]


def open_master_keepers(live: LiveModel, given: Sequence[OptimizerAdapter]) -> list[OptimizerAdapter]:
    """The optimizers that keep master copies of the weights, or may: those given, or else the wrapper's own."""
    optimizers = list(given) or _own_optimizers(live)
    if not optimizers:
        params = [ref.tensor for ref in live.parameters.values()]
        for adapter in live.adapters:
            adapter.require_wrapper(live.root.module, params)
    return [one for one in optimizers if one.why_params_unknown() or any(held.has_master for held in one.params)]


def _open(live: LiveModel, optimizer: Any) -> OptimizerAdapter:
    optimizer = _without_framework_wrappers(optimizer)
    if isinstance(optimizer, LabelPart):
        return WholeTensorAdapter(open_as_backend_steps(live, optimizer.whole), optimizer)
    adapter = open_as_backend_steps(live, optimizer)
    return WholeTensorAdapter(adapter) if isinstance(adapter.inner, Delegating) else adapter


def open_as_backend_steps(live: LiveModel, optimizer: Any) -> OptimizerAdapter:
    """The adapter that knows which tensors the backend hands the optimizer, whatever that does with them."""
    deepspeed_adapter = adapt_deepspeed_optimizer(optimizer)
    inner = optimizer if deepspeed_adapter is None else deepspeed_adapter.inner
    for own in _own_optimizers(live):
        if own.inner is inner:  # the user may pass the wrapper's optimizer, or the one that it was made from
            return own
    if deepspeed_adapter is not None:
        return deepspeed_adapter
    if isinstance(optimizer, imported_class("torch.distributed.optim", "ZeroRedundancyOptimizer")):
        return adapt_zero_redundancy(optimizer, live)
    if is_optimizer(optimizer):
        return TorchOptimizer(optimizer, live)
    raise ConfigError(
        f"Expected an optimizer, got {type(optimizer).__name__}. It must be a torch.optim.Optimizer with param_groups."
    )


def _own_optimizers(live: LiveModel) -> list[OptimizerAdapter]:
    optimizers = (adapter.own_optimizer() for adapter in live.adapters)
    return [optimizer for optimizer in optimizers if optimizer is not None]


def _without_framework_wrappers(optimizer: Any) -> Any:
    wrappers = (
        imported_class("accelerate.optimizer", "AcceleratedOptimizer"),
        imported_class("lightning.pytorch.core.optimizer", "LightningOptimizer"),
        imported_class(FABRIC, "_FabricOptimizer"),
    )
    while isinstance(optimizer, wrappers):
        optimizer = optimizer.optimizer
    return optimizer
