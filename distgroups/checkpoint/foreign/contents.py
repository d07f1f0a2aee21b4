"""What a reader finds in another tool's checkpoint, under the names that it has there."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from distgroups.backends.models.plain import WRAPPER_SEGMENTS
from distgroups.base.errors import CheckpointError, DistgroupsError
from distgroups.base.text import listing
from distgroups.catalog import Catalog
from distgroups.checkpoint.format import values
from distgroups.checkpoint.stored.tensors import StoredTensor

ENGINE_COUNTERS = "deepspeed"  # the key in a save's `extra` of DeepSpeed's step counts and loss scale
_MAX_NUMBERS = 16  # in a tensor that counts as plain data


class Request(NamedTuple):
    """What the caller says about a source."""

    model: nn.Module | None = None  # for state that has no names. It may be on the meta device.
    catalog: Catalog | None = None  # that model's, if it has been wrapped since
    members: Sequence[Sequence[str]] = ()  # the names in each group, if the caller knows them
    key: str | None = None  # which of several models
    with_optimizer: bool = True
    optimizer_keys: Sequence[str] = ()  # which of several optimizers and schedulers are that model's
    groups: Sequence[str] = ()  # for each group without names, patterns for its members in order, with commas between
    optimizer_class: str | None = None
    scheduler_steps: int | None = None  # in place of the source's count

    def refuse_key(self, title: str) -> None:
        """For a source of one model. Whoever asks for another must not be given that one."""
        if self.key not in (None, "0"):
            raise CheckpointError(f"{title} holds one model, and none called {self.key!r}. Leave out --key.")


class Member(NamedTuple):
    """One parameter in an optimizer."""

    state: dict[str, Any]
    master: StoredTensor | None = None  # what was stepped in its place


class Group(NamedTuple):
    options: Mapping[str, Any]  # the group as the file has it
    members: dict[str, Member]


@dataclass
class Contents:
    kind: str  # for messages
    weights: dict[str, Any] = field(default_factory=dict)  # a state dict, with a `StoredTensor` for each tensor
    groups: list[Group] = field(default_factory=list)
    scheduler_steps: list[int] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    lacks_frozen: bool = False  # whether it says that frozen parameters were left out

    def add_scheduler(self, title: str, state: Any) -> None:
        """What a metric has done to a schedule cannot be told from a step count."""
        steps = scheduler_steps(state)
        if steps is None or "best" in state:
            self.left_out.append(title)
        else:
            self.scheduler_steps.append(steps)

    def add_extra(self, found: Mapping[Any, Any]) -> None:
        data = storable(found)
        self.extra.update({str(key): value for key, value in data.items()})
        self.left_out += [str(key) for key in found if key not in data]


def choose_parts(
    optimizers: Sequence[str], schedulers: Sequence[str], rivals: Sequence[str], keys: Sequence[str], title: str
) -> set[str]:
    """The optimizers and schedulers that are the model's. `rivals` are the other models that they may belong to."""
    parts = [*optimizers, *schedulers]
    if not set(keys) <= set(parts):
        raise CheckpointError(f"For --optimizer-key, {title} has only: {quoted(parts) or 'none'}.")
    if keys:
        takes_all = set(keys) == set(optimizers)
        return {*keys, *(schedulers if takes_all else ())}
    if optimizers and rivals:
        raise CheckpointError(
            f"{title} does not say which of {quoted(parts)} are this model's, and not those of {quoted(rivals)}. "
            "Name each of this model's with --optimizer-key, or pass --no-optimizer."
        )
    return set(parts)


def quoted(keys: Iterable[str]) -> str:
    """The choices for a flag."""
    return listing([repr(key) for key in keys], 20)


def without_wrappers(name: str) -> str:
    """Only the segments that can be nothing but a wrapper's. `module` may be the user's own, and a load sees to it."""
    return ".".join(segment for segment in name.split(".") if segment == "module" or segment not in WRAPPER_SEGMENTS)


def scheduler_steps(state: Any) -> int | None:
    """The count in a scheduler's state dict, if it is one. A `ChainedScheduler` leaves it to those that it chains."""
    if not isinstance(state, Mapping):
        return None
    count = state.get("last_epoch", state.get("last_batch_iteration"))
    if isinstance(count, int):
        return count
    chained = state.get("_schedulers")
    return scheduler_steps(chained[0]) if isinstance(chained, list) and chained else None


def storable(found: Mapping[Any, Any]) -> dict[Any, Any]:
    """The values that a manifest can hold. Small tensors become numbers."""
    data = {}
    for key, value in found.items():
        with contextlib.suppress(values.UnstorableError):
            with_numbers = with_tensors_read(value, _as_numbers)
            values.encode(with_numbers)
            data[key] = with_numbers
    return data


def with_tensors_read(value: Any, read: Callable[[StoredTensor], Any] = StoredTensor.read) -> Any:
    if isinstance(value, StoredTensor):
        return read(value)
    if isinstance(value, dict):
        return type(value)({key: with_tensors_read(item, read) for key, item in value.items()})
    return type(value)(with_tensors_read(item, read) for item in value) if type(value) in (list, tuple) else value


def _as_numbers(tensor: StoredTensor) -> Any:
    if tensor.spec.numel > _MAX_NUMBERS:
        raise values.UnstorableError("it is a large tensor")
    return tensor.read().tolist()


@contextlib.contextmanager
def expecting(what: str, title: str) -> Iterator[None]:
    """A file may hold any structure at all, and reading another than the expected one fails in these ways."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        if isinstance(error, DistgroupsError):
            raise
        raise CheckpointError(f"{title} does not hold {what} in a form that is known ({error!r}).") from error
