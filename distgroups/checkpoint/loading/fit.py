"""Whether a checkpoint's names, shapes and dtypes fit a model."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence

import torch

from distgroups.backends import LiveModel
from distgroups.backends.models import module_state
from distgroups.base.errors import CheckpointError
from distgroups.base.text import Problem, bullets, by_reason, name_list, suggest
from distgroups.checkpoint.format.tensor_files import TensorSpec
from distgroups.checkpoint.huggingface.keys import KeyMatch
from distgroups.checkpoint.huggingface.pretrained import misfit_remedy
from distgroups.checkpoint.loading.module_values import ValuesPlan
from distgroups.checkpoint.state.job import Weight
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.sharding.pieces import as_bytes

_Keys = Mapping[str, Sequence[str]]  # for each of this rank's weights that is stored, the keys that hold it


def require_names(match: KeyMatch, values: ValuesPlan, checkpoint: Checkpoint, live: LiveModel, strict: bool) -> None:
    # Other writers and version 1 leave the module values out, so there a missing one gets only a warning.
    missing = list(dict.fromkeys(match.missing + (values.missing if checkpoint.lists_module_values else [])))
    unexpected = values.unexpected
    _require_matching_scales(match, missing, unexpected, checkpoint)
    something_matches = bool(match.keys or values.saved) or not checkpoint.weights.specs
    if something_matches and not (strict and (missing or unexpected)):
        return
    sides = {"missing": missing, "unexpected": unexpected}
    lines = [f"{side}: {name_list(names)}" for side, names in sides.items() if names]
    remedy = "Pass strict=False to load the rest." if match.keys else "No name matches: is it another model?"
    if match.keys or checkpoint.manifest is not None:
        remedy = misfit_remedy(checkpoint, live, missing, unexpected) or remedy
    near_misses = suggest(unexpected[0], missing) if unexpected else ""
    raise CheckpointError(f"The names in {checkpoint.title} do not fit the model:{bullets(lines)}{remedy}{near_misses}")


def _require_matching_scales(
    match: KeyMatch, missing: Sequence[str], unexpected: Sequence[str], checkpoint: Checkpoint
) -> None:
    """A key such as ``weight.absmax`` says how to read ``weight``, so the weight cannot be loaded without it."""
    loaded = {*match.keys, *(key for keys in match.keys.values() for key in keys)}
    odd = []
    for key in [*missing, *unexpected]:
        paths = itertools.accumulate(key.split("."), lambda path, segment: f"{path}.{segment}")
        if any(path in loaded and path != key for path in paths):
            odd.append(key)
    if odd:
        raise CheckpointError(
            f"The model is not quantized as {checkpoint.title} is: only one of them has {name_list(odd)}. "
            "Build it with the saved settings. Nothing was loaded."
        )


def require_scales_for_new_weights(
    keys: _Keys, values: ValuesPlan, weights: Mapping[str, Weight], checkpoint: Checkpoint
) -> None:
    """Files without a quantized weight's scales may only hold the weight that the model has already."""
    lacking = {key: values.places[key] for key in values.missing if not values.places[key].is_extra_state}
    scales = {f"{key.removesuffix(place.local_key)}weight": place for key, place in lacking.items()}
    changing = []
    for name in (name for name in scales if name in keys):
        live = weights[name].piece
        if scales[name].local_key.startswith("weight.") or not live.data.is_floating_point():
            stored = live._replace(data=torch.empty_like(live.data))
            checkpoint.weights.read_into({keys[name][0]: stored})
            if not torch.equal(as_bytes(stored.data), as_bytes(live.data)):
                changing.append(name)
    if changing:
        raise CheckpointError(
            f"{checkpoint.title} has other values of the quantized {name_list(changing)}, and lacks their scales. "
            "Build the model from the weights that the saved one was built from. Nothing was loaded."
        )


def buffers_to_replace(keys: _Keys, weights: Mapping[str, Weight], checkpoint: Checkpoint) -> list[str]:
    """The buffers that get a new tensor. One changes its shape only if it is known to do that."""
    buffers = {name: weights[name] for name in keys if not weights[name].is_parameter}
    saved_catalog = checkpoint.catalog if buffers else None
    cataloged_shapes = {} if saved_catalog is None else {one.name: one.shape for one in saved_catalog.buffers}
    replaced = []
    for name, buffer in buffers.items():
        stored_shape = checkpoint.weights.specs[keys[name][0]].shape
        if stored_shape == buffer.shape:
            needs_new_tensor = any(_has_shared_elements(ref.tensor) for ref in buffer.refs)
        else:
            was_resized = cataloged_shapes.get(keys[name][0], stored_shape) != stored_shape
            is_empty = buffer.tensor.numel() == 0
            needs_new_tensor = was_resized or is_empty or module_state.resizes_buffers(buffer.refs[0].module)
        if needs_new_tensor:
            replaced.append(name)
    return replaced


def require_tensors_fit(
    keys: _Keys, replaced: Collection[str], weights: Mapping[str, Weight], checkpoint: Checkpoint
) -> None:
    misfits = []
    for name, its_keys in keys.items():
        weight = weights[name]
        if weight.is_parameter and _has_shared_elements(weight.tensor):
            misfits.append(Problem(name, "its elements share memory, as after expand(); clone it"))
        for key in its_keys:
            stored = checkpoint.weights.specs[key]
            wanted = TensorSpec(stored.shape if name in replaced else weight.shape, weight.tensor.dtype)
            reason = _why_misfit(stored, wanted, weight.is_parameter)
            if reason is not None:
                misfits.append(Problem(key, reason))
    if misfits:
        raise CheckpointError(
            f"Tensors in {checkpoint.title} do not fit the model:{bullets(by_reason(misfits))}Nothing was loaded."
        )


def _has_shared_elements(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return False
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _why_misfit(stored: TensorSpec, wanted: TensorSpec, is_parameter: bool) -> str | None:
    if stored.shape == (0,) and wanted.shape != (0,):
        return "an empty ZeRO-3 placeholder, taken without gathering; use distgroups.save or distgroups.gather"
    if stored.shape != wanted.shape:
        return (
            f"shape {stored.shape}, but the model's is {wanted.shape}; give all that it is made of, or resize the model"
        )
    is_complex_cast = stored.dtype.is_complex and stored.dtype != wanted.dtype
    crosses_integers = stored.dtype.is_floating_point != wanted.dtype.is_floating_point
    if is_complex_cast or (crosses_integers and is_parameter):
        return (
            f"{stored.dtype}, which a cast to the model's {wanted.dtype} would not preserve; is one of them quantized?"
        )
    return None
