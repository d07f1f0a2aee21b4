"""Keep the catalog's ties and frozen parameters where accelerate replaces a model's parameters before wrapping it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from distgroups.backends import LiveModel, TensorRef
from distgroups.backends.libraries import accelerate_internals
from distgroups.base.patches import Patches
from distgroups.catalog import Catalog


@contextlib.contextmanager
def ties_kept_on_meta(plugin: Any, model: nn.Module, catalog: Catalog) -> Iterator[None]:
    """Wrap the model inside this block.

    To load on the first rank alone, accelerate takes FSDP2's model to the meta device and back, which unties it.
    Each time it then calls `tie_weights`, but only transformers' models have one, for the ties that they declare.
    """
    with Patches() as patches:
        if plugin.fsdp_version == 2 and plugin.cpu_ram_efficient_loading and catalog.ties:
            own_method: Callable[[], None] = getattr(model, "tie_weights", lambda: None)
            ties = _ties_in(model, catalog)

            def tie_weights() -> None:
                own_method()
                _tie(ties)

            patches.set_attribute(model, "tie_weights", tie_weights)
        yield


def convert_for_transformer_engine(accelerator: Any, model: nn.Module, catalog: Catalog) -> None:
    """accelerate would do this while wrapping, with a new, trainable parameter for each name. It then finds it done."""
    if not accelerate_internals.uses_transformer_engine(accelerator):
        return
    from accelerate.utils import convert_model

    frozen = [name for name, param in model.named_parameters() if not param.requires_grad]
    with torch.no_grad():
        convert_model(model)
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    _tie(_ties_in(model, catalog))


def _ties_in(model: nn.Module, catalog: Catalog) -> list[list[TensorRef]]:
    params = LiveModel(model).parameters
    return [[params[name] for name in tie] for tie in catalog.ties]


def _tie(ties: list[list[TensorRef]]) -> None:
    for first, *others in ties:
        for other in others:
            setattr(other.module, other.attribute, getattr(first.module, first.attribute))
