"""Turn what modules declare about themselves, `no_weight_decay()` and `parameter_rules()`, into tags."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from distgroups.backends import ModuleNode
from distgroups.base.errors import CatalogError
from distgroups.catalog.entry import Entry
from distgroups.catalog.globs import glob_pattern
from distgroups.catalog.tags import DECLARED_RULES, NO_DECAY, with_tags


def record_declarations(entries: list[Entry], declaring_modules: list[ModuleNode]) -> None:
    """Change `entries` in place. Outer modules come last, and so win."""
    if not declaring_modules:
        return
    index_of = {alias: index for index, entry in enumerate(entries) for alias in entry.aliases}
    for node in reversed(declaring_modules):
        indices = {index_of[ref.name] for inner in node.walk() for ref in inner.parameters}
        relative_entries = {index: _relative_to(node, entries[index]) for index in sorted(indices)}
        if hasattr(node.cls, "no_weight_decay"):
            exempt = glob_pattern(sorted(node.module.no_weight_decay()))
            for index, relative in relative_entries.items():
                if any(map(exempt.match, relative.aliases)):
                    entries[index] = with_tags(entries[index], {NO_DECAY: True})
        if hasattr(node.cls, "parameter_rules"):
            for rule in node.module.parameter_rules():
                _record_rule(rule, node, entries, relative_entries)


def _record_rule(rule: Any, node: ModuleNode, entries: list[Entry], relative_entries: dict[int, Entry]) -> None:
    method = f"{node.cls.__name__}.parameter_rules()"
    if not hasattr(rule, "resolve"):
        raise CatalogError(f"{method} must return rules, such as where(...).set().")
    matched = {index: relative for index, relative in relative_entries.items() if rule.selector(relative)}
    if not matched:
        raise CatalogError(
            f"{rule}, from {method}, matches nothing in {node.name or 'the model'}. "
            "Its names are relative to that module."
        )
    for index, relative in matched.items():
        declared = list(entries[index].tags.get(DECLARED_RULES, ()))
        declared.append((rule.action, rule.resolve(relative)))
        entries[index] = with_tags(entries[index], {DECLARED_RULES: declared})


def _relative_to(node: ModuleNode, entry: Entry) -> Entry:
    """The entry with only its names inside the module, and as the module would write them."""
    prefix = f"{node.name}." if node.name else ""
    inside = [one for one in entry.registrations if one.name.startswith(prefix)]
    return replace(entry, registrations=tuple(one._replace(name=one.name.removeprefix(prefix)) for one in inside))
