"""A tensor on its owner: the user's optimizer for it alone, and the ordinary parameters that this steps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from distgroups.backends.optimizers.whole import EXTRA_FIELD, GROUP_FIELD, MATRICES_FIELD, SHARED_FIELD
from distgroups.base.errors import CheckpointError
from distgroups.optim.makers import Factory, checked_optimizer, options_of
from distgroups.planning.matrices import is_fused, matrices_of

State = dict[str, Any]
_ABSENT: Any = object()


class OwnedTensor:
    """With an optimizer for each tensor, whatever that counts or keeps belongs to the tensor, whoever owns it.

    Between steps the parameters have no memory. They get the same storage back, so views of them stay good.
    """

    def __init__(self, name: str, make: Factory, planned: Mapping[str, Any]) -> None:
        self._name = name
        self._make = make
        self._planned = planned  # the group's options before the optimizer's defaults were filled in
        self._memory: list[torch.Tensor] = []
        self._params: list[nn.Parameter] = []
        self._optimizer: torch.optim.Optimizer | None = None
        self._options_given: dict[str, Any] = {}
        self._state_returned: State | None = None

    def step(
        self, weight: torch.Tensor, gradient: torch.Tensor | None, options: Mapping[str, Any], state: State
    ) -> State:
        """Update `weight`, and return the new state. `options` are those that the group has now."""
        matrices = matrices_of(self._name, weight, self._planned)
        optimizer = self._optimizer
        if optimizer is None or state is not self._state_returned:  # the state has been loaded or cleared
            optimizer = self._optimizer = self._start(matrices, options, state)
        else:
            self._fill(matrices)
            self._pass_on(options, optimizer)
        if gradient is not None:
            for param, part in zip(self._params, matrices_of(self._name, gradient, self._planned), strict=True):
                param.grad = part.contiguous()
        optimizer.step()
        self._empty_into(matrices)
        self._state_returned = self._state_in(optimizer)
        return self._state_returned

    def _start(self, matrices: list[torch.Tensor], options: Mapping[str, Any], state: State) -> torch.optim.Optimizer:
        """The parameters have their values by now, for a constructor that copies them."""
        self._memory = [matrix.clone(memory_format=torch.contiguous_format) for matrix in matrices]
        self._params = [nn.Parameter(memory) for memory in self._memory]
        param_group = {**self._planned, "params": list(self._params), "param_names": [self._name] * len(matrices)}
        optimizer = checked_optimizer(self._make, [param_group])
        self._options_given = {}
        self._pass_on(options, optimizer)
        fields = dict(state)
        if EXTRA_FIELD in fields:
            optimizer.load_state_dict(optimizer.state_dict() | fields.pop(EXTRA_FIELD))
            optimizer.param_groups[0].update(options)  # torch has put copies in their place
        optimizer.state.update(fields.pop(SHARED_FIELD, {}))
        optimizer.param_groups[0].update(fields.pop(GROUP_FIELD, {}))
        if fields:
            states = fields.get(MATRICES_FIELD, [fields])
            if len(states) != len(matrices):
                raise CheckpointError(f"{self._name} has state for {len(states)} matrices, and is {len(matrices)}.")
            optimizer.state.update(zip(self._params, states, strict=True))
        return optimizer

    def _pass_on(self, options: Mapping[str, Any], optimizer: torch.optim.Optimizer) -> None:
        """Only what a scheduler or the user has set since, so that the optimizer's own changes to its group stay."""
        for option, value in options.items():
            if self._options_given.get(option, _ABSENT) is not value:
                optimizer.param_groups[0][option] = self._options_given[option] = value

    def _fill(self, matrices: list[torch.Tensor]) -> None:
        for memory, matrix in zip(self._memory, matrices, strict=True):
            memory.untyped_storage().resize_(memory.nbytes)
            memory.copy_(matrix)

    def _empty_into(self, matrices: list[torch.Tensor]) -> None:
        for param, memory, matrix in zip(self._params, self._memory, matrices, strict=True):
            matrix.copy_(param)
            param.grad = None
            param.data = memory  # some optimizers assign another tensor
            memory.untyped_storage().resize_(0)

    def _state_in(self, optimizer: torch.optim.Optimizer) -> State:
        states = [optimizer.state.get(param, {}) for param in self._params]
        state = {MATRICES_FIELD: states} if is_fused(self._planned) and any(states) else dict(states[0])
        options = options_of(optimizer.param_groups[0])
        own = {key: value for key, value in options.items() if self._options_given.get(key, _ABSENT) is not value}
        shared = {key: value for key, value in optimizer.state.items() if isinstance(key, str)}
        beside = {GROUP_FIELD: own, SHARED_FIELD: shared, EXTRA_FIELD: _extra_state(optimizer)}
        return state | {field: values for field, values in beside.items() if values}


def _extra_state(optimizer: torch.optim.Optimizer) -> State:
    if type(optimizer).state_dict is torch.optim.Optimizer.state_dict:
        return {}
    return {key: value for key, value in optimizer.state_dict().items() if key not in ("state", "param_groups")}
