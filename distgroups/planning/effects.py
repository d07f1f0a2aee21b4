"""Apply rules to a catalog's entries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from distgroups.base.errors import PlanError, warn
from distgroups.base.text import listing
from distgroups.catalog import Catalog, Entry
from distgroups.planning.rules import SETTING_ACTIONS, Action, Rule
from distgroups.planning.selectors import candidates


class RuleEffect(NamedTuple):
    """What one rule does to one entry."""

    source: str
    action: Action
    values: Mapping[str, Any]
    alias_mask: int  # a bit for each of the entry's names that the rule matched


def apply_rules(catalog: Catalog, rules: Sequence[Rule], defaults: Mapping[str, Any]) -> dict[str, list[RuleEffect]]:
    """The effects on each trainable entry, in the rules' order. Rules that derive their values come last."""
    effects: dict[str, list[RuleEffect]] = {entry.name: [] for entry in catalog if entry.trainable}
    given = [rule for rule in rules if rule.derive is None]
    derived = [rule for rule in rules if rule.derive is not None]
    for rule in given + derived:
        source = repr(rule)
        matched = []
        for entry in candidates(rule.selector, catalog):
            alias_mask = rule.selector.alias_mask(entry)
            if not alias_mask:
                continue
            matched.append(entry)
            if entry.trainable:
                values = _values(rule, entry, effects[entry.name], defaults)
                effects[entry.name].append(RuleEffect(source, rule.action, values, alias_mask))
        if not rule.optional:
            _check_matches(rule, matched, catalog)
    return effects


def _values(rule: Rule, entry: Entry, earlier: Sequence[RuleEffect], defaults: Mapping[str, Any]) -> Mapping[str, Any]:
    if rule.derive is None:
        return rule.resolve(entry)
    settings = dict(defaults)
    for effect in earlier:
        if effect.action == "exclude":
            return {}
        if effect.action in SETTING_ACTIONS:
            settings.update(effect.values)
    try:
        return rule.derive(entry, settings)
    except PlanError as error:
        raise PlanError(f"{rule.origin}: {error}") from None


def _check_matches(rule: Rule, matched: list[Entry], catalog: Catalog) -> None:
    if not matched:
        raise PlanError(f"{rule!r} matches no parameter.{rule.selector.near_misses(catalog)}")
    if not any(entry.trainable for entry in matched):
        warn(f"{rule!r} matches only frozen parameters, so it does nothing.")
    dead_globs = rule.selector.dead_globs(catalog)
    if dead_globs:
        warn(f"In {rule!r}, nothing matches {listing(dead_globs)}.")


def refuse_tie_conflicts(entry: Entry, effects: Sequence[RuleEffect]) -> None:
    """Raise if two `set` rules give one tensor different values through different names."""
    sets = [effect for effect in effects if effect.action == "set"]
    for option in dict.fromkeys(option for effect in sets for option in effect.values):
        winner, *earlier = (effect for effect in reversed(sets) if option in effect.values)
        settled_aliases = winner.alias_mask
        for effect in earlier:
            has_last_word_on_an_alias = effect.alias_mask & ~settled_aliases
            overlaps_winner = effect.alias_mask & winner.alias_mask
            if has_last_word_on_an_alias and not overlaps_winner and effect.values[option] != winner.values[option]:
                raise PlanError(
                    f"{' and '.join(entry.aliases)} are one tensor, "
                    f"but {effect.source} gives it {option}={effect.values[option]} through one name "
                    f"and {winner.source} gives it {winner.values[option]} through another. "
                    f"Make them agree, or settle it with a later where(tied=True).set({option}=...)."
                )
            settled_aliases |= effect.alias_mask
