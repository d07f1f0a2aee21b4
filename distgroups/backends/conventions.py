"""What models and optimizers of other libraries declare about themselves, mostly in private attributes."""

from __future__ import annotations

import copy
import importlib
import re
from collections.abc import Iterator
from typing import Any

import torch

from distgroups.backends.adapter import loaded, reads
from distgroups.backends.live import LiveModel

# unit-scaling's, S4's and Mamba's attributes on a tensor.
_TAG_ATTRIBUTES = frozenset({"mup_type", "mup_scaling_depth", "_optim", "_no_weight_decay"})
_NEEDS_MATRICES = re.compile(r"muon|adafactor|shampoo|soap|lamb|lars|lbfgs|galore", re.IGNORECASE)


def attribute_tags(tensor: torch.Tensor) -> dict[str, Any]:
    return {key: value for key, value in tensor.__dict__.items() if key in _TAG_ATTRIBUTES}


@reads("torch")
def allow_fast_optimizers(cls: type) -> None:
    """torch picks its foreach kernels by exact type; a Parameter subclass would silently get the slow loop."""
    for name in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        importlib.import_module(name)._foreach_supported_types.append(cls)


def needs_matrices(optimizer: type) -> bool:
    """Whether an optimizer's update of an element depends on the shape or the norm of its tensor."""
    return any(_NEEDS_MATRICES.search(cls.__name__) for cls in optimizer.__mro__)


def marked(module: Any, marker: str) -> Any:
    """What `get_input_embeddings` or `get_output_embeddings` returns, or None."""
    try:
        return getattr(module, marker)()
    except (AttributeError, NotImplementedError):
        return None


def declared_ties(live: LiveModel) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The pairs of tensors that a transformers config says are one."""
    for node in live.root.walk():
        model = node.module
        if not getattr(model.__dict__.get("config"), "tie_word_embeddings", False):
            continue
        # transformers 5 lists the ties that it made; before that, the two markers are all there is.
        if "all_tied_weights_keys" in model.__dict__:
            pairs = [[_resolve(model, name) for name in pair] for pair in model.all_tied_weights_keys.items()]
        else:
            ends = (marked(model, "get_output_embeddings"), marked(model, "get_input_embeddings"))
            pairs = [[getattr(end, "weight", None) for end in ends]]
        yield from ((a, b) for a, b in pairs if a is not None and b is not None)


def _resolve(module: Any, name: str) -> Any:
    for segment in name.split("."):  # by attribute, which PEFT's wrappers forward to the active copy
        module = getattr(module, segment, None)
    return module


def with_extra_state(live: LiveModel) -> list[str]:
    """The modules whose state dict holds more than parameters and buffers."""
    plain = torch.nn.Module.get_extra_state
    return [node.name or "the model" for node in live.root.walk() if node.cls.get_extra_state is not plain]


def base_prefix(live: LiveModel) -> str:
    """The prefix by which a transformers model with a head differs from the bare model."""
    return getattr(live.root.cls, "base_model_prefix", "")


def obsolete_keys(live: LiveModel) -> list[str]:
    """Regular expressions for keys that old checkpoints hold and the model says it no longer needs."""
    declared = (getattr(node.module, "_keys_to_ignore_on_load_unexpected", None) for node in _pretrained(live))
    return [pattern for patterns in declared for pattern in patterns or ()]


def _pretrained(live: LiveModel) -> Iterator[Any]:
    cls = loaded("transformers.modeling_utils", "PreTrainedModel")
    return (node for node in live.root.walk() if isinstance(node.module, cls))


@reads("transformers")
def config_files(live: LiveModel, dtype: torch.dtype | None) -> dict[str, str]:
    """The files beside the weights that `from_pretrained` reads, if the model is a transformers one."""
    model = live.root.module
    if not isinstance(model, loaded("transformers.modeling_utils", "PreTrainedModel")):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [live.root.cls.__name__], dtype
    files = {"config.json": config.to_json_string()}
    if model.can_generate() and model.generation_config is not None:
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files
