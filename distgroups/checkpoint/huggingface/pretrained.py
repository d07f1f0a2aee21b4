"""Present what transformers or PEFT has written under the names and in the shapes that the model has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from distgroups.backends import LiveModel
from distgroups.backends.libraries import peft_internals, transformers_internals
from distgroups.base.errors import CheckpointError
from distgroups.catalog import Catalog
from distgroups.checkpoint.format.tilings import restore_tilings
from distgroups.checkpoint.huggingface import original_format, peft_format
from distgroups.checkpoint.split.global_names import RANK_PREFIX
from distgroups.checkpoint.stored.checkpoint import Checkpoint


def as_model_has_it(
    checkpoint: Checkpoint, catalog: Catalog, live: LiveModel, is_whole_model: bool = True
) -> Checkpoint:
    """A checkpoint of ours needs nothing: its manifest says how it is stored. Weights that were converted alone may."""
    manifest = checkpoint.manifest
    if manifest is not None and manifest.converted_from is not None and manifest.trainable_only:
        # The source did not list what it left out, so the model has to say.
        frozen = [entry.name for entry in catalog if not entry.trainable]
        checkpoint = replace(checkpoint, left_out=frozenset([*frozen, *(buffer.name for buffer in catalog.buffers)]))
    has_models_names = manifest is not None and (manifest.converted_from is None or manifest.optimizer is not None)
    if has_models_names or _is_plain_update(checkpoint, catalog):
        return checkpoint
    if checkpoint.is_adapter and not is_whole_model:
        raise CheckpointError(
            f"{checkpoint.title} is under PEFT's keys, which only a whole model can tell. "
            "Load it into one, and write that with distgroups.save."
        )
    if is_whole_model and peft_internals.is_peft_model(live):
        return peft_format.as_active_adapter(checkpoint, catalog, live)
    tilings = original_format.plan_reading(catalog, live, checkpoint.weights, transformers_internals.base_prefix(live))
    return Checkpoint(checkpoint.weights.retiled(tilings)) if tilings else checkpoint


def _is_plain_update(checkpoint: Checkpoint, catalog: Catalog) -> bool:
    """`update` may run at every step, and with the model's own names it should not pay for asking other libraries."""
    if not checkpoint.weights.is_in_memory:
        return False
    shapes = original_format.shapes_by_alias(catalog)
    return all(shapes.get(key) == spec.shape for key, spec in checkpoint.weights.specs.items())


def as_other_has_it(checkpoint: Checkpoint, other: Checkpoint) -> Checkpoint:
    """For comparing: another program's files, through the manifest of a save that has written the same keys."""
    if checkpoint.manifest is not None or other.manifest is None:
        return checkpoint
    if checkpoint.is_adapter:
        tilings = peft_format.renaming_tilings(checkpoint, other.manifest.adapter_names)
    else:
        shapes = {key: spec.shape for key, spec in checkpoint.weights.specs.items()}
        saved = restore_tilings(other.manifest.tilings)
        tilings = {name: tiling for name, tiling in saved.items() if tiling.source_shapes.items() <= shapes.items()}
    return Checkpoint(checkpoint.weights.retiled(tilings)) if tilings else checkpoint


def misfit_remedy(
    checkpoint: Checkpoint, live: LiveModel, missing: Sequence[str], unexpected: Sequence[str]
) -> str | None:
    """What to advise where the unexpected keys may be the missing tensors in another form."""
    if any(RANK_PREFIX.match(key) for key in [*missing, *unexpected]):
        return (
            "It holds local tensors by rank. Load it on as many ranks, with the same Layout(local=...). "
            'For another split, say where each belongs, as in names={"experts.2": "ranks.1.experts.0"}.'
        )
    if not (missing and unexpected):
        return None
    if checkpoint.is_adapter:
        return "Build the model with the folder's PeftConfig, or load the adapter with PEFT before wrapping."
    if original_format.has_converted(missing, live):
        return (
            "The unexpected keys may be the missing tensors in a form that transformers' tables do not convert. "
            "Check that the model has the checkpoint's class and config."
        )
    return None
