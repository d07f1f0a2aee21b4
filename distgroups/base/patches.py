"""Every change that distgroups makes to another library's objects, and its undoing."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, MutableMapping
from typing import Any
from weakref import WeakKeyDictionary

from distgroups.base.like_importlib_bootstrap import Function, Switch, surrounding, wrapping

_ABSENT: Any = object()
# For each wrapper that was undone while a later one covered it: what it had replaced.
_UNDONE: WeakKeyDictionary[Callable[..., Any], Any] = WeakKeyDictionary()


class Patches:
    """Patches that are undone together, latest first: by `undo`, or on leaving a `with` block.

    >>> settings = {"mode": "fast"}
    >>> with Patches() as patches:
    ...     patches.set_item(settings, "mode", "safe")
    >>> settings
    {'mode': 'fast'}
    """

    def __init__(self) -> None:
        self._undoing = contextlib.ExitStack()

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def undo(self) -> None:
        self._undoing.close()

    def on_undo(self, remove: Callable[[], Any]) -> None:
        """Take charge of a public hook, by the function that removes it."""
        self._undoing.callback(remove)

    def set_attribute(self, target: Any, name: str, value: Any) -> None:
        self._undoing.callback(_restore_attribute, target, name, _own_attribute(target, name))
        setattr(target, name, value)

    def set_item(self, mapping: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        if key in mapping:
            self._undoing.callback(mapping.__setitem__, key, mapping[key])
        else:
            self._undoing.callback(mapping.pop, key, None)
        mapping[key] = value

    def append(self, items: list[Any], item: Any) -> None:
        items.append(item)
        self._undoing.callback(items.remove, item)

    def wrap(self, target: Any, name: str, wrapper: Function) -> None:
        """Make ``target.name(...)`` call ``wrapper(original, ...)``. Wrappers may be undone in any order."""
        self._cover(target, name, functools.partial(wrapping, wrapper))

    def surround(
        self,
        target: Any,
        name: str,
        before: Function | None = None,
        after: Function | None = None,
        on_result: Function | None = None,
    ) -> Callable[[], None]:
        """Give the arguments of ``target.name(...)`` to `before` and `after`, and the result and them to `on_result`.

        Unlike a wrapper, this adds no frame that a warning could be laid to. Returns a function that undoes it early.
        """
        return self._cover(target, name, functools.partial(surrounding, before, after, on_result))

    def _cover(self, target: Any, name: str, make_cover: Callable[[Function, Switch], Function]) -> Callable[[], None]:
        original = getattr(target, name)
        replaced = _own_attribute(target, name)
        switch = Switch()
        cover = functools.wraps(original)(make_cover(original, switch))

        def uncover() -> None:
            switch.is_on = False
            _UNDONE[cover] = replaced
            # If someone has wrapped it since, ours stays beneath theirs and passes calls through.
            if _own_attribute(target, name) is cover:
                _restore_attribute(target, name, _beneath_undone(cover))

        setattr(target, name, cover)
        self._undoing.callback(uncover)
        return uncover


# Patches that last as long as the process, because objects that rely on them may too.
PROCESS_WIDE = Patches()


def _own_attribute(target: Any, name: str) -> Any:
    """What the object itself holds, as opposed to what its class gives it."""
    return vars(target).get(name, _ABSENT)


def _restore_attribute(target: Any, name: str, value: Any) -> None:
    if value is _ABSENT:
        delattr(target, name)
    else:
        setattr(target, name, value)


def _beneath_undone(value: Any) -> Any:
    while callable(value) and value in _UNDONE:
        value = _UNDONE[value]
    return value
