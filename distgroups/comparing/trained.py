"""A script's optimizers, and the model that they train together. Neither is kept alive."""

from __future__ import annotations

import weakref

from torch import nn
from torch.optim import Optimizer

from distgroups.backends.models.fsdp1 import allowing_flat_parameters
from distgroups.base.collector import gc_paused
from distgroups.comparing.settings import CannotCompareError
from distgroups.comparing.tensors import Tensors
from distgroups.watching.models import FoundModel, find_model


class Trained:
    def __init__(self) -> None:
        self._engines: weakref.WeakKeyDictionary[Optimizer, weakref.ref[nn.Module] | None] = weakref.WeakKeyDictionary()
        self._found: FoundModel | None = None

    def add(self, optimizer: Optimizer, engine: nn.Module | None = None) -> None:
        if engine is not None:
            self._engines[optimizer] = weakref.ref(engine)
        self._engines.setdefault(optimizer, None)

    def forget_model(self) -> None:
        self._found = None

    def optimizers(self) -> list[Optimizer]:
        """Beside an engine's, another is one that the engine has replaced, or is part of."""
        return [one for one in self._engines if self.has_engine(one)] or list(self._engines)

    def has_engine(self, optimizer: Optimizer) -> bool:
        return self._engine_of(optimizer) is not None

    def tensors(self, optimizer: Optimizer | None = None) -> Tensors | None:
        """As that optimizer steps them, or as all do. None while there is no model."""
        model = self._model()
        if model is None:
            return None
        if optimizer is not None and optimizer not in self.optimizers():
            raise CannotCompareError("An optimizer steps beside a DeepSpeed engine. Compare the job without it.")
        with gc_paused():
            return Tensors(model, self.optimizers(), optimizer)

    def _engine_of(self, optimizer: Optimizer) -> nn.Module | None:
        reference = self._engines.get(optimizer)
        return None if reference is None else reference()

    def _model(self) -> nn.Module | None:
        optimizers = self.optimizers()
        engines = [engine for engine in map(self._engine_of, optimizers) if engine is not None]
        if len(engines) > 1:
            raise CannotCompareError("The job trains with several DeepSpeed engines. Compare it with one at a time.")
        if engines or not optimizers:
            return next(iter(engines), None)
        params = [param for one in optimizers for param_group in one.param_groups for param in param_group["params"]]
        if self._found is None or not self._found.is_current(params) or self._found.module() is None:
            with allowing_flat_parameters(), gc_paused():
                self._found = find_model(params, engine=None)
        return self._found.module()
