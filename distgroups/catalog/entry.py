"""What the catalog knows about one tensor."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch

KINDS = ("weight", "bias", "other")
COMPONENTS = ("input", "backbone", "output")


class FrozenDict(dict[str, Any]):
    """A dict that cannot change. Unlike a mapping proxy it pickles, hashes and is JSON."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("This mapping cannot be changed; copy it with dict().")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse  # type: ignore

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


def freeze(value: Any) -> Any:
    """An immutable value that survives JSON, or a TypeError."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return float(value)  # numpy's float64 is a subclass
    if isinstance(value, list | tuple):
        return tuple(map(freeze, value))
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return FrozenDict({key: freeze(item) for key, item in value.items()})
    raise TypeError(f"a {type(value).__name__} is not a number, text, bool, None, or a list or dict of those")


class Registration(NamedTuple):
    """A name under which a module has registered a parameter, and its role there. A tied tensor has several."""

    name: str
    role: str
    component: str | None
    layer: int | None
    modules: tuple[str, ...]  # the classes around it, outermost first, base classes included
    stack_start: int = 0  # the `layer` at which its stack of blocks begins


Use = Registration  # stored pickles name it so


@dataclass(frozen=True, slots=True)
class Entry:
    """One parameter. `role`, `component` and `layer` are those of its first name; unknown facts are None.

    Attributes:
        name: Its canonical name, which is the first that was registered.
        aliases: All its names. It is `tied` if it has several.
        shape: That of the whole tensor, however it is sharded. `ndim` and `numel` follow from it.
        dtype: As it was cataloged.
        trainable: Whether it required a gradient.
        kind: "weight", "bias" or "other".
        role: What it does, such as "attention.qkv". `roles` has one for each alias.
        component: "input", "backbone" or "output".
        layer: The index of the repeated block that it is in.
        fan_in, fan_out: By meaning, whichever way the tensor is stored.
        tags: What `Parameter`, the model or an override says about it.
        reason: Why it has its role.

    Example:
        >>> entry = catalog["head.weight"]
        >>> entry.shape, entry.role, entry.fan_in
        ((10, 4), 'head', 4)
    """

    registrations: tuple[Registration, ...]  # one for each of `aliases`
    shape: tuple[int, ...]
    dtype: torch.dtype
    trainable: bool
    kind: str
    fan_in: int | None
    fan_out: int | None
    tags: Mapping[str, Any]
    reason: str

    @property
    def name(self) -> str:
        return self.registrations[0].name

    @property
    def aliases(self) -> tuple[str, ...]:
        """All its names, the canonical one first."""
        return tuple(registration.name for registration in self.registrations)

    @property
    def role(self) -> str:
        return self.registrations[0].role

    @property
    def roles(self) -> tuple[str, ...]:
        """The role under each of `aliases`."""
        return tuple(registration.role for registration in self.registrations)

    @property
    def component(self) -> str | None:
        return self.registrations[0].component

    @property
    def layer(self) -> int | None:
        return self.registrations[0].layer

    @property
    def tied(self) -> bool:
        return len(self.registrations) > 1

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"Entry({' = '.join(self.aliases)}, shape={self.shape}, role={self.role}, kind={self.kind})"


class Buffer(NamedTuple):
    """One buffer. Only the persistent ones are digested and saved."""

    aliases: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    persistent: bool

    @property
    def name(self) -> str:
        return self.aliases[0]
