"""A wrapped model as it was before wrapping, without its values, for other libraries to inspect."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from distgroups.backends.libraries.torch_internals import unsharded_class
from distgroups.backends.models.live import LiveModel


def skeleton_of(live: LiveModel) -> Any:
    """Modules of the original classes, with no wrappers and no hooks, and meta tensors of the logical shapes.

    Their other attributes, such as configs, are shared with the live model. Tied names get a tensor each.
    """
    copies: dict[str, Any] = {}
    for name, module in live.modules.items():
        copy: Any = object.__new__(unsharded_class(type(module)))
        vars(copy).update({key: value for key, value in vars(module).items() if not isinstance(value, torch.Tensor)})
        vars(copy).update(vars(nn.Module()))
        copies[name] = copy
        if name:
            parent, _, attribute = name.rpartition(".")
            copies[parent]._modules[attribute] = copy
        for attribute, tensor in module._parameters.items():
            if tensor is None:
                copy._parameters[attribute] = None
    for name, ref in live.parameters.items():
        empty = torch.empty(live.shape(ref.tensor), device="meta")
        copies[name.rpartition(".")[0]]._parameters[ref.attribute] = nn.Parameter(empty, ref.tensor.requires_grad)
    for name, ref in live.buffers.items():
        owner = copies[name.rpartition(".")[0]]
        owner._buffers[ref.attribute] = torch.empty(ref.tensor.shape, device="meta")
        if not ref.persistent:
            owner._non_persistent_buffers_set.add(ref.attribute)
    return copies[""]


def tensors_of(skeleton: nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters and persistent buffers, by name. A module's own `state_dict` might want their values."""
    tensors: dict[str, torch.Tensor] = dict(skeleton.named_parameters())
    for name, buffer in skeleton.named_buffers():
        owner, _, attribute = name.rpartition(".")
        if attribute not in skeleton.get_submodule(owner)._non_persistent_buffers_set:
            tensors[name] = buffer
    return tensors
