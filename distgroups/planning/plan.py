"""The plan."""

from __future__ import annotations

import hashlib
import inspect
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from distgroups.backends import LiveModel
from distgroups.base import text
from distgroups.base.collector import gc_paused
from distgroups.base.errors import ConfigError, PlanError
from distgroups.catalog import Catalog, Entry
from distgroups.catalog.catalog import bind
from distgroups.catalog.entry import FrozenDict
from distgroups.planning import display, options, recipe_file
from distgroups.planning.effects import apply_rules
from distgroups.planning.grouping import SPLITS, Group, make_groups
from distgroups.planning.param_groups import make_param_groups
from distgroups.planning.rules import Recipe, Rule
from distgroups.planning.selectors import Selector

FORMAT_VERSION = 1
# What stored pickles call a plan's attributes.
_PICKLED_AS = {"catalog": "_catalog", "defaults": "_defaults", "layout": "_planned_groups", "_steps": "_effects"}


class Plan:
    """Which options each parameter gets, and which parameters share a group. It holds no tensors.

    For each option the last matching `set` wins, and then every matching `scale` multiplies. Besides
    rules and recipes, `rules` takes lists of them and functions from a catalog to them. `split_by` takes
    any of "role", "component" and "layer", and divides groups further, for logging.

    It is immutable, and prints as a table.

    Attributes:
        catalog: The one that it was made for.
        defaults: The options that were given as keywords.
        planned_groups: The groups, each with an `id`, its `options` and its parameters' `names`.

    Example:
        >>> plan = dg.Plan(catalog, dg.recipes.no_decay(), lr=1e-3, weight_decay=0.1)
        >>> [(group["name"], group["weight_decay"]) for group in plan.groups(model)]
        [('default', 0.1), ('no_decay', 0.0)]
    """

    __slots__ = ("__weakref__", "_catalog", "_defaults", "_effects", "_group_of", "_planned_groups")

    @gc_paused()
    def __init__(self, catalog: Catalog, *rules: Any, split_by: Iterable[str] = (), **defaults: Any) -> None:
        if not isinstance(catalog, Catalog):
            raise PlanError(
                f"A plan starts from a catalog, not a {type(catalog).__name__}: Plan(Catalog.of(model), ...)."
            )
        split_by = (split_by,) if isinstance(split_by, str) else tuple(split_by)
        for split in split_by:
            if split not in SPLITS:
                raise PlanError(f"split_by takes {', '.join(SPLITS)}, not {split!r}.{text.suggest(split, SPLITS)}")
        for option, value in defaults.items():
            options.check_name(option)
            options.warn_of_near_miss(option)
            defaults[option] = options.check_value(option, value)
        flat_rules = list(_flatten(rules, catalog, defaults))
        effects = apply_rules(catalog, flat_rules, defaults)
        self._catalog = catalog
        self._defaults = FrozenDict(defaults)
        self._effects = effects
        self._planned_groups = make_groups(catalog, effects, defaults, split_by)
        self._group_of = {name: planned for planned in self._planned_groups for name in planned.names}

    def __getstate__(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in Plan.__slots__ if key != "__weakref__"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for key, value in state.items():
            setattr(self, _PICKLED_AS.get(key, key), value)

    @property
    def catalog(self) -> Catalog:
        return self._catalog

    @property
    def defaults(self) -> Mapping[str, Any]:
        return self._defaults

    @property
    def planned_groups(self) -> tuple[Group, ...]:
        return self._planned_groups

    @classmethod
    def from_file(cls, catalog: Catalog, path: str | os.PathLike[str], **defaults: Any) -> Plan:
        """Read a YAML or JSON recipe file. `defaults` win over the file's; its overrides amend `plan.catalog`."""
        from_file = recipe_file.read(path, catalog)
        try:
            return cls(from_file.catalog, *from_file.rules, **(from_file.keywords | defaults))
        except PlanError as error:
            raise PlanError(f"{path}: {error}") from None

    def group_of(self, name: str) -> Group | None:
        """The group of a parameter, by any of its names. None if it is frozen or excluded."""
        return self._group_of.get(self.catalog[name].name)

    def options(self, name: str) -> dict[str, Any]:
        """The options of a parameter. Empty if it is frozen or excluded."""
        planned = self.group_of(name)
        return dict(planned.options) if planned else {}

    def explain(self, name: str) -> str:
        """Say which rule gave each of a parameter's options."""
        entry = self.catalog[name]
        return display.explain(entry, self.group_of(name), self._effects.get(entry.name, ()), self.defaults)

    def sources(self, group: Group) -> dict[str, list[str]]:
        """For each of a group's options, the rules that gave its value."""
        return display.sources(group, [self._effects[name] for name in group.names])

    def who_assumes(self, name: str, option: str) -> str | None:
        """The recipe, if any, that has assumed a value for one of a parameter's options because the user gave none."""
        assumed = [effect for effect in self._effects.get(self.catalog[name].name, ()) if effect.action == "assume"]
        return next((effect.source for effect in assumed if option in effect.values), None)

    def fingerprint(self) -> str:
        """SHA-256 over the catalog's fingerprint and the groups: their order, ids, members and options."""
        written = json.dumps([self.catalog.fingerprint(), self.planned_groups], sort_keys=True)
        return hashlib.sha256(written.encode()).hexdigest()

    def to_json(self) -> str:
        """The decisions, as a record. The rules themselves belong in a recipe file."""
        groups = [{**planned._asdict(), "sources": self.sources(planned)} for planned in self.planned_groups]
        excluded = [name for name in self._effects if name not in self._group_of]
        head = {"version": FORMAT_VERSION, "fingerprint": self.fingerprint(), "defaults": self.defaults}
        return json.dumps({**head, "groups": groups, "excluded": excluded})

    @gc_paused()
    def groups(
        self,
        model: nn.Module,
        selector: Callable[[Entry], Any] | None = None,
        *,
        optimizer: str | None = None,
    ) -> list[dict[str, Any]]:
        """Fresh parameter groups for a torch optimizer, the same on every rank.

        Call it after wrapping with FSDP2, before `deepspeed.initialize`, and either side of DDP and FSDP1.
        For several optimizers, take a part by `selector` or by the `optimizer` label that a rule has set.
        """
        return param_groups_of(self, model, selector, optimizer)

    def __repr__(self) -> str:
        return display.summary(
            self.catalog, self.planned_groups, [self.sources(planned) for planned in self.planned_groups]
        )


def param_groups_of(
    plan: Plan,
    model: nn.Module,
    selector: Callable[[Entry], Any] | None = None,
    label: str | None = None,
    *,
    takes_flat_shards: bool = False,
) -> list[dict[str, Any]]:
    """As `Plan.groups`. Only an optimizer that `takes_flat_shards` may have those that are planned for Muon."""
    live = LiveModel(model)
    params = bind(plan.catalog, live)
    param_groups = []
    for planned in plan.planned_groups:
        if label is not None and label != planned.options.get(options.LABEL):
            continue
        names = [name for name in planned.names if selector is None or selector(plan.catalog[name])]
        param_groups += make_param_groups(planned, {name: params[name] for name in names}, live, takes_flat_shards)
    if not param_groups:
        labels = {planned.options[options.LABEL] for planned in plan.planned_groups if options.LABEL in planned.options}
        raise PlanError(
            f"No planned parameter has selector={selector!r} and optimizer={label!r}. "
            f"The plan's optimizer labels are: {', '.join(sorted(labels)) or 'none'}."
        )
    return param_groups


def base_lr(plan: Plan) -> float:
    """The plan's own lr or, where rules set every rate, the largest."""
    return plan.defaults.get("lr") or max(param_group.options["lr"] for param_group in plan.planned_groups)


def catalog_of(plan_or_catalog: Plan | Catalog) -> Catalog:
    if not isinstance(plan_or_catalog, Plan | Catalog):
        raise ConfigError(f"The first argument is a Catalog or a Plan, not a {type(plan_or_catalog).__name__}.")
    return plan_or_catalog.catalog if isinstance(plan_or_catalog, Plan) else plan_or_catalog


def _is_built_in_recipe(item: Any) -> bool:
    return inspect.isfunction(item) and str(item.__module__).startswith("distgroups.planning.")


def _flatten(items: Iterable[Any], catalog: Catalog, defaults: dict[str, Any]) -> Iterator[Rule]:
    """The rules in lists, recipes and functions. A recipe's defaults fill the gaps in `defaults`."""
    for item in items:
        if isinstance(item, Rule):
            yield item
        elif isinstance(item, Recipe):
            for option, value in item.defaults.items():
                defaults.setdefault(option, value)
            yield from _flatten([item(catalog)], catalog, defaults)
        elif isinstance(item, list | tuple | Iterator):
            yield from _flatten(item, catalog, defaults)
        elif isinstance(item, Selector):
            raise PlanError(f"{item!r} selects but does nothing. Follow it with .set(), .scale() or .exclude().")
        elif _is_built_in_recipe(item):
            raise PlanError(f"Call the recipe: {item.__name__}().")
        elif callable(item):
            yield from _flatten([item(catalog)], catalog, defaults)
        else:
            raise PlanError(f"{item!r} is not a rule or a recipe. For hand-written groups use recipes.from_groups.")
