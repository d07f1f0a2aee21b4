"""Tags: facts that a model's author attaches to a parameter."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from distgroups.backends.libraries import torch_internals
from distgroups.base.errors import CatalogError
from distgroups.catalog.entry import Entry, FrozenDict, freeze

NO_DECAY = "_no_weight_decay"
DECLARED_RULES = "_parameter_rules"
_NO_TAGS = FrozenDict()


class Parameter(nn.Parameter):
    """An `nn.Parameter` whose tags survive deepcopy and pickling, which plain attributes do not.

    Example:
        >>> gain = dg.Parameter(torch.ones(3), mup_type="norm")
        >>> gain.tags, gain.mup_type
        ({'mup_type': 'norm'}, 'norm')
    """

    tags: dict[str, Any]

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True, **tags: Any) -> Parameter:
        torch_internals.allow_foreach_kernels(Parameter)
        self: Any = super().__new__(cls, data.detach(), requires_grad)
        # accelerate rebuilds a parameter as cls(data, **vars(parameter)).
        self.tags = {**tags.pop("tags", {}), **tags}
        return self

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["tags"][name]
        except KeyError:
            raise AttributeError(f"'Parameter' object has no attribute {name!r}") from None

    def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
        if id(self) not in memo:
            memo[id(self)] = _rebuild(self.data.clone(), self.requires_grad, copy.deepcopy(_all_tags(self), memo))
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _rebuild, (self.data, self.requires_grad, _all_tags(self))


def _rebuild(data: torch.Tensor, requires_grad: bool, tags: dict[str, Any]) -> Parameter:
    """Saved models name this function, so it stays here under this name."""
    return Parameter(data, requires_grad, tags=tags)


torch.serialization.add_safe_globals([_rebuild])


def tags_of(tensor: torch.Tensor, name: str) -> FrozenDict:
    return frozen_tags(_all_tags(tensor), name) if tensor.__dict__ else _NO_TAGS


def _all_tags(tensor: torch.Tensor) -> dict[str, Any]:
    own = tensor.__dict__.get("tags")
    return {**(own if isinstance(own, dict) else {}), **torch_internals.attribute_tags(tensor)}


def frozen_tags(tags: Any, name: str) -> FrozenDict:
    try:
        return freeze(dict(tags))
    except (TypeError, ValueError) as error:
        raise CatalogError(f"The tags of {name} cannot go into a catalog: {error}.") from None


def with_tags(entry: Entry, tags: Mapping[str, Any]) -> Entry:
    return replace(entry, tags=frozen_tags({**entry.tags, **tags}, entry.name))
