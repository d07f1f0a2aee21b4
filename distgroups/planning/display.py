"""A plan in words."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from distgroups.base import text
from distgroups.catalog import Catalog, Entry
from distgroups.planning.effects import RuleEffect
from distgroups.planning.grouping import Group
from distgroups.planning.rules import SETTING_ACTIONS

Sources = dict[str, list[str]]  # for each option, the rules that gave its value

_MAX_ROWS = 14
_NUMBER_IN_ID = re.compile(r"(?<=layer)\d+|(?<=_x)[\d.e+-]+(/\d+)?")


def sources(planned: Group, effects_of_members: Sequence[Sequence[RuleEffect]]) -> Sources:
    found = {}
    for option in planned.options:
        rules = (effect.source for effects in effects_of_members for effect in _deciding(effects, option))
        found[option] = list(dict.fromkeys(rules)) or ["default"]
    return found


def explain(entry: Entry, planned: Group | None, effects: Sequence[RuleEffect], defaults: Mapping[str, Any]) -> str:
    layer = "" if entry.layer is None else f", layer {entry.layer}"
    lines = [
        f"{' = '.join(entry.aliases)}  {entry.shape}",
        f"  {entry.role} {entry.kind} in {entry.component}{layer} ({entry.reason})",
    ]
    if planned is None:
        exclusions = (f"excluded by {effect.source}" for effect in effects if effect.action == "exclude")
        lines.append(f"  in no group: {next(exclusions, 'frozen')}")
        return "\n".join(lines)
    lines.append(f"  group {planned.id}")
    for option, value in planned.options.items():
        lines.append(f"  {option} = {text.format_value(value)}")
        deciding = _deciding(effects, option)
        if not any(effect.action in SETTING_ACTIONS for effect in deciding):
            lines.append(f"    {text.format_value(defaults[option])} by default")
        for effect in deciding:
            amount = text.format_value(effect.values[option])
            wording = {
                "set": f"set to {amount}",
                "assume": f"assumed to be {amount}",
                "scale": f"times {amount}",
                "per_lr": "divided by lr",
            }
            lines.append(f"    {wording[effect.action]} by {effect.source}")
    return "\n".join(lines)


def summary(catalog: Catalog, planned_groups: Sequence[Group], sources_of_groups: Sequence[Sources]) -> str:
    """A table of 80 columns, and below it what the groups share and which rules made them."""
    options = list(dict.fromkeys(option for planned in planned_groups for option in planned.options))
    shared = [option for option in options if option != "lr" and _is_uniform(planned_groups, option)]
    lines = [_table(catalog, planned_groups, [option for option in options if option not in shared])]
    if shared:
        settings = (f"{option}={text.format_value(planned_groups[0].options[option])}" for option in shared)
        lines.append(f"All groups: {', '.join(settings)}")
    for option in options:
        rules = dict.fromkeys(rule for found in sources_of_groups for rule in found.get(option, ()))
        rules.pop("default", None)
        if rules:
            lines.append(f"{option} from: {text.listing(list(rules), 4, '; ')}")
    ungrouped = len(catalog) - sum(len(planned.names) for planned in planned_groups)
    if ungrouped:
        frozen = sum(not entry.trainable for entry in catalog)
        lines.append(f"In no group: {frozen} frozen and {ungrouped - frozen} excluded tensors")
    return "\n".join(lines)


def _deciding(effects: Iterable[RuleEffect], option: str) -> list[RuleEffect]:
    """The last `set` of an option, and then whatever scales it."""
    relevant = [effect for effect in effects if option in effect.values]
    deciding = []
    last_set = next((effect for effect in reversed(relevant) if effect.action in SETTING_ACTIONS), None)
    if last_set is not None:
        deciding.append(last_set)
        if last_set.values[option] == 0:
            return deciding
    deciding += [effect for effect in relevant if effect.action == "scale" and effect.values[option] != 1]
    deciding += [effect for effect in relevant if effect.action == "per_lr"]
    return deciding


def _is_uniform(planned_groups: Sequence[Group], option: str) -> bool:
    return len({planned.options.get(option) for planned in planned_groups}) == 1


def _table(catalog: Catalog, planned_groups: Sequence[Group], options: list[str]) -> str:
    """Many groups that differ only in their numbers, as by layer, share a row."""
    similar: dict[str, list[Group]] = defaultdict(list)
    for planned in planned_groups:
        pattern = _NUMBER_IN_ID.sub("*", planned.id) if len(planned_groups) > _MAX_ROWS else planned.id
        similar[pattern].append(planned)
    rows = []
    for pattern, groups in similar.items():
        title = groups[0].id if len(groups) == 1 else f"{pattern} ({len(groups)})"
        cells = [_cell([planned.options.get(option, "-") for planned in groups]) for option in options]
        sizes = [catalog[name].numel for planned in groups for name in planned.names]
        rows.append([title, *cells, str(len(sizes)), text.format_count(sum(sizes))])
    return text.table(["group", *options, "tensors", "elements"], rows, width=80)


def _cell(values: list[Any]) -> str:
    if len(set(values)) > 1 and all(isinstance(value, float) for value in values):
        return f"{min(values):.2g}..{max(values):.2g}"
    written = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in values]
    return " ".join(dict.fromkeys(written))
