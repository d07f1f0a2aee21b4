"""Every change that distgroups makes to another library's objects, and its undoing."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, MutableMapping
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

Function = Callable[..., Any]
NOTHING_MORE = "nothing more"  # what `before` returns to `Patches.surround` if the other functions need not be called

_ABSENT: Any = object()
# For each wrapper that was undone while a later one covered it: what it had replaced.
_UNDONE: WeakKeyDictionary[Callable[..., Any], Any] = WeakKeyDictionary()


class _Switch:
    """torch.compile can trace a flag, and not a look into `_UNDONE`."""

    is_on = True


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
        self._cover(target, name, functools.partial(_wrapping, wrapper))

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
        return self._cover(target, name, functools.partial(_surrounding, before, after, on_result))

    def _cover(self, target: Any, name: str, make_cover: Callable[[Function, _Switch], Function]) -> Callable[[], None]:
        original = getattr(target, name)
        replaced = _own_attribute(target, name)
        switch = _Switch()
        cover = make_cover(original, switch)
        cover.__code__ = _passed_over_by_warnings(cover.__code__)
        functools.update_wrapper(cover, original)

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


def _wrapping(wrapper: Function, original: Function, switch: _Switch) -> Function:
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if not switch.is_on:
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    return wrapped


def _surrounding(
    before: Function | None, after: Function | None, on_result: Function | None, original: Function, switch: _Switch
) -> Function:
    def surrounded(*args: Any, **kwargs: Any) -> Any:
        if not switch.is_on or (before is not None and before(*args, **kwargs) is NOTHING_MORE):
            return original(*args, **kwargs)
        result = original(*args, **kwargs)
        if after is not None and switch.is_on:
            after(*args, **kwargs)
        if on_result is not None and switch.is_on:
            on_result(result, *args, **kwargs)
        return result

    return surrounded


@functools.cache
def _passed_over_by_warnings(code: CodeType) -> CodeType:
    """A warning finds its caller by counting frames. Ours would take its place, and a filter by module would miss.

    Python's `warnings` and `logging` count no frame whose file has both "importlib" and "_bootstrap" in its name.
    """
    return code.replace(co_filename=f"{code.co_filename} (as importlib._bootstrap)")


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
