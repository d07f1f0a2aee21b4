"""Remember ties as they are made, so that one which torch later breaks is still known to have been meant."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.backends.hooks.training_events import Action
from distgroups.backends.models.live import LiveModel
from distgroups.base import call_sites
from distgroups.base.call_sites import Line, user_line

_ASSIGNING = ("__setattr__", "register_parameter")
_REPLACING = ("to_empty", "to", "load_state_dict")  # the methods of a module that may give it new parameters

SlotKey = tuple[int, str]  # a module's id, and an attribute


class _Slot(NamedTuple):
    """Where a parameter is registered. Tensors cannot be held weakly: torch refuses to swap one that is."""

    module: weakref.ref[nn.Module]
    attribute: str

    @property
    def key(self) -> SlotKey:
        return id(self.module()), self.attribute

    @property
    def param(self) -> torch.Tensor | None:
        module = self.module()
        return None if module is None else module._parameters.get(self.attribute)


@dataclass(eq=False)
class _Tie:
    slots: list[_Slot]
    broken_at: Line | None = None
    was_replaced: bool = False  # it was broken by one of `_REPLACING`, and so by no wrapper

    @property
    def is_whole(self) -> bool:
        return len({id(slot.param) for slot in self.slots}) == 1


class _Untying(NamedTuple):
    slot: _Slot
    line: Line | None


class TieLog:
    def __init__(self) -> None:
        self._first_slots: dict[int, _Slot] = {}  # by parameter id
        self._ties: dict[SlotKey, _Tie] = {}  # by each of its slots
        self._untyings: dict[SlotKey, _Untying] = {}
        self._whole_before_call: list[_Tie] = []
        self._repeats = Counter[SlotKey]()  # how often a slot has been given a parameter that it had had
        self._removers: list[Callable[[], None]] = []

    def listen(self, hooks: QuietHooks) -> None:
        handle = nn.modules.module.register_module_parameter_registration_hook(hooks.quiet(self._on_registration))
        hooks.patches.on_undo(handle.remove)
        self._removers = [handle.remove]
        for name in _REPLACING:
            self._removers.append(hooks.surround(nn.Module, name, self._before_replacing, self._after_replacing))

    def stop_if_busy(self, steps: int) -> None:
        """FSDP1 registers every parameter anew in each step. To hear that would cost each step time for each tensor."""
        if max(self._repeats.values(), default=0) >= steps:
            while self._removers:
                self._removers.pop()()
            self._ties.clear()

    def add_existing(self, module: nn.Module) -> None:
        for attribute, param in vars(module).get("_parameters", {}).items():
            if param is not None:
                self._add(_Slot(weakref.ref(module), attribute), param)

    def ties_in(self, live: LiveModel) -> Iterator[list[str]]:
        """The names of each tie, whole or broken."""
        names = _names_by_slot(live)
        for tie in dict.fromkeys(self._ties.values()):
            tied_names = [names[slot.key] for slot in tie.slots if slot.key in names]
            if len(tied_names) > 1:
                yield tied_names

    def replaced_names(self, live: LiveModel) -> frozenset[str]:
        """Those of the ties that were broken by replacing their parameters, whatever a wrapper has done since."""
        names = _names_by_slot(live)
        return frozenset(names[key] for key, tie in self._ties.items() if tie.was_replaced and key in names)

    def lines_in(self, live: LiveModel) -> dict[Action, Line]:
        """Where one of the model's ties was seen to come apart."""
        names = _names_by_slot(live)
        lines = {}
        for key, tie in self._ties.items():
            if key in names and tie.broken_at is not None and not tie.is_whole:
                lines[Action.BREAK_TIE] = tie.broken_at
        for slot, line in self._untyings.values():
            if slot.key in names and line is not None:
                lines[Action.UNTIE] = line
        return lines

    def _before_replacing(self, *args: Any, **kwargs: Any) -> None:
        self._whole_before_call = [tie for tie in self._ties.values() if tie.is_whole]

    def _after_replacing(self, *args: Any, **kwargs: Any) -> None:
        for tie in self._whole_before_call:
            if not tie.is_whole:
                tie.broken_at = user_line()
                tie.was_replaced = True

    def _on_registration(self, module: nn.Module, attribute: str, param: torch.Tensor | None) -> None:
        slot = _Slot(weakref.ref(module), attribute)
        tie = self._ties.get(slot.key)
        if tie is not None and slot.param is not param and any(one.key == slot.key for one in tie.slots):
            if not _is_torchs_doing():
                del self._ties[slot.key]
                tie.slots = [other for other in tie.slots if other.key != slot.key]
                self._untyings[slot.key] = _Untying(slot, user_line())
            elif tie.is_whole and tie.broken_at is None:
                tie.broken_at = user_line()
        if param is not None:
            self._add(slot, param)

    def _add(self, slot: _Slot, param: torch.Tensor) -> None:
        first = self._first_slots.get(id(param))
        if first is not None and first.key == slot.key:
            self._repeats[slot.key] += 1
            return
        if first is None or first.param is not param:
            self._first_slots[id(param)] = slot
            return
        tie = self._ties.get(first.key)
        if tie is None or all(other.key != first.key for other in tie.slots):  # it may be of a module that is gone
            tie = _Tie([first])
        if all(other.key != slot.key for other in tie.slots):
            tie.slots.append(slot)
        tie.broken_at = None
        tie.was_replaced = False
        for key in (first.key, slot.key):
            self._ties[key] = tie
            self._untyings.pop(key, None)


def _names_by_slot(live: LiveModel) -> dict[SlotKey, str]:
    return {(id(ref.module), ref.attribute): name for name, ref in reversed(live.parameters.items())}


def _is_torchs_doing() -> bool:
    """If anyone else assigns another parameter to a tied name, they mean to untie it."""
    for frame in call_sites.frames():
        package = call_sites.package_of(frame)
        if package != "distgroups" and frame.f_code.co_name not in _ASSIGNING:
            return package == "torch"
    return False
