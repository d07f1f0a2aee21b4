"""Hear a script write a file of tensors with `torch.save` or safetensors, which most libraries' saves come down to."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.backends.hooks.writers import path_of_open_file
from distgroups.backends.libraries.torch_internals import is_dtensor, local_tensor
from distgroups.backends.upstream import imported_class
from distgroups.base import call_sites

_DEPTH = 3  # of the dicts around a state dict
_STATE_KEYS = ("state_dict", "model_state_dict", "model_state", "model")
# Their files hold each rank's part by design.
_SHARDED_WRITERS = ("torch.distributed.checkpoint.", "deepspeed.", "distgroups.checkpoint.")


class SavedTensor(NamedTuple):
    within: str  # the keys of the dicts around its state dict
    key: str
    shape: tuple[int, ...]
    is_shard: bool = False  # by its own type


class SavedFile(NamedTuple):
    path: str
    tensors: list[SavedTensor]
    is_empty: bool  # it has a state dict, and no tensor


def hear_saves(hooks: QuietHooks, callback: Callable[[SavedFile], None]) -> None:
    """Call back once a local file is written."""

    def after_torch_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        path = f if isinstance(f, str | os.PathLike) else path_of_open_file(f)
        if path is not None and not _is_sharded_by_design():
            tensors = list(_tensors_in(obj, ()))
            callback(SavedFile(os.path.abspath(os.fsdecode(path)), tensors, not tensors and _has_empty_state(obj)))

    def after_serializing(data: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        if not _is_sharded_by_design():
            tensors = [SavedTensor("", key, _shape_in_safetensors(spec)) for key, spec in data.items()]
            callback(SavedFile(os.path.abspath(os.fsdecode(filename)), tensors, not tensors))

    hooks.surround(torch, "save", after=after_torch_save)
    # Libraries import save_file by name, so the hook goes on what it calls.
    hooks.once_imported("safetensors.torch", lambda one: hooks.surround(one, "serialize_file", after=after_serializing))


def _is_sharded_by_design() -> bool:
    return any(str(frame.f_globals.get("__name__")).startswith(_SHARDED_WRITERS) for frame in call_sites.frames())


def _has_empty_state(obj: Any) -> bool:
    candidates = [obj, *(obj.get(key) for key in _STATE_KEYS)] if isinstance(obj, dict) else []
    return any(isinstance(one, dict) and not one for one in candidates)


def _shape_in_safetensors(spec: Any) -> tuple[int, ...]:
    return tuple(spec["shape"] if isinstance(spec, dict) else spec.shape)  # older releases pass a dict


def _tensors_in(obj: Any, keys: tuple[str, ...]) -> Iterator[SavedTensor]:
    if isinstance(obj, torch.nn.Module):
        obj = dict(obj.named_parameters())
    if not isinstance(obj, Mapping) or len(keys) > _DEPTH:
        return
    for key, value in obj.items():
        if not isinstance(key, str):
            continue
        if isinstance(value, torch.Tensor):
            if not value.is_nested and not torch.nn.parameter.is_lazy(value):
                yield SavedTensor("/".join(keys), key, tuple(value.shape), _is_shard(value))
        else:
            yield from _tensors_in(value, (*keys, key))


def _is_shard(tensor: Any) -> bool:
    if isinstance(tensor, imported_class("torch.distributed._shard.sharded_tensor", "ShardedTensor")):
        return sum(shard.tensor.numel() for shard in tensor.local_shards()) < tensor.size().numel()
    return is_dtensor(tensor) and local_tensor(tensor).numel() < tensor.numel()
