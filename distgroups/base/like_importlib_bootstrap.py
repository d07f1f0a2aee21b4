"""The frames that a patch puts between a function and its caller.

A warning names its caller by counting frames, so ours would take the caller's place, and a filter by module would
stop matching. Python's `warnings` and `logging` pass over a frame if the name of its file has both "importlib" and
"_bootstrap" in it. Before Python 3.12 there is no other way to be passed over, and after it only the warner can ask.
That is why this file has its name.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]
NOTHING_MORE = "nothing more"  # what `before` returns if the other functions need not be called


class Switch:
    """torch.compile can trace a flag, and not a look into a weak dictionary."""

    is_on = True


def wrapping(wrapper: Function, original: Function, switch: Switch) -> Function:
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if not switch.is_on:
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    return wrapped


def surrounding(
    before: Function | None, after: Function | None, on_result: Function | None, original: Function, switch: Switch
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
