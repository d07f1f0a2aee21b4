"""How much clipping has shrunk each gradient, so that a norm taken at the step can be given as it was before.

ZeRO clips inside its step, and every other backend before it. The factor is measured, on this rank's own elements:
the norm that FSDP2 clips by cannot be read without a collective, and clipping by value has no one factor.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.backends.libraries.torch_internals import local_tensor
from distgroups.backends.upstream import reads
from distgroups.base.patches import Patches

Norms = dict[int, torch.Tensor]  # by parameter id, and still on the device


class _Clip(NamedTuple):
    before: torch.Tensor
    after: torch.Tensor
    nodes_made: int  # by autograd until then. Two clips with one count are of one gradient.


class ClipLog:
    """It hears clipping until `patches` are undone, while `is_on`. That costs two reads of the gradients."""

    def __init__(self, patches: Patches) -> None:
        self.is_on = True
        self._clips: dict[int, list[_Clip]] = {}  # by parameter id
        _HEARING.add(self)
        patches.on_undo(functools.partial(_HEARING.remove, self))

    @property
    def is_empty(self) -> bool:
        return not self._clips

    def add(self, before: Norms, after: Norms) -> None:
        """An earlier gradient's clips are dropped: a loss scaler has skipped its step."""
        nodes_made = torch.autograd._get_sequence_nr()
        for param_id, norm in before.items():
            earlier = [clip for clip in self._clips.get(param_id, ()) if clip.nodes_made == nodes_made]
            self._clips[param_id] = [*earlier, _Clip(norm, after[param_id], nodes_made)]

    def factor(self, param: torch.Tensor) -> float | torch.Tensor:
        """What its gradient's norm has been multiplied by. Asking does not wait for the device."""
        clips = self._clips.get(id(param), ())
        return math.prod(torch.where(clip.before == 0, 1.0, clip.after / clip.before) for clip in clips)

    def forget(self, params: Iterable[torch.Tensor] | None = None) -> None:
        """Call it once their gradients are used. By default it forgets all."""
        for param_id in list(self._clips) if params is None else map(id, params):
            self._clips.pop(param_id, None)


class _Hearing:
    """One set of patches serves all logs. A sweep that never stops its hooks would otherwise pile them up."""

    def __init__(self) -> None:
        self._logs: tuple[ClipLog, ...] = ()
        self._hooks = QuietHooks(Patches(), on_error=lambda error: None, on_capture=lambda: None)
        self._measure = self._hooks.quiet(_gradient_norms)
        self._is_inside_clip = False  # one way of clipping may call another

    def add(self, log: ClipLog) -> None:
        if not self._logs:
            self._hook_libraries()
        self._logs = (*self._logs, log)

    def remove(self, log: ClipLog) -> None:
        self._logs = tuple(other for other in self._logs if other is not log)
        if not self._logs:
            self._hooks.patches.undo()

    def _hook_libraries(self) -> None:
        patches = self._hooks.patches

        def hook_fsdp(fsdp: Any) -> None:
            patches.wrap(fsdp.FullyShardedDataParallel, "clip_grad_norm_", self._clip_module)

        def hook_deepspeed(engines: Any) -> None:  # without ZeRO
            patches.wrap(engines.DeepSpeedEngine, "clip_fp32_gradients", self._clip_module)

        for clip in (nn.utils.clip_grads_with_norm_, nn.utils.clip_grad_value_):  # clip_grad_norm_ calls the first
            _wrap_inside(patches, clip, self._clip_parameters)
        self._hooks.once_imported("torch.distributed.fsdp", hook_fsdp)
        self._hooks.once_imported("deepspeed.runtime.engine", hook_deepspeed)

    def _clip_parameters(self, clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_wanted():
            return clip(parameters, *args, **kwargs)
        params = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        return self._measured(params, lambda: clip(params, *args, **kwargs))

    def _clip_module(self, clip: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not self._is_wanted():
            return clip(module, *args, **kwargs)
        return self._measured(list(module.parameters()), lambda: clip(module, *args, **kwargs))

    def _is_wanted(self) -> bool:
        return not torch.compiler.is_compiling() and not self._is_inside_clip and any(log.is_on for log in self._logs)

    def _measured(self, params: Sequence[torch.Tensor], clip: Callable[[], Any]) -> Any:
        before = self._measure(params)
        self._is_inside_clip = True
        try:
            result = clip()
        finally:
            self._is_inside_clip = False
        after = self._measure(params)
        for log in self._logs:
            if log.is_on and before and after:
                log.add(before, after)
        return result


@reads("torch")
def _wrap_inside(patches: Patches, clip: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
    """A script may have imported the function by name. So the wrapper goes into the closure of torch's decorator."""
    decorated: Any = inspect.unwrap(clip, stop=lambda one: one.__code__.co_name == "_no_grad_wrapper")
    cell = decorated.__closure__[decorated.__code__.co_freevars.index("func")]
    inside = SimpleNamespace(function=cell.cell_contents)
    patches.on_undo(lambda: setattr(cell, "cell_contents", inside.function))
    patches.wrap(inside, "function", wrapper)
    cell.cell_contents = inside.function


def _gradient_norms(params: Sequence[torch.Tensor]) -> Norms:
    by_kind: dict[tuple[torch.device, torch.dtype], Norms] = defaultdict(dict)
    for param in params:
        if param.grad is not None:
            gradient = local_tensor(param.grad.detach())
            values = gradient.coalesce().values() if gradient.is_sparse else gradient
            by_kind[values.device, values.dtype][id(param)] = values
    norms: Norms = {}
    for (_, dtype), gradients in by_kind.items():
        wide = torch.promote_types(dtype, torch.float32)
        norms.update(zip(gradients, torch._foreach_norm(list(gradients.values()), 2, dtype=wide), strict=True))
    return norms


_HEARING = _Hearing()
