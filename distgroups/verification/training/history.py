"""What is remembered about one optimizer. It holds no parameter, so that the script can still free its model."""

from __future__ import annotations

import weakref
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from distgroups.backends.hooks.routine import ZERO_RATE, Tally
from distgroups.base.call_sites import Line
from distgroups.verification.training.data_log import Epoch, Repeat, StepData
from distgroups.verification.training.gradient_use import STEPS_REMEMBERED, StepUse
from distgroups.verification.training.movement import Movement

FIRST_STEPS = 10  # each of them is looked at
STEPS_AT_ZERO = 5
STEPS_BEFORE_RATE = 10
ROUNDS_LEFT_BEHIND = 8
LONG_WAIT = 99  # rounds or passes without a step. A GAN's generator may rightly sit out many.
PASSES_WITHOUT_STEP = 10
SKIPS_UNSCALED = 5
SKIPS_SCALED = 50  # by then a loss scale has been halved to nothing


class BuiltGroup(NamedTuple):
    """A parameter group as the script built it."""

    lr: float | None
    weight_decay: float | None
    size: int
    matrices: int  # how many of its tensors then seemed to have two dimensions or more


@dataclass
class Clip:
    """The calls that one line has made to clip gradients, between two steps."""

    max_norm: float | None
    param_ids: set[int] = field(default_factory=set)
    reached_gradient: bool = False
    is_left_to_engine: bool = False


class Load(NamedTuple):
    """A state that was loaded into the optimizer."""

    rates: list[float | None]
    line: Line | None


@dataclass
class History:
    key: str  # the same on every rank that built this optimizer
    optimizer: weakref.ref[torch.optim.Optimizer]
    built_at: Line | None
    tally: Tally
    is_watched: bool = True  # otherwise its steps are only counted
    built: list[BuiltGroup] = field(default_factory=list)
    grew_late: bool = False  # it was given a group after its first step
    engine: weakref.ref[nn.Module] | None = None
    load: Load | None = None

    step: int = 0  # the number of its latest step, from 1
    at_step: Tally = field(init=False)  # as of its latest step, or of when it was built
    is_alone: bool = True  # no other optimizer stepped between its last two steps
    was_cleared: bool = False  # the script has called zero_grad on its gradients
    skipped_last_step: bool | torch.Tensor = False
    skips_in_a_row: int = 0  # for gradients that are not finite. A loss scaler's step counts until it is taken.
    # Whether a fused optimizer has skipped each of its latest steps by itself. Only a look waits for their device.
    fused_skips: deque[torch.Tensor] = field(default_factory=lambda: deque(maxlen=SKIPS_SCALED))
    has_had_rate: bool = False
    steps_at_zero_rate: int = 0  # since it had a rate
    steps_before_rate: int = 0  # that were not skipped

    uses: deque[StepUse] = field(default_factory=lambda: deque(maxlen=STEPS_REMEMBERED))
    clips: deque[dict[Line | None, Clip]] = field(default_factory=lambda: deque(maxlen=2))
    data: list[StepData] = field(default_factory=list)  # of the first steps
    epochs: deque[Epoch] = field(default_factory=lambda: deque(maxlen=16))
    repeat: Repeat | None = None
    movement: Movement = field(default_factory=Movement)
    looks_at_clock: Counter[int] = field(default_factory=Counter)  # only the latest, for the `Clock`
    wants_look: bool = False  # at its next step, whether or not one is due

    def __post_init__(self) -> None:
        self.at_step = replace(self.tally)

    @property
    def passes_since_step(self) -> int:
        return self.tally.passes - self.at_step.passes

    @property
    def rounds_since_step(self) -> int:
        return self.tally.rounds - self.at_step.rounds

    def count_step(self) -> bool:
        """Returns whether the step begins a round."""
        tally, at_step = self.tally, self.at_step
        begins_round = at_step.rounds == tally.rounds
        self.is_alone = at_step.steps == tally.steps
        self.step += 1
        at_step.steps = tally.steps = tally.steps + 1
        at_step.rounds = tally.rounds = tally.rounds + begins_round
        return begins_round

    def add_unheard_steps(self, steps: int, passes_at_latest: int) -> None:
        self.step += steps
        self.skips_in_a_row = 0
        self.skipped_last_step = self.fused_skips[-1] if self.fused_skips else False
        self.tally.steps += steps
        self.at_step = replace(self.tally, passes=passes_at_latest)

    def live_engine(self) -> nn.Module | None:
        return None if self.engine is None else self.engine()

    def params(self) -> list[torch.Tensor]:
        """Those whose `.grad` it steps on."""
        engine = self.live_engine()
        if engine is not None:
            return list(engine.parameters())
        optimizer = self.optimizer()
        return [] if optimizer is None else [param for one in optimizer.param_groups for param in one["params"]]

    def note_rates(self, optimizer: torch.optim.Optimizer) -> None:
        """A rate that has stayed at 0 for long enough asks for a look."""
        for param_group in optimizer.param_groups:
            rate = host_number(param_group.get("lr"))
            if rate is None or not abs(rate) < ZERO_RATE:
                self.has_had_rate = True
                self.steps_at_zero_rate = 0
                return
        if self.has_had_rate:
            self.steps_at_zero_rate += 1
            self.wants_look |= self.steps_at_zero_rate == STEPS_AT_ZERO
        else:
            self.steps_before_rate += self.skipped_last_step is False
            self.wants_look |= self.steps_before_rate == STEPS_BEFORE_RATE

    @property
    def is_uneventful(self) -> bool:
        """Whether its next steps need only be counted, as long as they have a rate."""
        has_rate = self.has_had_rate and not self.steps_at_zero_rate
        is_under_suspicion = self.wants_look or self.movement.needs_glance or self.skipped_last_step is True
        return has_rate and not is_under_suspicion

    @property
    def has_only_fused_skips(self) -> bool:
        """In its latest `SKIPS_SCALED` steps."""
        return len(self.fused_skips) == SKIPS_SCALED and bool(torch.stack(list(self.fused_skips)).ne(0).all())

    def end_step(self, was_skipped: bool | torch.Tensor) -> None:
        """Steps that have been skipped for long enough ask for a look."""
        self.at_step.passes = self.tally.passes
        self.skipped_last_step = was_skipped
        if isinstance(was_skipped, torch.Tensor):
            self.fused_skips.append(was_skipped)
        else:
            self.fused_skips.clear()
        self.skips_in_a_row = self.skips_in_a_row + 1 if was_skipped is True else 0
        self.wants_look |= self.skips_in_a_row in (SKIPS_UNSCALED, SKIPS_SCALED)


def describe_group(param_group: dict[str, Any]) -> BuiltGroup:
    params = param_group["params"]
    return BuiltGroup(
        lr=host_number(param_group.get("initial_lr", param_group.get("lr"))),
        weight_decay=host_number(param_group.get("weight_decay")),
        size=len(params),
        matrices=sum(param.ndim >= 2 for param in params),
    )


def current_rates(optimizer: torch.optim.Optimizer) -> list[float | None]:
    return [host_number(param_group.get("lr")) for param_group in optimizer.param_groups]


def host_number(value: Any) -> float | None:
    """None unless it can be read without waiting for a device."""
    if isinstance(value, (float, int)):
        return float(value)
    is_host_scalar = isinstance(value, torch.Tensor) and value.is_cpu and value.numel() == 1
    return float(value) if is_host_scalar else None
