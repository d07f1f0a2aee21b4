"""What a release's reference documents keeps working, but for the changelog's upgrade steps.

Never regenerate a sample: add the next release's.
"""

import ast
from pathlib import Path
from typing import NamedTuple

import pytest

from scripts.docs import reference
from tests.support import interface

SAMPLES = sorted((Path(__file__).parent / "samples" / "interface").glob("*.txt"))
RELEASED = sorted({line for sample in SAMPLES for line in sample.read_text().splitlines()})
# Each of these has a step in the changelog.
UPGRADED_NAMES = {"Plan.layout"}
UPGRADED_ARGUMENTS = {
    "verify": {"group", "stage", "shared", "local"},
    "group_stats": {"group", "local"},
    "save": {"group"},
    "load": {"group"},
    "update": {"group"},
    "digest": {"group", "version"},
}


class Call(NamedTuple):
    positional: list[str]
    defaults: dict[str, str | None]  # of every argument, None if it is required
    variadic: set[str]

    @classmethod
    def parse(cls, line):
        text = line[line.index("(") :].replace("<factory>", "...")
        arguments = ast.parse(f"def call{text}: pass").body[0].args
        positional = [one.arg for one in arguments.args]
        values = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
        names = positional + [one.arg for one in arguments.kwonlyargs]
        defaults = {name: value and ast.unparse(value) for name, value in zip(names, values, strict=True)}
        variadic = {stars for stars, one in {"*": arguments.vararg, "**": arguments.kwarg}.items() if one}
        return cls(positional, defaults, variadic)


def breaks(old, new, upgraded=()):
    """The ways in which a call that fitted the old signature would not fit the new, or would mean something else."""
    found = [f"{stars} is gone" for stars in old.variadic - new.variadic]
    for name, default in old.defaults.items():
        if name in upgraded:
            continue
        if name not in new.defaults:
            found.append(f"{name} is gone")
        elif default is not None and new.defaults[name] != default:
            found.append(f"{name} has another default")
    for name, default in new.defaults.items():
        if default is None and name not in old.defaults:
            found.append(f"{name} is new and required")
    if new.positional[: len(old.positional)] != old.positional:
        found.append("the order has changed")
    return found


def path_of(line):
    return line.partition("(")[0]


@pytest.fixture(scope="module")
def current():
    """The page is written from the source, which it imports."""
    return {path_of(line): line for line in interface.documented(reference.page())}


def test_every_name_is_still_documented(current):
    assert set(map(path_of, RELEASED)) - UPGRADED_NAMES - current.keys() == set()


def test_every_call_still_fits(current):
    calls = {path_of(line): Call.parse(line) for line in RELEASED if "(" in line}
    assert calls["Catalog.of"] == Call(["model", "overrides"], {"model": None, "overrides": "None"}, set())
    found = {
        path: breaks(old, Call.parse(current[path]), UPGRADED_ARGUMENTS.get(path, ())) for path, old in calls.items()
    }
    assert {path: ways for path, ways in found.items() if ways} == {}


def test_every_error_is_still_caught_by_the_base_class():
    errors = [reference.resolve(line) for line in RELEASED if line.endswith("Error")]
    assert [error for error in errors if reference.resolve("DistgroupsError") not in error.__mro__] == []


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ("f(a=0, b=1, *, c=2, d=3, **more)", []),
        ("f(a, b=2, *, c=2, **more)", ["b has another default"]),
        ("f(a, b=1, **more)", ["c is gone"]),
        ("f(a, b=1, *, c=2)", ["** is gone"]),
        ("f(a, b=1, *, c=2, d, **more)", ["d is new and required"]),
        ("f(a, z=0, b=1, *, c=2, **more)", ["the order has changed"]),
    ],
)
def test_a_break_is_seen(new, expected):
    assert breaks(Call.parse("f(a, b=1, *, c=2, **more)"), Call.parse(new)) == expected
