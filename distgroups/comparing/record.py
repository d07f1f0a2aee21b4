"""What is kept of a run, to compare it with another. `totals` makes it of the ranks' parts."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from distgroups.catalog.entry import Entry
from distgroups.sharding.pieces import dtype_name
from distgroups.sharding.sketch import Magnitudes, Sketch

Precision = Literal["fp32", "tf32", "fp16", "bf16"]
Place = Literal["model", "data", "loss", "backward", "early clip", "clip", "step", "scheduler"]

# A step with more backward passes than this, over all ranks, keeps no sketch of them: any gradient would fit so many.
MAX_PASSES = 128


@dataclass(slots=True)
class Tensor:
    """What does not change about a parameter or a buffer."""

    shape: tuple[int, ...]
    dtype: str  # of the values that are sketched, which are the master weights where there are any
    role: str = "buffer"
    layer: int | None = None
    backward_order: int | None = None  # lower for a tensor that gets its gradient earlier
    optimizer: str | None = None  # the name of the class that steps it
    line: str | None = None  # of its module's forward, as file:number
    group: str | None = None  # its title in the optimizer

    @classmethod
    def of(cls, entry: Entry) -> Tensor:
        return cls(entry.shape, dtype_name(entry.dtype), entry.role, entry.layer)


@dataclass(slots=True)
class TensorStep:
    """One parameter in one step. What is None was not there, or could not be seen."""

    weight: Sketch | None = None  # before the step
    gradient: Sketch | None = None  # before clipping, without any loss scale
    clipped: Sketch | None = None  # as the optimizer used it, also where nothing clips
    update: Sketch | None = None  # the weight after the step, less the weight before
    magnitudes: Magnitudes | None = None  # of `gradient`
    options: dict[str, Any] = field(default_factory=dict)  # its group's, as the script set them
    applied_lr: float | None = None  # where the run was made to step at another rate than its script's
    # How far rounding alone moves them, if that was measured.
    gradient_noise: float | None = None
    update_noise: float | None = None


@dataclass
class Batch:
    """What one rank trained on in one backward pass."""

    rank: int
    micro_step: int
    samples: tuple[str, ...] = ()  # a fingerprint of each
    tokens: int | None = None  # how many targets the loss has, if the batch shows it
    gradient: Sketch | None = None  # of this pass alone, before ranks are reduced, summed over all tensors


@dataclass
class RandomState:
    """A generator that the step drew from, as it was before."""

    rank: int
    generator: str
    state: str  # a fingerprint


@dataclass
class Step:
    number: int  # from 1
    tensors: dict[str, TensorStep] = field(default_factory=dict)  # by canonical name
    buffers: dict[str, Sketch] = field(default_factory=dict)  # before the step's first forward pass
    batches: list[Batch] = field(default_factory=list)
    random: list[RandomState] = field(default_factory=list)
    is_skipped: bool = False  # a loss scaler found an overflow

    def tensor(self, name: str) -> TensorStep:
        """That tensor's entry, which is made if there is none."""
        return self.tensors.setdefault(name, TensorStep())


@dataclass
class Record:
    ranks: int = 1
    accumulation: int = 1
    precision: Precision = "fp32"  # the coarsest in which it computes or reduces
    tensors: dict[str, Tensor] = field(default_factory=dict)  # parameters and buffers, by canonical name
    steps: list[Step] = field(default_factory=list)
    lines: dict[Place, str] = field(default_factory=dict)  # where the script does each, as file:number
    # Why the loss may rightly depend on what shares a batch. Each is a clause, such as "bn1 is a BatchNorm2d".
    batch_dependence: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)  # each says why, and what to do
    unseen: list[str] = field(default_factory=list)  # what a pass does not cover, such as "dropout, which was off"
    follows: bool = False  # it was given another run's weights at each step
    model: str = ""  # the name of its class
    backends: tuple[str, ...] = ()  # that hold its parameters
    versions: dict[str, str] = field(default_factory=dict)  # of the libraries that the script loaded
