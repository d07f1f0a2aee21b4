"""The libraries' ways of writing, deleting and uploading a checkpoint, and how to hold each back."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from distgroups.backends.upstream import imported_class
from distgroups.base.imports import when_imported
from distgroups.base.patches import Patches


class Scratch(Protocol):
    def divert(self, path: Any) -> Path: ...
    def note_skipped(self, path: Any) -> None: ...
    def current(self, path: Any) -> Any: ...
    def holds(self, path: Any) -> bool: ...


class _Writer(NamedTuple):
    module: str
    owner: str | None  # a class, or None for a function of the module
    names: tuple[str, ...]  # of which a release may lack some


def _lightnings(package: str) -> tuple[_Writer, ...]:
    return (
        _Writer(f"{package}.trainer.trainer", "Trainer", ("save_checkpoint",)),
        _Writer(
            f"{package}.callbacks.model_checkpoint",
            "ModelCheckpoint",
            ("_save_checkpoint", "_remove_checkpoint", "_link_checkpoint"),
        ),
    )


_DCP = "torch.distributed.checkpoint"
_DCP_SAVES = ("save", "async_save", "save_state_dict")
_UPLOADS = ("create_commit", "upload_file", "upload_folder", "upload_large_folder")
_SKIPPED = (
    _Writer(f"{_DCP}.state_dict_saver", None, _DCP_SAVES),
    _Writer(_DCP, None, _DCP_SAVES),
    _Writer("deepspeed.runtime.engine", "DeepSpeedEngine", ("save_checkpoint", "save_16bit_model")),
    _Writer("accelerate.accelerator", "Accelerator", ("save_state", "save_model")),
    _Writer(
        "transformers.trainer",
        "Trainer",
        ("_save_checkpoint", "save_model", "save_state", "init_hf_repo", "push_to_hub", "_push_from_checkpoint"),
    ),
    _Writer("transformers.modeling_utils", "PreTrainedModel", ("save_pretrained", "push_to_hub")),
    _Writer("transformers.utils.hub", "PushToHubMixin", ("push_to_hub",)),
    _Writer("peft.peft_model", "PeftModel", ("save_pretrained",)),
    _Writer("huggingface_hub.hf_api", "HfApi", _UPLOADS),
    _Writer("huggingface_hub.hf_api", None, _UPLOADS),
    _Writer("lightning.fabric.fabric", "Fabric", ("save",)),
    _Writer("lightning_fabric.fabric", "Fabric", ("save",)),
    _Writer("lightning.fabric.plugins.io.torch_io", "TorchCheckpointIO", ("save_checkpoint", "remove_checkpoint")),
    _Writer("lightning_fabric.plugins.io.torch_io", "TorchCheckpointIO", ("save_checkpoint", "remove_checkpoint")),
    *_lightnings("lightning.pytorch"),
    *_lightnings("pytorch_lightning"),
    _Writer("distgroups.checkpoint.saving.save", None, ("save",)),
    _Writer("distgroups.checkpoint", None, ("save",)),
    _Writer("distgroups.checkpoint.running.checkpoints", "Checkpoints", ("save", "_save")),  # also when signalled
)
_TORCHS_SAVERS = [
    owner
    for owner in (torch, torch.serialization, torch.jit, torch.jit.RecursiveScriptModule, torch.export)
    if hasattr(owner, "save")  # torch 2.16 has no `torch.jit.save`
]
_SAFETENSORS = ("safetensors.torch", "safetensors.numpy")
# What the functions above call the place that they write to.
_DESTINATIONS = ("checkpoint_id", "save_dir", "output_dir", "save_directory", "filepath", "path")


def hold_back_writers(patches: Patches, scratch: Scratch) -> None:
    """A single file goes to the scratch folder, since it may be a cache that is read back. The rest is skipped."""
    for writer in _SKIPPED:
        patches.on_undo(when_imported(writer.module, functools.partial(_skip, patches, scratch, writer)))
    for owner in _TORCHS_SAVERS:
        patches.wrap(owner, "save", functools.partial(_save_aside, scratch))

    def serialize_aside(original: Callable[..., None], data: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        original(data, os.fspath(scratch.divert(filename)), *args, **kwargs)

    def load_current(original: Callable[..., Any], filename: Any, *args: Any, **kwargs: Any) -> Any:
        return original(scratch.current(filename), *args, **kwargs)

    def hook_safetensors(module: Any) -> None:
        patches.wrap(module, "serialize_file", serialize_aside)
        patches.wrap(module, "load_file", load_current)

    for name in _SAFETENSORS:
        patches.on_undo(when_imported(name, hook_safetensors))


def hear_native_writers(patches: Patches, callback: Callable[[Any], None]) -> None:
    """Call back with the path of each file that a library is about to write without Python's `open`."""

    def write(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        callback(args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename")))
        return original(*args, **kwargs)

    for owner in _TORCHS_SAVERS:
        patches.wrap(owner, "save", write)
    for name in _SAFETENSORS:
        patches.on_undo(when_imported(name, lambda module: patches.wrap(module, "serialize_file", write)))


def follow_background_saves(patches: Patches) -> Callable[[], None]:
    """Returns a function that waits for the saves that are still being written."""
    waits: list[Callable[[], Any]] = []

    def save_with_dcp(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        response = original(*args, **kwargs)
        waits.append(getattr(response, "upload_completion", response).result)
        return response

    def save_with_ours(original: Callable[..., None], checkpoints: Any, *args: Any, **kwargs: Any) -> None:
        original(checkpoints, *args, **kwargs)
        waits.append(checkpoints.wait)

    def wait_for_all() -> None:
        for wait in waits:
            wait()

    for name in (f"{_DCP}.state_dict_saver", _DCP):
        patches.on_undo(when_imported(name, lambda module: patches.wrap(module, "async_save", save_with_dcp)))
    ours = "distgroups.checkpoint.running.checkpoints"
    patches.on_undo(when_imported(ours, lambda module: patches.wrap(module.Checkpoints, "save", save_with_ours)))
    return wait_for_all


def _skip(patches: Patches, scratch: Scratch, writer: _Writer, module: Any) -> None:
    def skipped(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        destination = _destination(original, args, kwargs)
        scratch.note_skipped(destination)
        if original.__name__ == "async_save":
            return _finished_save(kwargs.get("async_stager"))
        return destination if original.__name__ == "save_state" else None

    owner = module if writer.owner is None else getattr(module, writer.owner)
    for name in writer.names:
        if isinstance(inspect.getattr_static(owner, name, None), staticmethod):
            patches.set_attribute(owner, name, staticmethod(lambda *args, **kwargs: None))
        elif hasattr(owner, name):
            patches.wrap(owner, name, skipped)


def _destination(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs
    named = (given[name] for name in _DESTINATIONS if given.get(name) is not None)
    return next(named, getattr(given.get("storage_writer"), "path", None))


def _finished_save(stager: Any) -> Any:
    future: Future[None] = Future()
    future.set_result(None)
    if not getattr(getattr(stager, "_config", None), "use_async_staging", False):
        return future
    return imported_class(f"{_DCP}.state_dict_saver", "AsyncSaveResponse")(future, future)


def _save_aside(scratch: Scratch, original: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(f, imported_class("fsspec.spec", "AbstractBufferedFile")):  # closing it would upload it
        scratch.note_skipped(None)
        f.discard()
        f.closed = True
        return
    path = f if isinstance(f, str | os.PathLike) else path_of_open_file(f)
    if path is None or scratch.holds(path):
        original(obj, f, *args, **kwargs)
        return
    original(obj, scratch.divert(path), *args, **kwargs)
    if path is f:
        return
    if f.readable():  # a temporary file, which is read back or renamed
        original(obj, f, *args, **kwargs)
    elif os.path.getsize(path) == 0:  # opening it has made it
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def path_of_open_file(file: Any) -> str | None:
    name = getattr(file, "name", None)
    if isinstance(name, int):
        name = os.path.realpath(f"/proc/self/fd/{name}")
    return os.fspath(name) if isinstance(name, str | os.PathLike) and os.path.isfile(name) else None
