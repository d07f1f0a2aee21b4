"""Make a run take each step from the weights, and at the rates, that another run had. Neither can then drift."""

from __future__ import annotations

import math
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from distgroups.base.text import byte_size, name_list
from distgroups.comparing.record import Record
from distgroups.comparing.settings import CannotCompareError, RunFolder, read_json, write_json
from distgroups.comparing.tensors import NamedPieces, Slot, Tensors
from distgroups.comparing.weights import LeftWeights, leave_weights, sort_by_tensor
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.pieces import has_own_memory

_USABLE_SHARE = 0.9  # of a disk's free room. Other jobs may be writing there.


def leave_buffers(folder: RunFolder, tensors: Tensors, ranks: Ranks) -> None:
    """Those that a checkpoint would have. The others are each run's to work out, and are compared."""
    leave_weights(_buffers_folder(folder), tensors.buffers(only_persistent=True), ranks)


def require_room(folder: RunFolder, steps: int, tensors: Tensors) -> None:
    """For the weights of all steps. Other ranks may have begun to write those of the first."""
    first, each_later = (_whole_bytes(tensors, number) for number in (1, 2))
    needed = first + (steps - 1) * each_later
    free = shutil.disk_usage(folder.weights).free + sum(path.stat().st_size for path in folder.weights.glob("1/*.bin"))
    if needed <= _USABLE_SHARE * free:
        return
    remedies = ["put TMPDIR or --report on a larger disk", "use --record and --against-record, which keep no weights"]
    if first <= _USABLE_SHARE * free:
        remedies.insert(0, f"pass --steps {1 + int((_USABLE_SHARE * free - first) // each_later)}")
    raise CannotCompareError(
        f"The job's weights need {byte_size(needed)} of scratch, to be handed to the next run at each step, and "
        f"{folder.path.parent.parent} has {byte_size(free)} free. To compare, {', or '.join(remedies)}."
    )


def leave_parameters(folder: RunFolder, number: int, tensors: Tensors, ranks: Ranks) -> None:
    try:
        leave_weights(folder.weights / str(number), tensors.weights(_handed_over(tensors, number)), ranks)
    except OSError as error:
        shutil.rmtree(folder.weights, ignore_errors=True)  # on a full disk, this makes room for the reason
        raise CannotCompareError(
            f"The job's weights cannot be written to {folder.path.parent.parent}: {error.strerror}. "
            "Put TMPDIR or --report on another disk."
        ) from error


def prepare_for_followers(folder: RunFolder, record: Record) -> None:
    """After the run that has left its weights."""
    for weights in folder.weights.iterdir():
        sort_by_tensor(weights)
    for step in record.steps:
        rates = {name: tensor.options.get("lr") for name, tensor in step.tensors.items()}
        write_json(_rates_file(folder, step.number), rates)


class Follower:
    def __init__(self, leader: RunFolder) -> None:
        self._leader = leader
        self._rates: dict[int, float] = {}  # the leader's, by the id of a group of this run
        self._own_rates: list[tuple[dict[str, Any], Any]] = []  # while they are replaced

    def take_weights(self, number: int, tensors: Tensors, ranks: Ranks) -> None:
        """Collective under ZeRO-3."""
        left = LeftWeights(self._leader.weights / str(number))
        tensors.live.free_gathered()
        missing: dict[str, None] = {}
        with torch.no_grad():
            for name, piece in _written_to(tensors, number):
                if not left.copy_into(name, piece):
                    missing[name] = None
            if number == 1:
                buffers = LeftWeights(_buffers_folder(self._leader))
                for name, piece in tensors.buffers(only_persistent=True):
                    buffers.copy_into(name, piece)
        if missing:
            raise CannotCompareError(
                f"The job has no one whole tensor of the name and size of {name_list(missing, 3)}, so the two runs "
                "cannot be given one start. Both must build the same model, with no parts placed on ranks by hand."
            )
        tensors.live.gather_again(frozenset(ranks.members))

    def choose_rates(self, number: int, tensors: Tensors) -> Mapping[int, float]:
        """A group takes the leader's rate if that is one for all of its tensors. Returns them, by the group's id."""
        leaders_rates = read_json(_rates_file(self._leader, number))
        rates_by_group: dict[int, set[Any]] = {}
        for slot in tensors.stepped_slots():
            rates_by_group.setdefault(id(tensors.group_of(slot)), set()).add(leaders_rates.get(slot.name))
        self._rates = {
            group: rate for group, (rate, *others) in rates_by_group.items() if isinstance(rate, float) and not others
        }
        return self._rates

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


def _written_to(tensors: Tensors, number: int) -> NamedPieces:
    for slot in _handed_over(tensors, number):
        for piece in (tensors.computed_with(slot), tensors.master(slot)):
            if piece is not None and has_own_memory(piece.data):
                yield slot.name, piece


def _whole_bytes(tensors: Tensors, number: int) -> int:
    pieces = (piece for _, piece in tensors.weights(_handed_over(tensors, number)))
    return sum(math.prod(piece.region.frame) * piece.data.element_size() for piece in pieces)


def _rates_file(folder: RunFolder, number: int) -> Path:
    return folder.weights / str(number) / "rates.json"


def _buffers_folder(folder: RunFolder) -> Path:
    return folder.weights / "buffers"
