"""Selectors: printable predicates over catalog entries."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from distgroups.base.errors import PlanError
from distgroups.catalog import Catalog, Entry
from distgroups.catalog.globs import has_wildcard
from distgroups.planning import conditions
from distgroups.planning.rules import Rule

MAX_NESTING = 100
_MAX_SHOWN_OPERATIONS = 20


class Selector:
    """Make one with `where`, combine with ``&``, ``|`` and ``~``, and call it on an entry.

    Example:
        >>> vectors_outside_the_head = dg.where(ndim=1) & ~dg.where(role="head")
        >>> [entry.name for entry in catalog if vectors_outside_the_head(entry)]
        ['norm.weight', 'norm.bias']
    """

    def alias_mask(self, entry: Entry) -> int:
        """A bit for each of `entry.aliases` through which it is matched; 0 if it is not."""
        return self.reach(entry)

    def reach(self, entry: Entry) -> int:
        """Another name for `alias_mask`. A subclass overrides either."""
        if type(self).alias_mask is Selector.alias_mask:
            raise NotImplementedError
        return self.alias_mask(entry)

    def leaves(self) -> Iterator[_Where]:
        raise NotImplementedError

    def __call__(self, entry: Entry) -> bool:
        return self.alias_mask(entry) != 0

    def __and__(self, other: Selector) -> Selector:
        return _extend(self, _Operation("&", other)) if isinstance(other, Selector) else NotImplemented

    def __or__(self, other: Selector) -> Selector:
        return _extend(self, _Operation("|", other)) if isinstance(other, Selector) else NotImplemented

    def __invert__(self) -> Selector:
        return _extend(self, _Operation("~", None))

    def __bool__(self) -> NoReturn:
        raise PlanError("Combine selectors with &, | and ~; `and`, `or` and `not` would drop one of them.")

    def set(self, **options: Any) -> Rule:
        """A rule that sets options. A value may be a function of the entry."""
        return Rule.checked(self, "set", options)

    def scale(self, **factors: float | Callable[[Entry], float]) -> Rule:
        """A rule that multiplies options, after every `set`. A factor may be a function of the entry."""
        return Rule.checked(self, "scale", factors)

    def exclude(self) -> Rule:
        """A rule that leaves tensors out of every group. They still get gradients; to hold one still, freeze it."""
        return Rule(self, "exclude", {})

    def dead_globs(self, catalog: Catalog) -> list[str]:
        """Globs that match nothing. Beside others, or under ``~``, a misspelled one leaves the rule alive."""
        globs = [glob for leaf in self.leaves() for glob in leaf.globs if glob not in catalog]
        selectors = {glob: where(glob) for glob in globs}
        return [glob for glob, alone in selectors.items() if not any(map(alone, candidates(alone, catalog)))]

    def near_misses(self, catalog: Catalog) -> str:
        hints = (hint for leaf in self.leaves() for hint in leaf.hints(catalog))
        first_hints = dict.fromkeys(itertools.islice(hints, 8))
        return "".join(first_hints) or " Each condition matches something, but nothing meets them all."


def where(
    *globs: str,
    regex: str | None = None,
    role: str | Collection[str] | None = None,
    kind: str | Collection[str] | None = None,
    component: str | Collection[str] | None = None,
    layer: int | Collection[int] | None = None,
    stack: str | Collection[str] | None = None,
    ndim: int | Collection[int] | None = None,
    module: type | str | Collection[type | str] | None = None,
    tag: str | Mapping[str, Any] | None = None,
    tied: bool | None = None,
    test: Callable[[Entry], Any] | None = None,
) -> Selector:
    """Select the entries that meet every condition given. Several values for one condition mean any of them.

    A glob matches a whole name and its ``*`` crosses dots; `regex` is searched for. `role` also matches by
    dotted prefix. `module` is a class, or its name, that owns or encloses the tensor. `tag` is a tag's name
    or a dict of values. A tied entry is selected if any of its names is.

    `stack` is a module's path, or a part of it, such as "language_model". It selects what is inside that
    module, and makes `layer` count from the start of its stack of blocks.

    Example:
        >>> [entry.name for entry in catalog.select(dg.where("*.weight", ndim=2))]
        ['embed.weight', 'head.weight']
    """
    if module is not None:
        classes = module if isinstance(module, Iterable) and not isinstance(module, type | str) else [module]
        module = [getattr(cls, "__name__", cls) for cls in classes]
    if not isinstance(regex, str | re.Pattern | None) or not isinstance(tag, str | Mapping | None):
        raise PlanError("regex takes one pattern, and tag one name or a dict of values. Join several selectors with |.")
    multi_valued = {
        "glob": globs or None,
        "role": role,
        "kind": kind,
        "component": component,
        "stack": stack,
        "layer": layer,
        "ndim": ndim,
        "module": module,
    }
    single_valued = {"regex": regex, "tag": tag, "tied": tied, "test": test}
    given: dict[str, Any] = {}
    for condition, wanted in (multi_valued | single_valued).items():
        if wanted is not None:
            given[condition] = conditions.checked_values(condition, wanted) if condition in multi_valued else wanted
    return _Where(given)


def candidates(selector: object, catalog: Catalog) -> Iterable[Entry]:
    """The entries that a selector may match. Whole names are looked up, so a rule for each tensor stays linear."""
    if not isinstance(selector, _Where) or not selector.globs or any(map(has_wildcard, selector.globs)):
        return catalog.entries
    named = (catalog[name] for name in selector.globs if name in catalog)
    return {entry.name: entry for entry in named}.values()


class _Where(Selector):
    def __init__(self, given: dict[str, Any]) -> None:
        self._given = given
        self.globs = given.get("glob", ())
        self._tests = conditions.make_tests(given)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Where, (self._given,)

    def alias_mask(self, entry: Entry) -> int:
        mask = 0
        bit = 1
        for registration in entry.registrations:
            for test in self._tests:
                if not test(entry, registration):
                    break
            else:
                mask |= bit
            bit <<= 1
        return mask

    def leaves(self) -> Iterator[_Where]:
        yield self

    def hints(self, catalog: Catalog) -> Iterator[str]:
        """A sentence of help for each condition that nothing meets."""
        for condition, wanted in self._given.items():
            if condition == "layer" and "stack" in self._given:  # it then means another thing than it does alone
                continue
            alone = _Where({condition: wanted})
            if condition == "stack" and "layer" in self._given:
                alone = _Where({"stack": wanted, "layer": self._given["layer"]})
            if not any(map(alone, catalog)):
                yield conditions.hint(condition, wanted, catalog)

    def __repr__(self) -> str:
        arguments = (conditions.as_argument(condition, wanted) for condition, wanted in self._given.items())
        return f"where({', '.join(arguments)})"


class _Operation(NamedTuple):
    operator: str  # "&", "|" or "~"
    operand: Selector | None  # None for "~"


@dataclass(frozen=True, repr=False)
class _Chain(Selector):
    """A selector and what is done to it, from left to right. It is flat, so no length meets the recursion limit."""

    first: Selector
    operations: tuple[_Operation, ...]
    nesting: int  # how deep chains stand inside its operands

    def alias_mask(self, entry: Entry) -> int:
        mask = self.first.alias_mask(entry)
        for operator, operand in self.operations:
            if operand is None:
                all_aliases = (1 << len(entry.registrations)) - 1
                mask = 0 if mask else all_aliases
            elif operator == "|":
                mask |= operand.alias_mask(entry)
            elif mask:
                mask = _both(mask, operand.alias_mask(entry))
        return mask

    def leaves(self) -> Iterator[_Where]:
        yield from self.first.leaves()
        for operation in self.operations:
            if operation.operand is not None:
                yield from operation.operand.leaves()

    def __repr__(self) -> str:
        written = repr(self.first)
        for operator, operand in self.operations[:_MAX_SHOWN_OPERATIONS]:
            written = f"~{written}" if operand is None else f"({written} {operator} {operand!r})"
        unshown = len(self.operations) - _MAX_SHOWN_OPERATIONS
        return f"({written} and {unshown} more)" if unshown > 0 else written


def _both(left: int, right: int) -> int:
    """The names that both sides match. If they match a tied tensor through different names, all of those."""
    if not right:
        return 0
    return (left & right) or (left | right)


def _extend(selector: Selector, operation: _Operation) -> _Chain:
    chain = selector if isinstance(selector, _Chain) else _Chain(selector, (), nesting=0)
    operator, operand = operation
    if not isinstance(operand, _Chain):
        return _Chain(chain.first, (*chain.operations, operation), chain.nesting)
    if operand.nesting < MAX_NESTING:
        return _Chain(chain.first, (*chain.operations, operation), max(chain.nesting, operand.nesting + 1))
    if any(inner.operator != operator for inner in operand.operations):
        raise PlanError(
            f"Selectors are nested over {MAX_NESTING} deep. "
            "Add to a long one on its right, as in selector = selector | where(...)."
        )
    # a | (b | c) is (a | b) | c, and so for &.
    return _Chain(
        chain.first, (*chain.operations, _Operation(operator, operand.first), *operand.operations), MAX_NESTING
    )


class _StoredChain(_Chain):
    """Stored pickles name its three subclasses, and give each a left and a right, or an inner selector."""

    operator: str

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "inner" in state:
            state = vars(~state["inner"])
        elif "left" in state:
            state = vars(_extend(state["left"], _Operation(self.operator, state["right"])))
        vars(self).update(state)


class _Either(_StoredChain):
    operator = "|"


class _Both(_StoredChain):
    operator = "&"


class _Not(_StoredChain):
    pass
