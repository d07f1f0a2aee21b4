"""What we read of DeepSpeed's set-up and of its config's schema."""

from __future__ import annotations

import copy
import functools
import importlib
import inspect
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, get_args

import pydantic
import torch
from packaging.version import Version

from distgroups.backends.upstream import reads
from distgroups.base.errors import BackendError, require, warn
from distgroups.base.patches import PROCESS_WIDE

# Get DeepSpeed ready to run: on CPU ranks, and in a release that is known to train correctly.


OLDEST_SOUND_RELEASE = Version("0.20")


@reads("deepspeed")
def run_on_cpu() -> None:
    """Make DeepSpeed use CPU ranks without compiling anything."""
    if "DS_ACCELERATOR" not in os.environ:
        PROCESS_WIDE.set_item(os.environ, "DS_ACCELERATOR", "cpu")
    device = require("deepspeed").get_accelerator().device_name()
    if device != "cpu":
        raise BackendError(f"DeepSpeed has already chosen {device}. Set DS_ACCELERATOR=cpu before importing it.")
    warn_once_if_too_old()
    compatible_ops = importlib.import_module("deepspeed.ops").__compatible_ops__
    PROCESS_WIDE.set_item(compatible_ops, "deepspeed_shm_comm", False)


@functools.cache
def warn_once_if_too_old() -> None:
    installed = Version(require("deepspeed").__version__)
    if installed.release < OLDEST_SOUND_RELEASE.release:
        warn(
            f"DeepSpeed {installed} is older than {OLDEST_SOUND_RELEASE}, the oldest that distgroups supports. "
            "Older releases can accumulate gradients wrongly and corrupt ZeRO-3's weights in ways that no check "
            f"here can see. Run: pip install 'deepspeed>={OLDEST_SOUND_RELEASE}'"
        )


# Ask the installed DeepSpeed which config keys it reads, by watching it parse a config.


Path = tuple[str, ...]
KnownKeys = dict[Path, set[str]]  # for each section whose keys can be told, the ones that are read

_MINIMAL = {"train_micro_batch_size_per_gpu": 1}
_READ_WHEN_DISTRIBUTED = ("sequence_parallel_size", "data_parallel_size")
# Sections that a pydantic model validates, and the attribute of the parsed config that holds it.
_MODELS = {
    "zero_optimization": "zero_config",
    "fp16": "float16_config",
    "bf16": "bfloat16_config",
    "bfloat16": "bfloat16_config",
}

# The classes in deepspeed.ops behind an optimizer type.
_ON_DEVICE = {"adam": "adam.FusedAdam", "lamb": "lamb.FusedLamb", "lion": "lion.FusedLion"}
_OFFLOADED = {
    "adam": "adam.DeepSpeedCPUAdam",
    "adagrad": "adagrad.DeepSpeedCPUAdagrad",
    "lion": "lion.DeepSpeedCPULion",
}
_ADAM_SWITCHES = ("torch_adam", "adam_w_mode", "fp32_optimizer_states")


class ParseResult(NamedTuple):
    known_keys: KnownKeys
    strict_sections: set[Path]  # where an unknown key is an exception, not ignored
    rejection: str | None


@reads("deepspeed")
def parse(config: Mapping[str, Any]) -> ParseResult:
    """`config` must have no "auto" values and no batch sizes: DeepSpeed would check those against this process."""
    config_class = importlib.import_module("deepspeed.runtime.config").DeepSpeedConfig
    keys_read: KnownKeys = defaultdict(set, {(): set(_READ_WHEN_DISTRIBUTED)})
    defaults = config_class(_recording(_MINIMAL, (), keys_read))
    rejection = None
    try:
        config_class(_recording({**config, **_MINIMAL}, (), keys_read))
    except Exception as error:  # its checks are assertions, pydantic's errors and whatever a wrong type causes
        rejection = _describe(error)
        keys_read = {(): keys_read[()]}  # it may have stopped halfway through a section
    fields: KnownKeys = {}
    for key, attribute in _MODELS.items():
        fields.update(_fields(type(getattr(defaults, attribute)), (key,)))
    return ParseResult({**keys_read, **fields}, set(fields), rejection)


class _RecordingSection(dict[str, Any]):
    """A section of a config that notes in `keys_read` each key that is looked up in it."""

    path: Path
    keys_read: KnownKeys

    def __contains__(self, key: Any) -> bool:
        self.keys_read[self.path].add(key)
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self.keys_read[self.path].add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.keys_read[self.path].add(key)
        return super().get(key, default)

    def keys(self) -> Any:
        return self  # so that `key in section.keys()` is seen too

    def __iter__(self) -> Iterator[str]:
        return super().__iter__()  # makes `**section` go through __getitem__

    def __copy__(self) -> _RecordingSection:
        return self

    def __deepcopy__(self, memo: Any) -> _RecordingSection:
        return _recording(dict(self.items()), self.path, self.keys_read)


def _recording(value: Any, path: Path, keys_read: KnownKeys) -> Any:
    """A copy of `value` whose sections record lookups, except those that a pydantic model validates."""
    is_validated = bool(path) and path[0] in _MODELS
    if is_validated or not isinstance(value, Mapping):
        return copy.deepcopy(value)
    section = _RecordingSection({key: _recording(inner, (*path, key), keys_read) for key, inner in value.items()})
    section.path = path
    section.keys_read = keys_read
    return section


def _describe(error: Exception) -> str:
    if isinstance(error, pydantic.ValidationError):
        return "; ".join(f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors())
    return str(error) or type(error).__name__


def _fields(model: type[pydantic.BaseModel], path: Path) -> Iterator[tuple[Path, set[str]]]:
    yield path, {key for name, field in model.model_fields.items() for key in (name, field.alias) if key}
    for name, field in model.model_fields.items():
        for inner in (field.annotation, *get_args(field.annotation)):
            if inspect.isclass(inner) and issubclass(inner, pydantic.BaseModel):
                yield from _fields(inner, (*path, name))


@reads("deepspeed")
def optimizer_types() -> list[str]:
    return list(importlib.import_module("deepspeed.runtime.config").DEEPSPEED_OPTIMIZERS)


@reads("deepspeed")
def optimizer_keys(optimizer_type: str, params: Mapping[str, Any], is_offloaded: bool) -> set[str] | None:
    """The keys that an optimizer block's `params` may have, or None if that cannot be told."""
    family = "adam" if optimizer_type.lower() == "adamw" else optimizer_type.lower()
    own_class = (_OFFLOADED if is_offloaded else _ON_DEVICE).get(family)
    if family == "adam" and params.get("torch_adam"):
        optimizer_class: Any = torch.optim.AdamW
    elif own_class is not None:
        module, _, name = own_class.partition(".")
        optimizer_class = getattr(importlib.import_module(f"deepspeed.ops.{module}"), name)
    elif family != "muon" and inspect.isclass(getattr(torch.optim, optimizer_type, None)):
        optimizer_class = getattr(torch.optim, optimizer_type)
    else:
        return None
    keys = set(inspect.signature(optimizer_class).parameters) - {"params", "model_params", "max_grad_norm"}
    return keys.union(_ADAM_SWITCHES) if family == "adam" else keys


@reads("deepspeed")
def scheduler_types() -> dict[str, Any]:
    schedules = importlib.import_module("deepspeed.runtime.lr_schedules")
    return {name: getattr(schedules, name) for name in schedules.VALID_LR_SCHEDULES}
