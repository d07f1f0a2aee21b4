"""The loss scales and step counts that DeepSpeed and accelerate keep outside the optimizer's state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from distgroups.backends.optimizers import as_list
from distgroups.backends.upstream import imported_class, reads

_ENGINE_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCALER_COUNTERS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class EngineCounters:
    """DeepSpeed's step counts and fp16 loss scale, which only its own checkpoints hold."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def state_dict(self) -> dict[str, float]:
        return {name: getattr(owner, name) for name, owner in self._owners().items()}

    def load_state_dict(self, counters: Mapping[str, float]) -> None:
        for name, owner in self._owners().items():
            if name in counters:
                setattr(owner, name, counters[name])

    @reads("deepspeed")
    def _owners(self) -> dict[str, Any]:
        engine = self._engine
        owners = dict.fromkeys(_ENGINE_COUNTERS, engine)
        if engine.fp16_enabled() and engine.dynamic_loss_scale():
            optimizer = engine.optimizer
            scaler = getattr(optimizer, "loss_scaler", None) or getattr(optimizer, "loss_scale_config", optimizer)
            owners |= {name: scaler for name in _SCALER_COUNTERS if hasattr(scaler, name)}
        return owners


def loss_scales(model: Any, optimizer: Any) -> dict[str, Any]:
    """Objects with `state_dict` and `load_state_dict`, by names that checkpoints store."""
    found: dict[str, Any] = {}
    if isinstance(model, imported_class("deepspeed.runtime.engine", "DeepSpeedEngine")):
        found["DeepSpeed's counters"] = EngineCounters(model)
    for one in as_list(optimizer):
        if isinstance(one, imported_class("accelerate.optimizer", "AcceleratedOptimizer")) and one.scaler is not None:
            found["accelerate's loss scale"] = one.scaler
    return found
