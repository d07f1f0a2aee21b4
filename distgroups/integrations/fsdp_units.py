"""Steer accelerate's FSDP wrapping so that no tie is split between units."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from distgroups.backends import LiveModel
from distgroups.backends.libraries import accelerate_internals, transformers_internals
from distgroups.backends.models.fsdp1 import NEEDS_ORIG_PARAMS
from distgroups.base.errors import BackendError
from distgroups.base.patches import Patches
from distgroups.catalog import Catalog
from distgroups.config.plans import unit_classes
from distgroups.integrations.replaced_parameters import ties_kept_on_meta

_EMBEDDING_GETTERS = ("get_input_embeddings", "get_output_embeddings")


@contextlib.contextmanager
def ties_in_one_unit(plugin: Any, model: nn.Module, catalog: Catalog) -> Iterator[None]:
    """Wrap the model inside this block. The plugin, which later models share, is restored afterwards."""
    if plugin.fsdp_version == 1 and not plugin.use_orig_params:
        raise BackendError(NEEDS_ORIG_PARAMS)
    with Patches() as patches, ties_kept_on_meta(plugin, model, catalog):
        _resolve_policy(patches, plugin, model, catalog)
        barred = _modules_that_split_ties(model, catalog)
        if barred and plugin.auto_wrap_policy is not None:
            if plugin.fsdp_version == 1:
                policy = accelerate_internals.without_modules(plugin.auto_wrap_policy, barred)
                patches.set_attribute(plugin, "auto_wrap_policy", policy)
            else:
                _wrap_other_classes(patches, plugin, catalog, barred)
        if plugin.fsdp_version == 2 and _embedding_unit_splits_ties(model, catalog):
            for getter in _EMBEDDING_GETTERS:  # accelerate makes a unit of whatever these return
                patches.set_attribute(model, getter, lambda: None)
        yield


def _resolve_policy(patches: Patches, plugin: Any, model: nn.Module, catalog: Catalog) -> None:
    """Have the plugin work out its policy for this model now, so that it can be amended."""
    class_names = plugin.transformer_cls_names_to_wrap
    if not class_names and not accelerate_internals.unsplittable_classes(model):
        class_names = unit_classes(catalog)
    patches.set_attribute(plugin, "transformer_cls_names_to_wrap", class_names)
    patches.set_attribute(plugin, "auto_wrap_policy", plugin.auto_wrap_policy)  # the next line overwrites it
    plugin.set_auto_wrap_policy(model)


def _wrap_other_classes(patches: Patches, plugin: Any, catalog: Catalog, barred: set[nn.Module]) -> None:
    """For FSDP2 accelerate takes only class names or a size, so leave out the classes of the barred modules."""
    from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy

    if getattr(plugin.auto_wrap_policy, "func", None) is transformer_auto_wrap_policy:
        class_names = plugin.transformer_cls_names_to_wrap
    elif any(_numel(module) > (plugin.min_num_params or 0) for module in barred):
        class_names = unit_classes(catalog)
    else:
        return
    barred_names = {cls.__name__ for module in barred for cls in type(module).__mro__}
    allowed_names = [name for name in class_names if name not in barred_names]
    patches.set_attribute(plugin, "transformer_cls_names_to_wrap", allowed_names)
    patches.set_attribute(plugin, "auto_wrap_policy", functools.partial(transformer_auto_wrap_policy))


def _numel(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())


def _modules_that_split_ties(model: nn.Module, catalog: Catalog) -> set[nn.Module]:
    """The modules that hold some names of a tie, but not all."""
    modules = {node.name: node.module for node in LiveModel(model).root.walk()}
    barred = set()
    for tie in catalog.ties:
        ancestors = [_ancestors(name, modules) for name in tie]
        barred |= set.union(*ancestors) - set.intersection(*ancestors)
    # A checkpointing wrapper stands for the module inside it.
    wrappers = set(model.modules()) - set(modules.values())
    return barred | {wrapper for wrapper in wrappers if not barred.isdisjoint(wrapper.children())}


def _ancestors(name: str, modules: dict[str, nn.Module]) -> set[nn.Module]:
    path = name.split(".")
    return {modules[".".join(path[:depth])] for depth in range(len(path))}


def _embedding_unit_splits_ties(model: nn.Module, catalog: Catalog) -> bool:
    """Whether the input embedding or the head is tied to anything but each other's weight."""
    in_unit: set[nn.Module] = set()
    for end in (transformers_internals.embeddings(model, "input"), transformers_internals.embeddings(model, "output")):
        if isinstance(end, nn.Module):
            in_unit.update(end.modules())
    params = LiveModel(model).parameters
    for tie in catalog.ties:
        owners = {params[name].module for name in tie}
        if owners & in_unit and owners - in_unit:
            return True
    return False
