"""Hear a script change ZeRO-3 tensors inside a `GatheredParameters` block that will throw the changes away."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from distgroups.backends.hooks.quiet_hooks import QuietHooks, has_compiled
from distgroups.base.patches import Patches

_ROUNDINGS = 4  # to add something and take it away again leaves fewer, of the tensor's largest value
_MOST_SAVES = 4  # in one block that are looked into

Sampler = Callable[[torch.Tensor], torch.Tensor]


class _Gathered(NamedTuple):
    param: Any
    values: torch.Tensor  # some of them, as they were gathered
    partition_version: int


@dataclass
class _Block:
    gathered: list[_Gathered]
    patches: Patches = field(default_factory=Patches)
    saves: int = 0
    was_used: bool = False  # it ran a model or saved a change, which may then be meant for the block alone


class GatheredWrites:
    """`wants_block` is asked as each block begins. `ended` gets the parameters whose changes are lost."""

    def __init__(
        self, hooks: QuietHooks, sample: Sampler, wants_block: Callable[[], bool], ended: Callable[[list[Any]], None]
    ) -> None:
        self._hooks = hooks
        self._sample = sample
        self._wants_block = wants_block
        self._ended = ended
        self._blocks: dict[int, _Block] = {}  # by the id of their context
        hooks.once_imported("deepspeed.runtime.zero.partition_parameters", self._hook)

    def _hook(self, module: Any) -> None:
        self._hooks.surround(module.GatheredParameters, "__enter__", after=self._on_entered)
        self._hooks.surround(module.GatheredParameters, "__exit__", before=self._on_exit)

    def _on_entered(self, context: Any) -> None:
        if not context.enabled or context.src_rank is not None or not self._wants_block():
            return
        params = [param for param in context.params if _is_gathered_copy(param)]
        block = _Block([_Gathered(one, self._values(one), one.ds_tensor._version) for one in params])
        self._blocks[id(context)] = block
        self._hear_uses(block)

    def _on_exit(self, context: Any, error_type: Any = None, *details: Any) -> None:
        block = self._blocks.pop(id(context), None)
        if block is not None:
            block.patches.undo()
            self._ended([] if block.was_used or error_type is not None else self._changed(block))

    def _hear_uses(self, block: _Block) -> None:
        def on_save(*args: Any, prefix: str = "", **kwargs: Any) -> None:
            if not block.was_used and not prefix:  # a part of another module's state dict has one
                block.saves += 1
                block.was_used = block.saves > _MOST_SAVES or bool(self._changed(block))

        def on_forward(*args: Any) -> None:
            block.was_used = True

        quiet = self._hooks.quiet
        block.patches.surround(nn.Module, "state_dict", quiet(on_save))
        block.patches.surround(torch, "save", quiet(on_save))
        if "safetensors.torch" in sys.modules:
            block.patches.surround(sys.modules["safetensors.torch"], "serialize_file", quiet(on_save))
        if not has_compiled():
            block.patches.on_undo(nn.modules.module.register_module_forward_pre_hook(quiet(on_forward)).remove)

    def _changed(self, block: _Block) -> list[Any]:
        """Not those that the script has written to their partitions itself."""
        unwritten = [
            one
            for one in block.gathered
            if _is_gathered_copy(one.param) and one.param.ds_tensor._version == one.partition_version
        ]
        answers = [_differs(one.values, self._values(one.param)) for one in unwritten]
        return [one.param for one, answer in zip(unwritten, answers, strict=True) if answer]

    def _values(self, param: torch.Tensor) -> torch.Tensor:
        """With an element of each row, since a new token's may be all that is written."""
        data = param.detach()
        of_rows = data.reshape(len(data), -1)[:, 0] if data.ndim else data.reshape(1)
        return torch.cat([self._sample(data), of_rows])


def _is_gathered_copy(param: Any) -> bool:
    """On one rank, the gathered tensor is the partition itself."""
    is_whole = param.numel() > 0 and param.shape == param.ds_shape and param.is_floating_point()
    return is_whole and param.untyped_storage().data_ptr() != param.ds_tensor.untyped_storage().data_ptr()


def _differs(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    rounding = torch.finfo(old.dtype).eps * old.float().abs().max()
    return (new.to(old.device).float() - old.float()).abs().max() > _ROUNDINGS * rounding
