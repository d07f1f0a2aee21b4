"""transformers' own pipeline. Each stage keeps the whole model's modules, with stand-ins for the other stages'."""

from __future__ import annotations

from typing import Any

from torch import nn

from distgroups.backends.models.adapter import Stage, StageTie
from distgroups.backends.upstream import imported_class, reads


@reads("transformers")
def stage_of(model: Any) -> Stage | None:
    """Of a pretrained model. None unless it was loaded with `pp_size`."""
    stage = model.__dict__.get("_pp_stage")
    if stage is None:
        return None
    ties = {}
    if getattr(model.config, "tie_word_embeddings", False) and (stage.pp_is_first_stage or stage.pp_is_last_stage):
        ties["embeddings"] = StageTie(model.get_input_embeddings().weight, stage.pp_is_first_stage)
    return Stage(stage.pp_rank, ties)


def is_on_another_stage(module: nn.Module) -> bool:
    return isinstance(module, imported_class("transformers.distributed.pipeline_parallel", "PipelineIdentityLayer"))
