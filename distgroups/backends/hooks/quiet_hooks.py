"""Hooks that cannot harm a job: their errors stay inside, and torch.compile neither traces them nor breaks on them."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from distgroups.base.imports import when_imported
from distgroups.base.patches import NOTHING_MORE, Patches

Hook = Callable[..., Any]
# Whether a hook is skipped while the hooks rest. A function is asked at each call, with the tuple of its positional
# arguments, and must not raise.
Rest = bool | Callable[[tuple[Any, ...]], bool]

_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


class QuietHooks:
    """Makes hooks, and puts them around other libraries' functions until `patches` are undone."""

    def __init__(self, patches: Patches, on_error: Callable[[Exception], None], on_capture: Callable[[], None]) -> None:
        self.patches = patches
        self.is_resting = False  # whoever listens has no use for details until further notice
        self._on_error = on_error
        self._on_capture = on_capture

    def quiet(self, function: Hook, *, rests: Rest = False, when_resting: Any = None) -> Hook:
        """In compiled or traced code, and in a CUDA graph, the hook does nothing. If `function` raises, it gives None.

        The script's dispatch modes do not see its work. Selective checkpointing would expect to see it again.
        A function in `rests` has none of that protection, so it must wait for no device. A hook that rests gives
        `when_resting`.
        """

        def protected(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or torch.jit.is_tracing():
                return None
            compiler = torch._C._dynamo.eval_frame.set_eval_frame(None)
            try:
                if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                    return self._on_capture()  # to read a tensor now would spoil the capture, and end the job
                with _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext():
                    return function(*args, **kwargs)
            except Exception as error:
                self._on_error(error)
                return None
            finally:
                torch._C._dynamo.eval_frame.set_eval_frame(compiler)

        def resting(*args: Any, **kwargs: Any) -> Any:
            if _is_dynamo_compiling():  # it must not see the flag, or it would compile anew when that changes
                return None
            if self.is_resting and (rests is True or rests(args)):  # type: ignore[operator]
                return when_resting
            return protected(*args, **kwargs)

        for hook in (protected, resting, rests):
            if callable(hook):
                self._never_compile(hook)
        return resting if rests else protected

    def surround(
        self,
        owner: Any,
        name: str,
        before: Hook | None = None,
        after: Hook | None = None,
        *,
        on_result: Hook | None = None,
        rests: Rest = False,
    ) -> Callable[[], None]:
        """As `Patches.surround`, with each function made quiet."""
        quiet = functools.partial(self.quiet, rests=rests, when_resting=NOTHING_MORE)
        before, after, on_result = (None if one is None else quiet(one) for one in (before, after, on_result))
        remove = self.patches.surround(owner, name, before, after, on_result)
        self._never_compile(getattr(owner, name))
        return remove

    def once_imported(self, module: str, install: Callable[[Any], object]) -> None:
        self.patches.on_undo(when_imported(module, self.quiet(install)))

    def _never_compile(self, function: Hook) -> None:
        """After a graph break, torch.compile would take the function for a program of its own."""
        code = function.__code__
        if code not in _NEVER_COMPILED:
            _NEVER_COMPILED.add(code)
            when_imported("torch._dynamo.eval_frame", lambda eval_frame: eval_frame.skip_code(code))


_NEVER_COMPILED: set[Any] = set()


def has_compiled() -> bool:
    """Whether torch.compile has been at work in this process."""
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0) > 0
