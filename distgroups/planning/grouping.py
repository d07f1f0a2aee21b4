"""Gather the entries that the rules treat alike into groups, and name the groups."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from distgroups.base import text
from distgroups.base.errors import PlanError
from distgroups.catalog import Catalog, Entry
from distgroups.catalog.entry import FrozenDict
from distgroups.planning.effects import RuleEffect, refuse_tie_conflicts
from distgroups.planning.options import is_rate
from distgroups.planning.rules import SETTING_ACTIONS

SPLITS = ("component", "layer", "role")

Step = RuleEffect  # stored pickles name it so


class Group(NamedTuple):
    """One planned group, before any split that a backend needs."""

    id: str
    options: Mapping[str, Any]
    names: tuple[str, ...]


class _OptionChanges(NamedTuple):
    """All that the rules do to an entry's options. It does not depend on the base lr or decay, so nor do groups."""

    sets: tuple[tuple[str, Any], ...]
    factors: tuple[tuple[str, float], ...]
    divided_by_lr: tuple[str, ...]
    set_apart_as: tuple[str, ...]

    def labels(self) -> list[str]:
        """A word for each change, for the group's id."""
        labels = [_set_label(option, value) for option, value in self.sets]
        labels += [f"{option}_x{factor:.4g}" for option, factor in self.factors]
        labels += [f"{option}_per_lr" for option in self.divided_by_lr]
        return [*labels, *self.set_apart_as]


class _GroupKey(NamedTuple):
    section: str  # the part of the model that `split_by` asks for, or empty
    changes: _OptionChanges


def make_groups(
    catalog: Catalog,
    effects_by_name: Mapping[str, Sequence[RuleEffect]],
    defaults: Mapping[str, Any],
    split_by: Sequence[str],
) -> tuple[Group, ...]:
    members: dict[_GroupKey, list[str]] = defaultdict(list)
    known_changes: dict[Hashable, _OptionChanges | None] = {}
    for entry in catalog.entries:
        if not entry.trainable:
            continue
        effects = effects_by_name[entry.name]
        signature = tuple([(effect.action, *effect.values.items()) for effect in effects])
        if signature not in known_changes:
            known_changes[signature] = _combine(effects)
        changes = known_changes[signature]
        if changes is None:
            continue
        if entry.tied:
            refuse_tie_conflicts(entry, effects)
        section = _section(entry, split_by) if split_by else ""
        members[_GroupKey(section, changes)].append(entry.name)
    if not members:
        raise PlanError("Nothing is left to train: every parameter is frozen or excluded.")
    group_ids = _group_ids(list(members))
    return tuple(
        Group(group_ids[key], _final_options(key.changes, defaults, names), tuple(names))
        for key, names in members.items()
    )


def numbered_if_repeated(group_id: str, seen: Counter[str], separator: str) -> str:
    """Count the id in `seen`, and give its second and later uses a number."""
    seen[group_id] += 1
    return group_id if seen[group_id] == 1 else f"{group_id}{separator}{seen[group_id]}"


def _combine(effects: Sequence[RuleEffect]) -> _OptionChanges | None:
    """None if the entry is excluded."""
    sets: dict[str, Any] = {}
    factors: dict[str, float] = defaultdict(lambda: 1.0)
    divided_by_lr: set[str] = set()
    set_apart_as: set[str] = set()
    for effect in effects:
        if effect.action == "exclude":
            return None
        if effect.action in SETTING_ACTIONS:
            sets.update(effect.values)
        elif effect.action == "per_lr":
            divided_by_lr.update(effect.values)
        elif effect.action == "set_apart":
            set_apart_as.update(effect.values)
        else:
            for option, factor in effect.values.items():
                factors[option] *= factor
    zeroed = {option for option, value in sets.items() if value == 0}  # a zero stays zero however scaled
    # Rounded so that one factor, reached by two routes, gives one group.
    rounded = {option: float(f"{factor:.15g}") for option, factor in factors.items() if option not in zeroed}
    return _OptionChanges(
        sets=tuple(sorted(sets.items())),
        factors=tuple(sorted((option, factor) for option, factor in rounded.items() if factor != 1)),
        divided_by_lr=tuple(sorted(divided_by_lr - zeroed)),
        set_apart_as=tuple(sorted(set_apart_as)),
    )


def _final_options(changes: _OptionChanges, defaults: Mapping[str, Any], names: list[str]) -> FrozenDict:
    options = {**defaults, **dict(changes.sets)}
    _require_numbers(options, changes, names)
    for option, factor in changes.factors:
        options[option] *= factor
    for option in changes.divided_by_lr:
        if options[option] == 0:
            continue
        if options["lr"] == 0:
            raise PlanError(f"Independent {option} divides by the lr, which is 0 for {text.name_list(names, 2)}.")
        options[option] /= options["lr"]
    for option in (*dict(changes.factors), *changes.divided_by_lr):
        if not is_rate(options[option]):
            raise PlanError(
                f"The factors take {option} to {options[option]} for {text.name_list(names, 2)}. Use smaller ones."
            )
    return FrozenDict(options)


def _require_numbers(options: Mapping[str, Any], changes: _OptionChanges, names: list[str]) -> None:
    for option in ("lr", *dict(changes.factors), *changes.divided_by_lr):
        if option not in options:
            need = "Every group needs an lr" if option == "lr" else f"A rule scales {option}"
            raise PlanError(f"{need}, but {text.name_list(names, 2)} have none. Give the plan a default: {option}=...")
        if not is_rate(options[option]):
            raise PlanError(f"{option}={options[option]!r} is not a number, so it cannot be scaled. Use set instead.")


def _section(entry: Entry, split_by: Sequence[str]) -> str:
    parts = []
    if "component" in split_by or "role" in split_by:
        parts.append(entry.component or "unknown")
    if "layer" in split_by and entry.layer is not None:
        parts.append(f"layer{entry.layer}")
    if "role" in split_by:
        parts.append(entry.role)
    return ".".join(parts) or "outside_layers"


def _group_ids(keys: list[_GroupKey]) -> dict[_GroupKey, str]:
    """A section is followed only by the labels that tell its groups apart."""
    labels = {key: key.changes.labels() for key in keys}
    common_labels: dict[str, set[str]] = {}
    for key in keys:
        common = common_labels.setdefault(key.section, set(labels[key]))
        common.intersection_update(labels[key])
    group_ids = {}
    seen = Counter[str]()
    for key in keys:
        parts = labels[key]
        if key.section:
            parts = [key.section, *(label for label in parts if label not in common_labels[key.section])]
        group_id = "/".join(part for part in parts if part) or "default"
        group_ids[key] = numbered_if_repeated(group_id, seen, "/")
    return group_ids


def _set_label(option: str, value: Any) -> str:
    if option == "weight_decay" and value == 0:
        return "no_decay"
    return f"{option}_{_value_label(value)}".removeprefix("optimizer_")


def _value_label(value: Any) -> str:
    return "_".join(map(_value_label, value)) if isinstance(value, tuple) else text.format_value(value)
