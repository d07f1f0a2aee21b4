"""What sharding backends leave in a state dict that was not gathered."""

from __future__ import annotations

HOW_TO_GATHER = (
    "Gather the tensors, with all ranks, before one writes them: call distgroups.save, or save what "
    "accelerator.get_state_dict(model) returns. Under ZeRO-3, that and Trainer need "
    '"stage3_gather_16bit_weights_on_model_save": true.'
)


def is_placeholder(key: str, shape: tuple[int, ...]) -> bool:
    """As ZeRO-3 and FSDP1 leave them. A layer that is pruned to nothing keeps its other dimensions."""
    return shape == (0,) and key.rpartition(".")[2] == "weight"


def is_flat_parameter(key: str) -> bool:
    """FSDP1's, which stands for all the tensors of a unit."""
    return key.rpartition(".")[2] in ("_flat_param", "flat_param")
