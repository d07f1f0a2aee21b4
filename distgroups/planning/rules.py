"""Rules, and recipes that write rules for a catalog."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from distgroups.base.errors import PlanError
from distgroups.catalog import Catalog, Entry
from distgroups.planning import options

# The last three are for recipes:
# - "per_lr" divides an option by the final lr, for independent weight decay;
# - "assume" sets an option that the user has not given, and that the recipe's factors depend on;
# - "set_apart" changes no option, and gives the tensors groups of their own, which its values' keys name.
Action = Literal["set", "scale", "exclude", "per_lr", "assume", "set_apart"]
SETTING_ACTIONS = ("set", "assume")


class SelectorLike(Protocol):
    """What a rule needs of a `Selector`, which makes rules and so cannot be imported here."""

    def __call__(self, entry: Entry) -> bool: ...
    def alias_mask(self, entry: Entry) -> int: ...
    def dead_globs(self, catalog: Catalog) -> list[str]: ...
    def near_misses(self, catalog: Catalog) -> str: ...


@dataclass(frozen=True, repr=False, eq=False)
class Rule:
    """What a selector's `set`, `scale` or `exclude` returns.

    Example:
        >>> rule = dg.where(role="head").scale(lr=0.5)
        >>> dg.Plan(catalog, rule, lr=0.1).options("head.weight")
        {'lr': 0.05}
    """

    selector: SelectorLike
    action: Action
    values: Mapping[str, Any]
    origin: str | None = None  # the recipe, or the place in a file, that it came from
    optional: bool = False  # whether it may match nothing
    # In place of `values`: a function of the entry and of the options that the whole plan sets for it.
    derive: Callable[[Entry, Mapping[str, Any]], Mapping[str, Any]] | None = None

    @classmethod
    def checked(cls, selector: SelectorLike, action: Action, values: Mapping[str, Any]) -> Rule:
        if not values:
            raise PlanError(f"{selector!r}.{action}() needs at least one option, such as lr.")
        checked = {}
        for option, value in values.items():
            options.check_name(option)
            options.warn_of_near_miss(option)
            checked[option] = value if callable(value) else _check(action, option, value)
        return cls(selector, action, checked)

    def resolve(self, entry: Entry) -> Mapping[str, Any]:
        """The values for one entry."""
        if not any(map(callable, self.values.values())):
            return self.values
        resolved = dict(self.values)
        for option, value in self.values.items():
            if callable(value):
                resolved[option] = _check(self.action, option, value(entry))
        return resolved

    def __repr__(self) -> str:
        if self.origin is not None and self.optional:
            return self.origin
        arguments = ", ".join(f"{option}={_show(value)}" for option, value in self.values.items())
        call = f"{self.selector!r}.{self.action}({arguments})"
        return call if self.origin is None else f"{self.origin}: {call}"


def _show(value: Any) -> str:
    return getattr(value, "__name__", "...") if callable(value) else repr(value)


def _check(action: Action, option: str, value: Any) -> Any:
    return options.check_factor(option, value) if action == "scale" else options.check_value(option, value)


@dataclass(frozen=True, repr=False, eq=False)
class Recipe:
    """A named function from a catalog to rules. Unlike a user's own, its rules may match nothing.

    Example:
        >>> slow_tables = dg.Recipe("slow_tables", lambda catalog: [dg.where(role="embedding").scale(lr=0.5)])
        >>> dg.Plan(catalog, slow_tables, lr=0.1).options("embed.weight")
        {'lr': 0.05}
    """

    name: str
    write: Callable[[Catalog], Iterable[Rule]]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # used where the plan gives none

    def __call__(self, catalog: Catalog) -> list[Rule]:
        try:
            return [replace(rule, origin=self.name, optional=True) for rule in self.write(catalog)]
        except PlanError as error:
            raise PlanError(f"{self.name}: {error}") from None

    def __repr__(self) -> str:
        return self.name
