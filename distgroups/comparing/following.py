"""Make a run take each step from the weights, and at the rates, that another run had. Neither can then drift."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from distgroups.base.text import name_list
from distgroups.comparing import record_file
from distgroups.comparing.record import Step
from distgroups.comparing.settings import CannotCompareError, RunFolder
from distgroups.comparing.tensors import Slot, Tensors
from distgroups.comparing.weights import LeftWeights, leave_weights
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.pieces import has_own_memory


def leave_buffers(folder: RunFolder, tensors: Tensors, ranks: Ranks) -> None:
    """Those that a checkpoint would have. The others are each run's to work out, and are compared."""
    leave_weights(_buffers_folder(folder), tensors.buffers(only_persistent=True), ranks)


def leave_parameters(folder: RunFolder, number: int, tensors: Tensors, ranks: Ranks) -> None:
    leave_weights(folder.weights / str(number), tensors.weights(_handed_over(tensors, number)), ranks)


class Follower:
    def __init__(self, leader: RunFolder) -> None:
        self._leader = leader
        self._record = record_file.read(leader.record)
        self._rates: dict[int, float] = {}  # the leader's, by the id of a group of this run
        self._own_rates: list[tuple[dict[str, Any], Any]] = []  # while they are replaced

    def take_weights(self, number: int, tensors: Tensors, ranks: Ranks) -> None:
        """Collective under ZeRO-3."""
        left = LeftWeights(self._leader.weights / str(number))
        tensors.live.free_gathered()
        pieces = [
            (slot.name, piece)
            for slot in _handed_over(tensors, number)
            for piece in (tensors.computed_with(slot), tensors.master(slot))
            if piece is not None and has_own_memory(piece.data)
        ]
        missing = dict.fromkeys(name for name, piece in pieces if not left.has(name, piece))
        if missing:
            raise CannotCompareError(
                f"The job has no one whole tensor of the name and size of {name_list(missing, 3)}, so the two runs "
                "cannot be given one start. Both must build the same model, with no parts placed on ranks by hand."
            )
        with torch.no_grad():
            for name, piece in pieces:
                left.copy_into(name, piece)
            if number == 1:
                buffers = LeftWeights(_buffers_folder(self._leader))
                for name, piece in tensors.buffers(only_persistent=True):
                    if buffers.has(name, piece):
                        buffers.copy_into(name, piece)
        tensors.live.gather_again(frozenset(ranks.members))

    def choose_rates(self, step: Step, tensors: Tensors) -> None:
        """A group takes the leader's rate if that is one for all of its tensors."""
        leaders = self._record.steps[step.number - 1].tensors
        rates_by_group: dict[int, set[Any]] = {}
        for slot in tensors.stepped_slots():
            rate = leaders[slot.name].options.get("lr") if slot.name in leaders else None
            rates_by_group.setdefault(id(tensors.group_of(slot)), set()).add(rate)
        self._rates = {
            group: rate for group, (rate, *others) in rates_by_group.items() if isinstance(rate, float) and not others
        }
        for slot in tensors.stepped_slots():
            step.tensor(slot.name).applied_lr = self._rates.get(id(tensors.group_of(slot)))

    def apply_rates(self, optimizer: Optimizer) -> None:
        self._own_rates = [(group, group["lr"]) for group in optimizer.param_groups if id(group) in self._rates]
        for group, own in self._own_rates:
            rate = self._rates[id(group)]
            group["lr"] = torch.full_like(own, rate) if isinstance(own, torch.Tensor) else rate

    def restore_rates(self) -> None:
        """A scheduler may work out the next rate from this one."""
        for group, own in self._own_rates:
            group["lr"] = own
        self._own_rates = []


def _handed_over(tensors: Tensors, number: int) -> Iterable[Slot]:
    return [slot for slot in tensors.slots if number == 1 or slot.param.requires_grad]


def _buffers_folder(folder: RunFolder) -> Path:
    return folder.weights / "buffers"
