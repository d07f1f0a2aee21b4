"""What PEFT would put in the files of a model's active adapter. PEFT itself is asked, about a skeleton."""

from __future__ import annotations

import copy
import importlib
import json
import os
import re
import sys
import warnings
from collections.abc import Iterable, Mapping
from importlib import metadata
from typing import Any

from distgroups.backends.models.live import LiveModel
from distgroups.backends.models.skeleton import skeleton_of, tensors_of
from distgroups.backends.upstream import imported_class, reads

_SCALING_SETTINGS = ("lora_alpha", "alpha", "alpha_pattern", "use_rslora", "scaling")


class ComputedAdapterError(Exception):
    """The adapter's file would hold values that PEFT computes, and not just the model's tensors."""


def is_peft_model(live: LiveModel) -> bool:
    return isinstance(live.root.module, imported_class("peft.peft_model", "PeftModel"))


@reads("peft")
def adapter_keys(live: LiveModel, with_embeddings: bool) -> dict[str, str]:
    """For each key of the adapter's file, the name of the model's tensor. Raises `ComputedAdapterError`.

    `with_embeddings` adds the base model's embeddings where PEFT does: if they are adapted or were resized.
    """
    skeleton = skeleton_of(live)
    adapter = skeleton.active_adapters[0]
    config = copy.copy(skeleton.peft_config[adapter])
    method = config.peft_type.value
    if config.is_prompt_learning:
        raise ComputedAdapterError(f"PEFT computes the prompt that it stores for {method}")
    config.base_model_name_or_path = _local_folder(config.base_model_name_or_path)  # or PEFT would ask the Hub
    skeleton.peft_config = {**skeleton.peft_config, adapter: config}
    tensors = tensors_of(skeleton)
    names = {id(tensor): name for name, tensor in tensors.items()}
    get_state_dict = importlib.import_module("peft").get_peft_model_state_dict
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they are about the arguments of PEFT's own save
            stored = get_state_dict(
                skeleton, dict(tensors), adapter, save_embedding_layers="auto" if with_embeddings else False
            )
    except Exception as error:  # each method has code of its own, which may want values
        raise ComputedAdapterError(f"PEFT cannot list the tensors of {method} by name alone ({error!r})") from error
    if any(id(tensor) not in names for tensor in stored.values()):
        raise ComputedAdapterError(f"PEFT computes some of the tensors that it stores for {method}")
    return {key: names[id(tensor)] for key, tensor in stored.items()}


@reads("peft")
def adapter_config(live: LiveModel) -> dict[str, Any]:
    """The active adapter's `adapter_config.json`, as JSON data."""
    model: Any = live.root.module
    config = model.peft_config[active_adapter(live)]
    fields = config.to_dict() | {"inference_mode": True}
    base = live.modules.get("base_model.model")
    if config.base_model_name_or_path is None:
        fields["base_model_name_or_path"] = getattr(base, "name_or_path", None) or None
    if config.task_type is None:
        base_class = next(node.cls for node in live.root.walk() if node.module is base)
        fields["auto_mapping"] = {"base_model_class": base_class.__name__, "parent_library": base_class.__module__}
    return dict(json.loads(json.dumps(fields, default=sorted)))  # the target modules are a set


def scaling_by_adapter(live: LiveModel) -> dict[str, dict[str, Any]]:
    """The `scaling_of` each adapter in a model of PEFT's, or in one that it has injected adapters into."""
    configs = getattr(live.root.module, "peft_config", None) if "peft" in sys.modules else None
    return {name: scaling_of(vars(config)) for name, config in configs.items()} if isinstance(configs, dict) else {}


def scaling_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that change what an adapter computes, and that no tensor's name or shape shows."""
    return json.loads(json.dumps({name: config[name] or None for name in _SCALING_SETTINGS if name in config}))


def active_adapter(live: LiveModel) -> str:
    model: Any = live.root.module
    return model.active_adapters[0]


def rescales_on_load(keys: Iterable[str], saved_config: Mapping[str, Any]) -> bool:
    """PEFT 0.22 halved the effect of LoRA on a `MultiheadAttention`'s output, and doubles older adapters to match."""
    if not any(".base_layer.out_proj.lora_B." in key for key in keys):
        return False
    return _release(str(saved_config.get("peft_version"))) < (0, 22) <= _release(metadata.version("peft"))


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def _local_folder(name_or_path: str | None) -> str | None:
    """The folder on this machine that has the base model's config, if one does."""
    if not name_or_path:
        return None
    if os.path.isfile(os.path.join(name_or_path, "config.json")):
        return name_or_path
    try:
        cached = importlib.import_module("huggingface_hub").try_to_load_from_cache(name_or_path, "config.json")
    except ValueError:  # it is no name of a repository
        return None
    return os.path.dirname(cached) if isinstance(cached, str) else None
