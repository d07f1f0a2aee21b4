"""Restore ties, and leave the meta device without breaking them."""

from __future__ import annotations

from collections.abc import Collection
from typing import TypeVar

import torch
from torch import nn

from distgroups.backends import LiveModel, TensorRef
from distgroups.base.errors import CatalogError
from distgroups.catalog.catalog import Catalog
from distgroups.catalog.tags import Parameter
from distgroups.sharding.pieces import as_bytes

M = TypeVar("M", bound=nn.Module)
_MATERIALIZED = "_distgroups_materialized"


def retie(catalog: Catalog, model: nn.Module, *, keep: str | Collection[str] = ()) -> list[str]:
    """Make each of the catalog's ties one parameter again, and return the names that were repointed.

    Copies with different values are merged only if `keep` says which wins: "first" for every tie's
    canonical name, or the winning names. On an error nothing is changed. Call it before wrapping.

    Example:
        >>> model.head.weight = model.embed.weight
        >>> catalog = dg.Catalog.of(model)
        >>> model.head.weight = nn.Parameter(model.head.weight.detach().clone())  # the tie comes apart
        >>> repointed = dg.retie(catalog, model)
        >>> model.head.weight is model.embed.weight
        True
    """
    live = LiveModel(model)
    winners = {keep} if isinstance(keep, str) else set(keep)
    unknown = winners - {"first"} - {name for tie in catalog.ties for name in tie}
    if unknown:
        raise CatalogError(f'keep is "first" or names of tied parameters, not {", ".join(sorted(unknown))}.')
    new_tensors = {}
    for tie in catalog.ties:
        gone = [name for name in tie if name not in live.parameters]
        if gone:
            raise CatalogError(f"{', '.join(gone)} is gone from the model. Take a new catalog.")
        refs = [live.parameters[name] for name in tie]
        if len({id(ref.tensor) for ref in refs}) > 1:
            kept = _copy_to_keep(live, refs, winners)
            new_tensors.update({ref.name: kept for ref in refs if ref.tensor is not kept})
    for name, tensor in new_tensors.items():
        ref = live.parameters[name]
        setattr(ref.module, ref.attribute, tensor)
    return list(new_tensors)


def _copy_to_keep(live: LiveModel, refs: list[TensorRef], keep: set[str]) -> torch.Tensor:
    names = " and ".join(ref.name for ref in refs)
    if any(live.handling(ref.tensor).is_wrapped for ref in refs):
        raise CatalogError(f"{names} are already wrapped apart. Call retie before wrapping, and wrap them in one unit.")
    if len({ref.tensor.shape for ref in refs}) > 1:
        raise CatalogError(f"{names} have different shapes now, so they cannot be one. Take a new catalog.")
    chosen = [ref.tensor for ref in refs if ref.name in keep]
    if len(chosen) > 1:
        raise CatalogError(f"keep names more than one of {names}. Name one.")
    if chosen:
        return chosen[0]
    with_values = [ref.tensor for ref in refs if not ref.tensor.is_meta]
    if not with_values:
        return refs[0].tensor
    first, *others = with_values
    if "first" in keep or all(torch.equal(as_bytes(first), as_bytes(other).to(first.device)) for other in others):
        return first
    raise CatalogError(
        f"{names} hold different values, and tying them would discard one. "
        f'Say which wins: keep="{refs[0].name}", or keep="first" for every tie (right after to_empty(), any will do).'
    )


def materialize(model: M, device: torch.device | str | int, *, recurse: bool = True) -> M:
    """Give memory to the tensors on the meta device, like `to_empty`, but keep ties, tags and identity.

    Floats are filled with NaN and signed integers with their minimum, so that a tensor that is never
    initialized or loaded shows at once. Tensors that are already real stay as they are. It works on a
    model that FSDP2 has sharded, and with ``recurse=False`` inside FSDP1's `param_init_fn`.

    Non-persistent buffers are in no checkpoint, so initialize those yourself. For FSDP1, pass
    ``param_init_fn=lambda module: dg.materialize(module, device, recurse=False)``.

    Example:
        >>> layer = nn.Linear(2, 2, device="meta")
        >>> _ = dg.materialize(layer, "cpu")
        >>> layer.weight.isnan().all().item()
        True
    """
    for module in model.modules() if recurse else [model]:
        if any(tensor.is_meta for tensor in [*module.parameters(recurse=False), *module.buffers(recurse=False)]):
            vars(module)[_MATERIALIZED] = True  # on the module, since wrappers replace its tensors
    for tensor in [*model.parameters(recurse), *model.buffers(recurse)]:
        if not tensor.is_meta:
            continue
        real = torch.empty_like(tensor.detach(), device=device)
        real.fill_(_filler(real.dtype))
        if isinstance(tensor, nn.Parameter):
            parameter_class = Parameter if isinstance(tensor, Parameter) else nn.Parameter
            real = parameter_class(real, tensor.requires_grad)
        real.__dict__.update(tensor.__dict__)
        torch.utils.swap_tensors(tensor, real)
    return model


def _filler(dtype: torch.dtype) -> float:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.nan
    return torch.iinfo(dtype).min if dtype.is_signed else 0


def was_materialized(module: nn.Module) -> bool:
    """Whether `materialize` has filled any of the module's own tensors."""
    return _MATERIALIZED in vars(module)


def forget_materialized(module: nn.Module) -> None:
    """Its tensors have been given values, so a NaN in them is no longer the filler."""
    vars(module).pop(_MATERIALIZED, None)


def is_unset(tensor: torch.Tensor) -> bool:
    """Whether a tensor is as `materialize` left it. Booleans and unsigned integers have no value to spare."""
    filler = _filler(tensor.dtype)
    if filler == 0 or tensor.numel() == 0:
        return False
    is_filler = tensor == filler if isinstance(filler, int) else tensor.isnan()
    return bool(is_filler.all())
