"""Remember ties as they are made, so that one which torch later breaks is still known to have been meant."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.backends.models.live import LiveModel
from distgroups.base import call_sites

_ASSIGNING = ("__setattr__", "register_parameter")


class _Slot(NamedTuple):
    """Where a parameter is registered. Tensors cannot be held weakly: torch refuses to swap one that is."""

    module: weakref.ref[nn.Module]
    attribute: str

    @property
    def key(self) -> tuple[int, str]:
        return id(self.module()), self.attribute

    def holds(self, param: torch.Tensor) -> bool:
        module = self.module()
        return module is not None and module._parameters.get(self.attribute) is param


class TieLog:
    def __init__(self) -> None:
        self._first_slots: dict[int, _Slot] = {}  # by parameter id
        self._ties: dict[tuple[int, str], list[_Slot]] = {}  # by the key of each of its slots

    def listen(self, hooks: QuietHooks) -> None:
        handle = nn.modules.module.register_module_parameter_registration_hook(hooks.quiet(self._on_registration))
        hooks.patches.on_undo(handle.remove)

    def add_existing(self, module: nn.Module) -> None:
        for attribute, param in vars(module).get("_parameters", {}).items():
            if param is not None:
                self._add(_Slot(weakref.ref(module), attribute), param)

    def ties_in(self, live: LiveModel) -> Iterator[list[str]]:
        """The names of each tie, whole or broken."""
        names = {(id(ref.module), ref.attribute): name for name, ref in reversed(live.parameters.items())}
        for tie in {id(tie): tie for tie in self._ties.values()}.values():
            tied_names = [names[slot.key] for slot in tie if slot.key in names]
            if len(tied_names) > 1:
                yield tied_names

    def _on_registration(self, module: nn.Module, attribute: str, param: torch.Tensor | None) -> None:
        slot = _Slot(weakref.ref(module), attribute)
        if slot.key in self._ties and not slot.holds(param) and not _is_torchs_doing():  # type: ignore[arg-type]
            tie = self._ties.pop(slot.key)
            tie[:] = [other for other in tie if other.key != slot.key]
        if param is not None:
            self._add(slot, param)

    def _add(self, slot: _Slot, param: torch.Tensor) -> None:
        first = self._first_slots.get(id(param))
        if first is None or first.key == slot.key or not first.holds(param):
            self._first_slots[id(param)] = slot
            return
        tie = self._ties.get(first.key, [])
        if all(other.key != first.key for other in tie):  # there is none, or it is that of a module that is gone
            tie = [first]
        if all(other.key != slot.key for other in tie):
            tie.append(slot)
        self._ties[first.key] = self._ties[slot.key] = tie


def _is_torchs_doing() -> bool:
    """If anyone else assigns another parameter to a tied name, they mean to untie it."""
    for frame in call_sites.frames():
        package = call_sites.package_of(frame)
        if package != "distgroups" and frame.f_code.co_name not in _ASSIGNING:
            return package == "torch"
    return False
