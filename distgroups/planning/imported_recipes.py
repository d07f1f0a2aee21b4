"""Recipes for options that are already written down: in the model, or in hand-written optimizer groups."""

from __future__ import annotations

import glob
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from distgroups.backends import LiveModel
from distgroups.base.errors import PlanError
from distgroups.base.text import name_list
from distgroups.catalog import Catalog, Entry
from distgroups.catalog.tags import DECLARED_RULES
from distgroups.planning.options import BOOKKEEPING
from distgroups.planning.rules import Action, Recipe, Rule
from distgroups.planning.selectors import Selector, where


class _DeclaredRule(NamedTuple):
    order: int  # among the rules of its tensor
    action: Action
    values: Mapping[str, Any]


class _WrittenGroup(NamedTuple):
    names: list[str]
    options: dict[str, Any]


def from_model() -> Recipe:
    """Honour each tensor's `_optim` dict and each module's `parameter_rules()`.

    Example:
        >>> model.norm.weight._optim = {"lr": 0.5}
        >>> dg.Plan(dg.Catalog.of(model), dg.recipes.from_model(), lr=0.1).options("norm.weight")
        {'lr': 0.5}
    """

    def write(catalog: Catalog) -> Iterator[Rule]:
        names = defaultdict(list)
        for entry in catalog:
            for declared in _declared_rules(entry):
                names[declared].append(entry.name)
        for declared in sorted(names, key=lambda declared: declared.order):
            selector = _by_name(catalog, names[declared])
            if declared.action == "exclude":
                yield selector.exclude()
            else:
                yield Rule.checked(selector, declared.action, declared.values)

    return Recipe("from_model()", write)


def _declared_rules(entry: Entry) -> list[_DeclaredRule]:
    pairs = entry.tags.get(DECLARED_RULES, ())
    if not isinstance(pairs, tuple) or not all(map(_is_declared_rule, pairs)):
        raise PlanError(f"the tag {DECLARED_RULES} of {entry.name} is written by distgroups. Do not set it.")
    own_options = entry.tags.get("_optim")
    if own_options:
        if not isinstance(own_options, Mapping):
            raise PlanError(f"the _optim of {entry.name} is a dict of options, not {own_options!r:.60}.")
        pairs = (("set", own_options), *pairs)
    return [_DeclaredRule(order, action, values) for order, (action, values) in enumerate(pairs)]


def _is_declared_rule(pair: Any) -> bool:
    match pair:
        case ("set" | "scale" | "exclude", Mapping()):
            return True
    return False


def from_groups(
    model: nn.Module, *groups: Iterable[Mapping[str, Any]], rest: Literal["defaults", "exclude"] | None = None
) -> Recipe:
    """Turn lists of hand-written optimizer dicts into rules. Where lists overlap, the later one's options win.

    `rest` says what happens to trainable parameters in no list: they get the plan's defaults, or are
    excluded as they were from the hand-written optimizer. If there are any, it must be given.

    Example:
        >>> by_hand = [{"params": model.head.parameters(), "lr": 0.5}]
        >>> plan = dg.Plan(catalog, dg.recipes.from_groups(model, by_hand, rest="defaults"), lr=0.1)
        >>> plan.options("head.weight"), plan.options("embed.weight")
        ({'lr': 0.5}, {'lr': 0.1})
    """
    if rest not in ("defaults", "exclude", None):
        raise PlanError(f'rest is "defaults" or "exclude", not {rest!r}.')
    first_names: dict[int, str] = {}  # by the tensor's id
    for name, ref in LiveModel(model).parameters.items():
        first_names.setdefault(id(ref.tensor), name)
    lists = [[_read_param_group(param_group, first_names) for param_group in one_list] for one_list in groups]

    def write(catalog: Catalog) -> Iterator[Rule]:
        covered: set[str] = set()
        for one_list in lists:
            covered |= _distinct_names(one_list)
            for written in one_list:
                if written.names and written.options:
                    yield Rule.checked(_by_name(catalog, written.names), "set", written.options)
        if not covered:
            raise PlanError("the groups hold no parameters. Was a generator already used up?")
        left_out = [entry.name for entry in catalog if entry.trainable and covered.isdisjoint(entry.aliases)]
        if left_out and rest == "exclude":
            yield _by_name(catalog, left_out).exclude()
        elif left_out and rest is None:
            raise PlanError(
                f"{name_list(left_out)} are in no group. "
                'Pass rest="exclude" to leave them out, as the optimizer did, or rest="defaults" to train them.'
            )

    return Recipe("from_groups()", write)


def _distinct_names(one_list: list[_WrittenGroup]) -> set[str]:
    seen: set[str] = set()
    for written in one_list:
        repeated = seen.intersection(written.names)
        if repeated:
            raise PlanError(f"{name_list(sorted(repeated))} are in two groups of one list. Keep each in one.")
        seen.update(written.names)
    return seen


def _read_param_group(param_group: Any, first_names: Mapping[int, str]) -> _WrittenGroup:
    if not isinstance(param_group, Mapping) or "params" not in param_group:
        raise PlanError('from_groups takes lists of dicts with "params", as a torch optimizer does.')
    given = param_group["params"]
    items = [given] if isinstance(given, torch.Tensor) else given
    params = [item[1] if isinstance(item, tuple) else item for item in items]  # named_parameters() gives pairs
    foreign = [param for param in params if id(param) not in first_names]
    if foreign:
        raise PlanError(f"from_groups: {len(foreign)} tensors in a group are not parameters of this model.")
    options = {}
    for option, value in param_group.items():
        if option not in BOOKKEEPING:
            options[option] = value.item() if isinstance(value, torch.Tensor) else value
    if "initial_lr" in options:  # a scheduler has already changed lr
        options["lr"] = options.pop("initial_lr")
    return _WrittenGroup([first_names[id(param)] for param in params], options)


def _by_name(catalog: Catalog, names: Iterable[str]) -> Selector:
    return where(*(glob.escape(alias) for name in names for alias in catalog[name].aliases))
