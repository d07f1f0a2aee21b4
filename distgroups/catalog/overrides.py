"""The user's corrections to entries."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from distgroups.base.errors import CatalogError
from distgroups.base.text import suggest
from distgroups.catalog.entry import COMPONENTS, KINDS, Entry, Registration
from distgroups.catalog.globs import MAX_GLOB_LENGTH, glob_pattern, has_wildcard, suggest_glob
from distgroups.catalog.tags import with_tags
from distgroups.catalog.vocabulary import ROLES

Overrides = Mapping[str, "str | Mapping[str, Any]"]
_REGISTRATION_FIELDS = ("role", "component", "layer")
_TENSOR_FIELDS = ("kind", "fan_in", "fan_out")
_FIELDS = (*_REGISTRATION_FIELDS, *_TENSOR_FIELDS, "tags")
_MINIMUMS = {"layer": 0, "fan_in": 1, "fan_out": 1}
KNOWN_ROLES = sorted({*ROLES, *(role.partition(".")[0] for role in ROLES)})


def apply_overrides(entries: list[Entry], overrides: Overrides) -> None:
    """Change `entries` in place. Later overrides win."""
    if not overrides:
        return
    index_of = {alias: index for index, entry in enumerate(entries) for alias in entry.aliases}
    for glob, given in overrides.items():
        if not isinstance(glob, str) or len(glob) > MAX_GLOB_LENGTH:
            raise CatalogError(
                f"An override's key is a glob of at most {MAX_GLOB_LENGTH} characters, not {glob!r:.60}."
            )
        fields = given if isinstance(given, Mapping) else {"role": given}
        for field, value in fields.items():
            problem = _problem_with(field, value)
            if problem:
                raise CatalogError(f"In the override {glob!r}: {problem}")
        pattern = glob_pattern([glob])
        names = index_of if has_wildcard(glob) else index_of.keys() & {glob}
        matched = {index_of[name] for name in names if pattern.match(name)}
        if not matched:
            raise CatalogError(f"The override {glob!r} matches no parameter.{suggest_glob(glob, index_of)}")
        for index in matched:
            entries[index] = _override_entry(entries[index], glob, pattern, fields)


def misspelled_role(role: str) -> str | None:
    """Roles of one's own are allowed, but not ones that are nearly ours. Returns the complaint, if any."""
    if role in KNOWN_ROLES:
        return None
    near_misses = suggest(role, KNOWN_ROLES, cutoff=0.88)
    return f"{role!r} looks like a misspelled role.{near_misses}" if near_misses else None


def _override_entry(entry: Entry, glob: str, pattern: re.Pattern[str], fields: Mapping[str, Any]) -> Entry:
    changed = {field: fields[field] for field in _TENSOR_FIELDS if field in fields}
    if "role" in fields and pattern.match(entry.name):
        changed["reason"] = f"override {glob!r}"
    registrations = tuple(
        _override_registration(one, fields) if pattern.match(one.name) else one for one in entry.registrations
    )
    return with_tags(replace(entry, registrations=registrations, **changed), fields.get("tags", {}))


def _override_registration(registration: Registration, fields: Mapping[str, Any]) -> Registration:
    """A corrected role brings its component with it, unless that is given too."""
    corrected = registration._replace(**{field: fields[field] for field in _REGISTRATION_FIELDS if field in fields})
    if "role" not in fields or "component" in fields:
        return corrected
    if corrected.role == "head":
        return corrected._replace(component="output")
    if corrected.role.startswith("embedding") and corrected.layer is None:
        return corrected._replace(component="input")
    return corrected


def _problem_with(field: str, value: Any) -> str | None:
    if field not in _FIELDS:
        return f"there is no field {field!r}.{suggest(str(field), _FIELDS)}"
    if field == "role":
        return misspelled_role(value) if isinstance(value, str) and value else "role is text."
    if field == "tags":
        return None if isinstance(value, Mapping) else "tags is a mapping."
    if field == "kind":
        is_valid, expected = value in KINDS, f"one of {', '.join(KINDS)}"
    elif field == "component":
        is_valid, expected = value in (*COMPONENTS, None), f"one of {', '.join(COMPONENTS)}"
    else:
        is_valid = value is None or (type(value) is int and value >= _MINIMUMS[field])
        expected = f"a whole number from {_MINIMUMS[field]}"
    return None if is_valid else f"{field} is {expected}, not {value!r}."
